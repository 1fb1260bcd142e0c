//! A client's end of a connection. Whoever opens the socket checks who is at the other end.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::units::Bytes;

use crate::envelope::{Envelope, Response};
use crate::library_path::LibraryPath;
use crate::lines::{self, Inbox};
use crate::protocol::{LARGEST_REQUEST, NEWEST_VERSION, Reply, Request};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Rejection),
    #[error("the daemon is of another version; `gpuyard daemon stop` replaces it, and leaves jobs running")]
    UnexpectedReply,
}

pub struct Connection {
    stream: UnixStream,
    inbox: Inbox,
    last_id: u64,
    /// The daemon's pid as this process numbers it; `None` across pid namespaces.
    pub pid: Option<u32>,
}

impl Connection {
    pub fn new(stream: UnixStream, pid: Option<u32>) -> Self {
        Self { stream, inbox: Inbox::default(), last_id: 0, pid }
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    /// Returns the request's id. A failure to write shows when reading, after any refusal that the daemon sent before it hung up.
    pub fn send(&mut self, request: &Request, again: bool) -> Result<u64, Error> {
        self.last_id += 1;
        let line = lines::encode(&Envelope {
            version: request.version(),
            newest: Some(NEWEST_VERSION),
            id: Some(self.last_id),
            again,
            library_path: Some(LibraryPath::own()),
            request,
        });
        let size = Bytes(line.len() as u64);
        if size > LARGEST_REQUEST {
            let message =
                format!("the commands and environment take {size}, and the limit is {LARGEST_REQUEST}");
            return Err(Rejection::new(ErrorCode::LimitReached, message).into());
        }
        _ = self.stream.write_all(&line);
        Ok(self.last_id)
    }

    /// Reads once. Returns whether the daemon is still there.
    pub fn fill(&mut self) -> bool {
        self.inbox.fill(&self.stream)
    }

    /// The next line that has been read in full, if there is one.
    pub fn next_response(&mut self) -> Result<Option<Response>, Error> {
        let Some(line) = self.inbox.next_line() else { return Ok(None) };
        Response::parse(&line).map(Some).map_err(|_| Error::UnexpectedReply)
    }

    /// The next reply, for a client that waits on one request at a time. A refusal is an error.
    pub fn next_reply(&mut self) -> Result<Option<Reply>, Error> {
        match self.next_response()?.map(|response| response.reply) {
            Some(Reply::Error(rejection)) => Err(rejection.into()),
            reply => Ok(reply),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;
    use crate::protocol::OLDEST_VERSION;

    #[test]
    fn a_reply_comes_back_under_its_requests_id() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let mut client = Connection::new(ours, None);
        let mut requests = BufReader::new(theirs.try_clone().unwrap()).lines();
        for expected in [1, 2] {
            assert_eq!(client.send(&Request::Overview, false).unwrap(), expected);
            let (responder, envelope) =
                Envelope::parse(requests.next().unwrap().unwrap().as_bytes()).unwrap();
            // The released daemon refuses any other number here.
            assert_eq!(envelope.version, OLDEST_VERSION);
            let rejection = Rejection::new(ErrorCode::Forbidden, "no");
            theirs.write_all(&responder.encode(&Reply::Left(1))).unwrap();
            theirs.write_all(&responder.encode(&Reply::Error(rejection.clone()))).unwrap();
            assert!(client.fill());
            assert_eq!(client.next_response().unwrap().unwrap().id, Some(expected));
            assert!(matches!(client.next_reply(), Err(Error::Refused(got)) if got == rejection));
        }
    }
}
