//! A kube-scheduler extender. `filter` chooses a node and its GPUs, `prioritize` steers the pod there, and `bind` books them.

mod http;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use gpuyard_core::request::Needs;
use gpuyard_core::units::{Bytes, MilliCpus, Millis};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::http::probe;
use crate::api::{Cluster, Server};
use crate::ask::Ask;
use crate::booking::{BIND_WITHIN, Failure, OpenLedger, persist};
use crate::objects::{Pod, PodName};
use crate::records::{Booking, now};
use crate::watch::Watched;
use crate::{Error, site};

/// For people to read. The booking that counts is in the node's ledger.
const CHOSEN: &str = "gpuyard.io/gpus";
const HIGHEST_SCORE: i64 = 10;
/// Less than the time that the chart has kube-scheduler wait.
const BIND_PATIENCE: Duration = Duration::from_secs(20);
const STARTING: &str = "gpuyard's extender is still reading the cluster";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Question {
    #[serde(alias = "pod")]
    pub pod: Pod,
    #[serde(alias = "nodenames")]
    node_names: Option<Vec<String>>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Filtered<'a> {
    node_names: Vec<&'a str>,
    /// Not `FailedNodes`, since kube-scheduler's preemption can't tell whose leaving would help.
    failed_and_unresolvable_nodes: BTreeMap<&'a str, String>,
    error: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Score<'a> {
    host: &'a str,
    score: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Binding {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

struct Extender {
    server: Server,
    view: Watched,
    lock_time: Millis,
    /// So that of this process's bindings for a node, only one at a time asks the API server about its lock.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

/// Returns only with an error.
pub fn run(cluster: Cluster, address: SocketAddr, lock_time: Millis) -> Result<(), Error> {
    crate::connection::runtime()?.block_on(async {
        let server = Server::connect(cluster).await?;
        let extender = Extender { view: Watched::start(&server), server, lock_time, turns: Mutex::default() };
        http::serve(address, Arc::new(extender)).await
    })
}

impl Extender {
    fn is_ready(&self) -> bool {
        self.view.lock().awaited_lists == 0
    }

    fn filter<'a>(&self, question: &'a Question) -> Filtered<'a> {
        let failed = |error: &str| Filtered { error: error.to_owned(), ..Filtered::default() };
        let Some(names) = &question.node_names else {
            return failed("gpuyard's extender needs nodeCacheCapable: true");
        };
        let names = names.iter().map(String::as_str);
        let needs = match Ask::of(&question.pod, &self.server.cluster.resource) {
            Ok(None) => return Filtered { node_names: names.collect(), ..Filtered::default() },
            Ok(Some(_)) if !self.is_ready() => return failed(STARTING),
            Ok(Some(ask)) => ask.needs,
            Err(problem) => {
                let reason = format!("node(s) can't take the pod as it is written: {problem}");
                return Filtered {
                    failed_and_unresolvable_nodes: names.map(|name| (name, reason.clone())).collect(),
                    ..Filtered::default()
                };
            }
        };
        let (mut view, uid, mut answer) = (self.view.lock(), question.pod.uid(), Filtered::default());
        view.assume(uid, None);
        view.settle(Some(uid));
        let mut open = BTreeSet::new();
        for name in names {
            let site = view.number_of(name);
            match view.refusal(site, &needs) {
                Some(reason) => _ = answer.failed_and_unresolvable_nodes.insert(name, reason),
                None => {
                    answer.node_names.push(name);
                    open.extend(site);
                }
            }
        }
        // kube-scheduler has the last word on CPUs and RAM, so ours only guide the choice.
        let gpus_alone = Needs { cpus: MilliCpus::ZERO, ram: Bytes::ZERO, ..needs.clone() };
        let held = view
            .booked_for(uid)
            .find(|(site, _)| open.contains(site))
            .map(|(site, booking)| (site, booking.gpus.clone()));
        let as_held = held.and_then(|(site, gpus)| {
            view.fleet
                .place(&Needs { allowed: Some(gpus.into_iter().collect()), ..gpus_alone.clone() }, |other| {
                    other == site
                })
        });
        let best = as_held.or_else(|| {
            [needs, gpus_alone]
                .iter()
                .filter(|_| !open.is_empty())
                .find_map(|needs| view.fleet.place(needs, |site| open.contains(&site)))
        });
        let booking = |grant: &gpuyard_core::scheduler::Grant| {
            let (gpus, memory) = site::taken_by(grant);
            (
                grant.node,
                Booking {
                    pod: question.pod.name(),
                    gpus,
                    memory,
                    until: now() + BIND_WITHIN,
                    is_hold: false,
                },
            )
        };
        view.assume(uid, best.as_ref().map(booking));
        answer
    }

    /// A node that isn't listed scores nothing.
    fn prioritize<'a>(&self, question: &'a Question) -> Vec<Score<'a>> {
        let view = self.view.lock();
        let chosen = view.assumed_site(question.pod.uid()).map(|site| &view.sites[site].name);
        question
            .node_names
            .iter()
            .flatten()
            .filter(|name| Some(*name) == chosen)
            .map(|host| Score { host, score: HIGHEST_SCORE })
            .collect()
    }

    async fn bind(&self, binding: Binding) -> Value {
        let pod = PodName { namespace: binding.pod_namespace.clone(), name: binding.pod_name.clone() };
        let turn = {
            let mut turns = self.turns.lock().unwrap_or_else(PoisonError::into_inner);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(&binding.node).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(binding.node.clone(), Arc::downgrade(&turn));
            turn
        };
        let began = std::time::Instant::now();
        let result = match tokio::time::timeout(BIND_PATIENCE, turn.lock()).await {
            Ok(_turn) => {
                persist(BIND_PATIENCE.saturating_sub(began.elapsed()), || self.try_to_bind(&pod, &binding))
                    .await
            }
            Err(_) => Err(Failure::Busy("other pods are being bound there".to_owned())),
        };
        let error =
            result.err().map(|failure| format!("gpuyard can't bind {pod} to {}: {failure}", binding.node));
        if let Some(error) = &error {
            self.view.lock().assume(&binding.pod_uid, None);
            tracing::warn!("{error}");
        }
        json!({"Error": error.unwrap_or_default()})
    }

    /// The view may be behind, but a booking that is kept too long gives no GPU out twice.
    fn may_have_lapsed(&self, book: &OpenLedger, node: &str) -> bool {
        let view = self.view.lock();
        let is_in_use =
            |uid| view.number_of(node).is_some_and(|site| view.sites[site].booked_pods.contains(uid));
        book.ledger.lock.is_some() || !book.ledger.bookings.keys().all(is_in_use)
    }

    async fn try_to_bind(
        &self,
        name: &PodName,
        Binding { pod_uid: uid, node, .. }: &Binding,
    ) -> Result<(), Failure> {
        let pod = self
            .server
            .pod(name)
            .await?
            .filter(|pod| pod.uid() == uid)
            .ok_or(Failure::Refused("it has been deleted".to_owned()))?;
        match &pod.spec.node_name {
            // An earlier try's answer was lost.
            Some(bound) if bound == node => return Ok(()),
            Some(bound) => return Err(Failure::Refused(format!("it is on {bound} already"))),
            None => {}
        }
        let Some(ask) = Ask::of(&pod, &self.server.cluster.resource).map_err(Failure::Refused)? else {
            return Ok(self.server.bind(name, uid, node, json!({})).await?);
        };
        let mut book = OpenLedger::read(&self.server, node).await?;
        // Only the pods tell a new node from one whose ledger was deleted.
        if !book.exists() || self.may_have_lapsed(&book, node) {
            book.prune(&self.server).await?;
        }
        if !book.exists()
            && book.pods.iter().any(|pod| matches!(Ask::of(pod, &self.server.cluster.resource), Ok(Some(_))))
        {
            return Err(Failure::Busy(
                "its bookings have been deleted, and its node agent has yet to restore them".to_owned(),
            ));
        }
        if book.ledger.lock.as_ref().is_some_and(|(holder, _)| holder != uid) {
            return Err(Failure::Busy("its kubelet has yet to take the pod before".to_owned()));
        }
        let booking = {
            let mut view = self.view.lock();
            let site = view
                .number_of(node)
                .filter(|_| view.awaited_lists == 0)
                .ok_or(Failure::Busy(STARTING.to_owned()))?;
            let report = view.sites[site]
                .report
                .clone()
                .unwrap_or(Err("it has no gpuyard node agent".to_owned()))
                .map_err(Failure::Refused)?;
            let preferred = view
                .booked_for(uid)
                .find(|(other, _)| *other == site)
                .map(|(_, booking)| booking.gpus.clone());
            let booking = book.add(&report, (name, uid), &ask.needs, &preferred.unwrap_or_default())?;
            view.assume(uid, Some((site, booking.clone())));
            booking
        };
        book.ledger.lock = Some((uid.clone(), now() + self.lock_time));
        book.save(&self.server, None).await?;
        let gpus: Vec<_> = booking.gpus.iter().map(|gpu| gpu.0.as_str()).collect();
        Ok(self.server.bind(name, uid, node, json!({CHOSEN: gpus.join(",")})).await?)
    }
}
