//! Waiting for whichever event comes first.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use gpuyard_core::job::JobId;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::sys::error::{Doing, Result};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    // In the order of handling: a job's end comes before the requests that could ask about it.
    Shim(JobId),
    Driver,
    Signals,
    Claims,
    Listener,
    Connection(u64),
    Notifier(u64),
    Packer(JobId),
}

impl Source {
    fn encode(self) -> EventData {
        EventData::new_u64(match self {
            Self::Shim(job) => job.0 << 3,
            Self::Driver => 1,
            Self::Signals => 2,
            Self::Listener => 3,
            Self::Connection(id) => id << 3 | 4,
            Self::Notifier(id) => id << 3 | 5,
            Self::Claims => 6,
            Self::Packer(job) => job.0 << 3 | 7,
        })
    }

    fn decode(data: u64) -> Self {
        match data & 7 {
            0 => Self::Shim(JobId(data >> 3)),
            1 => Self::Driver,
            2 => Self::Signals,
            3 => Self::Listener,
            4 => Self::Connection(data >> 3),
            5 => Self::Notifier(data >> 3),
            6 => Self::Claims,
            _ => Self::Packer(JobId(data >> 3)),
        }
    }
}

/// A file leaves the set when it is closed.
pub struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> Result<Self> {
        epoll::create(CreateFlags::CLOEXEC).map(Self).doing("create an epoll set")
    }

    /// Reports `file` while it can be read, and when its other end has closed.
    pub fn watch(&self, file: impl AsFd, source: Source) -> Result<()> {
        epoll::add(&self.0, file, source.encode(), EventFlags::IN).doing("watch a file")
    }

    pub fn set_interest(&self, file: impl AsFd, source: Source, interest: EventFlags) {
        _ = epoll::modify(&self.0, file, source.encode(), interest);
    }

    pub fn wait(&self, until: Instant) -> Vec<Source> {
        let mut events = Vec::with_capacity(256);
        let timeout = Timespec::try_from(until.saturating_duration_since(Instant::now())).ok();
        _ = epoll::wait(&self.0, spare_capacity(&mut events), timeout.as_ref());
        let mut sources: Vec<_> = events.iter().map(|event| Source::decode(event.data.u64())).collect();
        sources.sort();
        sources
    }
}
