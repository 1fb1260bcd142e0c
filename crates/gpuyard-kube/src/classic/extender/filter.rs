//! Answering kube-scheduler's questions about a pod, from the view alone.

use std::collections::{BTreeMap, BTreeSet};

use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::Grant;
use gpuyard_core::units::{Bytes, MilliCpus};
use serde::{Deserialize, Serialize};

use super::queue::Queue;
use crate::classic::booking::BIND_WITHIN;
use crate::model::ask::Ask;
use crate::model::gang::Membership;
use crate::model::objects::Pod;
use crate::model::records::{Booking, Uid, now};
use crate::model::view::View;

pub const STARTING: &str = "gpuyard's extender is still reading the cluster";
const CHOSEN_SCORE: i64 = 10;
/// Where a pod's own preferences rule the chosen node out, it should still leave the empty nodes empty.
const IN_USE_SCORE: i64 = 5;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Question {
    #[serde(alias = "pod")]
    pub pod: Pod,
    #[serde(alias = "nodenames")]
    pub node_names: Option<Vec<String>>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Filtered<'a> {
    pub node_names: Vec<&'a str>,
    /// Not `FailedNodes`, since kube-scheduler's preemption can't tell whose leaving would help.
    pub failed_and_unresolvable_nodes: BTreeMap<&'a str, String>,
    error: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Score<'a> {
    host: &'a str,
    score: i64,
}

impl<'a> Filtered<'a> {
    fn failed(error: &str) -> Self {
        Self { error: error.to_owned(), ..Self::default() }
    }

    fn sort(names: &'a [String], mut refusal: impl FnMut(&str) -> Option<String>) -> Self {
        let mut answer = Self::default();
        for name in names {
            match refusal(name) {
                Some(reason) => _ = answer.failed_and_unresolvable_nodes.insert(name, reason),
                None => answer.node_names.push(name),
            }
        }
        answer
    }

    /// Refuses those that are left, but for any that is `spared`.
    fn narrowed(mut self, spared: Option<&str>, reason: &str) -> Self {
        for name in self.node_names.extract_if(.., |name| Some(*name) != spared) {
            self.failed_and_unresolvable_nodes.insert(name, reason.to_owned());
        }
        self
    }
}

pub fn filter<'a>(
    view: &mut View,
    queue: &mut Queue,
    Question { pod, node_names }: &'a Question,
) -> Filtered<'a> {
    let Some(names) = node_names else {
        return Filtered::failed("gpuyard's extender needs nodeCacheCapable: true");
    };
    let needs = match Ask::of(pod, &view.resource) {
        Ok(None) => return Filtered::sort(names, |_| None),
        Ok(Some(_)) if view.awaited_lists > 0 => return Filtered::failed(STARTING),
        Ok(Some(ask)) => ask.needs,
        Err(problem) => {
            return Filtered::sort(names, |_| {
                Some(format!("node(s) can't take the pod as it is written: {problem}"))
            });
        }
    };
    let (uid, priority) = (pod.uid().to_owned(), view.precedence(pod.uid(), pod.spec.priority));
    queue.note_question(&uid);
    queue.defend(view, priority);
    view.settle(std::slice::from_ref(&uid), priority);
    let quota_left = view.quota_left(&pod.name().namespace);
    let answer = Filtered::sort(names, |name| view.refusal(view.number_of(name), &needs, quota_left));
    let open: BTreeSet<_> = answer.node_names.iter().filter_map(|name| view.number_of(name)).collect();

    match place_in_gang(view, queue, pod, &open) {
        Err(reason) => answer.narrowed(None, &format!("node(s) can't take it yet, since {reason}")),
        Ok(Some(site)) => {
            answer.narrowed(Some(&view.sites[site].name), "node(s) are not where its gang has a place for it")
        }
        Ok(None) => {
            view.assume(&uid, None);
            let best = best_place(view, &uid, needs, &open);
            view.assume(
                &uid,
                best.map(|grant| (grant.node, Booking::of(pod.name(), &grant, now() + BIND_WITHIN))),
            );
            answer
        }
    }
}

/// The node that is held for it. `None` if it can be placed by itself.
fn place_in_gang(
    view: &mut View,
    queue: &mut Queue,
    pod: &Pod,
    open: &BTreeSet<usize>,
) -> Result<Option<usize>, String> {
    let uid = pod.uid().to_owned();
    if Membership::of(pod).is_none() {
        return Ok(None);
    }
    if !view.pods.contains_key(&uid) {
        return Err("its gang has yet to be read".to_owned());
    }
    if let Some(site) = view.assumed_site(&uid).filter(|site| open.contains(site)) {
        return Ok(Some(site));
    }
    view.assume(&uid, None);
    match view.party_of(&uid)? {
        party if party.len() == 1 => Ok(None),
        party => queue.place_gang(view, &party, view.precedence(&uid, pod.spec.priority), open).map(Some),
    }
}

fn best_place(view: &mut View, uid: &Uid, needs: Needs, open: &BTreeSet<usize>) -> Option<Grant> {
    open.first()?;
    // kube-scheduler has the last word on CPUs and RAM, so ours only guide the choice.
    let gpus_alone = Needs { cpus: MilliCpus::ZERO, ram: Bytes::ZERO, ..needs.clone() };
    let held = view.booked_for(uid).find(|(site, _)| open.contains(site));
    if let Some((site, gpus)) = held.map(|(site, booking)| (site, booking.gpus.iter().cloned().collect()))
        && let Some(grant) =
            view.fleet.place(&Needs { allowed: Some(gpus), ..gpus_alone.clone() }, |other| other == site)
    {
        return Some(grant);
    }
    [needs, gpus_alone].iter().find_map(|needs| view.fleet.place(needs, |site| open.contains(&site)))
}

/// A node that isn't listed scores nothing.
pub fn prioritize<'a>(view: &View, question: &'a Question) -> Vec<Score<'a>> {
    let chosen = view.assumed_site(question.pod.uid());
    let score = |host: &'a String| match view.number_of(host)? {
        site if Some(site) == chosen => Some(Score { host, score: CHOSEN_SCORE }),
        site => (!view.sites[site].booked_pods.is_empty()).then_some(Score { host, score: IN_USE_SCORE }),
    };
    question.node_names.iter().flatten().filter_map(score).collect()
}
