//! Man pages, for whoever packages gpuyard.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

use super::Verb;

#[derive(clap::Args)]
pub struct Manual {
    /// The folder to write a page for each command into
    folder: PathBuf,
}

impl Manual {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        clap_mangen::generate_to(Verb::command(), &self.folder)
            .with_context(|| format!("can't write man pages into {}", self.folder.display()))?;
        Ok(ExitCode::SUCCESS)
    }
}
