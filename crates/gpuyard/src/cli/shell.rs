use std::io::{IsTerminal, stdin};
use std::process::ExitCode;

use gpuyard_core::signal::Signal;

use super::job_options::JobOptions;
use super::output;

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

impl Shell {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let program = std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into());
        let (request, mut options, command) = self.job.resolve(vec![program])?;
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
        let status = super::run::attend(request, options, command)?;
        if is_interactive {
            output::notice("the shell has ended, and holds no GPU");
        }
        Ok(status)
    }
}
