//! The node agent, as the program drives it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use gpuyard_core::guard::Counted;
use gpuyard_core::inventory::{DeviceKey, DeviceLabel};
use gpuyard_core::metrics::usage::PodUse;
use gpuyard_core::units::Bytes;
use tokio::sync::watch;

use crate::api::{Cluster, Mode, Server};
use crate::classic::plugin::Plugin;
use crate::model::records::Uid;
use crate::node::{Sample, Settings, Shared, lock, report};
use crate::{Error, dra};

/// The agent works on a thread of its own, so that the API server never holds up sampling.
pub struct NodeAgent {
    shared: Arc<Shared>,
    /// `None` under DRA.
    plugin: Option<Arc<Plugin>>,
    samples: watch::Sender<Sample>,
    peaks: Mutex<BTreeMap<(Uid, DeviceLabel), Bytes>>,
}

/// What the agent adds to a sample.
pub struct Figures {
    pub pods: Vec<PodUse>,
    /// What the pods' guards have counted on each GPU.
    pub counted: BTreeMap<DeviceKey, Counted>,
}

impl NodeAgent {
    pub fn start(cluster: Cluster, settings: Settings) -> Result<Self, Error> {
        if !gpuyard_core::labels::legal::is_subdomain(&settings.node) {
            return Err(Error::Name { what: "node name", name: settings.node });
        }
        let runtime = crate::connection::runtime()?;
        let shared = Arc::new(Shared::new(runtime.block_on(Server::connect(cluster))?, settings));
        let (samples, received) = watch::channel(Sample::default());
        let plugin = (shared.settings.mode == Mode::Classic).then(|| Plugin::new(shared.clone()));
        let work = match plugin.clone() {
            Some(plugin) => plugin.run(received).boxed(),
            None => dra::run(shared.clone(), received).boxed(),
        };
        std::thread::Builder::new()
            .name("gpuyard-kube".to_owned())
            .spawn(move || runtime.block_on(work))
            .map_err(|error| Error::Client(error.to_string()))?;
        Ok(Self { shared, plugin, samples, peaks: Mutex::default() })
    }

    /// Call once a second.
    pub fn observe(&self, mut sample: Sample) -> Figures {
        let mut rows = match &self.plugin {
            Some(plugin) => plugin.pod_uses(&sample),
            None => dra::pod_uses(&self.shared, &sample),
        };
        let mut handover = self.shared.handover();
        let checked = handover.check(&sample.devices, sample.driver_version.as_deref());
        handover.follow_guards(&report::of(&sample));
        let mut peaks = lock(&self.peaks);
        let before = std::mem::take(&mut *peaks);
        for (uid, row) in &mut rows {
            let Some((uid, gpu)) = uid.as_ref().zip(sample.devices.iter().find(|gpu| gpu.label() == row.gpu))
            else {
                continue;
            };
            let count = handover.count_of(uid, &gpu.key());
            let key = (uid.clone(), row.gpu);
            row.turnover = count.map(|count| count.turnover);
            row.peak_bytes =
                row.memory_bytes.max(count.map(|count| count.peak)).max(before.get(&key).copied());
            peaks.extend(row.peak_bytes.map(|peak| (key, peak)));
        }
        sample.problem = sample.problem.or(checked.err());
        self.samples.send_replace(sample);
        Figures { pods: rows.into_iter().map(|(_, row)| row).collect(), counted: handover.counted.clone() }
    }

    pub fn set_labels(&self, labels: BTreeMap<String, String>) {
        self.shared.set_labels(labels);
    }

    /// `folder` has the proxy and its loader.
    pub fn set_guard(&self, folder: Option<PathBuf>) {
        self.shared.handover().set_guard(folder);
    }
}
