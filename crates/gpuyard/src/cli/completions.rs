use std::process::ExitCode;

use clap::CommandFactory;

use super::{Verb, output};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  source <(gpuyard completions bash)")]
pub struct Completions {
    /// The shell to write them for
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Verb::command(), "gpuyard", &mut script);
        output::line(String::from_utf8_lossy(&script).trim_end()).map(|()| ExitCode::SUCCESS)
    }
}
