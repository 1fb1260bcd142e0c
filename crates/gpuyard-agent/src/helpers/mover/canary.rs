//! The throwaway CUDA process on which `doctor` tries a live move.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, ExitCode, Stdio};
use std::time::Duration;

use gpuyard_core::inventory::Vendor;
use gpuyard_core::process::ProcessId;
use gpuyard_probe::nvidia::cuda::Cuda;
use gpuyard_probe::process::ProcessIdExt;

use crate::sys::role::Role;

const WORDS: u64 = 1 << 17;
const WELL: &str = "well";
const PATIENCE: Duration = Duration::from_secs(30);

/// Fills some GPU memory, and says for each line that it is sent whether that is still as it was.
pub fn run() -> ExitCode {
    _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let seed = crate::sys::os::random() | 1;
    let pattern: Vec<u8> = (1..=WORDS).flat_map(|word| word.wrapping_mul(seed).to_le_bytes()).collect();
    let uploaded = Cuda::open().and_then(|cuda| Ok((cuda.upload(&pattern)?, cuda)));
    for _ in std::io::stdin().lines().map_while(Result::ok) {
        let answer =
            match uploaded.as_ref().map_err(Clone::clone).and_then(|(buffer, cuda)| cuda.download(buffer)) {
                Ok(bytes) if bytes == pattern => WELL.to_owned(),
                Ok(_) => "its GPU memory had changed".to_owned(),
                Err(error) => error.to_string(),
            };
        _ = writeln!(std::io::stdout(), "{answer}");
    }
    ExitCode::SUCCESS
}

pub struct Canary {
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Canary {
    /// Returns once it is on its GPU.
    pub fn start(mask: &str) -> Result<(Self, ProcessId), String> {
        let start = || {
            let (socket, theirs) = UnixStream::pair()?;
            socket.set_read_timeout(Some(PATIENCE))?;
            let mut command = Role::Canary.command();
            crate::sys::invocation::set_mask(&mut command, Vendor::Nvidia, mask);
            command.stderr(Stdio::null());
            let child =
                command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs)).spawn()?;
            std::io::Result::Ok(Self { child, socket: BufReader::new(socket) })
        };
        let mut canary = start().map_err(|error| format!("no test process could be started: {error}"))?;
        canary.check()?;
        let process = ProcessId::of(canary.child.id()).ok_or("/proc doesn't show the test process")?;
        Ok((canary, process))
    }

    pub fn check(&mut self) -> Result<(), String> {
        let mut answer = String::new();
        _ = writeln!(self.socket.get_ref()).and_then(|()| self.socket.read_line(&mut answer));
        match answer.trim() {
            WELL => Ok(()),
            "" => Err("the test process died or hung".to_owned()),
            complaint => Err(complaint.to_owned()),
        }
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        // It may be stuck in the driver, so it isn't waited for.
        _ = self.child.kill();
    }
}
