//! Clients' sockets, and what each is waiting for.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use gpuyard_api::envelope::Responder;
use gpuyard_api::lines::{self, Inbox};
use gpuyard_api::protocol::{Reply, Submission};
use gpuyard_core::identity::Identity;
use gpuyard_core::job::JobId;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_core::visibility::Viewpoint;
use rustix::event::epoll::EventFlags;

use super::moves::Petition;
use super::poller::{Poller, Source};
use super::users::Users;
use super::waits::Wait;
use crate::sys::os;

/// So that a flood of them leaves time for all else.
const MOST_ACCEPTED_AT_ONCE: usize = 64;
/// What all of one user's connections may have in the service's buffers, and below which one isn't counted.
pub const MOST_BUFFERED: Bytes = Bytes::mib(64);
const UNCOUNTED: usize = 64 << 10;
/// A client that leaves this much unread gets no more.
const LARGEST_BACKLOG: usize = 32 << 20;

pub const BUSY: &str = "the daemon has as many clients as it can hold, so this one waits; `gpuyard submit` doesn't stay connected";

pub enum Pending {
    /// To be admitted, once the driver has answered or `until` has passed.
    Submission {
        submission: Box<Submission>,
        asked: Instant,
        until: Instant,
    },
    /// To be acknowledged after the commit.
    Commit(JobId),
    List {
        all: bool,
        after: JobId,
        group: Option<String>,
    },
    Members {
        group: String,
        all: bool,
    },
    /// Those that were changed.
    Amended(Vec<JobId>),
    Show(JobId),
    Overview,
    Usage {
        since: Millis,
        until: Millis,
    },
    Audit {
        since: Millis,
        after: u64,
    },
    TopSnapshot,
    RunningJobs,
    Status,
    Ends(Wait),
    Gpus {
        viewpoint: Viewpoint,
        asked: Instant,
        until: Instant,
    },
    Follow(Follower),
    Petition(Petition),
}

/// A `run` client's interest in its job.
pub struct Follower {
    pub job: JobId,
    /// It isn't busy with an attempt.
    pub ready: bool,
    pub told: Option<(Option<usize>, String)>,
    pub warnings_told: usize,
    /// The ticket of the last move that it knows of.
    pub move_told: Option<u64>,
}

pub struct Connection {
    stream: UnixStream,
    /// `None` outside the service, where it can only be the daemon's own user.
    pub caller: Option<Identity>,
    pub pid: Option<u32>,
    pub inbox: Inbox,
    /// That of its last request.
    pub responder: Responder,
    unsent: Vec<u8>,
    awaits_room: bool,
    last_notice: Option<String>,
    pub pending: Option<Pending>,
    /// The foreground job that ends with this connection.
    pub owns: Option<JobId>,
    /// What the audit trail is to say of its request, once that has been granted or refused.
    pub undecided: Option<(&'static str, String)>,
}

#[derive(Default)]
pub struct Connections {
    pub open: BTreeMap<u64, Connection>,
    last_id: u64,
    /// Those that aren't listened to for now, and until when.
    resting: BTreeMap<u64, Instant>,
}

impl Connections {
    /// `users` are the service's.
    pub fn accept(&mut self, listener: &UnixListener, poller: &Poller, most: usize, users: Option<&Users>) {
        for _ in 0..MOST_ACCEPTED_AT_ONCE {
            let stream = match listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // Out of descriptors. The listener stays readable, so without a pause this would spin.
                Err(_) => return std::thread::sleep(Duration::from_millis(10)),
            };
            self.last_id += 1;
            let set_up = || {
                stream.set_nonblocking(true).is_ok()
                    && poller.watch(&stream, Source::Connection(self.last_id)).is_ok()
            };
            match self.identify(&stream, users) {
                Err(reason) => _ = lines::send(&stream, &Reply::Refused(reason)),
                // Root must be able to put things right.
                Ok((caller, _))
                    if self.open.len() >= most && caller.as_ref().is_none_or(|caller| caller.uid != 0) =>
                {
                    _ = lines::send(&stream, &Reply::Busy(BUSY.to_owned()));
                }
                Ok((caller, pid)) if set_up() => {
                    let (inbox, unsent) = Default::default();
                    let connection = Connection {
                        stream,
                        caller,
                        pid,
                        inbox,
                        unsent,
                        responder: Responder::default(),
                        awaits_room: false,
                        last_notice: None,
                        pending: None,
                        undecided: None,
                        owns: None,
                    };
                    self.open.insert(self.last_id, connection);
                }
                Ok(_) => {}
            }
        }
    }

    /// Who a client is comes from the kernel, and never from anything that it sends.
    fn identify(
        &self,
        stream: &UnixStream,
        users: Option<&Users>,
    ) -> Result<(Option<Identity>, Option<u32>), String> {
        let unknown = |error| format!("the daemon can't tell who you are: {error}");
        let os::Peer { uid, gid, pid } = os::peer(stream).map_err(unknown)?;
        let advice = "use `gpuyard submit`, which doesn't stay connected";
        let caller = match users {
            None if uid != rustix::process::geteuid().as_raw() => {
                return Err("this daemon serves only the user who started it".to_owned());
            }
            None => None,
            Some(users) => {
                Some((users, Identity { uid, gid, groups: os::peer_groups(stream).map_err(unknown)? }))
            }
        };
        match caller.as_ref().map(|(users, caller)| users.allowed(caller.uid).connections) {
            // Root must be able to put things right.
            Some(_) if uid == 0 => {}
            Some(most) if self.of_user(uid).count() >= most => {
                return Err(format!(
                    "you have {most} commands connected to the service already (max_connections); {advice}"
                ));
            }
            _ => {}
        }
        Ok((caller.map(|(_, caller)| caller), pid))
    }

    fn of_user(&self, uid: u32) -> impl Iterator<Item = &Connection> {
        self.open
            .values()
            .filter(move |connection| connection.caller.as_ref().is_some_and(|caller| caller.uid == uid))
    }

    /// For one that has been taken out to be served.
    pub fn buffers_too_much(&self, connection: &Connection) -> bool {
        let buffered = |connection: &Connection| connection.inbox.len() + connection.unsent.len();
        let caller = connection.caller.as_ref().filter(|_| buffered(connection) > UNCOUNTED);
        caller.is_some_and(|caller| {
            self.of_user(caller.uid).chain([connection]).map(buffered).sum::<usize>() as u64 > MOST_BUFFERED.0
        })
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
            self.open.get(&id).into_iter().for_each(|connection| connection.listen(id, poller));
        }
    }

    pub fn awaited_jobs(&self) -> impl Iterator<Item = JobId> {
        self.open
            .values()
            .flat_map(|connection| match &connection.pending {
                Some(Pending::Ends(wait)) => wait.jobs.as_slice(),
                _ => &[],
            })
            .copied()
    }

    pub fn has_petitions(&self) -> bool {
        self.open.values().any(|connection| matches!(connection.pending, Some(Pending::Petition(_))))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let deadline = |connection: &Connection| match connection.pending {
            Some(Pending::Submission { until, .. } | Pending::Gpus { until, .. }) => Some(until),
            _ => None,
        };
        self.open.values().filter_map(deadline).chain(self.resting.values().copied()).min()
    }

    pub fn flush(&mut self, poller: &Poller) {
        for (id, connection) in self.open.iter_mut().filter(|(_, connection)| !connection.unsent.is_empty()) {
            match connection.stream.write(&connection.unsent) {
                Ok(sent) => drop(connection.unsent.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => connection.unsent.clear(),
            }
            let awaits_room = !connection.unsent.is_empty();
            if std::mem::replace(&mut connection.awaits_room, awaits_room) != awaits_room {
                connection.listen(*id, poller);
            }
        }
    }
}

impl Connection {
    fn listen(&self, id: u64, poller: &Poller) {
        let interest = if self.awaits_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        poller.set_interest(&self.stream, Source::Connection(id), interest);
    }

    /// Returns whether the client is still there.
    pub fn read(&mut self) -> bool {
        self.inbox.fill(&self.stream)
    }

    pub fn has_hung_up(&self) -> bool {
        rustix::net::recv(&self.stream, &mut [0; 1], rustix::net::RecvFlags::PEEK)
            .is_ok_and(|(_, length)| length == 0)
    }

    /// Queues a reply, which leaves after the turn's commit.
    pub fn send(&mut self, reply: &Reply) {
        if self.unsent.len() < LARGEST_BACKLOG {
            self.unsent.extend(self.responder.encode(reply));
        }
    }

    /// For a notice that is due at every turn.
    pub fn tell_once(&mut self, notice: String) {
        if self.last_notice.as_ref() != Some(&notice) {
            self.send(&Reply::Notice(notice.clone()));
            self.last_notice = Some(notice);
        }
    }

    pub fn close_with(self, reason: String) {
        _ = lines::send(&self.stream, &Reply::Refused(reason));
    }
}
