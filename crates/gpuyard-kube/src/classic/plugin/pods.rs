//! Which pod has which GPU, by the ledger and by the kubelet's own list.

use gpuyard_core::metrics::usage::PodUse;

use crate::grpc::pod_resources::KubeletPod;
use crate::model::records::{Ledger, Uid};
use crate::node::Sample;
use crate::node::kubelet::{foreign_owner, is_slot};
use crate::node::report::pod_use;

/// Those that the kubelet has, each with its uid if it is one of ours.
pub fn uses(sample: &Sample, kubelet_pods: &[KubeletPod], ledger: &Ledger) -> Vec<(Option<Uid>, PodUse)> {
    let mut rows = Vec::new();
    for gpu in &sample.devices {
        for (uid, booking) in ledger
            .bookings
            .iter()
            .filter(|(_, booking)| !booking.is_hold && booking.gpus.contains(&gpu.key()))
        {
            let Some(kubelet_pod) = kubelet_pods.iter().find(|kubelet_pod| kubelet_pod.pod() == booking.pod)
            else {
                continue;
            };
            let mut containers = kubelet_pod
                .containers
                .iter()
                .filter(|container| container.devices.iter().flat_map(|it| &it.ids).any(|id| is_slot(id)));
            let container =
                containers.next().filter(|_| containers.next().is_none()).map(|only| only.name.clone());
            let booked = booking.memory.or(gpu.memory.map(|memory| memory.capacity()));
            rows.push((
                Some(uid.clone()),
                PodUse { container, ..pod_use(sample, gpu, Some(uid), booking.pod.clone(), booked) },
            ));
        }
        if let Some((kubelet_pod, container)) = foreign_owner(gpu, kubelet_pods) {
            rows.push((
                None,
                PodUse {
                    container: Some(container.clone()),
                    ..pod_use(sample, gpu, None, kubelet_pod.pod(), None)
                },
            ));
        }
    }
    rows
}
