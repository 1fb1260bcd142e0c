//! Putting the rebalancer's questions to the view and to the core.

use std::collections::BTreeSet;

use gpuyard_core::moves::eviction::{Mobility, Place};
use gpuyard_core::scheduler::FleetJob;
use gpuyard_core::units::Millis;

use super::Settings;
use crate::classic::extender::queue::first_of_each_kind;
use crate::model::objects::ObjectName;
use crate::model::records::{Booking, Uid, now};
use crate::model::view::{GpuPod, View};

pub struct Victim {
    pub name: ObjectName,
    pub uid: Uid,
    pub node: String,
}

pub struct Plan {
    pub waiter: Uid,
    pub node: String,
    /// It has yet to be given its time.
    pub hold: Booking,
    pub victims: Vec<Victim>,
    /// Those whose bookings on the node it has taken into account.
    pub known: Vec<Uid>,
}

/// Each with the reason. A GPU that only doesn't answer may come back, and so may a whole driver.
pub fn on_failed_gpus(view: &View) -> Vec<(Victim, String)> {
    let mut found = Vec::new();
    for (number, site) in view.sites.iter().enumerate() {
        let gpus = site.report.iter().flatten().flat_map(|report| &report.gpus).map(|gpu| &gpu.device);
        let failed: Vec<_> = gpus
            .filter_map(|gpu| {
                Some((gpu.key(), format!("since its GPU {} is {}", gpu.label(), gpu.health.problem()?)))
            })
            .collect();
        for (uid, booking) in site.bookings() {
            let pod =
                view.pods.get(uid).filter(|pod| pod.site == Some(number)).and_then(|pod| pod.gpu.as_ref());
            let reason = failed.iter().find(|(gpu, _)| booking.gpus.contains(gpu));
            if let Some((pod, (_, reason))) = pod.filter(|pod| pod.is_evictable && !pod.is_ending).zip(reason)
            {
                found.push((
                    Victim { name: pod.name.clone(), uid: uid.clone(), node: site.name.clone() },
                    reason.clone(),
                ));
            }
        }
    }
    found
}

/// Those that room may be made for, by priority and then the oldest first.
pub fn waiting(view: &View, settings: &Settings) -> Vec<Uid> {
    first_of_each_kind(
        view.queue(&settings.scheduler_name, |pod| {
            pod.is_unschedulable && !pod.constraints.involve_other_pods()
        }),
    )
}

/// A plan for the pod and for each that it must start with. `None` if no evictions are needed, or none would do.
pub fn room_for(view: &mut View, uid: &Uid, spared: &BTreeSet<Uid>, patience: Millis) -> Option<Vec<Plan>> {
    let party = view.party_of(uid).ok()?;
    let waiter = view.gpu_pod(uid)?;
    let (priority, has_waited) = (waiter.priority, now() - waiter.created >= patience);
    view.settle(&party, priority);
    // A pod of lower priority gives way at once. An equal is only moved, and only for one that has waited.
    let attitude = |uid: &Uid, pod: &GpuPod| {
        let is_movable = has_waited && !pod.constraints.involve_other_pods();
        if pod.is_ending {
            Mobility::Ending
        } else if pod.is_evictable && !spared.contains(uid) && (is_movable || pod.priority < priority) {
            Mobility::Evictable { priority: pod.priority, needs: pod.ask.needs.clone() }
        } else {
            Mobility::Fixed
        }
    };
    let has_ledger: Vec<_> = view.sites.iter().map(|site| !site.is_anothers).collect();
    let places = view.room_for(&party, &attitude, |_, site| has_ledger[site])?;
    places.iter().find(|place| !place.evicted.is_empty())?;

    let plan = |(uid, Place { grant, evicted, .. }): (&Uid, &Place)| {
        let site = &view.sites[grant.node];
        let victim = |job: &FleetJob| {
            let uid = site.booked_pods.get(job.position)?;
            Some(Victim { name: view.gpu_pod(uid)?.name.clone(), uid: uid.clone(), node: site.name.clone() })
        };
        Some(Plan {
            waiter: uid.clone(),
            node: site.name.clone(),
            hold: Booking {
                is_hold: true,
                ..Booking::of(view.gpu_pod(uid)?.name.clone(), grant, Millis::ZERO)
            },
            victims: evicted.iter().filter_map(victim).collect(),
            known: [&site.booked_pods[..], &party].concat(),
        })
    };
    party.iter().zip(&places).map(plan).collect()
}
