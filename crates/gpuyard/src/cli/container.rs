use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use super::output;

const HELP: &str = "\
Examples:
  gpuyard container -- docker run --rm my-image python train.py

That is for a job's script. A job whose command is itself `docker run`, `podman run` or `apptainer exec` \
doesn't need it.";

#[derive(clap::Args)]
#[command(after_help = HELP, override_usage = "gpuyard container -- <COMMAND>...")]
pub struct Container {
    /// `docker run`, `podman run` or `apptainer exec`, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Container {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut engine = gpuyard_agent::helpers::container::prepare(self.command)?;
        let error = engine.exec();
        let (cause, status) = if error.kind() == ErrorKind::NotFound {
            ("command not found".to_owned(), 127)
        } else {
            (error.to_string(), 126)
        };
        output::notice(&format!("can't run {:?}: {cause}", engine.get_program()));
        Ok(ExitCode::from(status))
    }
}
