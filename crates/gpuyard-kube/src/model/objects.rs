//! The few fields of pods and nodes that are read. A cluster has too many of them to keep more.

use std::collections::BTreeMap;

use gpuyard_core::units::{Bytes, MilliCpus};
use kube::api::{DynamicObject, ObjectMeta};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::model::constraints::{Constraints, Taint};
use crate::model::quantity;

/// The API server writes each as a string, and other clients may write a number.
pub type Amounts = BTreeMap<String, Value>;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub scheduler_name: String,
    pub priority: i32,
    pub init_containers: Vec<Container>,
    pub containers: Vec<Container>,
    pub overhead: Amounts,
    pub scheduling_gates: Vec<IgnoredAny>,
    pub resource_claims: Vec<ClaimSource>,
    /// What the pod as a whole requests counts in place of its containers' CPUs and RAM.
    pub resources: Resources,
    #[serde(flatten)]
    pub constraints: Constraints,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSource {
    pub resource_claim_name: Option<String>,
    pub resource_claim_template_name: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub resources: Resources,
    /// `Always` makes an init container run beside the others.
    pub restart_policy: Option<String>,
    pub ports: Vec<Port>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub host_port: u32,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub limits: Amounts,
    pub requests: Amounts,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    /// Set once the kubelet has admitted it.
    pub start_time: Option<String>,
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    pub r#type: String,
    pub reason: String,
}

#[derive(Debug, Default)]
pub struct Node {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub is_cordoned: bool,
    pub allocatable: (MilliCpus, Bytes),
    /// How many it offers of each resource that has one of NVIDIA's names.
    pub nvidias: BTreeMap<String, u32>,
}

pub fn amount(value: &Value) -> Option<f64> {
    value.as_str().map_or_else(|| quantity::parse(&value.to_string()), quantity::parse)
}

fn cpus_and_ram(find: impl Fn(&str) -> Option<f64>) -> (MilliCpus, Bytes) {
    (
        MilliCpus((find("cpu").unwrap_or(0.0) * 1000.0).round() as u64),
        Bytes(find("memory").unwrap_or(0.0).ceil() as u64),
    )
}

impl Container {
    pub fn wants(&self, resource: &str) -> Option<&Value> {
        self.resources.requests.get(resource).or(self.resources.limits.get(resource))
    }

    pub fn is_sidecar(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
    }
}

impl Pod {
    /// One that can't be read keeps its identity and its node, and asks for nothing.
    pub fn of(object: DynamicObject) -> Self {
        let placed = || {
            let node_name = object.data["spec"]["nodeName"].as_str().map(str::to_owned);
            Self { spec: PodSpec { node_name, ..PodSpec::default() }, ..Self::default() }
        };
        let read = Self::deserialize(&object.data).unwrap_or_else(|_| placed());
        Self { metadata: object.metadata, ..read }
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn name(&self) -> ObjectName {
        ObjectName::of(&self.metadata)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.metadata.annotations.as_ref()?.get(key)?)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    /// The most that its containers want at one time, as the scheduler counts it.
    pub fn peak(&self, of: impl Fn(&Container) -> f64) -> f64 {
        let (mut lasting, mut peak) = (0.0, 0.0_f64);
        for container in &self.spec.init_containers {
            peak = peak.max(lasting + of(container));
            lasting += if container.is_sidecar() { of(container) } else { 0.0 };
        }
        peak.max(lasting + self.spec.containers.iter().map(of).sum::<f64>())
    }

    pub fn cpus_and_ram(&self) -> (MilliCpus, Bytes) {
        cpus_and_ram(|resource| {
            let overhead = self.spec.overhead.get(resource).and_then(amount).unwrap_or(0.0);
            let summed = || self.peak(|container| container.wants(resource).and_then(amount).unwrap_or(0.0));
            Some(
                overhead + self.spec.resources.requests.get(resource).and_then(amount).unwrap_or_else(summed),
            )
        })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize, serde::Serialize)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

impl ObjectName {
    pub fn of(metadata: &ObjectMeta) -> Self {
        Self {
            namespace: metadata.namespace.clone().unwrap_or_default(),
            name: metadata.name.clone().unwrap_or_default(),
        }
    }
}

impl std::fmt::Display for ObjectName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

impl Node {
    pub fn of(object: DynamicObject) -> Self {
        let (spec, allocatable) = (&object.data["spec"], &object.data["status"]["allocatable"]);
        let nvidias =
            allocatable.as_object().into_iter().flatten().filter(|(name, _)| name.starts_with("nvidia.com/"));
        Self {
            nvidias: nvidias
                .filter_map(|(name, count)| Some((name.clone(), amount(count)? as u32)))
                .collect(),
            taints: Vec::deserialize(&spec["taints"]).unwrap_or_default(),
            is_cordoned: spec["unschedulable"] == true,
            allocatable: cpus_and_ram(|resource| amount(&allocatable[resource])),
            labels: object.metadata.labels.unwrap_or_default(),
        }
    }
}
