//! Clients' sockets, and what each is waiting for.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use gpuyard_core::job::JobId;
use gpuyard_core::visibility::Viewpoint;
use rustix::event::epoll::EventFlags;

use super::moves::Petition;
use super::poller::{Poller, Source};
use crate::lines::{self, Inbox};
use crate::os;
use crate::protocol::{Reply, Submission};

const MOST_CONNECTIONS: usize = 4096;
/// A client that leaves this much unread gets no more.
const LARGEST_BACKLOG: usize = 32 << 20;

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
    Look,
    Roster,
    Status,
    /// The first `open` of the jobs may not have ended yet.
    Ends {
        jobs: Vec<JobId>,
        open: usize,
        /// How many the client knows to be left, if it wants to.
        told: Option<usize>,
    },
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
    pub inbox: Inbox,
    unsent: Vec<u8>,
    awaits_room: bool,
    last_notice: Option<String>,
    pub pending: Option<Pending>,
    /// The foreground job that ends with this connection.
    pub owns: Option<JobId>,
}

#[derive(Default)]
pub struct Connections {
    pub open: BTreeMap<u64, Connection>,
    last_id: u64,
}

impl Connections {
    pub fn accept(&mut self, listener: &UnixListener, poller: &Poller) {
        loop {
            let stream = match listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // Out of descriptors. The listener stays readable, so without a pause this would spin.
                Err(_) => return std::thread::sleep(Duration::from_millis(10)),
            };
            let refuse = |reason: String| _ = lines::send(&stream, &Reply::Refused(reason));
            self.last_id += 1;
            if !os::peer(&stream).is_ok_and(|peer| peer.uid == rustix::process::geteuid().as_raw()) {
                refuse("this daemon serves only the user who started it".to_owned());
            } else if self.open.len() >= MOST_CONNECTIONS {
                refuse(format!(
                    "the daemon has {MOST_CONNECTIONS} clients already; use `gpuyard submit`, which doesn't stay connected"
                ));
            } else if stream.set_nonblocking(true).is_ok()
                && poller.watch(&stream, Source::Connection(self.last_id)).is_ok()
            {
                let inbox = Inbox::default();
                self.open.insert(
                    self.last_id,
                    Connection {
                        stream,
                        inbox,
                        unsent: Vec::new(),
                        awaits_room: false,
                        last_notice: None,
                        pending: None,
                        owns: None,
                    },
                );
            }
        }
    }

    pub fn awaited_jobs(&self) -> impl Iterator<Item = JobId> {
        self.open
            .values()
            .flat_map(|connection| match &connection.pending {
                Some(Pending::Ends { jobs, .. }) => jobs.as_slice(),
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
        self.open.values().filter_map(deadline).min()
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
                let interest = if awaits_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
                poller.set_interest(&connection.stream, Source::Connection(*id), interest);
            }
        }
    }
}

impl Connection {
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
            self.unsent.extend(lines::encode(reply));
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
