//! The helper that compresses a finished log, and cuts it if it must be smaller still.
//!
//! It is no part of the shim, so that a job's end and its GPUs don't wait for it.

use std::io;
use std::process::{Child, ExitCode, Stdio};

use gpuyard_api::lines;
use gpuyard_core::identity::Identity;
use gpuyard_core::raw::Raw;
use gpuyard_core::units::Bytes;
use serde::{Deserialize, Serialize};

use crate::formats::logs::pack;
use crate::sys::identity::Handover;
use crate::sys::role::Role;
use crate::sys::subprocess;

const NICENESS: i32 = 10;

#[derive(Serialize, Deserialize)]
pub struct Task {
    pub head: Raw,
    /// The most that the log may take on disk afterwards.
    pub limit: Bytes,
}

impl Task {
    /// The helper prints a [`Loss`](crate::formats::logs::Loss), or nothing if it has left the log as it was.
    pub fn spawn(&self, owner: Option<&Identity>) -> io::Result<Child> {
        let mut helper = Role::Packer.command();
        helper.env_clear();
        if let Some(owner) = owner {
            Handover::to(owner).apply_to(&mut helper);
        }
        helper
            .stdin(subprocess::message_file(self, true)?)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
    }
}

pub fn run() -> ExitCode {
    // The next daemon may rerun the job, and must not find somebody at work on its log.
    _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    _ = rustix::process::setpriority_process(None, NICENESS);
    let Ok(task) = serde_json::from_reader::<_, Task>(io::stdin().lock()) else { return ExitCode::FAILURE };
    match pack(task.head.as_path(), task.limit).and_then(|loss| lines::send(io::stdout(), &loss)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}
