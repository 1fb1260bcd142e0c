//! Putting the rebalancer's questions to the view and to the core.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::moves::eviction::{Evictions, Mobility, plan_evictions};
use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::FleetJob;
use gpuyard_core::units::Bytes;

use super::Settings;
use crate::objects::PodName;
use crate::records::{Uid, now};
use crate::site;
use crate::view::{GpuPod, View};

/// A round looks at this many of the pods that wait.
const MOST_WAITING: usize = 32;

pub struct Victim {
    pub name: PodName,
    pub uid: Uid,
    pub node: String,
}

pub struct Plan {
    pub waiter: PodName,
    pub node: String,
    pub gpus: Vec<DeviceKey>,
    pub memory: Option<Bytes>,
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

/// By priority, and then the oldest first.
pub fn waiting(view: &View, settings: &Settings) -> Vec<Uid> {
    let pods = view.pods.iter().filter_map(|(uid, pod)| Some((uid, pod.gpu.as_ref()?)));
    let ours = pods.filter(|(_, pod)| {
        pod.scheduler == settings.scheduler_name && !pod.is_ending && !pod.constraints.involve_other_pods()
    });
    let mut due: Vec<_> = ours
        .filter_map(|(uid, pod)| {
            Some((
                Reverse(pod.priority),
                pod.waits_since.filter(|since| now() - *since >= settings.patience)?,
                uid,
                &pod.needs,
            ))
        })
        .collect();
    due.sort();
    // Many that can never be helped must not hide the rest, so of equal ones a few will do.
    let mut seen = std::collections::BTreeMap::<&Needs, usize>::new();
    due.retain(|(.., needs)| *seen.entry(needs).and_modify(|count| *count += 1).or_insert(1) <= 4);
    due.into_iter().take(MOST_WAITING).map(|(_, _, uid, _)| uid.clone()).collect()
}

/// `None` if it fits as things are or are about to be, or if no evictions would do.
pub fn room_for(view: &mut View, uid: &Uid, spared: &BTreeSet<Uid>) -> Option<Plan> {
    view.settle(Some(uid));
    let held = view
        .booked_for(uid)
        .find(|(_, booking)| booking.until > now())
        .map(|(site, booking)| (site, booking.gpus.iter().cloned().collect()));
    let View { fleet, sites, pods, .. } = view;
    let waiter = pods.get(uid)?.gpu.as_deref()?;
    let (held_site, allowed) = held.unzip();
    let needs = Needs { allowed, ..waiter.needs.clone() };
    let pod_of = |who: FleetJob| {
        let uid = sites[who.node].booked_pods.get(who.position)?;
        Some((uid, pods.get(uid).filter(|pod| pod.site.is_some())?.gpu.as_deref()?))
    };
    let allows = |pod: &GpuPod, site: usize| {
        sites[site].node.as_ref().is_some_and(|node| pod.constraints.allow(&sites[site].name, node))
    };
    let may_use = |who: Option<FleetJob>, site| match who {
        None => allows(waiter, site) && held_site.is_none_or(|held| held == site),
        Some(who) => pod_of(who).is_some_and(|(_, pod)| allows(pod, site)),
    };
    let mobility = |who| match pod_of(who) {
        Some((_, pod)) if pod.is_ending => Mobility::Ending,
        Some((uid, pod))
            if pod.is_evictable && !pod.constraints.involve_other_pods() && !spared.contains(uid) =>
        {
            Mobility::Evictable { priority: pod.priority, needs: pod.needs.clone() }
        }
        _ => Mobility::Fixed,
    };
    let Evictions { grant, evicted } = plan_evictions(fleet, &needs, waiter.priority, mobility, may_use)?;
    let site = &sites[grant.node];
    let (gpus, memory) = site::taken_by(&grant);
    let victims: Vec<_> = evicted
        .into_iter()
        .filter_map(pod_of)
        .map(|(uid, pod)| Victim { name: pod.name.clone(), uid: uid.clone(), node: site.name.clone() })
        .collect();
    Some(Plan {
        waiter: waiter.name.clone(),
        node: site.name.clone(),
        gpus,
        memory,
        victims,
        known: site.booked_pods.clone(),
    })
}
