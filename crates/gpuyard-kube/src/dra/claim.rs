//! The fields of a ResourceClaim that are read.

use std::collections::BTreeMap;

use gpuyard_core::units::Bytes;
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::Value;

use super::DRIVER;
use crate::model::objects::{Amounts, ObjectName, amount};
use crate::model::records::Uid;

/// The name of a device's one capacity.
pub const MEMORY: &str = "memory";

/// One device that the scheduler has given to a claim.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Allocated {
    /// With `/` and an alternative's name, if it had several.
    request: String,
    driver: String,
    pub pool: String,
    pub device: String,
    pub admin_access: bool,
    #[serde(rename = "shareID")]
    pub share: Option<String>,
    consumed_capacity: Amounts,
}

impl Allocated {
    pub fn request(&self) -> &str {
        self.request.split('/').next().unwrap_or_default()
    }

    pub fn consumed(&self) -> Option<Bytes> {
        memory_in(self.consumed_capacity.get(MEMORY)?)
    }
}

pub fn memory_in(quantity: &Value) -> Option<Bytes> {
    Some(Bytes(amount(quantity)?.ceil() as u64))
}

/// `wish` is a request's `exactly`, or one of its alternatives.
pub fn asked_memory(wish: &Value) -> Option<Bytes> {
    memory_in(wish["capacity"]["requests"].get(MEMORY)?)
}

/// Those of our driver.
pub fn allocated(claim: &DynamicObject) -> Vec<Allocated> {
    let results = claim.data["status"]["allocation"]["devices"]["results"].as_array().into_iter().flatten();
    results
        .filter_map(|result| Allocated::deserialize(result).ok())
        .filter(|result| result.driver == DRIVER)
        .collect()
}

/// `None` if it has the whole device, as it does if it names no amount.
pub fn share_of(claim: &DynamicObject, result: &Allocated) -> Option<Bytes> {
    fn named<'a>(list: &'a Value, name: &str) -> Option<&'a Value> {
        list.as_array()?.iter().find(|item| item["name"] == name)
    }
    let request = named(&claim.data["spec"]["devices"]["requests"], result.request())?;
    let wish = match result.request.split_once('/') {
        Some((_, alternative)) => named(&request["firstAvailable"], alternative)?,
        None => &request["exactly"],
    };
    asked_memory(wish).and(result.consumed())
}

pub fn pods_of(claim: &DynamicObject) -> BTreeMap<Uid, ObjectName> {
    let users = claim.data["status"]["reservedFor"].as_array().into_iter().flatten();
    let pod = |user: &Value| {
        let name = ObjectName { name: user["name"].as_str()?.to_owned(), ..ObjectName::of(&claim.metadata) };
        Some((user["uid"].as_str()?.to_owned(), name))
    };
    users.filter(|user| user["resource"] == "pods").filter_map(pod).collect()
}
