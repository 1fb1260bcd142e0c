//! A GPU as people name one: by `nvidia-smi`'s index, or by the start of its UUID.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::inventory::{Device, DeviceKey, Inventory};
use crate::visibility::by_uuid_prefix;

pub const MOST_SELECTORS: usize = 256;
const LONGEST_UUID: usize = 96;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Selector {
    Index(u32),
    Uuid(String),
}

impl Selector {
    /// With its MIG instances. Empty if there is no such GPU, or several whose UUIDs start alike.
    pub fn devices<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Device> {
        let index = match self {
            Self::Index(index) => *index,
            Self::Uuid(prefix) => match by_uuid_prefix(prefix, inventory) {
                Some(gpu) if !gpu.is_mig_instance() => gpu.index,
                instance => return instance.into_iter().collect(),
            },
        };
        inventory.devices.iter().filter(|device| device.index == index).collect()
    }
}

pub fn selected(selectors: &[Selector], inventory: &Inventory) -> BTreeSet<DeviceKey> {
    selectors.iter().flat_map(|selector| selector.devices(inventory)).map(Device::key).collect()
}

/// For a config file, whose indexes were written before any GPU dropped off the driver's list.
pub fn configured(selectors: &[Selector], inventory: &Inventory) -> BTreeSet<DeviceKey> {
    let mut keys = BTreeSet::new();
    for selector in selectors {
        let devices = match selector {
            Selector::Index(index) => {
                inventory.devices.iter().filter(|gpu| gpu.first_index() == *index).collect()
            }
            Selector::Uuid(_) => selector.devices(inventory),
        };
        keys.extend(devices.into_iter().map(Device::key));
    }
    keys
}

pub fn first_unknown<'a>(selectors: &'a [Selector], inventory: &Inventory) -> Option<&'a Selector> {
    selectors.iter().find(|selector| selector.devices(inventory).is_empty())
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let is_uuid = text.len() <= LONGEST_UUID
            && text.split_once('-').is_some_and(|(kind, rest)| {
                ["GPU", "MIG"].iter().any(|known| kind.eq_ignore_ascii_case(known)) && !rest.is_empty()
            });
        match text.parse() {
            Ok(index) => Ok(Self::Index(index)),
            Err(_) if is_uuid => Ok(Self::Uuid(text.to_owned())),
            Err(_) => {
                Err("name a GPU by its index, such as 2, or by the start of its UUID, such as GPU-8f3a")
            }
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(out),
            Self::Uuid(prefix) => prefix.fmt(out),
        }
    }
}
