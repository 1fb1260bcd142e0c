//! Running another program for its answer, when it may hang, flood, or leave children behind.

use std::fs::File;
use std::io::{self, PipeReader, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpuyard_api::lines;
use gpuyard_core::units::Millis;
use rustix::fs::MemfdFlags;
use rustix::process::{Pid, Signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::os;

const KEPT_BYTES: usize = 4096;
/// Its exit is no event: its children may keep its output open, and it may close that early.
const LOOK_EVERY: Duration = Duration::from_millis(5);

/// The end of what a program has written.
struct Tail {
    pipe: Option<PipeReader>,
    bytes: Vec<u8>,
}

impl Tail {
    fn read(&mut self) {
        let mut chunk = [0; 64 << 10];
        match self.pipe.as_mut().map(|pipe| pipe.read(&mut chunk)) {
            Some(Ok(count @ 1..)) => self.bytes.extend(&chunk[..count]),
            _ => self.pipe = None,
        }
        self.bytes.drain(..self.bytes.len().saturating_sub(KEPT_BYTES));
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).trim().to_owned()
    }
}

/// Gives its standard output, or the rest of a sentence about its failure. `command` must lead a process group, all
/// of which is killed at the deadline.
pub fn run(mut command: Command, deadline: Millis) -> Result<String, String> {
    let mut start = || {
        let ((output, stdout), (errors, stderr)) = (io::pipe()?, io::pipe()?);
        let child = command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn()?;
        Ok((child, [output, errors].map(|pipe| Tail { pipe: Some(pipe), bytes: Vec::new() })))
    };
    let (mut child, mut tails) =
        start().map_err(|error: io::Error| format!("could not be started: {error}"))?;
    drop(command);
    let began = Instant::now();
    let status = loop {
        let status = child.try_wait().map_err(|error| format!("could not be followed: {error}"))?;
        let wait = if status.is_some() { Duration::ZERO } else { LOOK_EVERY };
        let ready =
            os::readable(tails.each_ref().map(|tail| tail.pipe.as_ref().map(AsFd::as_fd)), Some(wait));
        for (tail, is_ready) in tails.iter_mut().zip(ready) {
            if is_ready {
                tail.read();
            }
        }
        match status {
            Some(status) => break status,
            None if began.elapsed() > deadline.as_duration() => {
                _ = rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL);
                return Err(format!("was killed after {deadline}"));
            }
            None => {}
        }
    };
    let [output, errors] = tails.each_ref().map(Tail::text);
    if status.success() {
        return Ok(output);
    }
    let last_words = errors.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
    Err(match status.code() {
        Some(code) => format!("exited with status {code}{last_words}"),
        None => format!("was killed by a signal{last_words}"),
    })
}

/// The same for all of its output, from a program that leaves nothing behind.
pub fn output(mut command: Command, deadline: Millis) -> Result<Vec<u8>, String> {
    let began = Instant::now();
    let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = started.map_err(|error| format!("could not be started: {error}"))?;
    let mut errors =
        Tail { pipe: child.stderr.take().map(|pipe| OwnedFd::from(pipe).into()), bytes: Vec::new() };
    let (mut pipe, mut output, mut chunk) = (child.stdout.take(), Vec::new(), vec![0; 64 << 10]);
    while pipe.is_some() || errors.pipe.is_some() {
        let Some(left) = deadline.as_duration().checked_sub(began.elapsed()) else {
            _ = child.kill();
            return Err(format!("was killed after {deadline}"));
        };
        let [has_output, has_errors] =
            os::readable([pipe.as_ref().map(AsFd::as_fd), errors.pipe.as_ref().map(AsFd::as_fd)], Some(left));
        match pipe.as_mut().filter(|_| has_output).map(|pipe| pipe.read(&mut chunk)) {
            Some(Ok(count @ 1..)) => output.extend(&chunk[..count]),
            Some(_) => pipe = None,
            None => {}
        }
        if has_errors {
            errors.read();
        }
    }
    match child.wait() {
        Ok(status) if status.success() => Ok(output),
        _ => Err(format!("failed: {}", errors.text().lines().next().unwrap_or_default())),
    }
}

/// A file for a child to read the message from, so that no environment touches a disk or `ps`.
/// Unless it `is_input`, which a child gets anyway, every child inherits it.
pub fn message_file(message: &impl Serialize, is_input: bool) -> io::Result<File> {
    let flags = if is_input { MemfdFlags::CLOEXEC } else { MemfdFlags::empty() };
    let mut file = File::from(rustix::fs::memfd_create("gpuyard-message", flags)?);
    lines::send(&file, message)?;
    file.rewind().map(|()| file)
}

/// Reads and closes a [`message_file`].
pub fn read_message<T: DeserializeOwned>(file: OwnedFd) -> io::Result<T> {
    let mut text = Vec::new();
    File::from(file).read_to_end(&mut text)?;
    Ok(serde_json::from_slice(&text)?)
}
