//! The cluster as its watches last showed it, kept in step with the core's [`Fleet`]. It advises; the ledgers decide.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::Fleet;
use gpuyard_core::units::{Bytes, MilliCpus, Millis};

use super::ask::Ask;
use super::constraints::Constraints;
use super::gang::{Gangs, Membership};
use super::objects::{Node, ObjectName, Pod};
use super::quota::Quotas;
use super::records::{Booking, Ledger, Report, Uid, now};
use super::{other_plugin, site};

/// A pod with this annotation set to `true` may be evicted by the rebalancer.
pub const EVICTABLE: &str = "gpuyard.io/evictable";
/// The label by which the chart hands a node to gpuyard.
const ENABLED: &str = "gpuyard.io/enabled";
pub const NO_AGENT: &str = "it has no gpuyard node agent";

pub struct KnownPod {
    pub site: Option<usize>,
    host: (MilliCpus, Bytes),
    pub gpu: Option<Box<GpuPod>>,
}

pub struct GpuPod {
    pub name: ObjectName,
    pub ask: Ask,
    pub priority: i32,
    pub constraints: Constraints,
    /// It can't be on one node with others like it, by its affinity or for its host ports.
    pub must_part: bool,
    pub scheduler: String,
    /// It has opted in, and a controller will make another.
    pub is_evictable: bool,
    pub is_ending: bool,
    /// A scheduling gate holds it back.
    pub is_gated: bool,
    pub created: Millis,
    /// kube-scheduler has found no node for it.
    pub is_unschedulable: bool,
}

#[derive(Default)]
pub struct Site {
    pub name: String,
    pub node: Option<Node>,
    pub report: Option<Result<Report, String>>,
    pub ledger: Option<Result<Ledger, String>>,
    /// What has been given out and is in no ledger: DRA's claims, or the pods of another plugin.
    pub unrecorded: BTreeMap<String, Booking>,
    pods: BTreeSet<Uid>,
    /// Chosen here, and not yet seen in the ledger. Without these, all the pods of a burst would be sent to one place.
    assumed: BTreeMap<Uid, Booking>,
    /// Room that is kept for waiting pods, from those of lower priority than theirs.
    kept: BTreeMap<Uid, (i32, Booking)>,
    /// The rest follows from those.
    pub objection: Option<String>,
    had_live_report: bool,
    /// NVIDIA's device plugin offers its GPUs.
    pub is_anothers: bool,
    /// Whose each of the fleet's grants is.
    pub booked_pods: Vec<Uid>,
    /// The GPU memory that each of its pods counts for, with the pod's namespace.
    charges: Vec<(String, Bytes)>,
}

/// The pods that are being placed. Their own bookings aren't in their way until they are bound.
#[derive(Default, PartialEq)]
struct Focus {
    pods: Vec<Uid>,
    priority: i32,
}

#[derive(Default)]
pub struct View {
    /// The name under which pods ask for a GPU.
    pub resource: String,
    pub fleet: Fleet,
    pub sites: Vec<Site>,
    pub pods: HashMap<Uid, KnownPod>,
    /// Those that want GPUs and have no node.
    pub pending: BTreeSet<Uid>,
    pub gangs: Gangs,
    pub quotas: Quotas,
    numbers: HashMap<String, usize>,
    unused: Vec<usize>,
    changed: BTreeSet<usize>,
    /// Those with bookings for pods that aren't there yet, which time alone can change.
    unsettled: BTreeSet<usize>,
    with_kept_room: BTreeSet<usize>,
    focus: Focus,
    /// How many of the watches have yet to list everything.
    pub awaited_lists: usize,
}

impl Site {
    pub fn bookings(&self) -> impl Iterator<Item = (&Uid, &Booking)> {
        let recorded =
            self.ledger.iter().flatten().filter(|_| !self.is_anothers).flat_map(|ledger| &ledger.bookings);
        recorded.filter(|(uid, _)| !self.assumed.contains_key(*uid)).chain(&self.assumed)
    }

    pub fn has_pod(&self, uid: &str) -> bool {
        self.pods.contains(uid)
    }

    /// What NVIDIA's plugin offers, unless our own agent has the GPUs or is about to.
    fn others_report(&self, resource: &str) -> Option<Report> {
        let node = self.node.as_ref()?;
        let is_anothers = match &self.report {
            Some(Ok(report)) if !report.has_lapsed(now()) => report.has_other_plugin,
            Some(Err(_)) => false,
            _ => node.labels.get(ENABLED).is_none_or(|value| value != "true"),
        };
        other_plugin::report(Some(node).filter(|_| is_anothers)?, resource)
    }

    fn is_empty(&self) -> bool {
        self.node.is_none()
            && self.report.is_none()
            && self.ledger.is_none()
            && self.pods.is_empty()
            && self.assumed.is_empty()
            && self.kept.is_empty()
            && self.unrecorded.is_empty()
    }
}

impl GpuPod {
    fn of(pod: Pod, ask: Ask) -> Self {
        let metadata = &pod.metadata;
        let has_opted_in = pod.annotation(EVICTABLE).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        // A DaemonSet's pod, or a node's own, would only come back to the same node.
        let mut owners = metadata.owner_references.iter().flatten();
        let is_replaced = owners.any(|owner| {
            owner.controller == Some(true) && !["DaemonSet", "Node"].contains(&owner.kind.as_str())
        });
        let mut conditions = pod.status.conditions.iter();
        let created =
            metadata.creation_timestamp.as_ref().and_then(|time| time.0.as_millisecond().try_into().ok());
        Self {
            name: pod.name(),
            ask,
            priority: pod.spec.priority,
            is_evictable: has_opted_in && is_replaced,
            is_ending: metadata.deletion_timestamp.is_some(),
            is_gated: !pod.spec.scheduling_gates.is_empty(),
            created: Millis(created.unwrap_or(0)),
            is_unschedulable: conditions
                .any(|it| it.r#type == "PodScheduled" && it.reason == "Unschedulable"),
            must_part: pod.spec.constraints.require_distance()
                || pod.spec.containers.iter().flat_map(|it| &it.ports).any(|port| port.host_port > 0),
            scheduler: pod.spec.scheduler_name,
            constraints: pod.spec.constraints,
        }
    }
}

impl View {
    pub fn new(resource: &str) -> Self {
        Self { resource: resource.to_owned(), ..Self::default() }
    }

    pub fn number_of(&self, node: &str) -> Option<usize> {
        self.numbers.get(node).copied()
    }

    pub fn gpu_pod(&self, uid: &str) -> Option<&GpuPod> {
        self.pods.get(uid)?.gpu.as_deref()
    }

    /// A scheduler's pods that it could place now: by priority, and then the oldest first.
    pub fn queue(&self, scheduler: &str, wanted: impl Fn(&GpuPod) -> bool) -> Vec<(&Uid, &GpuPod)> {
        let pods = self.pending.iter().filter_map(|uid| Some((uid, self.gpu_pod(uid)?)));
        let mut queue: Vec<_> =
            pods.filter(|(_, pod)| pod.scheduler == scheduler && !pod.is_gated && wanted(pod)).collect();
        queue.sort_by_key(|(_, pod)| (std::cmp::Reverse(pod.priority), pod.created));
        queue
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

    pub fn set_pod(&mut self, pod: Pod) {
        let uid = pod.uid().to_owned();
        if pod.has_ended() {
            return self.forget_pod(&uid);
        }
        let is_new = self.remove_pod(&uid).is_none();
        let (site, host) = (pod.spec.node_name.as_ref().map(|node| self.enter(node)), pod.cpus_and_ram());
        let ask = Ask::of(&pod, &self.resource).ok().flatten();
        let is_ending = pod.metadata.deletion_timestamp.is_some();
        match site {
            Some(site) => _ = self.sites[site].pods.insert(uid.clone()),
            None if ask.is_some() && !is_ending => _ = self.pending.insert(uid.clone()),
            None => {}
        }
        self.gangs.set(&uid, Membership::of(&pod).filter(|_| !is_ending));
        // What a pod with claims wants is known only to whoever steers it.
        if is_new && pod.spec.resource_claims.is_empty() {
            let plain = || Needs { cpus: host.0, ram: host.1, books_compute: true, ..Needs::default() };
            self.fleet.note_arrival(&ask.as_ref().map_or_else(plain, |ask| ask.needs.clone()));
        }
        self.pods.insert(uid, KnownPod { site, host, gpu: ask.map(|ask| Box::new(GpuPod::of(pod, ask))) });
    }

    pub fn forget_pod(&mut self, uid: &str) {
        self.assume(uid, None);
        self.remove_pod(uid);
        self.gangs.set(uid, None);
    }

    fn remove_pod(&mut self, uid: &str) -> Option<KnownPod> {
        self.mark_changed(uid);
        self.pending.remove(uid);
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
        self.changed
            .extend(self.with_kept_room.iter().filter(|site| self.sites[**site].kept.contains_key(uid)));
    }

    /// Any room that was kept for it is given up.
    pub fn assume(&mut self, uid: &str, place: Option<(usize, Booking)>) {
        self.mark_changed(uid);
        for site in &self.unsettled {
            self.sites[*site].assumed.remove(uid);
        }
        if let Some((site, booking)) = place {
            for keeper in &self.with_kept_room {
                self.sites[*keeper].kept.remove(uid);
            }
            self.sites[site].assumed.insert(uid.to_owned(), booking);
            self.changed.insert(site);
            self.unsettled.insert(site);
        }
    }

    pub fn keep_room(&mut self, uid: &str, priority: i32, site: usize, booking: Booking) {
        self.sites[site].kept.insert(uid.to_owned(), (priority, booking));
        self.with_kept_room.insert(site);
        self.changed.insert(site);
    }

    pub fn drop_kept_room(&mut self) {
        for site in std::mem::take(&mut self.with_kept_room) {
            self.sites[site].kept.clear();
            self.changed.insert(site);
        }
    }

    /// Whether room on the node is kept from the pods that the view is settled for.
    fn keeps_room(&self, site: usize) -> bool {
        self.sites[site].kept.iter().any(|(uid, (priority, _))| self.is_kept_from_focus(uid, *priority))
    }

    fn is_kept_from_focus(&self, uid: &Uid, priority: i32) -> bool {
        priority > self.focus.priority && self.pending.contains(uid) && !self.focus.pods.contains(uid)
    }

    /// Call now and then, for what lapses.
    pub fn age(&mut self) {
        let has_lapsed = |site: &Site| {
            site.had_live_report && site.report.iter().flatten().any(|report| report.has_lapsed(now()))
        };
        self.changed.extend(
            self.sites.iter().enumerate().filter(|(_, site)| has_lapsed(site)).map(|(number, _)| number),
        );
        self.changed.extend(&self.unsettled);
        self.settle(&[], self.focus.priority);
    }

    /// Brings the fleet up to date, as these pods would find it.
    pub fn settle(&mut self, pods: &[Uid], priority: i32) {
        self.refresh_changed();
        let before = std::mem::replace(&mut self.focus, Focus { pods: pods.to_vec(), priority });
        if before.priority != priority {
            self.changed.extend(&self.with_kept_room);
        }
        if before.pods != pods {
            for uid in before.pods.iter().chain(pods) {
                self.mark_changed(uid);
            }
        }
        self.refresh_changed();
    }

    fn refresh_changed(&mut self) {
        while let Some(number) = self.changed.pop_first() {
            let others = self.sites[number].others_report(&self.resource);
            self.tidy(number, others.is_some());
            self.show_fleet(number, others);
            let site = &mut self.sites[number];
            if site.is_empty() && self.numbers.remove(&std::mem::take(&mut site.name)).is_some() {
                self.unused.push(number);
            }
        }
    }

    /// Drops what has lapsed, and works out whether the node takes pods.
    fn tidy(&mut self, number: usize, is_anothers: bool) {
        let site = &mut self.sites[number];
        let is_recorded = |uid: &Uid| {
            let mut ledger = site.ledger.iter().flatten();
            site.pods.contains(uid)
                && (is_anothers
                    || ledger.any(|ledger| ledger.bookings.get(uid).is_some_and(|it| !it.is_hold)))
        };
        site.assumed.retain(|uid, booking| booking.stands() && !is_recorded(uid));
        site.had_live_report = site.report.iter().flatten().any(|report| !report.has_lapsed(now()));
        site.objection = match (&site.report, &site.ledger) {
            _ if is_anothers => None,
            (None, _) => Some(NO_AGENT.to_owned()),
            (Some(Err(damage)), _) | (_, Some(Err(damage))) => Some(damage.clone()),
            (Some(Ok(report)), _) => report.objection(now()).map(str::to_owned),
        };
        if std::mem::replace(&mut site.is_anothers, is_anothers) {
            site.unrecorded.clear();
        }
        if let Some(node) = site.node.as_ref().filter(|_| is_anothers) {
            let taken = site.assumed.values().flat_map(|booking| booking.gpus.clone()).collect();
            let pods = site.pods.iter().filter_map(|uid| Some((uid, self.pods.get(uid)?.gpu.as_ref()?)));
            site.unrecorded =
                other_plugin::bookings(node, taken, pods.map(|(uid, pod)| (uid, &pod.name, &pod.ask)));
        }
        let is_awaited = |(uid, booking): (&Uid, &Booking)| !site.pods.contains(uid) && booking.stands();
        match !site.assumed.is_empty() || site.bookings().any(is_awaited) {
            true => self.unsettled.insert(number),
            false => self.unsettled.remove(&number),
        };
    }

    fn show_fleet(&mut self, number: usize, others: Option<Report>) {
        let site = &self.sites[number];
        // kube-scheduler may ask about a pod before our own watch has shown it.
        let counts = |(uid, booking): &(&Uid, &Booking)| match self.pods.get(*uid).map(|pod| pod.site) {
            Some(Some(bound)) => bound == number && !booking.is_hold,
            Some(None) => booking.stands(),
            None => site.assumed.contains_key(*uid),
        };
        let (mut live, ended): (Vec<_>, Vec<_>) = site.bookings().partition(counts);
        live.retain(|(uid, _)| !self.focus.pods.contains(uid) || site.pods.contains(*uid));
        live.extend(&site.unrecorded);
        let kept = site.kept.iter().filter(|(uid, (priority, _))| self.is_kept_from_focus(uid, *priority));
        live.extend(kept.map(|(uid, (_, booking))| (uid, booking)));
        let ended: Vec<_> = ended.into_iter().map(|(uid, _)| uid).collect();
        let report = others.as_ref().or(site.report.iter().flatten().next());
        let (mut accounts, mut grants) =
            report.map(|report| site::describe(report, &live, &ended)).unwrap_or_default();
        let charged = live.iter().zip(&grants).filter(|((_, booking), _)| !booking.is_hold);
        let charges = charged
            .map(|((_, booking), grant)| (booking.pod.namespace.clone(), site::charge(grant)))
            .collect();
        if site.objection.is_some() {
            accounts.clear();
            grants.clear();
        }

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
        self.sites[number].booked_pods = booked_pods;
        self.sites[number].charges = charges;
    }

    /// How much more GPU memory a namespace may take. `None` if it has no quota.
    pub fn quota_left(&self, namespace: &str) -> Option<Bytes> {
        let limit = self.quotas.of(namespace)?;
        let charges = self.sites.iter().flat_map(|site| &site.charges);
        Some(limit - charges.filter(|(whose, _)| whose == namespace).map(|(_, bytes)| *bytes).sum())
    }

    /// Why a node can't take a pod, in words that kube-scheduler can count.
    pub fn refusal(&self, site: Option<usize>, needs: &Needs, quota_left: Option<Bytes>) -> Option<String> {
        let Some(number) = site else { return Some(format!("node(s) take no GPU pod: {NO_AGENT}")) };
        let site = &self.sites[number];
        if let Some(objection) = &site.objection {
            return Some(format!("node(s) take no GPU pod: {objection}"));
        }
        if let Some(lack) = self.fleet.lack(number, needs) {
            let kept =
                if self.keeps_room(number) { ", and keep room for a pod of higher priority" } else { "" };
            return Some(site::explain(lack, needs) + kept);
        }
        let left = quota_left?;
        if site.is_anothers {
            return Some(
                "node(s) have another device plugin, whose GPUs the namespace's quota can't count".to_owned(),
            );
        }
        let most = site::most_charged(site.report.iter().flatten().next()?, needs);
        (most > left).then(|| {
            format!("node(s) would give it {most} of GPU memory, and its namespace's quota has {left} left")
        })
    }
}

#[cfg(test)]
mod tests {
    use gpuyard_core::inventory::Device;
    use serde_json::json;

    use super::super::records::Gpu;
    use super::*;

    #[test]
    fn a_pod_that_is_bound_while_it_is_the_last_one_asked_about_takes_its_room() {
        let memory = serde_json::from_value(json!({"total": 80, "free": 80, "unified": false})).unwrap();
        let device = Device { uuid: Some("GPU-a".into()), memory: Some(memory), ..Device::default() };
        let (pod, gpus) = (ObjectName::default(), vec![device.key()]);
        let booking = Booking { pod, gpus, memory: None, until: now() + Millis::days(1), is_hold: false };
        let (mut view, whole) = (View::new("gpuyard.io/gpu"), Needs { gpus: 1, ..Needs::default() });
        let report =
            Report { time_ms: now(), gpus: vec![Gpu { device, ..Gpu::default() }], ..Report::default() };
        view.edit("node").report = Some(Ok(report));
        view.settle(&["first".into()], 0);
        assert_eq!(view.refusal(Some(0), &whole, None), None);

        view.edit("node").ledger =
            Some(Ok(Ledger { bookings: [("first".into(), booking)].into(), lock: None }));
        let bound = json!({"metadata": {"uid": "first"}, "spec": {"nodeName": "node"}});
        view.set_pod(serde_json::from_value(bound).unwrap());
        view.settle(&["second".into()], 0);
        assert_eq!(view.refusal(Some(0), &whole, None).unwrap(), "node(s) have no room for 1 whole GPU");
    }
}
