//! The classic mode's node agent: a device plugin, and the publisher of the node's report.

mod admission;

mod pods;
mod service;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use gpuyard_core::metrics::usage::PodUse;
use gpuyard_core::text::count;
use serde_json::json;
use tokio::sync::watch;

use super::booking::OpenLedger;
use crate::grpc::Served;
use crate::grpc::device_plugin::Offer;
use crate::grpc::pod_resources::KubeletPod;
use crate::model::objects::ObjectName;
use crate::model::records::{HEARTBEAT, Ledger, REPORT_OF, Report, Uid};
use crate::node::grants::Grant;
use crate::node::kubelet::{Kubelet, foreign_owner};
use crate::node::{Complaint, Labels, PUBLISH_EVERY, Sample, Shared, lock, report};
use crate::retry::{Backoff, Failure};

/// A pod is over its booking once this many samples in a row say so.
const OVER_FOR: u32 = 3;
/// An eviction that a disruption budget forbids is asked for again after this many.
const EVICT_EVERY: u32 = 30;
/// The kubelet throttles all its pod-resources clients together, and hanging up on it fails the pod that it is admitting.
const MISSES_FORGIVEN: u32 = 2;

#[derive(Default)]
struct State {
    report: Report,
    /// As last read or written here.
    ledger: Ledger,
    kubelet_pods: Vec<KubeletPod>,
    /// How many of each pod's containers have been given GPUs.
    served: BTreeMap<Uid, usize>,
    /// For how many samples each pod has been over its booking, and what to tell it.
    over: BTreeMap<Uid, (u32, ObjectName, String)>,
    /// Those that are still to be told, or evicted.
    due: BTreeSet<Uid>,
}

pub struct Plugin {
    shared: Arc<Shared>,
    kubelet: Kubelet,
    state: Mutex<State>,
    /// By resource.
    offers: watch::Sender<BTreeMap<String, Offer>>,
}

/// What the API server has been told.
#[derive(Default)]
struct Published {
    report: Option<(Report, Instant)>,
    labels: Option<Labels>,
    /// The node's uid, and when that and the ledger were last looked at.
    node: Option<(Uid, Instant)>,
    warned: BTreeSet<Uid>,
}

impl Plugin {
    pub fn new(shared: Arc<Shared>) -> Arc<Self> {
        let kubelet = Kubelet(shared.settings.kubelet_dir.clone());
        Arc::new(Self { shared, kubelet, state: Mutex::default(), offers: watch::Sender::default() })
    }

    /// It never returns.
    pub async fn run(self: Arc<Self>, samples: watch::Receiver<Sample>) {
        futures_util::future::join(self.clone().sync_with_kubelet(samples), self.sync_with_server()).await;
    }

    /// It also notes which pods are over their bookings.
    pub fn pod_uses(&self, sample: &Sample) -> Vec<(Option<Uid>, PodUse)> {
        let mut state = self.state();
        let rows = pods::uses(sample, &state.kubelet_pods, &state.ledger);
        let before = std::mem::take(&mut state.over);
        for (uid, row) in &rows {
            if let (Some(uid), Some(booked), Some(used)) = (uid, row.booked_bytes, row.memory_bytes)
                && used > booked
            {
                let samples = before.get(uid).map_or(1, |(samples, ..)| samples.saturating_add(1));
                let pod = ObjectName { namespace: row.namespace.clone(), name: row.pod.clone() };
                state.over.insert(
                    uid.clone(),
                    (samples, pod, format!("it uses {used} of GPU {}, and asked for {booked}", row.gpu)),
                );
                if samples % EVICT_EVERY == OVER_FOR {
                    state.due.insert(uid.clone());
                }
            }
        }
        rows
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    async fn sync_with_kubelet(self: Arc<Self>, mut samples: watch::Receiver<Sample>) {
        let mut served = BTreeMap::<String, Served>::new();
        let (mut complaint, mut misses) = (Complaint::default(), 0_u32);
        while samples.changed().await.is_ok() {
            // Until the kubelet has said which GPUs another plugin has given out, none can be offered.
            let kubelet_pods = self.kubelet.kubelet_pods().await;
            let other_plugin = self.kubelet.other_plugin().await;
            served.retain(|_, served| served.is_reachable());
            misses = if kubelet_pods.is_ok() { 0 } else { misses.saturating_add(1) };
            let is_forgiven = !served.is_empty() && misses <= MISSES_FORGIVEN;
            let trouble =
                other_plugin.clone().or(kubelet_pods.as_ref().err().filter(|_| !is_forgiven).cloned());

            let mut report = report::of(&samples.borrow_and_update());
            report.problem = trouble.clone().or(report.problem);
            report.has_other_plugin = other_plugin.is_some();
            {
                let mut state = self.state();
                if let Ok(kubelet_pods) = kubelet_pods {
                    state.kubelet_pods = kubelet_pods;
                }
                for gpu in &mut report.gpus {
                    gpu.lent_to = foreign_owner(&gpu.device, &state.kubelet_pods).map(|(pod, _)| pod.pod());
                }
                state.report = report.clone();
            }
            let offers =
                service::offers(&report, &self.shared.server.cluster.resource, self.shared.settings.shares);
            self.offers.send_if_modified(|known| std::mem::replace(known, offers.clone()) != offers);

            served.retain(|resource, _| trouble.is_none() && offers.contains_key(resource));
            // A kubelet that has just restarted turns away the pods whose slots aren't healthy.
            for (resource, offer) in &offers {
                if report.problem.is_some() || served.contains_key(resource) {
                    continue;
                }
                match service::start(&self, resource).await {
                    Ok(started) => {
                        tracing::info!("offering {} as {resource}", count(offer.slots.len(), "slot"));
                        served.insert(resource.clone(), started);
                    }
                    Err(cause) => {
                        report.problem = Some(cause);
                        self.state().report.problem = report.problem.clone();
                    }
                }
            }
            complaint.set(report.problem.map(|problem| format!("no GPU is offered, since {problem}")));
        }
    }

    async fn sync_with_server(self: Arc<Self>) {
        let (mut published, mut backoff, mut complaint) =
            (Published::default(), Backoff::default(), Complaint::default());
        let mut pause = Duration::ZERO;
        loop {
            tokio::time::sleep(pause.max(PUBLISH_EVERY)).await;
            let failure = self.publish(&mut published).await.err();
            pause = match &failure {
                None => {
                    backoff.succeeded();
                    Duration::ZERO
                }
                Some(Failure::Api(error)) => self.shared.pause_after(error, &mut backoff),
                Some(_) => self.shared.settings.report_every,
            };
            published.node.take_if(|_| failure.is_some());
            complaint.set(failure.map(|failure| format!("{failure}; trying again")));
        }
    }

    async fn publish(&self, published: &mut Published) -> Result<(), Failure> {
        let (server, node, heartbeat) =
            (&self.shared.server, &self.shared.settings.node, HEARTBEAT.as_duration());
        let report = self.state().report.clone();
        if report == Report::default() {
            return Ok(());
        }
        let has_changed =
            published.report.as_ref().is_none_or(|(last, _)| report::differ_in_health(last, &report));
        let known = published
            .node
            .clone()
            .filter(|(_, then)| then.elapsed() < heartbeat && !has_changed)
            .map(|(uid, _)| uid);
        let uid = match &known {
            Some(uid) => uid.clone(),
            None => server.node_uid(node).await?,
        };
        if published.node.as_ref().is_none_or(|(before, _)| *before != uid) {
            published.report = None;
            published.labels = None;
        }
        let is_due = published.report.as_ref().is_none_or(|(last, then)| {
            report::differ_in_health(last, &report)
                || then.elapsed() >= heartbeat
                || (then.elapsed() >= self.shared.settings.report_every
                    && report::differ_in_use(last, &report))
        });
        if known.is_none() {
            // This also drops the bookings of pods that have ended, so that what they have left behind counts.
            let earlier: BTreeSet<_> =
                self.shared.handover().grants().map(|(_, grant)| grant.owner.clone()).collect();
            let mut book = OpenLedger::open(server, node).await?;
            // One that was made while the pods were listed may be of a pod that isn't among them.
            let is_gone = |grant: &Grant| {
                earlier.contains(&grant.owner)
                    && book.pods.iter().all(|pod| !grant.pods.contains_key(pod.uid()))
            };
            self.shared.handover().take_back(is_gone);
            self.restore(&mut book);
            // Without a sound report, an empty ledger might be a false one.
            if book.exists() || report.problem.is_none() {
                let ledger = book.save(server, Some(&uid)).await?;
                published.warned.retain(|uid| ledger.bookings.contains_key(uid));
                self.state().ledger = ledger;
            }
            published.node = Some((uid.clone(), Instant::now()));
        }
        if is_due {
            let name = format!("{REPORT_OF}{node}");
            server
                .swap_record(&name, server.record(&name).await?, Some((node, &uid)), &report, json!({}))
                .await?;
            published.report = Some((report, Instant::now()));
        }

        self.deal_with_overuse(&mut published.warned).await;
        Ok(self.shared.publish_labels(&uid, &mut published.labels).await?)
    }

    async fn deal_with_overuse(&self, warned: &mut BTreeSet<Uid>) {
        let due = std::mem::take(&mut self.state().due);
        for uid in due {
            let Some((_, pod, complaint)) = self.state().over.get(&uid).cloned() else { continue };
            if warned.insert(uid.clone()) {
                let fate = if self.shared.settings.evicts_overuse {
                    ", so it is evicted"
                } else {
                    "; its neighbours may run out"
                };
                self.shared.server.tell(&pod, &uid, "GpuMemoryExceeded", &(complaint + fate)).await;
            }
            if self.shared.settings.evicts_overuse
                && let Err(error) = self.shared.server.evict(&pod, &uid, false).await
            {
                tracing::warn!("{error}");
            }
        }
    }
}
