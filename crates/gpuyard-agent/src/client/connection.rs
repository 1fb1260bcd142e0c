//! One connection to a daemon that is known to be the right one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use gpuyard_api::library_path::LibraryPath;
use gpuyard_api::lines::{self, Inbox};
use gpuyard_api::protocol::{Envelope, LARGEST_REQUEST, Reply, Request};
use gpuyard_core::units::Bytes;
use gpuyard_probe::host;

use super::PATIENCE;
use crate::formats::home::Home;
use crate::sys::error::{Doing, Error, Result};
use crate::sys::os;

pub(crate) struct Connection {
    stream: UnixStream,
    inbox: Inbox,
    /// The daemon's pid as this process numbers it; `None` across pid namespaces.
    pub pid: Option<u32>,
}

impl Connection {
    /// `None` if no daemon listens.
    pub fn open(home: &Home) -> Result<Option<Self>> {
        let stream = match home.with_socket(|path| UnixStream::connect(path)) {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) =>
            {
                return Ok(None);
            }
            stream => stream.doing_to("connect to", &home.socket())?,
        };
        let peer = os::peer(&stream).doing("identify the daemon")?;
        if home.is_service && peer.uid != 0 {
            let (socket, owner) = (home.socket(), host::user_name(peer.uid));
            return Err(Error::Daemon(format!(
                "{} is served by {owner} and not by root, so nothing is sent to it; tell your admin",
                socket.display()
            )));
        }
        if !home.is_service && peer.uid != rustix::process::geteuid().as_raw() {
            let (folder, owner) = (home.root.display(), host::user_name(peer.uid));
            return Err(Error::Daemon(format!(
                "the daemon in {folder} is {owner}'s; set GPUYARD_HOME to a folder of your own"
            )));
        }
        stream.set_write_timeout(Some(PATIENCE)).doing("set up the connection")?;
        Ok(Some(Self { stream, inbox: Inbox::default(), pid: peer.pid }))
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    /// A failure to write shows when reading, after any refusal that the daemon sent before it hung up.
    pub fn send(&self, request: &Request, again: bool) -> Result<()> {
        let line = lines::encode(&Envelope {
            version: request.version(),
            again,
            library_path: Some(LibraryPath::own()),
            request,
        });
        if line.len() as u64 > LARGEST_REQUEST.0 {
            let size = Bytes(line.len() as u64);
            return Err(Error::Refused(format!(
                "the commands and environment take {size}, and the limit is {LARGEST_REQUEST}"
            )));
        }
        _ = io::Write::write_all(&mut &self.stream, &line);
        Ok(())
    }

    /// Reads once. Returns whether the daemon is still there.
    pub fn fill(&mut self) -> bool {
        self.inbox.fill(&self.stream)
    }

    pub fn next_reply(&mut self) -> Result<Option<Reply>> {
        match self.inbox.next_message().transpose().map_err(|_| unexpected())? {
            Some(Reply::Refused(reason)) => Err(Error::Refused(reason)),
            reply => Ok(reply),
        }
    }
}

pub(crate) fn unexpected() -> Error {
    Error::Daemon(
        "the daemon is of another version; `gpuyard daemon stop` replaces it, and leaves jobs running"
            .to_owned(),
    )
}
