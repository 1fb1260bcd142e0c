//! What a node agent does in either mode: it reports the GPUs, hands them to containers, and labels the node.

mod cdi;
pub(crate) mod grants;
pub(crate) mod handover;
pub(crate) mod kubelet;
pub(crate) mod report;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpuyard_core::inventory::Device;
use gpuyard_core::metrics::usage::Consumer;

pub use self::cdi::Cdi;
use self::handover::Handover;
use crate::Error;
use crate::api::{Mode, Server};
use crate::retry::Backoff;

/// How often the agent looks for something to publish.
pub(crate) const PUBLISH_EVERY: Duration = Duration::from_millis(500);

#[derive(Debug, Clone)]
pub struct Settings {
    pub mode: Mode,
    pub node: String,
    pub kubelet_dir: PathBuf,
    /// How many slots each GPU is offered as.
    pub shares: u32,
    pub cdi: Cdi,
    /// The least time between two reports that differ only in use.
    pub report_every: Duration,
    pub evicts_overuse: bool,
}

/// Where the agent keeps files. Container runtimes read some, so the host must have each at the same path.
#[derive(Debug, Clone)]
pub struct Folders {
    /// Where CDI specs are looked for. Ours go in the last, which counts most.
    pub specs: [PathBuf; 2],
    /// It outlasts a reboot, and its files can be executed.
    pub state: PathBuf,
    /// It is in memory.
    pub ledgers: PathBuf,
}

impl Default for Folders {
    fn default() -> Self {
        Self {
            specs: ["/etc/cdi".into(), "/var/run/cdi".into()],
            state: "/var/lib/gpuyard-kube".into(),
            ledgers: "/var/run/gpuyard-kube".into(),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Sample {
    pub devices: Vec<Device>,
    /// What is wrong with the driver.
    pub problem: Option<String>,
    pub driver_version: Option<String>,
    pub consumers: Vec<Consumer>,
}

/// What the parts of an agent share.
pub(crate) struct Shared {
    pub server: Server,
    pub settings: Settings,
    handover: Mutex<Handover>,
    labels: Mutex<Option<Labels>>,
}

pub(crate) type Labels = BTreeMap<String, String>;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    pub fn new(server: Server, settings: Settings) -> Self {
        let cdi = if settings.mode == Mode::Dra && settings.cdi == Cdi::IfFound {
            Cdi::Required
        } else {
            settings.cdi.clone()
        };
        let handover = Mutex::new(Handover::new(cdi, Folders::default()));
        Self { server, settings, handover, labels: Mutex::default() }
    }

    pub fn handover(&self) -> MutexGuard<'_, Handover> {
        lock(&self.handover)
    }

    pub fn set_labels(&self, labels: Labels) {
        *lock(&self.labels) = Some(labels);
    }

    pub async fn publish_labels(&self, node_uid: &str, published: &mut Option<Labels>) -> Result<(), Error> {
        let labels = lock(&self.labels).clone();
        if labels != *published {
            self.server.label_node(&self.settings.node, node_uid, &labels).await?;
            *published = labels;
        }
        Ok(())
    }

    /// How long to wait after a request has failed.
    pub fn pause_after(&self, error: &Error, backoff: &mut Backoff) -> Duration {
        backoff.failed(error, Instant::now()).unwrap_or(self.settings.report_every)
    }
}

/// One that lasts is logged once.
#[derive(Default)]
pub(crate) struct Complaint(Option<String>);

impl Complaint {
    pub fn set(&mut self, now: Option<String>) {
        if let Some(complaint) = now.as_ref().filter(|_| now != self.0) {
            tracing::warn!("{complaint}");
        }
        self.0 = now;
    }
}
