//! What gpuyard keeps in the API server: two Leases for each node, in its own namespace, where pods' owners can't write.
//!
//! Components of different versions meet here, so fields are only added, with defaults.

use std::collections::BTreeMap;

use gpuyard_core::inventory::{Device, DeviceKey};
use gpuyard_core::scheduler::Grant;
use gpuyard_core::units::{Bytes, Millis};
use k8s_openapi::jiff::Timestamp;
use kube::api::DynamicObject;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::objects::ObjectName;

/// The label that marks them, and the annotation that holds the JSON.
pub const RECORD: &str = "gpuyard.io/record";
/// Each Lease is named by one of these and its node.
pub const REPORT_OF: &str = "gpus.";
pub const LEDGER_OF: &str = "bookings.";
/// A node agent writes at least this often, and one that has missed five turns is gone.
pub const HEARTBEAT: Millis = Millis::seconds(60);
const REPORT_LASTS: Millis = Millis(5 * HEARTBEAT.0);

pub type Uid = String;

/// What the node agent has measured.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub time_ms: Millis,
    /// Why the node takes no GPU pod.
    pub problem: Option<String>,
    /// The problem is that another device plugin offers its GPUs.
    pub has_other_plugin: bool,
    pub gpus: Vec<Gpu>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub device: Device,
    /// Each pod's memory there; `None` where processes can't be told apart.
    pub pods: Option<BTreeMap<Uid, Bytes>>,
    /// The pod that another device plugin gave it to.
    pub lent_to: Option<ObjectName>,
}

/// Every booking of a node's GPUs. It is changed only by compare-and-swap, so two writers never book one GPU.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    pub bookings: BTreeMap<Uid, Booking>,
    /// Held for a pod from its binding until the kubelet has asked for its GPUs, or until this time.
    pub lock: Option<(Uid, Millis)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Booking {
    pub pod: ObjectName,
    pub gpus: Vec<DeviceKey>,
    /// Of each; `None` is all of it.
    pub memory: Option<Bytes>,
    /// It lapses then, unless its pod is on the node.
    pub until: Millis,
    /// The rebalancer is emptying these GPUs for it.
    #[serde(default)]
    pub is_hold: bool,
}

impl Booking {
    pub fn of(pod: ObjectName, grant: &Grant, until: Millis) -> Self {
        let shares = grant.bookings.iter().map(|booking| (!booking.whole).then_some(booking.bytes));
        let memory = shares.collect::<Option<Vec<_>>>().and_then(|shares| shares.into_iter().max());
        Self { pod, gpus: grant.devices().cloned().collect(), memory, until, is_hold: false }
    }

    /// Whether it still waits for its pod.
    pub fn stands(&self) -> bool {
        self.until > now()
    }
}

impl Report {
    pub fn has_lapsed(&self, now: Millis) -> bool {
        now - self.time_ms > REPORT_LASTS
    }

    /// Why no pod may be placed by it.
    pub fn objection(&self, now: Millis) -> Option<&str> {
        self.problem
            .as_deref()
            .or(self.has_lapsed(now).then_some("its gpuyard node agent has stopped reporting"))
    }
}

pub fn read<T: DeserializeOwned>(lease: &DynamicObject) -> Result<T, String> {
    let text = lease.metadata.annotations.as_ref().and_then(|annotations| annotations.get(RECORD));
    let name = lease.metadata.name.as_deref().unwrap_or_default();
    serde_json::from_str(text.map_or("", String::as_str)).map_err(|error| {
        format!("its Lease {name} is damaged ({error}); delete it, and its node agent makes another")
    })
}

pub fn now() -> Millis {
    Millis(Timestamp::now().as_millisecond().try_into().unwrap_or(0))
}
