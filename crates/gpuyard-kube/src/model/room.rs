//! Putting questions about room for waiting pods to the core.

use gpuyard_core::moves::eviction::{Mobility, Newcomers, Place, Who, find_room};
use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::FleetJob;

use super::records::Uid;
use super::site;
use super::view::{GpuPod, View};

/// How running pods count in a search.
pub type Attitude<'a> = &'a dyn Fn(&Uid, &GpuPod) -> Mobility;

impl View {
    /// Whether its gang runs, and lacks pods.
    pub fn has_split_gang(&self, uid: &str) -> bool {
        let Ok(Some((members, size))) = self.gangs.around(uid) else { return false };
        let placed: Vec<_> = members.iter().filter(|member| !self.pending.contains(*member)).collect();
        placed.len() < size && placed.iter().any(|member| self.gpu_pod(member).is_some())
    }

    /// No room is kept from the rest of a gang that runs, since whoever waits for that gang's end would wait for ever.
    pub fn precedence(&self, uid: &str, priority: i32) -> i32 {
        if self.has_split_gang(uid) { i32::MAX } else { priority }
    }

    /// The waiting pods that must get their GPUs when this one does, with this one first. The error says why it must wait.
    pub fn party_of(&self, uid: &Uid) -> Result<Vec<Uid>, String> {
        let mut party = vec![uid.clone()];
        let Some((members, size)) = self.gangs.around(uid)? else { return Ok(party) };
        let waits = |other: &&Uid| {
            *other != uid
                && self.pending.contains(*other)
                && self.booked_for(other).all(|(_, booking)| booking.is_hold)
        };
        let waiting: Vec<_> = members.iter().filter(waits).collect();
        let has_begun =
            members.iter().any(|member| self.gpu_pod(member).is_some() && !self.pending.contains(member));
        // Where some run already, the missing ones may have finished.
        if members.len() < size && !has_begun {
            return Err(format!("its gang needs {size} pods, and has {}", members.len()));
        }
        let lacking = size.saturating_sub(members.len() - waiting.len());
        party.extend(waiting.into_iter().take(lacking).cloned());
        Ok(party)
    }

    /// A place for each of the party, in its order, within their quota. The view must have been settled for them.
    ///
    /// `may_use` is asked beside the pods' own rules, with a position in the party.
    pub fn room_for(
        &mut self,
        party: &[Uid],
        attitude: Attitude,
        may_use: impl Fn(usize, usize) -> bool,
    ) -> Option<Vec<Place>> {
        let left = self.quota_left(&self.gpu_pod(party.first()?)?.name.namespace);
        // One for which GPUs are being emptied keeps to those.
        let held = |uid: &Uid| {
            let (site, booking) = self.booked_for(uid).find(|(_, booking)| booking.stands())?;
            Some((site, booking.gpus.iter().cloned().collect()))
        };
        let (held_sites, held_gpus): (Vec<_>, Vec<_>) = party.iter().map(|uid| held(uid).unzip()).unzip();
        let Self { fleet, sites, pods, .. } = self;
        let members = party.iter().map(|uid| pods.get(uid)?.gpu.as_deref()).collect::<Option<Vec<_>>>()?;
        let needs: Vec<_> = members
            .iter()
            .zip(held_gpus)
            .map(|(pod, allowed)| Needs { allowed, ..pod.ask.needs.clone() })
            .collect();
        let running = |who: FleetJob| {
            let uid = sites[who.node].booked_pods.get(who.position)?;
            Some((uid, pods.get(uid).filter(|pod| pod.site == Some(who.node))?.gpu.as_deref()?))
        };
        let allows = |pod: &GpuPod, site: usize| {
            sites[site].node.as_ref().is_some_and(|node| pod.constraints.allow(&sites[site].name, node))
        };
        let may_use = |who, site| match who {
            Who::Newcomer(at) => {
                allows(members[at], site)
                    && may_use(at, site)
                    && held_sites[at].is_none_or(|held| held == site)
                    && (left.is_none() || !sites[site].is_anothers)
            }
            Who::Running(job) => running(job).is_some_and(|(_, pod)| allows(pod, site)),
        };
        let mobility = |who| running(who).map_or(Mobility::Fixed, |(uid, pod)| attitude(uid, pod));
        let priority = members.iter().map(|pod| pod.priority).min()?;
        let must_part = members.iter().any(|pod| pod.must_part);
        let is_gang = members.len() > 1;
        let would_part = is_gang && members.iter().any(|pod| pod.constraints.prefer_distance());
        let is_liked = |who, site: usize| match (who, &sites[site].node) {
            (Who::Newcomer(at), Some(node)) => members[at].constraints.like(&sites[site].name, node),
            _ => true,
        };
        // kube-scheduler weighs a single pod's soft rules. A gang's are given up one after the other.
        let tries = [
            (would_part, true, true),
            (would_part, true, false),
            (is_gang, must_part, true),
            (true, must_part, false),
        ];
        let places =
            tries.into_iter().filter(|(is_tried, ..)| *is_tried).find_map(|(_, keep_apart, is_choosy)| {
                let may_use = |who, site| may_use(who, site) && (!is_choosy || is_liked(who, site));
                find_room(fleet, &Newcomers { needs: &needs, priority, keep_apart }, mobility, may_use)
            })?;
        let charge = places.iter().map(|place| site::charge(&place.grant)).sum();
        left.is_none_or(|left| left >= charge).then_some(places)
    }
}
