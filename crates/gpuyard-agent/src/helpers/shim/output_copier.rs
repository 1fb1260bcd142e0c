//! The helper that carries a job's output on once its shim has been killed, so that the job can run to its end.

use std::fs::{self, File};
use std::io::{self, PipeReader};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::process::{Child, ExitCode, Stdio};
use std::time::Instant;

use gpuyard_core::outcome::Cause;
use gpuyard_core::process::ProcessId;
use gpuyard_core::raw::Raw;
use gpuyard_probe::process::{ProcessIdExt, Tree};
use serde::{Deserialize, Serialize};

use super::output::{Destination, Output};
use crate::formats::attempt::{MARKER, outcome_now};
use crate::sys::identity::Handover;
use crate::sys::role::Role;
use crate::sys::{os, subprocess};

#[derive(Serialize, Deserialize)]
pub struct OutputCopier {
    pub token: String,
    pub main: ProcessId,
    pub cwd: Raw,
    pub destination: Destination,
}

impl OutputCopier {
    /// It has the attempt's mark, so the job is over only once its output has been written.
    pub fn spawn(&self, handover: Option<Handover>) -> io::Result<Child> {
        let mut helper = Role::OutputCopier.command();
        helper.env_clear();
        if let Some(handover) = handover {
            handover.apply_to(&mut helper);
        }
        helper.env(MARKER, &self.token);
        helper
            .stdin(subprocess::message_file(self, true)?)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
    }

    /// Ours is told from a shell's pipes by being open for reading too.
    fn find_pipe(&self) -> Option<File> {
        let marked = Tree::scan().marked_with(&format!("{MARKER}={}", self.token));
        let processes = [self.main].into_iter().chain(marked).filter(ProcessId::is_alive);
        let is_ours = |link: &String| {
            fs::symlink_metadata(link).is_ok_and(|link| link.permissions().mode() & 0o600 == 0o600)
                && fs::metadata(link).is_ok_and(|file| file.file_type().is_fifo())
        };
        let link = processes
            .flat_map(|process| [1, 2].map(|fd| format!("/proc/{}/fd/{fd}", process.pid)))
            .find(is_ours)?;
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(link).ok()
    }
}

pub fn run() -> ExitCode {
    _ = rustix::process::setsid();
    // What a job prints as it is cancelled matters most.
    os::ignore_signals();
    let Ok(carrier) = serde_json::from_reader::<_, OutputCopier>(io::stdin().lock()) else {
        return ExitCode::FAILURE;
    };
    // An earlier daemon's output copier may have it.
    let Some(pipe) = carrier.find_pipe().filter(|pipe| pipe.try_lock().is_ok()) else {
        return ExitCode::SUCCESS;
    };
    let mut output = Output::new(&carrier.destination);
    if std::env::set_current_dir(carrier.cwd.as_path()).is_ok() {
        _ = output.open_copy(0o077);
    }
    output.read_from(PipeReader::from(std::os::fd::OwnedFd::from(pipe)));
    while output.has_pipe() {
        let left = output.next_wake().map(|wake| wake.saturating_duration_since(Instant::now()));
        if os::readable([output.pipe()], left) == [true] {
            output.read();
        }
        output.tend();
    }
    output.drain();
    output.close(&mut outcome_now(0, Cause::Exited));
    ExitCode::SUCCESS
}
