//! Finding out which container the kubelet wants GPUs for, which it doesn't say.
//!
//! The lock lets only one pod that our scheduler has bound be on its way. But a pod that went around the scheduler can come at any
//! moment, so the kubelet is asked too: it admits pods one at a time, and lists the one that it is admitting.

use std::time::Duration;

use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::units::Millis;

use super::{Plugin, State};
use crate::classic::booking::OpenLedger;
use crate::grpc::pod_resources::KubeletPod;
use crate::model::ask::Ask;
use crate::model::objects::Pod;
use crate::model::records::{Booking, Gpu};
use crate::node::grants::{Grant, Portion};
use crate::node::kubelet::slots_of;
use crate::retry::{Failure, persist};

/// The kubelet admits no other pod meanwhile, and fails this one if there is no answer.
const PATIENCE: Duration = Duration::from_secs(15);
/// Of a pod that was refused, so that it isn't taken for the next.
const REFUSED: usize = usize::MAX;

/// How many of a pod's containers the kubelet has GPUs for.
fn served_by_kubelet(kubelet_pod: &KubeletPod, ask: &Ask) -> usize {
    let has_gpus = |name: &String| {
        kubelet_pod
            .containers
            .iter()
            .any(|it| it.name == *name && it.devices.iter().any(|devices| devices.resource == ask.resource))
    };
    ask.containers.iter().rposition(|(name, _)| has_gpus(name)).map_or(0, |last| last + 1)
}

/// What a pod has been given, by all that is known apart from the Lease.
///
/// Its slots alone can mislead. The kubelet hands an init container's on to the next container at random, takes another GPU's
/// when one has none left, and doesn't list those of an init container at all.
fn recover_booking(state: &State, pod: &Pod, resource: &str) -> Option<Booking> {
    let ask = Ask::of(pod, resource).ok()??;
    let kubelet_pod = state.kubelet_pods.iter().find(|it| it.pod() == pod.name())?;
    let ids: Vec<_> =
        kubelet_pod.containers.iter().flat_map(|it| &it.devices).flat_map(|it| &it.ids).collect();
    let is_on = |gpu: &&Gpu| {
        ids.iter().any(|id| id.starts_with(&slots_of(&gpu.device.key())))
            || (gpu.lent_to.is_none() && gpu.pods.as_ref().is_some_and(|pods| pods.contains_key(pod.uid())))
    };
    let gpus: Vec<_> = state.report.gpus.iter().filter(is_on).map(|gpu| gpu.device.key()).collect();
    let is_served = !gpus.is_empty() || state.served.get(pod.uid()).is_some_and(|served| *served != REFUSED);
    let remembered = state.ledger.bookings.get(pod.uid()).filter(|booking| is_served && !booking.is_hold);
    let seen = Booking { pod: pod.name(), gpus, memory: ask.needs.mem, until: Millis::ZERO, is_hold: false };
    remembered.cloned().or(Some(seen).filter(|seen| !seen.gpus.is_empty()))
}

impl Plugin {
    /// What the container that is being admitted gets, with its position among its pod's. Only `for_good` goes on to the next container.
    pub(super) async fn admit(
        &self,
        resource: &str,
        count: usize,
        for_good: bool,
    ) -> Result<(usize, Grant), Failure> {
        persist(PATIENCE, || self.try_to_admit(resource, count, for_good)).await
    }

    async fn try_to_admit(
        &self,
        resource: &str,
        count: usize,
        for_good: bool,
    ) -> Result<(usize, Grant), Failure> {
        let kubelet_pods = self.kubelet.kubelet_pods().await.map_err(Failure::Busy)?;
        let mut book = OpenLedger::open(&self.shared.server, &self.shared.settings.node).await?;
        self.state().kubelet_pods = kubelet_pods.clone();
        self.restore(&mut book);
        let pods = std::mem::take(&mut book.pods);
        let (pod, ask, served) = self.next_to_admit(&pods, &kubelet_pods, resource, count)?;
        let (uid, note) = (pod.uid(), |served| {
            _ = for_good.then(|| self.state().served.insert(pod.uid().to_owned(), served))
        });
        let mut book_it = |ask: &Ask| {
            let (name, report) = (pod.name(), &self.state().report);
            let fits = |booking: &&Booking| !booking.is_hold && booking.gpus.len() == ask.needs.gpus as usize;
            let has_failed = |booking: &Booking| {
                let mut gpus = report.gpus.iter().map(|gpu| &gpu.device);
                gpus.any(|gpu| gpu.health.problem().is_some() && booking.gpus.contains(&gpu.key()))
            };
            let (cause, advice) = match book.ledger.bookings.get(uid).filter(fits) {
                // The extender hears of a failure a moment after we do.
                Some(booking) if served == 0 && has_failed(booking) => {
                    ("was booked on a GPU that has failed", "")
                }
                Some(booking) => return Ok(booking.clone()),
                None => {
                    ("went around gpuyard's scheduler", "; set its schedulerName, and it will wait for room")
                }
            };
            book.add(report, (&name, uid), &ask.needs, &[])
                .map_err(|failure| format!("pod {name} {cause}, and {failure}{advice}"))
        };
        let (ask, booking) = ask
            .and_then(|ask| book_it(&ask).map(|booking| (ask, booking)))
            .inspect_err(|_| note(REFUSED))
            .map_err(Failure::Refused)?;
        if for_good && served + 1 == ask.containers.len() {
            book.ledger.lock.take_if(|(holder, _)| holder == uid);
        }
        let ledger = book.save(&self.shared.server, None).await?;
        self.state().ledger = ledger;
        note(served + 1);
        let part = ask.containers.get(served).and_then(|(_, part)| booking.gpus.get(part.clone()));
        let state = self.state();
        let portion = |key: &DeviceKey| {
            let memory = state
                .report
                .gpus
                .iter()
                .find(|gpu| gpu.device.key() == *key)
                .and_then(|gpu| gpu.device.memory);
            Portion {
                uuid: key.0.clone(),
                memory: booking.memory,
                total: memory.map(|memory| memory.total),
                ..Portion::default()
            }
        };
        let gpus = part.unwrap_or_default().iter().map(portion).collect();
        Ok((
            served,
            Grant { owner: uid.to_owned(), pods: [(uid.to_owned(), pod.name())].into(), gpus, claim: None },
        ))
    }

    /// Books again the pods of a ledger that has been deleted.
    pub(super) fn restore(&self, book: &mut OpenLedger) {
        let state = self.state();
        for pod in &book.pods {
            if let Some(booking) = recover_booking(&state, pod, &self.shared.server.cluster.resource) {
                book.ledger.bookings.entry(pod.uid().to_owned()).or_insert(booking);
            }
        }
    }

    /// With what it asks for, and how many of its containers have had their turn.
    fn next_to_admit<'a>(
        &self,
        pods: &'a [Pod],
        kubelet_pods: &[KubeletPod],
        resource: &str,
        count: usize,
    ) -> Result<(&'a Pod, Result<Ask, String>, usize), Failure> {
        let mut state = self.state();
        state.served.retain(|uid, _| pods.iter().any(|pod| pod.uid() == uid));
        let unserved = |pod: &'a Pod| {
            let kubelet_pod = kubelet_pods.iter().find(|kubelet_pod| kubelet_pod.pod() == pod.name())?;
            let ask = Ask::of(pod, &self.shared.server.cluster.resource).transpose()?;
            let served = ask
                .iter()
                .map(|ask| served_by_kubelet(kubelet_pod, ask))
                .chain(state.served.get(pod.uid()).copied())
                .max()
                .unwrap_or(0);
            let is_next = ask.as_ref().map_or(served != REFUSED, |ask| {
                ask.resource == resource
                    && ask.containers.get(served).is_some_and(|(_, part)| part.len() == count)
            });
            is_next.then_some((pod, ask, served))
        };
        let mut found: Vec<_> = pods.iter().filter_map(unserved).collect();
        // One that runs already may have had GPUs only for an init container, of which the kubelet doesn't tell.
        if found.iter().any(|(pod, ..)| pod.status.start_time.is_none()) {
            found.retain(|(pod, ..)| pod.status.start_time.is_none());
        }
        match (found.pop(), found.first()) {
            (Some(only), None) => Ok(only),
            // The kubelet may have turned one of them away, which its status will soon show.
            (Some((one, ..)), Some((other, ..))) => Err(Failure::Busy(format!(
                "these GPUs may be for pod {} or for pod {}",
                one.name(),
                other.name()
            ))),
            (None, _) => Err(Failure::Refused(format!(
                "the API server has no pod on this node that waits for {count} of {resource}; a static pod can't have GPUs"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use gpuyard_core::inventory::Device;
    use gpuyard_core::units::Bytes;
    use serde_json::json;

    use super::*;
    use crate::grpc::pod_resources::{Container, Devices};

    #[test]
    fn a_pod_whose_slot_is_of_another_gpu_is_restored_to_the_one_that_it_has() {
        let spec = json!({"containers": [{"resources": {"limits": {"gpu": "1"}}}]});
        let pod: Pod = serde_json::from_value(json!({"metadata": {"uid": "pod"}, "spec": spec})).unwrap();
        let [real, other] = ["GPU-a", "GPU-b"].map(|uuid| DeviceKey(uuid.to_owned()));
        let gpu = |key: &DeviceKey| Gpu {
            device: Device { uuid: Some(key.0.clone()), ..Device::default() },
            ..Gpu::default()
        };
        let mut state = State { kubelet_pods: vec![KubeletPod::default()], ..State::default() };
        state.report.gpus = vec![gpu(&real), gpu(&other)];
        let recalled = |state: &State| recover_booking(state, &pod, "gpu").map(|booking| booking.gpus);
        let booking = Booking {
            pod: pod.name(),
            gpus: vec![real.clone()],
            memory: None,
            until: Millis::ZERO,
            is_hold: false,
        };
        state.ledger.bookings.insert("pod".to_owned(), booking);
        assert_eq!(recalled(&state), None, "a booking that was never used may have lapsed");

        let devices = vec![Devices { resource: "gpu".to_owned(), ids: vec![slots_of(&other) + "0"] }];
        state.kubelet_pods[0].containers = vec![Container { devices, ..Container::default() }];
        assert_eq!(recalled(&state), Some(vec![real.clone()]));

        // As after a restart of the agent.
        state.ledger.bookings.clear();
        state.report.gpus[0].pods = Some([("pod".to_owned(), Bytes::gib(1))].into());
        assert_eq!(recalled(&state), Some(vec![real, other]));
    }
}
