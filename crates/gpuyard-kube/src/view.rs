//! The cluster as its watches last showed it, kept in step with the core's [`Fleet`]. It advises; the ledgers decide.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::Fleet;
use gpuyard_core::units::{Bytes, MilliCpus, Millis};

use crate::ask::Ask;
use crate::constraints::Constraints;
use crate::objects::{Node, Pod, PodName};
use crate::records::{Booking, Ledger, Report, Uid, now};
use crate::site;

/// A pod with this annotation set to `true` may be evicted by the rebalancer.
pub const EVICTABLE: &str = "gpuyard.io/evictable";
const NO_AGENT: &str = "it has no gpuyard node agent";

pub struct KnownPod {
    pub site: Option<usize>,
    host: (MilliCpus, Bytes),
    pub gpu: Option<Box<GpuPod>>,
}

pub struct GpuPod {
    pub name: PodName,
    pub needs: Needs,
    pub priority: i32,
    pub constraints: Constraints,
    pub scheduler: String,
    /// It has opted in, and a controller will make another.
    pub is_evictable: bool,
    pub is_ending: bool,
    /// When it was made, if kube-scheduler has found no node for it.
    pub waits_since: Option<Millis>,
}

#[derive(Default)]
pub struct Site {
    pub name: String,
    pub node: Option<Node>,
    pub report: Option<Result<Report, String>>,
    pub ledger: Option<Result<Ledger, String>>,
    pods: BTreeSet<Uid>,
    /// Chosen here, and not yet seen in the ledger. Without these, all the pods of a burst would be sent to one place.
    assumed: BTreeMap<Uid, Booking>,
    /// The rest follows from those.
    pub objection: Option<String>,
    /// Whose each of the fleet's grants is.
    pub booked_pods: Vec<Uid>,
}

#[derive(Default)]
pub struct View {
    pub fleet: Fleet,
    pub sites: Vec<Site>,
    pub pods: HashMap<Uid, KnownPod>,
    numbers: HashMap<String, usize>,
    unused: Vec<usize>,
    changed: BTreeSet<usize>,
    /// Those with bookings for pods that aren't there yet, which time alone can change.
    unsettled: BTreeSet<usize>,
    /// The pod that is being placed, whose own bookings aren't in its way until it is bound.
    focus: Option<Uid>,
    /// How many of the watches have yet to list everything.
    pub awaited_lists: usize,
}

impl Site {
    pub fn bookings(&self) -> impl Iterator<Item = (&Uid, &Booking)> {
        let recorded = self.ledger.iter().flatten().flat_map(|ledger| &ledger.bookings);
        recorded.filter(|(uid, _)| !self.assumed.contains_key(*uid)).chain(&self.assumed)
    }
}

impl GpuPod {
    fn of(pod: Pod, ask: Ask) -> Self {
        let metadata = &pod.metadata;
        let has_opted_in = metadata
            .annotations
            .as_ref()
            .and_then(|all| all.get(EVICTABLE))
            .is_some_and(|value| value.eq_ignore_ascii_case("true"));
        // A DaemonSet's pod, or a node's own, would only come back to the same node.
        let mut owners = metadata.owner_references.iter().flatten();
        let is_replaced = owners.any(|owner| {
            owner.controller == Some(true) && !["DaemonSet", "Node"].contains(&owner.kind.as_str())
        });
        let waits = pod.spec.node_name.is_none()
            && pod
                .status
                .conditions
                .iter()
                .any(|it| it.r#type == "PodScheduled" && it.reason == "Unschedulable");
        let created = metadata
            .creation_timestamp
            .as_ref()
            .map(|time| Millis(time.0.as_millisecond().try_into().unwrap_or(0)));
        Self {
            name: pod.name(),
            needs: ask.needs,
            priority: pod.spec.priority,
            is_evictable: has_opted_in && is_replaced,
            is_ending: metadata.deletion_timestamp.is_some(),
            waits_since: created.filter(|_| waits),
            scheduler: pod.spec.scheduler_name,
            constraints: pod.spec.constraints,
        }
    }
}

impl View {
    pub fn number_of(&self, node: &str) -> Option<usize> {
        self.numbers.get(node).copied()
    }

    fn enter(&mut self, node: &str) -> usize {
        let number = self.number_of(node).unwrap_or_else(|| {
            let number = self.unused.pop().unwrap_or(self.sites.len());
            self.sites.resize_with(self.sites.len().max(number + 1), Site::default);
            self.sites[number].name = node.to_owned();
            self.numbers.insert(node.to_owned(), number);
            number
        });
        self.changed.insert(number);
        number
    }

    pub fn edit(&mut self, node: &str) -> &mut Site {
        let number = self.enter(node);
        &mut self.sites[number]
    }

    pub fn set_pod(&mut self, pod: Pod, resource: &str) {
        let uid = pod.uid().to_owned();
        let is_new = self.remove_pod(&uid).is_none();
        if pod.has_ended() {
            return;
        }
        let (site, host) = (pod.spec.node_name.as_ref().map(|node| self.enter(node)), pod.cpus_and_ram());
        if let Some(site) = site {
            self.sites[site].pods.insert(uid.clone());
        }
        let ask = Ask::of(&pod, resource).ok().flatten();
        if is_new {
            let plain = || Needs { cpus: host.0, ram: host.1, books_compute: true, ..Needs::default() };
            self.fleet.note_arrival(&ask.as_ref().map_or_else(plain, |ask| ask.needs.clone()));
        }
        self.pods.insert(uid, KnownPod { site, host, gpu: ask.map(|ask| Box::new(GpuPod::of(pod, ask))) });
    }

    pub fn forget_pod(&mut self, uid: &str) {
        self.assume(uid, None);
        self.remove_pod(uid);
    }

    fn remove_pod(&mut self, uid: &str) -> Option<KnownPod> {
        self.mark_changed(uid);
        let known = self.pods.remove(uid)?;
        self.changed.extend(known.site);
        if let Some(site) = known.site {
            self.sites[site].pods.remove(uid);
        }
        Some(known)
    }

    /// Where a pod that isn't bound has bookings.
    pub fn booked_for(&self, uid: &str) -> impl Iterator<Item = (usize, &Booking)> {
        let on = move |site: &usize| {
            Some((*site, self.sites[*site].bookings().find(|(known, _)| *known == uid)?.1))
        };
        self.unsettled.iter().filter_map(on)
    }

    pub fn assumed_site(&self, uid: &str) -> Option<usize> {
        self.unsettled.iter().copied().find(|site| self.sites[*site].assumed.contains_key(uid))
    }

    fn mark_changed(&mut self, uid: &str) {
        let sites: Vec<_> = self.booked_for(uid).map(|(site, _)| site).collect();
        self.changed.extend(sites);
    }

    pub fn assume(&mut self, uid: &str, place: Option<(usize, Booking)>) {
        self.mark_changed(uid);
        for site in &self.unsettled {
            self.sites[*site].assumed.remove(uid);
        }
        if let Some((site, booking)) = place {
            self.sites[site].assumed.insert(uid.to_owned(), booking);
            self.changed.insert(site);
            self.unsettled.insert(site);
        }
    }

    /// Call now and then, for what lapses.
    pub fn age(&mut self) {
        let has_lapsed = |site: &Site| {
            site.objection.is_none()
                && site.report.iter().flatten().any(|report| report.objection(now()).is_some())
        };
        self.changed.extend(
            self.sites.iter().enumerate().filter(|(_, site)| has_lapsed(site)).map(|(number, _)| number),
        );
        self.changed.extend(&self.unsettled);
        self.settle(None);
    }

    /// Brings the fleet up to date, as this pod would find it.
    pub fn settle(&mut self, focus: Option<&str>) {
        while let Some(number) = self.changed.pop_first() {
            self.refresh(number);
        }
        if self.focus.as_deref() != focus {
            let before = std::mem::replace(&mut self.focus, focus.map(str::to_owned));
            for uid in before.as_deref().into_iter().chain(focus) {
                self.mark_changed(uid);
            }
            self.settle(focus);
        }
    }

    fn refresh(&mut self, number: usize) {
        let (site, moment) = (&mut self.sites[number], now());
        let recorded = |uid: &Uid| {
            site.ledger.iter().flatten().any(|ledger| {
                ledger.bookings.get(uid).is_some_and(|it| !it.is_hold) && site.pods.contains(uid)
            })
        };
        site.assumed.retain(|uid, booking| booking.until > moment && !recorded(uid));
        site.objection = match (&site.report, &site.ledger) {
            (None, _) => Some(NO_AGENT.to_owned()),
            (Some(Err(damage)), _) | (_, Some(Err(damage))) => Some(damage.clone()),
            (Some(Ok(report)), _) => report.objection(moment).map(str::to_owned),
        };

        // kube-scheduler may ask about a pod before our own watch has shown it.
        let counts = |(uid, booking): &(&Uid, &Booking)| match self.pods.get(*uid).map(|pod| pod.site) {
            Some(Some(bound)) => bound == number && !booking.is_hold,
            Some(None) => booking.until > moment,
            None => site.assumed.contains_key(*uid),
        };
        let (mut live, ended): (Vec<_>, Vec<_>) = site.bookings().partition(counts);
        let is_pending =
            |(uid, booking): (&Uid, &Booking)| !site.pods.contains(uid) && booking.until > moment;
        match !site.assumed.is_empty() || site.bookings().any(is_pending) {
            true => self.unsettled.insert(number),
            false => self.unsettled.remove(&number),
        };
        live.retain(|(uid, _)| self.focus.as_ref() != Some(*uid) || site.pods.contains(*uid));
        let ended: Vec<_> = ended.into_iter().map(|(uid, _)| uid).collect();
        let report = site.report.iter().flatten().next().filter(|_| site.objection.is_none());
        let (accounts, mut grants) =
            report.map(|report| site::describe(report, &live, &ended)).unwrap_or_default();

        let booked_pods: Vec<Uid> = live.iter().take(grants.len()).map(|(uid, _)| (*uid).clone()).collect();
        let host_of = |uid: &Uid| self.pods.get(uid).map(|pod| pod.host).unwrap_or_default();
        for (grant, uid) in grants.iter_mut().zip(&booked_pods) {
            let (cpus, ram) = host_of(uid);
            grant.cpus = cpus;
            grant.ram = ram;
        }
        let others = site.pods.iter().filter(|uid| !booked_pods.contains(uid)).map(host_of);
        let allocatable = site.node.as_ref().map(|node| node.allocatable).unwrap_or_default();
        let host = others.fold(allocatable, |(cpus, ram), taken| (cpus - taken.0, ram - taken.1));
        self.fleet.set_node(number, host, accounts, grants);
        site.booked_pods = booked_pods;

        let is_gone = site.node.is_none()
            && site.report.is_none()
            && site.ledger.is_none()
            && site.pods.is_empty()
            && site.assumed.is_empty();
        if is_gone && self.numbers.remove(&std::mem::take(&mut site.name)).is_some() {
            self.unused.push(number);
        }
    }

    /// Why a node can't take a pod, in words that kube-scheduler can count.
    pub fn refusal(&self, site: Option<usize>, needs: &Needs) -> Option<String> {
        match site.map(|site| (site, &self.sites[site].objection)) {
            None => Some(format!("node(s) take no GPU pod: {NO_AGENT}")),
            Some((_, Some(objection))) => Some(format!("node(s) take no GPU pod: {objection}")),
            Some((site, None)) => self.fleet.lack(site, needs).map(|lack| site::explain(lack, needs)),
        }
    }
}

#[cfg(test)]
mod tests {
    use gpuyard_core::inventory::Device;
    use serde_json::json;

    use super::*;
    use crate::records::Gpu;

    #[test]
    fn a_pod_that_is_bound_while_it_is_the_last_one_asked_about_takes_its_room() {
        let memory = serde_json::from_value(json!({"total": 80, "free": 80, "unified": false})).unwrap();
        let device = Device { uuid: Some("GPU-a".into()), memory: Some(memory), ..Device::default() };
        let (pod, gpus) = (PodName::default(), vec![device.key()]);
        let booking = Booking { pod, gpus, memory: None, until: now() + Millis::days(1), is_hold: false };
        let (mut view, whole) = (View::default(), Needs { gpus: 1, ..Needs::default() });
        let report = Report { time_ms: now(), problem: None, gpus: vec![Gpu { device, ..Gpu::default() }] };
        view.edit("node").report = Some(Ok(report));
        view.settle(Some("first"));
        assert_eq!(view.refusal(Some(0), &whole), None);

        view.edit("node").ledger =
            Some(Ok(Ledger { bookings: [("first".into(), booking)].into(), lock: None }));
        let bound = json!({"metadata": {"uid": "first"}, "spec": {"nodeName": "node"}});
        view.set_pod(serde_json::from_value(bound).unwrap(), "gpuyard.io/gpu");
        view.settle(Some("second"));
        assert_eq!(view.refusal(Some(0), &whole).unwrap(), "node(s) have no room for 1 whole GPU");
    }
}
