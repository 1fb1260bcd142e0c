//! `gpuyard remote`: what another machine's gpuyard runs here. Each answers in JSON.

use std::fs::{self, File};
use std::io::{self, BufReader, IsTerminal};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use gpuyard_agent::formats::home::Home;
use gpuyard_api::lines;

use super::feed;
use super::parcel::Parcel;
use crate::cli::{client, output, run, variables};

/// As a shell reports SIGHUP.
const HUNG_UP: i32 = 129;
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
    Feed,
    Ended,
    History,
}

fn own_folder() -> anyhow::Result<PathBuf> {
    let home = Home::own()?;
    home.create()?;
    Ok(home.state)
}

fn staged(key: u64) -> anyhow::Result<PathBuf> {
    Ok(own_folder()?.join(format!("staged-{key}.json")))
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
                let turn = File::create(own_folder()?.join("remote.lock"))?;
                turn.lock()?;
                output::json(&client()?.submit(batch, Some(token))?)?;
            }
            Step::Stage => {
                let (parcel, key) = (receive()?, gpuyard_agent::random());
                let mut file = File::options().write(true).create_new(true).mode(0o600).open(staged(key)?)?;
                io::Write::write_all(&mut file, &lines::encode(&parcel))?;
                output::json(&key)?;
            }
            Step::Run { key } => return run_staged(key),
            Step::Feed => feed::produce(|feed| output::bytes(&lines::encode(&feed)).is_ok())?,
            Step::Ended => output::json(&client()?.last_ended(MOST_ENDED)?)?,
            Step::History => output::bytes(&lines::encode(&feed::History::read(&Home::locate()?)))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn run_staged(key: u64) -> anyhow::Result<ExitCode> {
    let path = staged(key)?;
    let file = File::open(&path).context("that job has been run already")?;
    let parcel = Parcel::read(&mut BufReader::new(file))?;
    variables::adopt(&parcel.batch.context.variables)?;
    fs::remove_file(path)?;
    let batch = parcel.unpack(false)?;
    if !io::stdout().is_terminal() {
        gpuyard_agent::exit_when_unread(HUNG_UP)?;
    }
    run::attend(batch.request, batch.options, batch.command)
}
