//! Keeping the node's ResourceSlices as its GPUs are. They make one pool, which has the node's name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use gpuyard_core::text::digest;
use kube::api::{DeleteParams, DynamicObject, ListParams, PostParams};
use kube::runtime::watcher::Config;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::slices::{self, Described, Gates};
use super::{DRIVER, claim};
use crate::Error;
use crate::api::{Kind, owned_by_node, unless_missing};
use crate::connection::answer;
use crate::model::records::{Report, Uid};
use crate::node::grants::Grant;
use crate::node::{Complaint, Labels, PUBLISH_EVERY, Shared};
use crate::retry::Backoff;
use crate::watch::{Change, follow};

/// Of the pool's devices as they were written. The API server changes how amounts are spelt.
const DIGEST: &str = "gpuyard.io/digest";
const LONGEST_START: usize = 200;
/// The gates, the node and the claims are read again this often.
const REVIEW_EVERY: Duration = Duration::from_secs(600);

#[derive(Clone)]
struct Review {
    node_uid: Uid,
    gates: Gates,
    server_minor: Option<u32>,
    at: Instant,
}

struct Publisher {
    shared: Arc<Shared>,
    known: Option<Review>,
    /// By name, as last written.
    devices: Option<(BTreeMap<String, Described>, Instant)>,
    labels: Option<Labels>,
    /// The pods that were on the GPUs when the claims were last read.
    pods: BTreeSet<Uid>,
    lacks: Complaint,
}

fn selector(shared: &Shared) -> String {
    format!("spec.nodeName={},spec.driver={DRIVER}", shared.settings.node)
}

/// It never returns.
pub async fn publish(shared: Arc<Shared>, reports: watch::Receiver<Report>) {
    // A kubelet that starts deletes them all.
    let has_lost_one = Arc::new(AtomicBool::new(false));
    let flag = has_lost_one.clone();
    tokio::spawn(follow(
        shared.server.clone(),
        Kind::ResourceSlice,
        Config::default().fields(&selector(&shared)),
        move |change| {
            flag.fetch_or(matches!(change, Change::Object(_, None)), Ordering::Relaxed);
        },
    ));
    let mut publisher = Publisher {
        shared: shared.clone(),
        known: None,
        devices: None,
        labels: None,
        pods: BTreeSet::new(),
        lacks: Complaint::default(),
    };
    let (mut backoff, mut failure, mut problem) =
        (Backoff::default(), Complaint::default(), Complaint::default());
    loop {
        tokio::time::sleep(PUBLISH_EVERY).await;
        let report = reports.borrow().clone();
        if report.gpus.is_empty() && report.problem.is_none() {
            continue;
        }
        problem.set(report.problem.as_ref().map(|problem| format!("no GPU is offered, since {problem}")));
        let result = publisher.step(&report, has_lost_one.swap(false, Ordering::Relaxed)).await;
        failure.set(result.as_ref().err().map(|error| format!("{error}; trying again")));
        match result {
            Ok(()) => backoff.succeeded(),
            Err(error) => {
                publisher.known = None;
                tokio::time::sleep(shared.pause_after(&error, &mut backoff)).await;
            }
        }
    }
}

impl Publisher {
    async fn step(&mut self, report: &Report, has_lost_one: bool) -> Result<(), Error> {
        let known = self.known.clone().filter(|known| known.at.elapsed() < REVIEW_EVERY && !has_lost_one);
        let is_review = known.is_none();
        let known = match known {
            Some(known) => known,
            None => self.review().await?,
        };
        let pods: BTreeSet<_> =
            report.gpus.iter().flat_map(|gpu| gpu.pods.iter().flat_map(BTreeMap::keys)).cloned().collect();
        let is_known = |uid: &Uid| {
            self.pods.contains(uid)
                || self.shared.handover().grants().any(|(_, grant)| grant.pods.contains_key(uid))
        };
        if is_review || !pods.iter().all(is_known) {
            self.read_claims(&pods).await?;
            self.pods = pods;
        }

        let wanted: BTreeMap<_, _> = {
            let handover = self.shared.handover();
            let grants: Vec<_> =
                handover.grants().map(|(_, grant)| grant).filter(|grant| grant.books()).collect();
            let describe = |gpu| slices::describe(gpu, report, &grants, known.gates);
            report.gpus.iter().map(|gpu| (slices::device_name(&gpu.device.key().0), describe(gpu))).collect()
        };
        let health = |devices: &BTreeMap<String, Described>| {
            Vec::from_iter(devices.iter().map(|(name, it)| (name.clone(), it.is_faulty)))
        };
        let is_due = self.devices.as_ref().is_none_or(|(last, written)| {
            health(last) != health(&wanted)
                || (*last != wanted && written.elapsed() >= self.shared.settings.report_every)
        });
        if is_due {
            self.write(&wanted, &known).await?;
            self.devices = Some((wanted, Instant::now()));
        } else if let Some((last, _)) = self.devices.as_ref().filter(|_| is_review) {
            self.write(last, &known).await?;
        }
        self.shared.publish_labels(&known.node_uid, &mut self.labels).await
    }

    /// Finds out what the cluster can do, and says what it lacks.
    async fn review(&mut self) -> Result<Review, Error> {
        let server = &self.shared.server;
        let node = server.node_uid(&self.shared.settings.node).await?;
        let trial = PostParams { dry_run: true, ..PostParams::default() };
        let probe =
            self.slice("probe", &node, json!({"name": "probe", "resourceSliceCount": 1}), &[Gates::probe()]);
        let echo =
            answer("try a ResourceSlice", server.all(Kind::ResourceSlice).create(&trial, &probe)).await?;
        let gates = Gates::of(&echo.data["spec"]["devices"][0]);
        let class =
            unless_missing(answer("read the DeviceClass", server.all(Kind::DeviceClass).get(DRIVER)).await)?;
        let has_resource = class.is_some_and(|class| class.data["spec"]["extendedResourceName"].is_string());
        let needs = [
            (gates.shares, "without DRAConsumableCapacity, each claim gets a whole GPU"),
            (gates.taints, "without DRADeviceTaints, a faulty GPU is withdrawn and not tainted"),
            (has_resource, "without DRAExtendedResource, a pod needs a claim to get a GPU"),
        ];
        let lacking: Vec<_> =
            needs.into_iter().filter(|(is_there, _)| !is_there).map(|(_, effect)| effect).collect();
        self.lacks.set(
            (!lacking.is_empty()).then(|| format!("the cluster lacks feature gates: {}", lacking.join("; "))),
        );
        if self.known.as_ref().is_none_or(|before| before.node_uid != node) {
            self.labels = None;
        }
        let server_minor = server.minor_version().await?;
        Ok(self.known.insert(Review { node_uid: node, gates, server_minor, at: Instant::now() }).clone())
    }

    /// The kubelet doesn't tell of a second pod that shares a claim, nor of a claim that went while its own state was lost.
    async fn read_claims(&self, on_gpus: &BTreeSet<Uid>) -> Result<(), Error> {
        let grants: Vec<_> = self.shared.handover().grants().map(|(_, grant)| grant.clone()).collect();
        for grant in grants {
            let Some(request) = grant.claim.clone() else { continue };
            let found = self.shared.server.get(Kind::ResourceClaim, &request.claim).await?;
            let is_in_use = |claim: &DynamicObject| {
                claim.metadata.uid.as_ref() == Some(&grant.owner)
                    && claim.data["status"]["reservedFor"].is_array()
            };
            let pods = found.filter(is_in_use).map(|claim| claim::pods_of(&claim));
            let mut handover = self.shared.handover();
            // The kubelet may have taken it back meanwhile.
            let is_held = handover.grants().any(|(_, held)| *held == grant);
            match pods {
                Some(pods) if is_held => _ = handover.give(&request.name, Grant { pods, ..grant }),
                None if !grant.pods.keys().any(|uid| on_gpus.contains(uid)) => {
                    handover.take_back(|held| *held == grant)
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn slice(&self, suffix: &str, node_uid: &str, pool: Value, devices: &[Value]) -> DynamicObject {
        let node = &self.shared.settings.node;
        // A node's name can be as long as a slice's.
        let start = node[..node.len().min(LONGEST_START)].trim_end_matches(['.', '-']);
        let name = format!("{start}-gpuyard-{:08x}-{suffix}", digest(&[node]));
        let spec = json!({"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices});
        let mut slice =
            DynamicObject::new(&name, &Kind::ResourceSlice.resource()).data(json!({"spec": spec}));
        slice.metadata.owner_references = Some(vec![owned_by_node(node, node_uid)]);
        slice
    }

    /// It changes nothing if they are as wanted already.
    async fn write(&self, wanted: &BTreeMap<String, Described>, known: &Review) -> Result<(), Error> {
        let api = self.shared.server.all(Kind::ResourceSlice);
        let everything = ListParams::default().fields(&selector(&self.shared));
        let mut present = answer("list the node's ResourceSlices", api.list(&everything)).await?.items;
        let mut devices: Vec<_> = wanted.values().filter(|it| !it.is_withheld).map(|it| &it.device).collect();
        devices.sort_by_key(|device| device["attributes"]["index"]["int"].as_u64());
        let parts = slices::arrange(&devices, known.gates, known.server_minor);
        let mark =
            BTreeMap::from([(DIGEST.to_owned(), format!("{:08x}", digest(&[&json!(parts).to_string()])))]);
        let generations: BTreeSet<_> =
            present.iter().filter_map(|slice| slice.data["spec"]["pool"]["generation"].as_u64()).collect();
        let is_current = |slice: &DynamicObject| {
            slice.metadata.annotations.as_ref().is_some_and(|all| all.get(DIGEST) == mark.get(DIGEST))
        };
        if present.len() == parts.len() && generations.len() <= 1 && present.iter().all(is_current) {
            return Ok(());
        }

        let generation = generations.last().map_or(1, |last| last.saturating_add(1));
        let pool = json!({"name": self.shared.settings.node, "generation": generation, "resourceSliceCount": parts.len()});
        for (position, devices) in parts.iter().enumerate() {
            let mut slice = self.slice(&position.to_string(), &known.node_uid, pool.clone(), devices);
            slice.metadata.annotations = Some(mark.clone());
            let name = slice.metadata.name.clone().unwrap_or_default();
            let before = present.extract_if(.., |before| before.metadata.name == slice.metadata.name).last();
            match before {
                Some(before) => {
                    slice.metadata.resource_version = before.metadata.resource_version;
                    answer("write a ResourceSlice", api.replace(&name, &PostParams::default(), &slice))
                        .await?
                }
                None => answer("make a ResourceSlice", api.create(&PostParams::default(), &slice)).await?,
            };
        }
        for name in present.into_iter().filter_map(|slice| slice.metadata.name) {
            unless_missing(
                answer("delete a ResourceSlice", api.delete(&name, &DeleteParams::default())).await,
            )?;
        }
        Ok(())
    }
}
