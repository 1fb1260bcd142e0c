//! What a job needs, and which devices suit that.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Host, Refusal};
use crate::inventory::{Device, DeviceKey, Inventory, mig_profile};
use crate::text::count;
use crate::units::{Bytes, MilliCpus, Millis};

/// A request resolved against this machine. Jobs with equal needs are interchangeable to the scheduler.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Needs {
    pub gpus: u32,
    pub mem: Option<Bytes>,
    pub models: Vec<String>,
    pub allowed: Option<BTreeSet<DeviceKey>>,
    pub cpus: MilliCpus,
    pub ram: Bytes,
    /// The longest that it can hold what it is given.
    pub duration: Option<Millis>,
    /// Its share of each GPU's memory is its share of the compute too, so it slows no neighbour.
    pub books_compute: bool,
    /// `models` are whole names.
    pub exact_models: bool,
    /// How much of each GPU's time it is known to want.
    #[serde(skip_serializing_if = "is_zero")]
    pub busy_percent: u32,
    /// How long it takes to give its GPUs up, if it can be moved or suspended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice: Option<Millis>,
    #[serde(skip_serializing_if = "Instances::are_allowed")]
    pub instances: Instances,
}

/// Whether MIG instances will do.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Instances {
    /// For a job of one GPU, since a CUDA process can use only one instance.
    #[default]
    Allowed,
    Never,
    /// Those of this [profile](crate::inventory::mig_profile).
    Only(String),
}

impl Instances {
    fn are_allowed(&self) -> bool {
        *self == Self::Allowed
    }
}

/// Jobs that are known to want more of a GPU's time than this between them are not put together. It is above 100, so
/// that a GPU is at least 80% busy before a job has to wait for time.
pub const MOST_BUSY_PERCENT: u32 = 160;

pub(crate) fn is_zero(number: &u32) -> bool {
    *number == 0
}

/// What decides whether a device suits a request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Model {
    pub name: Option<String>,
    total: Option<Bytes>,
    pub capacity: Option<Bytes>,
    mig: bool,
}

impl Model {
    pub fn of(device: &Device) -> Self {
        let (total, capacity) = device.memory.map(|memory| (memory.total, memory.capacity())).unzip();
        Self { name: device.name.clone(), total, capacity, mig: device.is_mig_instance() }
    }
}

/// What a job takes of one device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Portion {
    Whole,
    Share(Bytes),
}

impl Needs {
    /// What it would take of `device`; `None` if the device doesn't suit it, however empty.
    pub fn portion(&self, device: &Device, key: &DeviceKey) -> Option<Portion> {
        let size = device.memory.map(|memory| (memory.total, memory.capacity()));
        self.portion_of(device.name.as_deref(), size).filter(|_| self.may_see(device, key))
    }

    /// Whether it books memory alone, and so slows whatever shares its GPU.
    pub(crate) fn contends(&self) -> bool {
        self.mem.is_some() && !self.books_compute
    }

    pub(crate) fn portion_of_model(&self, model: &Model) -> Option<Portion> {
        self.portion_of(model.name.as_deref(), model.total.zip(model.capacity))
            .filter(|_| self.takes_kind(model.mig, model.name.as_deref()))
    }

    fn takes_kind(&self, is_instance: bool, name: Option<&str>) -> bool {
        match &self.instances {
            Instances::Allowed => self.gpus == 1 || !is_instance,
            Instances::Never => !is_instance,
            Instances::Only(profile) => is_instance && name.and_then(mig_profile).as_ref() == Some(profile),
        }
    }

    /// For a job that would get no other place.
    pub fn nowhere() -> Self {
        Self { gpus: 1, allowed: Some(BTreeSet::new()), ..Self::default() }
    }

    pub(crate) fn takes_model(&self, name: Option<&str>) -> bool {
        let names = |name: &str, model: &str| {
            if self.exact_models { name == model } else { names_model(name, model) }
        };
        self.models.is_empty() || name.is_some_and(|name| self.models.iter().any(|model| names(name, model)))
    }

    /// An "80 GB" card holds a little less, so a request up to 8% above a card's size means the whole card.
    fn portion_of(&self, name: Option<&str>, total_and_capacity: Option<(Bytes, Bytes)>) -> Option<Portion> {
        if !self.takes_model(name) {
            return None;
        }
        let Some(mem) = self.mem else { return Some(Portion::Whole) };
        let (total, capacity) = total_and_capacity?;
        if mem < capacity {
            Some(Portion::Share(mem))
        } else {
            (mem <= total + Bytes(total.0 / 100 * 8)).then_some(Portion::Whole)
        }
    }

    /// Whether a device that can't describe itself now may suit it once repaired.
    pub(crate) fn awaits_repair(&self, device: &Device, key: &DeviceKey) -> bool {
        device.ailment().is_some() && device.memory.is_none() && self.may_see(device, key)
    }

    fn may_see(&self, device: &Device, key: &DeviceKey) -> bool {
        device.takes_jobs()
            && self.takes_kind(device.is_mig_instance(), device.name.as_deref())
            && self.allowed.as_ref().is_none_or(|allowed| allowed.contains(key))
    }

    pub(super) fn could_use(&self, device: &Device, host: &Host) -> bool {
        match self.portion(device, &device.key()) {
            Some(Portion::Share(mem)) if device.memory.is_some_and(|memory| memory.unified) => {
                mem + self.ram <= host.ram
            }
            portion => portion.is_some(),
        }
    }

    /// Refuses what only `withheld` GPUs could give. Those aren't part of the needs, since they may come back.
    pub fn check_pool(
        &self,
        host: &Host,
        inventory: &Inventory,
        withheld: &BTreeSet<DeviceKey>,
    ) -> Result<(), Refusal> {
        let is_usable = |device: &&Device| self.could_use(device, host) && !withheld.contains(&device.key());
        let is_met = inventory.devices.iter().filter(is_usable).count() >= self.gpus as usize;
        if is_met { Ok(()) } else { Err(Refusal::Withheld(self.describe_gpus())) }
    }

    /// The share to book after this one has run out: half as much again, or else the largest card that it could get.
    /// `None` if there is no more to have.
    pub fn larger_share(
        &self,
        peak: Option<Bytes>,
        host: &Host,
        inventory: &Inventory,
        withheld: &BTreeSet<DeviceKey>,
    ) -> Option<Bytes> {
        let (booked, used) = (self.mem?, self.mem.max(peak)?);
        let wanted = Bytes((used + Bytes(used.0 / 2)).0.checked_next_multiple_of(Bytes::mib(512).0)?);
        let sizes = inventory.devices.iter().filter_map(|device| Some(device.memory?.capacity().min(wanted)));
        let can_be_met = |mem: &Bytes| {
            Self { mem: Some(*mem), ..self.clone() }.check_pool(host, inventory, withheld).is_ok()
        };
        sizes.filter(|mem| *mem > booked).filter(can_be_met).max()
    }

    /// "2 whole A100 GPUs", "1 GPU with 20G".
    pub fn describe_gpus(&self) -> String {
        let whole = if self.mem.is_none() { "whole " } else { "" };
        let model =
            if self.models.is_empty() { String::new() } else { format!("{} ", self.models.join(" or ")) };
        let gpus = count(self.gpus as usize, &format!("{whole}{model}GPU"));
        match self.mem {
            Some(mem) => format!("{gpus} with {mem}{}", if self.gpus > 1 { " each" } else { "" }),
            None => gpus,
        }
    }
}

/// Whether `model` is part of `name`, ignoring case and separators, without cutting a number in two:
/// `a100` names "NVIDIA A100-SXM4-40GB", but neither "A10" nor "RTX A1000".
fn names_model(name: &str, model: &str) -> bool {
    let spaced = |text: &str| text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), " ");
    let (name, wanted): (Vec<char>, Vec<char>) =
        (spaced(name).chars().collect(), spaced(model).chars().filter(|c| *c != ' ').collect());
    let inside_number =
        |at: usize| at > 0 && name[at - 1].is_numeric() && name.get(at).is_some_and(|c| c.is_numeric());
    let letters: Vec<usize> = (0..name.len()).filter(|at| name[*at] != ' ').collect();
    !wanted.is_empty()
        && letters.windows(wanted.len()).any(|span| {
            span.iter().map(|at| name[*at]).eq(wanted.iter().copied())
                && !inside_number(span[0])
                && !inside_number(span[span.len() - 1] + 1)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_never_matches_half_a_number() {
        for (name, model, expected) in [
            ("NVIDIA A100-SXM4-40GB", "a100", true),
            ("NVIDIA A100-SXM4-40GB", "A10", false),
            ("NVIDIA RTX A1000", "a100", false),
            ("NVIDIA H100 80GB HBM3", "h100", true),
            ("NVIDIA GeForce RTX 4090", "rtx4090", true),
            ("NVIDIA GeForce RTX 4090", "090", false),
            ("NVIDIA L40S", "l4", false),
            ("Tesla T4", "-", false),
        ] {
            assert_eq!(names_model(name, model), expected, "{model} in {name}");
        }
    }
}
