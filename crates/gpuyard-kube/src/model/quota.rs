//! Holding a namespace to its ResourceQuota of GPU memory.
//!
//! Kubernetes adds up only what pods write, so to it a whole GPU costs nothing, and four shares cost one.

use std::collections::BTreeMap;

use gpuyard_core::units::Bytes;
use kube::api::DynamicObject;

use super::ask::MEMORY;
use super::objects::{ObjectName, amount};

#[derive(Default)]
pub struct Quotas(BTreeMap<ObjectName, Bytes>);

/// `None` if it sets no limit on GPU memory, or applies only to some pods.
fn limit(quota: &DynamicObject) -> Option<Bytes> {
    let spec = &quota.data["spec"];
    let hard = amount(spec["hard"].get(format!("requests.{MEMORY}"))?)?;
    (spec["scopes"].is_null() && spec["scopeSelector"].is_null()).then_some(Bytes(hard as u64))
}

impl Quotas {
    pub fn set(&mut self, name: ObjectName, quota: Option<&DynamicObject>) {
        match quota.and_then(limit) {
            Some(limit) => self.0.insert(name, limit),
            None => self.0.remove(&name),
        };
    }

    /// The lowest that the namespace has.
    pub fn of(&self, namespace: &str) -> Option<Bytes> {
        let from = ObjectName { namespace: namespace.to_owned(), name: String::new() };
        self.0
            .range(from..)
            .take_while(|(name, _)| name.namespace == namespace)
            .map(|(_, limit)| *limit)
            .min()
    }
}
