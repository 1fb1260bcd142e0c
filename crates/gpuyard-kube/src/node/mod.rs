//! The node agent: a device plugin, and the publisher of the node's report and labels.

mod admission;
mod kubelet;
mod messages;
mod plugin;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpuyard_core::inventory::Device;
use gpuyard_core::metrics::usage::{Consumer, PodUse};
use serde_json::json;
use tokio::sync::watch;

use self::kubelet::Kubelet;
use self::messages::{KubeletPod, Offer};
use self::plugin::Plugin;
use crate::Error;
use crate::api::{Cluster, Server};
use crate::booking::{Failure, OpenLedger};
use crate::objects::PodName;
use crate::records::{HEARTBEAT, Ledger, REPORT_OF, Report, Uid};
use crate::retry::Backoff;

/// A pod is over its booking once this many samples in a row say so.
const OVER_FOR: u32 = 3;
/// An eviction that a disruption budget forbids is asked for again after this many.
const EVICT_EVERY: u32 = 30;
/// The kubelet throttles all its pod-resources clients together, and hanging up on it fails the pod that it is admitting.
const MISSES_FORGIVEN: u32 = 2;

#[derive(Debug, Clone)]
pub enum Handover {
    /// `NVIDIA_VISIBLE_DEVICES`, for NVIDIA's container toolkit.
    Variable,
    /// As devices of this kind, named by UUID.
    Cdi(String),
}

#[derive(Debug, Clone)]
pub struct Settings {
    pub node: String,
    pub kubelet_dir: PathBuf,
    /// How many slots each GPU is offered as.
    pub shares: u32,
    pub handover: Handover,
    /// The least time between two reports that differ only in use.
    pub report_every: Duration,
    pub evicts_overuse: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Sample {
    pub devices: Vec<Device>,
    /// What is wrong with the driver.
    pub problem: Option<String>,
    pub consumers: Vec<Consumer>,
}

#[derive(Default)]
struct State {
    report: Report,
    /// As last read or written here.
    ledger: Ledger,
    kubelet_pods: Vec<KubeletPod>,
    /// How many of each pod's containers have been given GPUs.
    served: BTreeMap<Uid, usize>,
    labels: Option<BTreeMap<String, String>>,
    /// For how many samples each pod has been over its booking, and what to tell it.
    over: BTreeMap<Uid, (u32, PodName, String)>,
    /// Those that are still to be told, or evicted.
    due: BTreeSet<Uid>,
}

struct Agent {
    server: Server,
    settings: Settings,
    kubelet: Kubelet,
    state: Mutex<State>,
    offer: watch::Sender<Offer>,
}

/// The agent works on a thread of its own, so that the API server never holds up sampling.
#[derive(Clone)]
pub struct NodeAgent {
    agent: Arc<Agent>,
    samples: watch::Sender<Sample>,
}

impl NodeAgent {
    pub fn start(cluster: Cluster, settings: Settings) -> Result<Self, Error> {
        if !gpuyard_core::labels::legal::is_subdomain(&settings.node) {
            return Err(Error::Name { what: "node name", name: settings.node });
        }
        let runtime = crate::connection::runtime()?;
        let (server, kubelet) =
            (runtime.block_on(Server::connect(cluster))?, Kubelet(settings.kubelet_dir.clone()));
        let agent = Arc::new(Agent {
            server,
            settings,
            kubelet,
            state: Mutex::default(),
            offer: watch::Sender::default(),
        });
        let (samples, received) = watch::channel(Sample::default());
        let work = futures_util::future::join(
            agent.clone().sync_with_kubelet(received),
            agent.clone().sync_with_server(),
        );
        std::thread::Builder::new()
            .name("gpuyard-kube".to_owned())
            .spawn(move || runtime.block_on(work))
            .map_err(|error| Error::Client(error.to_string()))?;
        Ok(Self { agent, samples })
    }

    /// Call once a second. Gives what each pod has.
    pub fn observe(&self, sample: Sample) -> Vec<PodUse> {
        let mut state = self.agent.state();
        let rows = report::pods(&sample, &state.kubelet_pods, &state.ledger);
        let before = std::mem::take(&mut state.over);
        for (uid, row) in &rows {
            if let (Some(uid), Some(booked), Some(used)) = (uid, row.booked_bytes, row.memory_bytes)
                && used > booked
            {
                let samples = before.get(uid).map_or(1, |(samples, ..)| samples.saturating_add(1));
                let pod = PodName { namespace: row.namespace.clone(), name: row.pod.clone() };
                state.over.insert(
                    uid.clone(),
                    (samples, pod, format!("it uses {used} of GPU {}, and asked for {booked}", row.gpu)),
                );
                if samples % EVICT_EVERY == OVER_FOR {
                    state.due.insert(uid.clone());
                }
            }
        }
        self.samples.send_replace(sample);
        rows.into_iter().map(|(_, row)| row).collect()
    }

    pub fn set_labels(&self, labels: BTreeMap<String, String>) {
        self.agent.state().labels = Some(labels);
    }
}

/// What the API server has been told.
#[derive(Default)]
struct Published {
    report: Option<(Report, Instant)>,
    labels: Option<BTreeMap<String, String>>,
    /// The node's uid, and when that and the ledger were last looked at.
    node: Option<(Uid, Instant)>,
    warned: BTreeSet<Uid>,
}

impl Agent {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A complaint that lasts is logged once.
    fn complain(last: &mut Option<String>, now: Option<String>) {
        if let Some(complaint) = &now
            && now != *last
        {
            tracing::warn!("{complaint}");
        }
        *last = now;
    }

    async fn sync_with_kubelet(self: Arc<Self>, mut samples: watch::Receiver<Sample>) {
        let (mut plugin, mut complaint, mut misses) = (None::<Plugin>, None, 0_u32);
        while samples.changed().await.is_ok() {
            // Until the kubelet has said which GPUs another plugin has given out, none can be offered.
            let kubelet_pods = self.kubelet.kubelet_pods().await;
            let conflict = self
                .kubelet
                .other_plugin()
                .await
                .map(|socket| format!("another device plugin ({socket}) offers its GPUs"));
            plugin.take_if(|plugin| !plugin.is_reachable(&self));
            misses = if kubelet_pods.is_ok() { 0 } else { misses.saturating_add(1) };
            let is_forgiven = plugin.is_some() && misses <= MISSES_FORGIVEN;
            let mut trouble = conflict.or(kubelet_pods.as_ref().err().filter(|_| !is_forgiven).cloned());
            let mut report = {
                let mut state = self.state();
                if let Ok(kubelet_pods) = kubelet_pods {
                    state.kubelet_pods = kubelet_pods;
                }
                report::of(&samples.borrow_and_update(), &state.kubelet_pods)
            };
            report.problem = trouble.clone().or(report.problem);
            let offer = plugin::offer(&report, self.settings.shares);
            self.offer.send_if_modified(|known| std::mem::replace(known, offer) != *known);
            self.state().report = report.clone();

            plugin.take_if(|_| trouble.is_some());
            // A kubelet that has just restarted turns away the pods whose slots aren't healthy.
            if plugin.is_none() && report.problem.is_none() {
                match Plugin::start(&self).await {
                    Ok(started) => {
                        tracing::info!(
                            "offering {} as {}",
                            gpuyard_core::text::count(report.gpus.len(), "GPU"),
                            self.server.cluster.resource
                        );
                        plugin = Some(started);
                    }
                    Err(cause) => (trouble, self.state().report.problem) = (Some(cause.clone()), Some(cause)),
                }
            }
            Self::complain(
                &mut complaint,
                trouble.or(report.problem).map(|trouble| format!("no GPU is offered, since {trouble}")),
            );
        }
    }

    async fn sync_with_server(self: Arc<Self>) {
        let (mut published, mut backoff, mut complaint) = (Published::default(), Backoff::default(), None);
        let mut pause = Duration::ZERO;
        loop {
            tokio::time::sleep(pause.max(Duration::from_millis(500))).await;
            let failure = self.publish(&mut published).await.err();
            pause = match &failure {
                None => {
                    backoff.succeeded();
                    Duration::ZERO
                }
                Some(Failure::Api(error)) => {
                    backoff.failed(error, Instant::now()).unwrap_or(self.settings.report_every)
                }
                Some(_) => self.settings.report_every,
            };
            published.node.take_if(|_| failure.is_some());
            Self::complain(&mut complaint, failure.map(|failure| format!("{failure}; trying again")));
        }
    }

    async fn publish(&self, published: &mut Published) -> Result<(), Failure> {
        let (server, node, heartbeat) = (&self.server, &self.settings.node, HEARTBEAT.as_duration());
        let (report, labels) = {
            let state = self.state();
            (state.report.clone(), state.labels.clone())
        };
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
                || (then.elapsed() >= self.settings.report_every && report::differ_in_use(last, &report))
        });
        if known.is_none() {
            // This also drops the bookings of pods that have ended, so that what they have left behind counts.
            let mut book = OpenLedger::open(server, node).await?;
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
        if labels != published.labels {
            server.label_node(node, &uid, &labels).await?;
            published.labels = labels;
        }
        Ok(())
    }

    async fn deal_with_overuse(&self, warned: &mut BTreeSet<Uid>) {
        let due = std::mem::take(&mut self.state().due);
        for uid in due {
            let Some((_, pod, complaint)) = self.state().over.get(&uid).cloned() else { continue };
            if warned.insert(uid.clone()) {
                let fate = if self.settings.evicts_overuse {
                    ", so it is evicted"
                } else {
                    "; its neighbours may run out"
                };
                self.server.tell(&pod, &uid, "GpuMemoryExceeded", &(complaint + fate)).await;
            }
            if self.settings.evicts_overuse
                && let Err(error) = self.server.evict(&pod, &uid, false).await
            {
                tracing::warn!("{error}");
            }
        }
    }
}
