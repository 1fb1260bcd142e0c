//! Which of a job's processes hold GPU memory. The shim asks the driver itself, since there may be no daemon.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gpuyard_api::library_path::LibraryPath;
use gpuyard_api::order::Order;
use gpuyard_core::inventory::Inventory;
use gpuyard_core::job::MoveMethod;
use gpuyard_probe::{Depth, inspect};

use crate::helpers::driver::Reader;

const ASK_EVERY: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(8);

pub struct GpuUsers {
    library_path: Option<LibraryPath>,
    reader: Option<Reader>,
    /// Every reader that it has started. They are the shim's children, and no part of the job.
    pub readers: BTreeSet<u32>,
    /// When the open question was asked.
    asked: Option<Instant>,
    answered: Option<Instant>,
    /// `None` if the driver can't say.
    listed: Option<BTreeSet<u32>>,
    /// A live move or a suspension takes a process's memory off the GPU, and the driver then doesn't list it.
    may_be_suspended: bool,
}

impl GpuUsers {
    pub fn new(order: &Order) -> Self {
        Self {
            library_path: order.library_path.clone(),
            may_be_suspended: order.means == MoveMethod::Live,
            reader: None,
            readers: BTreeSet::new(),
            asked: None,
            answered: None,
            listed: None,
        }
    }

    /// Takes the driver's answer, and asks again when that is due. It never waits.
    pub fn refresh(&mut self) {
        if let (Some(asked), Some(reader)) = (self.asked, &mut self.reader) {
            match reader.receive::<Inventory>() {
                Some(Ok(inventory)) => self.conclude(local_pids(&inventory)),
                None if asked.elapsed() < DEADLINE => {}
                Some(Err(_)) | None => {
                    self.conclude(None);
                    self.dismiss();
                }
            }
        }
        // A driver that can't say is worth a new process less often.
        let pause = if self.listed.is_some() { ASK_EVERY } else { DEADLINE };
        if self.asked.is_none() && self.answered.is_none_or(|then| then.elapsed() >= pause) {
            self.ask();
        }
    }

    fn ask(&mut self) {
        match self.reader.take().map_or_else(|| Reader::start(self.library_path.as_ref()), Ok) {
            Ok(mut reader) => {
                reader.ask(Depth::Room);
                self.readers.insert(reader.pid());
                self.reader = Some(reader);
                self.asked = Some(Instant::now());
            }
            Err(_) => self.conclude(None),
        }
    }

    fn conclude(&mut self, listed: Option<BTreeSet<u32>>) {
        self.listed = listed;
        self.asked = None;
        self.answered = Some(Instant::now());
    }

    /// Lets go of the driver until the next [`GpuUsers::refresh`].
    pub fn dismiss(&mut self) {
        self.asked = None;
        self.listed = None;
        if let Some(reader) = self.reader.take() {
            // The shim collects every child.
            drop(reader.abandon());
        }
    }

    /// Where the driver can't say, a process that has loaded its library is taken to.
    pub fn includes(&self, pid: u32) -> bool {
        match &self.listed {
            Some(pids) if !self.may_be_suspended => pids.contains(&pid),
            _ => inspect::has_gpu_library(pid),
        }
    }
}

/// `None` unless the reading has every process, and by our pids.
fn local_pids(inventory: &Inventory) -> Option<BTreeSet<u32>> {
    let mut pids = BTreeSet::new();
    for device in &inventory.devices {
        for process in device.processes.as_ref().filter(|_| !device.stale)? {
            if process.local.is_none() && !inventory.host_pids {
                return None;
            }
            pids.insert(process.pid);
        }
    }
    (!inventory.devices.is_empty()).then_some(pids)
}
