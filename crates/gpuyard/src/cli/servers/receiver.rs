//! `gpuyard remote`: what another machine's gpuyard runs here. Each answers in JSON.

use std::fs::File;
use std::io;
use std::process::ExitCode;

use gpuyard_agent::formats::home::Home;
use gpuyard_api::lines;

use super::parcel::Parcel;
use super::{feed, runs};
use crate::cli::{client, output};

const MOST_ENDED: usize = 256;

#[derive(clap::Args)]
pub struct Remote {
    #[command(subcommand)]
    step: Step,
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Step {
    /// Judge the parcel on standard input, which has no files.
    Check,
    /// The same, and say how soon its jobs would start.
    Offer,
    /// Queue it, unless that has been done under this token.
    Submit {
        #[arg(long, allow_negative_numbers = true)]
        token: i64,
    },
    /// Keep it for `run`, whose standard input is the job's, and whose arguments anybody here can read.
    Stage,
    Run {
        key: u64,
    },
    /// Say how that run stands, and pass any signal on.
    Signal {
        key: u64,
        number: Option<i32>,
    },
    Feed,
    Ended,
    History,
}

fn receive() -> anyhow::Result<Parcel> {
    let mut input = io::stdin().lock();
    let mut parcel = Parcel::read(&mut input)?;
    parcel.receive_files(&mut input).map(|()| parcel)
}

impl Remote {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let rehearsal = || Parcel::read(&mut io::stdin().lock())?.unpack(true);
        match self.step {
            Step::Check => output::json(&client()?.try_submitting(rehearsal()?)?)?,
            Step::Offer => output::json(&client()?.prospect(rehearsal()?)?)?,
            Step::Submit { token } => {
                let batch = receive()?.unpack(false)?;
                // After a link has dropped, the first try may still be here beside the second.
                let home = Home::own()?;
                home.create()?;
                let turn = File::create(home.state.join("remote.lock"))?;
                turn.lock()?;
                output::json(&client()?.submit(batch, Some(token))?)?;
            }
            Step::Stage => output::json(&runs::stage(&receive()?)?)?,
            Step::Run { key } => return runs::run_staged(key),
            Step::Signal { key, number } => output::json(&runs::signal(key, number)?)?,
            Step::Feed => feed::produce(|feed| output::bytes(&lines::encode(&feed)).is_ok())?,
            Step::Ended => output::json(&client()?.last_ended(MOST_ENDED)?)?,
            Step::History => output::bytes(&lines::encode(&feed::History::read(&Home::locate()?)))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
