//! Advising the cluster's scheduler, which by itself spreads shares over all the GPUs.
//!
//! A new pod is given a preference for the node that our placer chooses, and its claim a preference for the GPUs there.
//! The scheduler stays the only one that allocates, so advice that is late or wrong costs only some packing.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use gpuyard_core::inventory::{Device, DeviceKey, Link, Memory};
use gpuyard_core::request::{Instances, Needs};
use gpuyard_core::units::Millis;
use kube::api::{DynamicObject, PostParams};
use serde_json::{Value, json};

use super::DRIVER;
use super::claim::{self, MEMORY, memory_in};
use super::slices::NVLINK_GROUP;
use crate::api::{Kind, Server};
use crate::connection::answer;
use crate::model::ask::{Ask, MOST_GPUS};
use crate::model::objects::{ObjectName, Pod};
use crate::model::records::{Booking, Gpu, Report, Uid, now};
use crate::model::view::View;
use crate::node::lock;
use crate::watch::{Key, Watched, apply};

/// A pod has no uid yet when it is advised on, so it is known by this.
const TICKET: &str = "gpuyard.io/advice";
const ADVICE_LASTS: Millis = Millis::seconds(30);

/// A GPU, and its NVLink group.
type Published = (Device, Option<u64>);

/// It is locked after the view.
#[derive(Default)]
struct State {
    /// By node, and then by the slice's name.
    gpus: HashMap<String, BTreeMap<String, Vec<Published>>>,
    node_of_slice: HashMap<String, String>,
    /// Each claim's nodes and its bookings' names there.
    booked: HashMap<Uid, Vec<(String, String)>>,
    /// Of the pods that have yet to be bound.
    tickets: HashMap<Uid, String>,
    advice: HashMap<String, Booking>,
    has_shares: bool,
}

pub struct Steering {
    server: Server,
    pub view: Watched,
    state: Arc<Mutex<State>>,
}

impl State {
    fn set_slice(&mut self, view: &mut View, name: String, slice: Option<DynamicObject>) {
        let spec = slice.as_ref().map(|slice| &slice.data["spec"]).filter(|spec| spec["driver"] == DRIVER);
        let named = spec.and_then(|spec| spec["nodeName"].as_str()).map(str::to_owned);
        let Some(node) = self.node_of_slice.remove(&name).or(named) else { return };
        let gpus = self.gpus.entry(node.clone()).or_default();
        gpus.remove(&name);
        if let Some(devices) = spec.and_then(|spec| spec["devices"].as_array()) {
            self.has_shares = devices.iter().any(|device| device["allowMultipleAllocations"] == true);
            self.node_of_slice.insert(name.clone(), node.clone());
            gpus.insert(name, devices.iter().filter_map(read_device).collect());
        }
        let linked = |(device, group): &Published| {
            let peers = gpus
                .values()
                .flatten()
                .filter(|(peer, theirs)| group.is_some() && theirs == group && peer.index != device.index);
            let links = peers.map(|(peer, _)| Link::new(peer.index, None, Some(1))).collect();
            Gpu { device: Device { links, ..device.clone() }, pods: Some(BTreeMap::new()), lent_to: None }
        };
        let mut all: Vec<_> = gpus.values().flatten().map(linked).collect();
        all.sort_by_key(|gpu| gpu.device.index);
        // A slice has no heartbeat. The kubelet deletes those of a driver that has gone.
        view.edit(&node).report = (!all.is_empty())
            .then(|| Ok(Report { time_ms: Millis(u64::MAX), gpus: all, ..Report::default() }));
        self.gpus.retain(|other, gpus| *other != node || !gpus.is_empty());
    }

    fn set_claim(&mut self, view: &mut View, Key { name, uid }: Key, claim: Option<DynamicObject>) {
        for (node, booking) in self.booked.remove(&uid).unwrap_or_default() {
            view.edit(&node).unrecorded.remove(&booking);
        }
        let results = claim.as_ref().map(claim::allocated).unwrap_or_default();
        for (position, result) in results.iter().enumerate().filter(|(_, result)| !result.admin_access) {
            let node = &result.pool;
            let memory = claim.as_ref().and_then(|claim| claim::share_of(claim, result));
            let booking = Booking {
                pod: name.clone(),
                gpus: vec![DeviceKey(result.device.clone())],
                memory,
                until: Millis::ZERO,
                is_hold: false,
            };
            view.edit(node).unrecorded.insert(format!("{uid}/{position}"), booking);
            self.booked.entry(uid.clone()).or_default().push((node.to_owned(), format!("{uid}/{position}")));
        }
    }

    /// Advice stops counting once its pod is bound or gone.
    fn note_pod(&mut self, view: &mut View, uid: &Uid, pod: Option<&DynamicObject>) {
        let carried = pod.and_then(|pod| pod.metadata.annotations.as_ref()?.get(TICKET)).cloned();
        let Some(ticket) = self.tickets.remove(uid).or(carried) else { return };
        match pod.is_some_and(|pod| pod.data["spec"]["nodeName"].is_null()) {
            true => _ = self.tickets.insert(uid.clone(), ticket),
            false => view.assume(&ticket, None),
        }
    }
}

/// `None` for a MIG instance, a placeholder, or one that is tainted. Its name stands for its UUID.
fn read_device(device: &Value) -> Option<Published> {
    let attributes = &device["attributes"];
    let capacity = &device["capacity"][MEMORY];
    let free = memory_in(&capacity["value"])?;
    let total = memory_in(&capacity["requestPolicy"]["default"]).unwrap_or(free).max(free);
    let gpu = Device {
        index: attributes["index"]["int"].as_u64()? as u32,
        uuid: Some(device["name"].as_str()?.to_owned()),
        name: attributes["model"]["string"].as_str().map(str::to_owned),
        memory: Some(Memory::own(total, None, free)),
        ..Device::default()
    };
    (attributes["type"]["string"] == "gpu" && device["taints"].is_null())
        .then(|| (gpu, attributes[NVLINK_GROUP]["int"].as_u64()))
}

/// A claim's one request, if that is for our GPUs and has no conditions, which only the scheduler can judge.
fn plain_request(spec: &Value) -> Option<&Value> {
    let [request] = &spec["devices"]["requests"].as_array()?[..] else { return None };
    let wish = &request["exactly"];
    let is_plain = wish["deviceClassName"] == DRIVER
        && wish["allocationMode"] != "All"
        && wish["adminAccess"] != true
        && [&wish["selectors"], &spec["devices"]["constraints"]].iter().all(|part| part.is_null());
    is_plain.then_some(wish)
}

impl Steering {
    pub fn start(server: Server) -> Self {
        let (view, state) = (Watched::new(&server), Arc::<Mutex<State>>::default());
        for kind in [Kind::Node, Kind::Pod, Kind::ResourceSlice, Kind::ResourceClaim] {
            let state = state.clone();
            view.add(&server, kind, move |view, key, object| match kind {
                Kind::ResourceSlice => lock(&state).set_slice(view, key.name.name, object),
                Kind::ResourceClaim => lock(&state).set_claim(view, key, object),
                Kind::Pod => {
                    lock(&state).note_pod(view, &key.uid, object.as_ref());
                    apply(view, kind, key, object);
                }
                _ => apply(view, kind, key, object),
            });
        }
        Self { server, view, state }
    }

    async fn needs_of(&self, pod: &Pod, namespace: &str) -> Option<Needs> {
        let [source] = &pod.spec.resource_claims[..] else {
            return Some(Ask::of(pod, &self.server.cluster.resource).ok()??.needs);
        };
        let named = |name: &String| ObjectName { namespace: namespace.to_owned(), name: name.clone() };
        let spec = match (&source.resource_claim_template_name, &source.resource_claim_name) {
            (Some(name), _) => {
                self.server.get(Kind::ResourceClaimTemplate, &named(name)).await.ok()??.data["spec"]["spec"]
                    .clone()
            }
            (None, name) => {
                let claim = self.server.get(Kind::ResourceClaim, &named(name.as_ref()?)).await.ok()??;
                Some(claim.data["spec"].clone()).filter(|_| claim.data["status"]["allocation"].is_null())?
            }
        };
        let wish = plain_request(&spec)?;
        let gpus =
            u32::try_from(wish["count"].as_u64().unwrap_or(1)).ok().filter(|count| *count <= MOST_GPUS)?;
        let mem = claim::asked_memory(wish).filter(|_| lock(&self.state).has_shares);
        let (cpus, ram) = pod.cpus_and_ram();
        Some(Needs {
            gpus,
            mem,
            cpus,
            ram,
            books_compute: true,
            instances: Instances::Never,
            ..Needs::default()
        })
    }

    /// Changes a new pod, unless it has preferences of its own.
    pub async fn advise_pod(&self, object: &mut Value, pod: &Pod, namespace: &str) -> Option<()> {
        if pod.spec.constraints.have_preferences()
            || !pod.spec.scheduling_gates.is_empty()
            || !self.view.is_ready()
        {
            return None;
        }
        let needs = self.needs_of(pod, namespace).await?;
        let mut view = self.view.lock();
        view.settle(&[], 0);
        if !pod.spec.resource_claims.is_empty() {
            view.fleet.note_arrival(&needs);
        }
        let View { fleet, sites, .. } = &mut *view;
        let allows = |site: usize| {
            sites[site].node.as_ref().is_some_and(|node| pod.spec.constraints.allow(&sites[site].name, node))
        };
        let grant = fleet.place(&needs, allows)?;
        let ticket = format!("{:016x}", fastrand::u64(..));
        let booking = Booking::of(pod.name(), &grant, now() + ADVICE_LASTS);
        view.assume(&ticket, Some((grant.node, booking.clone())));
        let advice = &mut lock(&self.state).advice;
        advice.retain(|_, booking| booking.stands());
        advice.insert(ticket.clone(), booking);

        let name = json!({"key": "metadata.name", "operator": "In", "values": [view.sites[grant.node].name]});
        object["metadata"]["annotations"][TICKET] = ticket.into();
        object["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"] =
            json!([{"weight": 100, "preference": {"matchFields": [name]}}]);
        Some(())
    }

    /// Changes a claim that is being made for a pod from its template, so that it tries the advised GPUs first.
    pub async fn advise_claim(&self, claim: &mut Value, namespace: &str) -> Option<()> {
        let mut any = plain_request(&claim["spec"])?.clone();
        let owner =
            claim["metadata"]["ownerReferences"].as_array()?.iter().find(|owner| owner["kind"] == "Pod")?;
        let name = ObjectName { namespace: namespace.to_owned(), name: owner["name"].as_str()?.to_owned() };
        let pod = self.server.pod(&name).await.ok()??;
        let gpus = lock(&self.state).advice.get(pod.annotation(TICKET)?)?.gpus.clone();
        let names: Vec<_> = gpus.iter().map(|gpu| &gpu.0).collect();
        any["name"] = "any".into();
        let mut advised = any.clone();
        advised["name"] = "advised".into();
        let expression = format!("device.attributes['{DRIVER}'].uuid.lowerAscii() in {}", json!(names));
        advised["selectors"] = json!([{"cel": {"expression": expression}}]);
        let request = &mut claim["spec"]["devices"]["requests"][0];
        *request = json!({"name": request["name"], "firstAvailable": [advised, any]});
        Some(())
    }

    /// Whether a request can have alternatives. Where that gate is off, a claim with them would be refused.
    pub async fn has_alternatives(&self) -> bool {
        let name =
            ObjectName { namespace: self.server.cluster.namespace.clone(), name: "gpuyard-probe".to_owned() };
        let request = json!({"name": "gpu", "firstAvailable": [{"name": "any", "deviceClassName": DRIVER}]});
        let claim = DynamicObject::new(&name.name, &Kind::ResourceClaim.resource())
            .data(json!({"spec": {"devices": {"requests": [request]}}}));
        let Ok(claims) = self.server.in_namespace_of(&name, Kind::ResourceClaim) else { return false };
        let trial = PostParams { dry_run: true, ..PostParams::default() };
        let tried = answer(
            "try a ResourceClaim with alternatives (DRAPrioritizedList)",
            claims.create(&trial, &claim),
        )
        .await;
        tried.inspect_err(|error| tracing::warn!("{error}; pods are steered only to nodes")).is_ok()
    }
}
