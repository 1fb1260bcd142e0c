//! Clients' sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use gpuyard_api::envelope::Responder;
use gpuyard_api::lines::Inbox;
use gpuyard_api::protocol::{LARGEST_REQUEST, Reply};
use gpuyard_core::identity::Identity;
use gpuyard_core::job::JobId;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::units::Bytes;
use rustix::event::epoll::EventFlags;

use crate::daemon::poller::{Poller, Source};
use crate::daemon::shared::Shared;
use crate::sys::os;

/// So that a flood of them leaves time for all else.
const MOST_ACCEPTED_AT_ONCE: usize = 64;
/// What all of one user's connections may have in the service's buffers, and below which one isn't counted.
const MOST_BUFFERED: Bytes = Bytes::mib(64);
const UNCOUNTED: usize = 64 << 10;
/// A client that leaves this much unread is cut off, so that it doesn't miss a reply without knowing.
const LARGEST_BACKLOG: usize = 32 << 20;

pub fn busy() -> Rejection {
    let message = "the daemon has as many clients as it can hold, so this one waits; `gpuyard submit` doesn't stay connected";
    Rejection::new(ErrorCode::Busy, message)
}

fn too_much_buffered() -> Rejection {
    let message = format!("your requests and their unread answers are limited to {MOST_BUFFERED} together");
    Rejection::new(ErrorCode::LimitReached, message)
}

pub struct Connection {
    id: u64,
    stream: UnixStream,
    /// `None` outside the service, where it can only be the daemon's own user.
    pub caller: Option<Identity>,
    pub pid: Option<u32>,
    pub inbox: Inbox,
    unsent: Vec<u8>,
    awaits_room: bool,
    /// The foreground jobs that end with this connection.
    pub foreground_jobs: BTreeSet<JobId>,
}

/// Whom one request's replies go to.
pub struct Client<'a> {
    pub connection: &'a mut Connection,
    pub responder: Responder,
}

#[derive(Default)]
pub struct Connections {
    open: BTreeMap<u64, Connection>,
    last_id: u64,
    /// Those that aren't listened to for now, and until when.
    resting: BTreeMap<u64, Instant>,
}

/// For a client whose request has not been read, and which is hung up on.
fn turn_away(mut stream: &UnixStream, rejection: Rejection) {
    _ = stream.write_all(&Responder::default().encode(&Reply::Error(rejection)));
}

impl Connections {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn get(&self, id: u64) -> Option<&Connection> {
        self.open.get(&id)
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut Connection> {
        self.open.get_mut(&id)
    }

    pub fn accept(&mut self, shared: Shared, listener: &UnixListener, most: usize) {
        for _ in 0..MOST_ACCEPTED_AT_ONCE {
            let stream = match listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // Out of descriptors. The listener stays readable, so without a pause this would spin.
                Err(_) => return std::thread::sleep(Duration::from_millis(10)),
            };
            let (caller, pid) = match self.identify(shared, &stream, most) {
                Ok(peer) => peer,
                Err(rejection) => {
                    turn_away(&stream, rejection);
                    continue;
                }
            };
            self.last_id += 1;
            let id = self.last_id;
            if stream.set_nonblocking(true).is_ok()
                && shared.poller.watch(&stream, Source::Connection(id)).is_ok()
            {
                let connection = Connection {
                    id,
                    stream,
                    caller,
                    pid,
                    inbox: Inbox::default(),
                    unsent: Vec::new(),
                    awaits_room: false,
                    foreground_jobs: BTreeSet::new(),
                };
                self.open.insert(id, connection);
            }
        }
    }

    /// Who a client is comes from the kernel, and never from anything that it sends.
    fn identify(
        &self,
        shared: Shared,
        stream: &UnixStream,
        most: usize,
    ) -> Result<(Option<Identity>, Option<u32>), Rejection> {
        let unknown = |error| {
            Rejection::new(ErrorCode::Forbidden, format!("the daemon can't tell who you are: {error}"))
        };
        let os::Peer { uid, gid, pid } = os::peer(stream).map_err(unknown)?;
        let caller = if shared.home().is_service {
            Some(Identity { uid, gid, groups: os::peer_groups(stream).map_err(unknown)? })
        } else if uid == rustix::process::geteuid().as_raw() {
            None
        } else {
            return Err(Rejection::new(
                ErrorCode::Forbidden,
                "this daemon serves only the user who started it",
            ));
        };
        // Root must be able to put things right.
        if caller.is_some() && uid == 0 {
            return Ok((caller, pid));
        }
        let their_most = shared.team().limits(uid).connections;
        if caller.is_some() && self.of_user(uid).count() >= their_most {
            let message = format!(
                "you have {their_most} commands connected to the service already (max_connections); use `gpuyard submit`, which doesn't stay connected"
            );
            return Err(Rejection::new(ErrorCode::LimitReached, message));
        }
        if self.open.len() >= most { Err(busy()) } else { Ok((caller, pid)) }
    }

    fn of_user(&self, uid: u32) -> impl Iterator<Item = &Connection> {
        self.open
            .values()
            .filter(move |connection| connection.caller.as_ref().is_some_and(|caller| caller.uid == uid))
    }

    pub fn backlogs(&self) -> Backlogs {
        let mut backlogs = BTreeMap::new();
        for connection in self.open.values().filter(|connection| !connection.unsent.is_empty()) {
            if let Some(caller) = &connection.caller {
                *backlogs.entry(caller.uid).or_default() += connection.unsent.len();
            }
        }
        Backlogs(backlogs)
    }

    /// Why a connection has to be closed for what it has sent, or has left unread.
    pub fn excess_of(&self, id: u64) -> Option<Rejection> {
        let connection = self.open.get(&id)?;
        let buffered = |connection: &Connection| connection.inbox.len() + connection.unsent.len();
        let caller = connection.caller.as_ref().filter(|_| buffered(connection) > UNCOUNTED);
        if let Some(caller) = caller
            && self.of_user(caller.uid).map(buffered).sum::<usize>() as u64 > MOST_BUFFERED.0
        {
            return Some(too_much_buffered());
        }
        let is_too_large = connection.inbox.len() as u64 > LARGEST_REQUEST.0;
        is_too_large.then(|| {
            Rejection::new(ErrorCode::LimitReached, format!("a request is limited to {LARGEST_REQUEST}"))
        })
    }

    /// Returns its foreground jobs.
    pub fn close(&mut self, id: u64, reason: Option<Rejection>) -> BTreeSet<JobId> {
        let Some(connection) = self.open.remove(&id) else { return BTreeSet::new() };
        if let Some(reason) = reason {
            turn_away(&connection.stream, reason);
        }
        connection.foreground_jobs
    }

    pub fn rest(&mut self, id: u64, until: Instant, poller: &Poller) {
        if let Some(connection) = self.open.get(&id) {
            // A hang-up is reported whatever the interest, and so must be only once.
            poller.set_interest(&connection.stream, Source::Connection(id), EventFlags::ONESHOT);
            self.resting.insert(id, until);
        }
    }

    pub fn wake_rested(&mut self, poller: &Poller) {
        for (id, _) in self.resting.extract_if(.., |_, until| *until <= Instant::now()) {
            if let Some(connection) = self.open.get(&id) {
                connection.listen(poller);
            }
        }
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.resting.values().copied().min()
    }

    pub fn flush(&mut self, poller: &Poller) {
        for connection in self.open.values_mut() {
            connection.flush(poller);
        }
    }
}

impl Connection {
    fn listen(&self, poller: &Poller) {
        let interest = if self.awaits_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        poller.set_interest(&self.stream, Source::Connection(self.id), interest);
    }

    /// Returns whether the client is still there.
    pub fn read(&mut self) -> bool {
        self.inbox.fill(&self.stream)
    }

    pub fn has_hung_up(&self) -> bool {
        rustix::net::recv(&self.stream, &mut [0; 1], rustix::net::RecvFlags::PEEK)
            .is_ok_and(|(_, length)| length == 0)
    }

    pub fn flush(&mut self, poller: &Poller) {
        if self.unsent.is_empty() {
            return;
        }
        match self.stream.write(&self.unsent) {
            Ok(sent) => drop(self.unsent.drain(..sent)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.unsent.clear(),
        }
        let has_more = !self.unsent.is_empty();
        if self.awaits_room != has_more {
            self.awaits_room = has_more;
            self.listen(poller);
        }
    }
}

/// How many bytes each of the service's users has left unread, kept up to date while many replies are sent.
pub struct Backlogs(BTreeMap<u32, usize>);

impl Backlogs {
    /// Sends a refusal in the reply's place if its user has left too much unread, and then returns false.
    pub fn send(&mut self, client: &mut Client, reply: &Reply) -> bool {
        let Some(uid) = client.uid() else {
            client.send(reply);
            return true;
        };
        let backlog = self.0.entry(uid).or_default();
        if *backlog as u64 > MOST_BUFFERED.0 {
            client.send(&Reply::Error(too_much_buffered()));
            return false;
        }
        let before = client.connection.unsent.len();
        client.send(reply);
        *backlog += client.connection.unsent.len() - before;
        true
    }
}

impl Client<'_> {
    pub fn caller(&self) -> Option<&Identity> {
        self.connection.caller.as_ref()
    }

    pub fn uid(&self) -> Option<u32> {
        self.caller().map(|caller| caller.uid)
    }

    /// Queues a reply, which leaves after the turn's commit.
    pub fn send(&mut self, reply: &Reply) {
        if self.connection.unsent.len() < LARGEST_BACKLOG {
            self.connection.unsent.extend(self.responder.encode(reply));
        } else {
            _ = self.connection.stream.shutdown(Shutdown::Both);
        }
    }

    pub fn tell(&mut self, notice: String) {
        self.send(&Reply::Notice(notice));
    }
}
