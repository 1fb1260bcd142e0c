//! What the extender does for pods that wait: it keeps room for urgent ones, holds places for gangs, and has
//! kube-scheduler try a pod again once it would fit.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use gpuyard_core::moves::eviction::{Mobility, Place};
use gpuyard_core::request::Needs;
use gpuyard_core::units::Millis;

use crate::model::objects::ObjectName;
use crate::model::records::{Booking, Uid, now};
use crate::model::view::{GpuPod, View};

/// How long a gang's places wait for kube-scheduler to come back to its other pods.
const GANG_HOLD: Millis = Millis::seconds(60);
const MOST_KEPT_FOR: usize = 32;
const KEEP_AFRESH_AFTER: Millis = Millis::seconds(1);
/// A pod that doesn't take room that is free for this long has something else in its way, and the room is let go.
const TAKE_WITHIN: Millis = Millis::seconds(60);
const REST_AFTER_VAIN_WAIT: Millis = Millis::seconds(1800);
const LOOK_EVERY: Millis = Millis::seconds(1);
const LONGEST_PAUSE: Millis = Millis::seconds(60);
/// kube-scheduler's questions wait meanwhile.
const LONGEST_LOOK: Duration = Duration::from_millis(3);

#[derive(Default)]
struct Waiter {
    /// It has passed kube-scheduler's own filters on some node.
    was_asked_about: bool,
    look_at: Millis,
    /// It doubles each time that the pod is woken in vain.
    pause: Millis,
    room_is_free_since: Option<Millis>,
}

pub struct Queue {
    scheduler: String,
    waiters: HashMap<Uid, Waiter>,
    /// When room was last kept, and who was considered.
    kept: (Millis, Vec<Uid>),
    /// A gang may have been left half bound, by a restart or by a binding that has failed.
    pub may_have_split_gangs: bool,
}

fn staying(_: &Uid, _: &GpuPod) -> Mobility {
    Mobility::Fixed
}

fn hold_places(view: &mut View, party: &[Uid], places: &[Place]) {
    for (uid, Place { grant, .. }) in party.iter().zip(places) {
        let Some(pod) = view.gpu_pod(uid) else { continue };
        view.assume(uid, Some((grant.node, Booking::of(pod.name.clone(), grant, now() + GANG_HOLD))));
    }
}

impl Queue {
    pub fn new(scheduler: String) -> Self {
        Self { scheduler, waiters: HashMap::new(), kept: Default::default(), may_have_split_gangs: true }
    }

    /// Before a pod of this priority is placed.
    pub fn defend(&mut self, view: &mut View, priority: i32) {
        if std::mem::take(&mut self.may_have_split_gangs) {
            self.rejoin_gangs(view);
        }
        let urgent = first_of_each_kind(view.queue(&self.scheduler, |pod| pod.priority > priority));
        let (when, considered) = &self.kept;
        if urgent.is_empty() || (now() - *when < KEEP_AFRESH_AFTER && considered.starts_with(&urgent)) {
            return;
        }
        view.drop_kept_room();
        let mut served = BTreeSet::new();
        for uid in &urgent {
            if !served.contains(uid) && view.booked_for(uid).next().is_none() {
                served.extend(self.keep_room(view, uid).into_iter().flatten());
            }
        }
        self.kept = (now(), urgent);
    }

    /// Keeps the place that only pods of lower priority are in the way of. Gives those for whom it has tried.
    fn keep_room(&mut self, view: &mut View, uid: &Uid) -> Option<Vec<Uid>> {
        let party = view.party_of(uid).ok()?;
        let priority = view.gpu_pod(uid)?.priority;
        // Equals that are ahead of it have had their choice.
        view.settle(&party, priority.saturating_sub(1));
        let attitude = |_: &Uid, pod: &GpuPod| match pod {
            GpuPod { is_ending: true, .. } => Mobility::Ending,
            _ if pod.priority >= priority => Mobility::Fixed,
            GpuPod { is_evictable: true, .. } => {
                Mobility::Evictable { priority: pod.priority, needs: Needs::nowhere() }
            }
            _ => Mobility::Awaited,
        };
        let places = view.room_for(&party, &attitude, |_, _| true).unwrap_or_default();
        let since = &mut self.waiters.entry(uid.clone()).or_default().room_is_free_since;
        let is_free = !places.is_empty() && places.iter().all(|place| place.is_free);
        let age = since.map(|since| now() - since);
        if age.is_some_and(|age| (TAKE_WITHIN..REST_AFTER_VAIN_WAIT).contains(&age)) {
            return Some(party);
        }
        *since = is_free.then(|| since.filter(|_| age < Some(TAKE_WITHIN)).unwrap_or_else(now));
        for (member, Place { grant, .. }) in party.iter().zip(&places) {
            let booking =
                Booking { is_hold: true, ..Booking::of(view.gpu_pod(member)?.name.clone(), grant, now()) };
            view.keep_room(member, priority, grant.node, booking);
        }
        Some(party)
    }

    /// Holds places for the rest of each gang that runs in part.
    fn rejoin_gangs(&self, view: &mut View) {
        let queue = view.queue(&self.scheduler, |_| true).into_iter().map(|(uid, _)| uid);
        for uid in queue.filter(|uid| view.has_split_gang(uid)).cloned().collect::<Vec<_>>() {
            if let (None, Ok(party)) = (view.assumed_site(&uid), view.party_of(&uid)) {
                view.settle(&party, i32::MAX);
                let places = view.room_for(&party, &staying, |_, _| true).unwrap_or_default();
                hold_places(view, &party, &places);
            }
        }
    }

    /// Holds a place for each pod of a gang, and gives the first one's node. It may use only the `offered` ones.
    pub fn place_gang(
        &mut self,
        view: &mut View,
        party: &[Uid],
        priority: i32,
        offered: &BTreeSet<usize>,
    ) -> Result<usize, String> {
        view.settle(party, priority);
        let places = view.room_for(party, &staying, |at, site| at > 0 || offered.contains(&site));
        let places =
            places.ok_or_else(|| format!("there is no room for all {} pods of its gang", party.len()))?;
        // A pod that kube-scheduler can't place, as for lack of a volume, would leave the others idle.
        // One that needs the company of another can't pass before that is bound.
        let is_ready = |uid: &Uid| {
            self.waiters.get(uid).is_some_and(|waiter| waiter.was_asked_about)
                || view.gpu_pod(uid).is_some_and(|pod| pod.constraints.require_company())
        };
        if !party.iter().all(is_ready) {
            return Err("the other pods of its gang have yet to be tried".to_owned());
        }
        hold_places(view, party, &places);
        for uid in party {
            self.waiters.insert(uid.clone(), Waiter { was_asked_about: true, ..Waiter::default() });
        }
        places.first().map(|place| place.grant.node).ok_or_else(String::new)
    }

    pub fn note_question(&mut self, uid: &Uid) {
        self.waiters.entry(uid.clone()).or_default().was_asked_about = true;
    }

    /// The pods that kube-scheduler has set aside and that would fit now. GPU memory comes free with no event that it knows of.
    pub fn due_to_wake(&mut self, view: &mut View) -> Vec<ObjectName> {
        self.waiters.retain(|uid, _| view.pods.get(uid).is_some_and(|pod| pod.site.is_none()));
        let queue = view.queue(&self.scheduler, |pod| pod.is_unschedulable).into_iter();
        let look_at = |uid: &Uid| self.waiters.get(uid).map_or(Millis::ZERO, |waiter| waiter.look_at);
        let mut due: Vec<_> = queue
            .map(|(uid, pod)| (look_at(uid), uid.clone(), pod.priority))
            .filter(|(at, ..)| *at <= now())
            .collect();
        due.sort_by_key(|(at, ..)| *at);
        let began = Instant::now();
        let mut woken = Vec::new();
        for (_, uid, priority) in due {
            let would_fit = view.assumed_site(&uid).is_some()
                || view.party_of(&uid).is_ok_and(|party| {
                    view.settle(&party, view.precedence(&uid, priority));
                    view.room_for(&party, &staying, |_, _| true).is_some()
                });
            let waiter = self.waiters.entry(uid.clone()).or_default();
            waiter.pause = if would_fit {
                (waiter.pause + waiter.pause).clamp(LOOK_EVERY, LONGEST_PAUSE)
            } else {
                Millis::ZERO
            };
            waiter.look_at = now() + waiter.pause + LOOK_EVERY;
            woken.extend(view.gpu_pod(&uid).filter(|_| would_fit).map(|pod| pod.name.clone()));
            if began.elapsed() > LONGEST_LOOK {
                break;
            }
        }
        woken
    }

    /// How many pods kube-scheduler has set aside, and for how long the oldest has waited.
    pub fn length(&self, view: &View) -> (usize, Millis) {
        let queue = view.queue(&self.scheduler, |pod| pod.is_unschedulable);
        (queue.len(), queue.iter().map(|(_, pod)| now() - pod.created).max().unwrap_or_default())
    }
}

/// Many that can never be helped must not hide the rest, so of equal ones a few will do.
pub fn first_of_each_kind(queue: Vec<(&Uid, &GpuPod)>) -> Vec<Uid> {
    let mut seen = std::collections::BTreeMap::<_, usize>::new();
    let few = queue.into_iter().filter(|(_, pod)| {
        *seen.entry((&pod.name.namespace, &pod.ask.needs)).and_modify(|count| *count += 1).or_insert(1) <= 4
    });
    few.take(MOST_KEPT_FOR).map(|(uid, _)| uid.clone()).collect()
}
