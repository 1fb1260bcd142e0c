//! The driver for dynamic resource allocation. The cluster's own scheduler allocates; this says what there is, and hands it over.

pub mod claim;
mod kubelet;
mod publisher;
pub mod slices;
pub mod steering;

use std::sync::Arc;

use gpuyard_core::metrics::usage::PodUse;
use tokio::sync::watch;

use crate::grpc::pod_resources::KubeletPod;
use crate::model::objects::ObjectName;
use crate::model::records::{Report, Uid};
use crate::node::kubelet::{Kubelet, foreign_owner, slots_of};
use crate::node::{Sample, Shared, report};

/// Also the name of the device class of whole GPUs and their shares.
pub const DRIVER: &str = "gpu.gpuyard.io";

/// It never returns.
pub async fn run(shared: Arc<Shared>, samples: watch::Receiver<Sample>) {
    let (sender, reports) = watch::channel(Report::default());
    let serving = kubelet::serve(shared.clone(), reports.clone());
    futures_util::future::join3(
        make_reports(&shared, samples, sender),
        serving,
        publisher::publish(shared.clone(), reports),
    )
    .await;
}

/// On a node that is being switched, a device plugin may still offer the GPUs, or have given some to pods that run.
async fn make_reports(shared: &Shared, mut samples: watch::Receiver<Sample>, reports: watch::Sender<Report>) {
    let kubelet = Kubelet(shared.settings.kubelet_dir.clone());
    let mut known = None;
    while samples.changed().await.is_ok() {
        let listed = kubelet.kubelet_pods().await;
        let silence = listed.as_ref().err().filter(|_| known.is_none()).cloned();
        known = listed.ok().or(known);
        let other_plugin = kubelet.other_plugin().await;
        let mut report = report::of(&samples.borrow_and_update());
        report.problem = other_plugin.or(silence).or(report.problem);
        if let Some(pods) = &known {
            for gpu in &mut report.gpus {
                let slots = slots_of(&gpu.device.key());
                let has_slot = |pod: &&KubeletPod| {
                    pod.containers
                        .iter()
                        .flat_map(|it| &it.devices)
                        .flat_map(|it| &it.ids)
                        .any(|id| id.starts_with(&slots))
                };
                gpu.lent_to = foreign_owner(&gpu.device, pods)
                    .map(|(pod, _)| pod)
                    .or(pods.iter().find(has_slot))
                    .map(KubeletPod::pod);
            }
            let is_listed = |name: &ObjectName| pods.iter().any(|pod| pod.pod() == *name);
            shared.handover().take_back(|grant| grant.claim.is_none() && !grant.pods.values().any(is_listed));
        }
        reports.send_replace(report);
    }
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
