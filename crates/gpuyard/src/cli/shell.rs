use std::ffi::OsString;
use std::io::{IsTerminal, stdin};
use std::process::ExitCode;

use gpuyard_core::signal::Signal;

use super::job_options::JobOptions;
use super::output;
use super::servers::submission::{self, Destination};

const HELP: &str = "\
Examples:
  gpuyard shell --mem 10G --time 4h

Starts $SHELL. On exit, whatever still runs in it is ended.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Shell {
    #[command(flatten)]
    job: JobOptions,
}

pub fn program() -> OsString {
    std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into())
}

impl Shell {
    pub fn execute(self, destination: Option<&Destination>) -> anyhow::Result<ExitCode> {
        if destination.is_none() {
            self.job.adopt_variables()?;
        }
        let program = if destination.is_some() { submission::SHELL.into() } else { program() };
        let mut batch = self.job.resolve(vec![program], destination.is_some())?;
        let options = &mut batch.options;
        anyhow::ensure!(
            options.retries == 0 && options.means == Default::default(),
            "a shell can't be retried or moved; leave out --retries and --move"
        );
        options.name.get_or_insert("shell".to_owned());
        options.ends_with_first_process = true;
        // An interactive shell ignores TERM.
        options.signal.get_or_insert(Signal::HUP);
        let is_interactive = stdin().is_terminal();
        if is_interactive {
            output::notice(
                "run your commands in this shell as they are, without `gpuyard run`; `exit` gives its GPUs back",
            );
        }
        let status = super::run::start(batch, destination)?;
        if is_interactive {
            output::notice("the shell has ended, and holds no GPU");
        }
        Ok(status)
    }
}
