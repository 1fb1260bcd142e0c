//! The driver for dynamic resource allocation. The cluster's own scheduler allocates; this says what there is, and hands it over.

pub mod claim;
mod kubelet;
mod publisher;
pub mod slices;
pub mod steering;

use std::sync::Arc;

use gpuyard_core::metrics::usage::PodUse;
use tokio::sync::watch;

use crate::model::records::Uid;
use crate::node::{Sample, Shared, report};

/// Also the name of the device class of whole GPUs and their shares.
pub const DRIVER: &str = "gpu.gpuyard.io";

/// It never returns.
pub async fn run(shared: Arc<Shared>, samples: watch::Receiver<Sample>) {
    futures_util::future::join(
        kubelet::serve(shared.clone(), samples.clone()),
        publisher::publish(shared, samples),
    )
    .await;
}

/// One row for each pod and GPU. Pods that share a claim each have its booking.
pub fn pod_uses(shared: &Shared, sample: &Sample) -> Vec<(Option<Uid>, PodUse)> {
    let handover = shared.handover();
    let mut rows = Vec::new();
    for gpu in &sample.devices {
        let mut booked = std::collections::BTreeMap::new();
        for (_, grant) in handover.grants().filter(|(_, grant)| grant.books()) {
            let Some(portion) = grant.portion_of(&gpu.key()) else { continue };
            let bytes = portion.memory.or(gpu.memory.map(|memory| memory.capacity()));
            for pod in &grant.pods {
                let sum = booked.entry(pod).or_insert(Some(Default::default()));
                *sum = bytes.zip(*sum).map(|(bytes, sum)| bytes + sum);
            }
        }
        for ((uid, name), bytes) in booked {
            rows.push((Some(uid.clone()), report::pod_use(sample, gpu, Some(uid), name.clone(), bytes)));
        }
    }
    rows
}
