//! Connecting to a daemon, and making sure that it is the right one.

use std::io;
use std::os::unix::net::UnixStream;

use gpuyard_api::connection::{self, Connection};
use gpuyard_probe::host;

use super::PATIENCE;
use crate::formats::home::Home;
use crate::sys::error::{Doing, Error, Result};
use crate::sys::os;

/// `None` if no daemon listens.
pub(super) fn open(home: &Home) -> Result<Option<Connection>> {
    let stream = match home.with_socket(|path| UnixStream::connect(path)) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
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
    Ok(Some(Connection::new(stream, peer.pid)))
}

pub(crate) fn unexpected() -> Error {
    connection::Error::UnexpectedReply.into()
}
