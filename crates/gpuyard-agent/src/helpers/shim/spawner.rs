//! Starting shims by forking a small process that has already been loaded, which costs far less than an `exec`.
//!
//! The spawner is never the daemon, whose memory has every user's data. A request gives it only a job's id and open
//! files, which the new shim reads after the fork. A shim becomes the daemon's child, so it doesn't need the spawner.
//!
//! Whenever the spawner fails, the daemon runs the shim as a new program. To keep that from giving a job two shims, a
//! forked one goes on only if it can send its answer, and the daemon refuses answers before it gives up.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use gpuyard_core::job::JobId;
use gpuyard_core::policy::outcome::OWN_FAILURE;
use gpuyard_core::process::ProcessId;
use gpuyard_core::signal::Signal;
use gpuyard_probe::process::ProcessIdExt;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
};

use super::{Launch, detach_from_daemon, title_word};
use crate::sys::error::Result;
use crate::sys::identity::Handover;
use crate::sys::role::Role;
use crate::sys::signal::SignalExt;
use crate::sys::{cgroup, os, subprocess};

/// A fork takes well under a millisecond, unless the spawner has been stopped.
const ANSWER_WITHIN: Duration = Duration::from_millis(200);
/// After a failure the daemon does without a spawner, so that it seldom waits for one in vain.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// It pays only when jobs follow each other closely, so an idle daemon does without it.
const EXIT_WHEN_IDLE_FOR: Duration = Duration::from_secs(20);
/// Holds `job-` and any id. A shim can't have a longer command line than the spawner had.
const TITLE_ROOM: usize = 32;
/// The shim's standard input, its launch, and under the service its handover.
const MOST_FILES: usize = 3;

/// The daemon's way to start shims. The daemon must collect its children, which include the spawner.
#[derive(Default)]
pub struct Spawner {
    process: Option<Process>,
    failed_at: Option<Instant>,
}

impl Spawner {
    /// Starts the shim of a submitted job, with `stdin` as its standard input.
    pub fn spawn(&mut self, launch: &Launch, stdin: File, handover: Option<Handover>) -> Result<()> {
        let is_service = handover.is_some();
        if let Some(process) = self.process.take().filter(|process| !process.has_exited()) {
            match self.fork(process, launch, &stdin, handover.as_ref()) {
                Ok(()) => return Ok(()),
                Err(error) => self.note_failure(&error),
            }
        }
        launch.spawn(stdin.into(), handover)?;
        // This job has no need to wait while a spawner is loaded for the next.
        if self.failed_at.is_none_or(|then| then.elapsed() >= RETRY_AFTER) {
            self.process = Process::start(is_service).inspect_err(|error| self.note_failure(error)).ok();
        }
        Ok(())
    }

    fn note_failure(&mut self, error: &io::Error) {
        tracing::warn!("the spawner has failed, so jobs start without it for a while: {error}");
        self.failed_at = Some(Instant::now());
    }

    fn fork(
        &mut self,
        process: Process,
        launch: &Launch,
        stdin: &File,
        handover: Option<&Handover>,
    ) -> io::Result<()> {
        let launch_file = subprocess::message_file(launch, true)?;
        let handover_file = handover.map(|handover| subprocess::message_file(handover, true)).transpose()?;
        let mut files = vec![stdin.as_fd(), launch_file.as_fd()];
        files.extend(handover_file.as_ref().map(File::as_fd));
        if let Err(error) = process.ask(launch.order.job, &files) {
            // A request that it has yet to read would keep the shim's pipe from breaking.
            Signal::KILL.send_to(&[process.id]);
            return Err(error);
        }
        self.process = Some(process);
        Ok(())
    }
}

/// A spawner that has been started. It exits when the socket closes.
struct Process {
    id: ProcessId,
    socket: OwnedFd,
}

impl Process {
    fn start(is_service: bool) -> io::Result<Self> {
        let (socket, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let mut command = Role::Spawner.command();
        detach_from_daemon(&mut command);
        if is_service {
            command.env_clear().current_dir("/");
        }
        let child = command.arg(" ".repeat(TITLE_ROOM)).stdin(theirs).spawn()?;
        let id = ProcessId::of(child.id()).ok_or_else(|| io::Error::other("it isn't in /proc"))?;
        Ok(Self { id, socket })
    }

    /// Between requests, the end of the file is all that can be read.
    fn has_exited(&self) -> bool {
        os::readable([Some(self.socket.as_fd())], Some(Duration::ZERO)) == [true]
    }

    /// After an error, no shim will come of the request.
    fn ask(&self, job: JobId, files: &[BorrowedFd]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(files));
        let word = title_word(job);
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        rustix::net::sendmsg(&self.socket, &[IoSlice::new(word.as_bytes())], &mut attached, flags)?;

        if os::readable([Some(self.socket.as_fd())], Some(ANSWER_WITHIN)) == [false] {
            rustix::net::shutdown(&self.socket, Shutdown::Read)?;
        }
        match rustix::net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT) {
            Ok((1, _)) => Ok(()),
            _ => Err(io::Error::other("it gave no answer")),
        }
    }
}

struct Request {
    title_word: String,
    stdin: OwnedFd,
    launch: OwnedFd,
    handover: Option<OwnedFd>,
}

impl Request {
    /// `None` if the daemon is gone, or has asked for nothing for long.
    fn receive(socket: BorrowedFd) -> Option<Self> {
        if os::readable([Some(socket)], Some(EXIT_WHEN_IDLE_FOR)) == [false] {
            return None;
        }
        let mut word = [0; TITLE_ROOM];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut word)];
        let received = rustix::net::recvmsg(socket, parts, &mut attached, RecvFlags::CMSG_CLOEXEC).ok()?;
        // Files are dropped when this process may open no more. A shim that lost its handover would stay root's.
        if received.flags.contains(rustix::net::ReturnFlags::CTRUNC) {
            return None;
        }
        let RecvAncillaryMessage::ScmRights(mut files) = attached.drain().next()? else { return None };
        Some(Self {
            title_word: String::from_utf8_lossy(word.get(..received.bytes)?).into_owned(),
            stdin: files.next()?,
            launch: files.next()?,
            handover: files.next(),
        })
    }

    /// Makes the newly forked process into what `exec` would have given.
    fn become_shim(self, socket: BorrowedFd) -> io::Result<Launch> {
        Role::Shim.show_in_process_list();
        os::set_command_line(&[Role::Shim.name(), &self.title_word]);
        rustix::net::send(socket, &[0], SendFlags::NOSIGNAL)?;
        // This closes the socket, which carries other users' jobs, before the process is a user's.
        rustix::stdio::dup2_stdin(self.stdin)?;
        if let Some(file) = self.handover {
            subprocess::read_message::<Handover>(file)?.carry_out()?;
        }
        subprocess::read_message(self.launch)
    }
}

/// The spawner, whose standard input is its socket. It exits at any failure, which the daemon sees at once.
pub fn run() -> ExitCode {
    let socket = rustix::stdio::stdin();
    let cgroups = cgroup::own();
    while let Some(request) = Request::receive(socket) {
        match os::fork_sibling() {
            Ok(os::Forked::Original) => {}
            Ok(os::Forked::Copy) => {
                return match request.become_shim(socket) {
                    Ok(launch) => super::serve(launch, Some(cgroups)),
                    Err(_) => ExitCode::from(OWN_FAILURE),
                };
            }
            Err(_) => return ExitCode::from(OWN_FAILURE),
        }
    }
    ExitCode::SUCCESS
}
