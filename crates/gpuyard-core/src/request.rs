//! What a user asks for, and whether this machine could ever give it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::inventory::{Device, DeviceKey, Health, Inventory};
use crate::selector::{self, Selector};
use crate::text::{count, list};
use crate::units::{Bytes, MilliCpus, Millis};
use crate::visibility::{MaskError, Viewpoint};

/// A request as it was typed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub gpus: Option<u32>,
    /// Memory on each GPU. Without it the GPUs are whole.
    pub mem: Option<Bytes>,
    /// Parts of model names; any one will do.
    pub models: Vec<String>,
    pub cpus: Option<MilliCpus>,
    pub ram: Option<Bytes>,
    pub time: Option<Millis>,
    pub viewpoint: Viewpoint,
    /// The GPUs to choose among, if not all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pin: Vec<Selector>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<Selector>,
}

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
}

/// The machine apart from its GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Host {
    pub cpus: MilliCpus,
    pub ram: Bytes,
    pub ram_available: Option<Bytes>,
    /// Its RAM is so short that no job should start.
    pub under_pressure: bool,
    /// How many jobs may run at once.
    pub max_running: usize,
    /// How many of them may be jobs that book no GPU and no CPU, which nothing else would limit.
    pub max_unbooked: usize,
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

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("--cpus {asked} can never be met: this machine has {has}")]
    Cpus { asked: MilliCpus, has: MilliCpus },
    #[error("--ram {asked} can never be met: this machine has {has}")]
    Ram { asked: Bytes, has: Bytes },
    #[error("a request for {asked} can never be met: {has}")]
    Gpus { asked: String, has: String },
    #[error("--mem, --model and --pin describe GPUs, so they can't go with --gpus 0")]
    Contradiction,
    #[error("{0} {1}: that names no one GPU here; `gpuyard gpus` lists them")]
    Unknown(&'static str, Selector),
    #[error("a request for {0} can't be met while the config keeps GPUs out of the pool (gpus.exclude)")]
    Withheld(String),
    #[error(transparent)]
    Mask(#[from] MaskError),
}

impl Request {
    /// Resolves the request, or says why it can never be met.
    ///
    /// `Ok(None)` means that the answer depends on an inventory, and none was given.
    pub fn admit(
        &self,
        host: &Host,
        inventory: Option<&Inventory>,
        grace: Millis,
    ) -> Result<Option<Needs>, Refusal> {
        let cpu_only = Needs {
            cpus: self.cpus.unwrap_or_default(),
            ram: self.ram.unwrap_or_default(),
            duration: self.time.map(|limit| limit + grace),
            ..Needs::default()
        };
        if cpu_only.cpus > host.cpus {
            return Err(Refusal::Cpus { asked: cpu_only.cpus, has: host.cpus });
        }
        if cpu_only.ram > host.ram {
            return Err(Refusal::Ram { asked: cpu_only.ram, has: host.ram });
        }
        if self.gpus == Some(0) {
            let describes_gpus = self.mem.is_some() || !self.models.is_empty() || !self.pin.is_empty();
            return if describes_gpus { Err(Refusal::Contradiction) } else { Ok(Some(cpu_only)) };
        }
        let Some(inventory) = inventory else { return Ok(None) };

        let allowed = if inventory.devices.is_empty() { None } else { self.viewpoint.allowed(inventory)? };
        let sees_none = inventory.devices.is_empty() || allowed.as_ref().is_some_and(BTreeSet::is_empty);
        if sees_none && self.gpus.is_none() && self.models.is_empty() && self.pin.is_empty() {
            return Ok(Some(cpu_only));
        }
        let needs = Needs {
            gpus: self.gpus.unwrap_or(1),
            mem: self.mem,
            models: self.models.clone(),
            allowed: self.narrow(allowed, inventory)?,
            ..cpu_only
        };
        if inventory.devices.iter().filter(|device| needs.could_use(device, host)).count()
            < needs.gpus as usize
        {
            return Err(Refusal::Gpus {
                asked: needs.describe_gpus(),
                has: describe_offer(inventory, &needs, !self.pin.is_empty() || !self.exclude.is_empty()),
            });
        }
        Ok(Some(needs))
    }

    fn narrow(
        &self,
        allowed: Option<BTreeSet<DeviceKey>>,
        inventory: &Inventory,
    ) -> Result<Option<BTreeSet<DeviceKey>>, Refusal> {
        if self.pin.is_empty() && self.exclude.is_empty() {
            return Ok(allowed);
        }
        for (flag, selectors) in [("--pin", &self.pin), ("--exclude", &self.exclude)] {
            if let Some(unknown) = selector::first_unknown(selectors, inventory) {
                return Err(Refusal::Unknown(flag, unknown.clone()));
            }
        }
        let [pinned, excluded] = [&self.pin, &self.exclude].map(|named| selector::selected(named, inventory));
        let mut allowed = allowed.unwrap_or_else(|| inventory.devices.iter().map(Device::key).collect());
        allowed.retain(|key| (pinned.is_empty() || pinned.contains(key)) && !excluded.contains(key));
        Ok(Some(allowed))
    }
}

impl Needs {
    /// What it would take of `device`; `None` if the device doesn't suit it, however empty.
    pub fn portion(&self, device: &Device, key: &DeviceKey) -> Option<Portion> {
        let size = device.memory.map(|memory| (memory.total, memory.capacity()));
        self.portion_of(device.name.as_deref(), size).filter(|_| self.may_see(device, key))
    }

    pub(crate) fn portion_of_model(&self, model: &Model) -> Option<Portion> {
        self.portion_of(model.name.as_deref(), model.total.zip(model.capacity))
            .filter(|_| self.gpus == 1 || !model.mig)
    }

    /// An "80 GB" card holds a little less, so a request up to 8% above a card's size means the whole card.
    fn portion_of(&self, name: Option<&str>, total_and_capacity: Option<(Bytes, Bytes)>) -> Option<Portion> {
        let names = |name: &str, model: &str| {
            if self.exact_models { name == model } else { names_model(name, model) }
        };
        let model_fits = |name: &str| self.models.iter().any(|model| names(name, model));
        if !self.models.is_empty() && !name.is_some_and(model_fits) {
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
        // A CUDA process can use only one MIG instance.
        device.takes_jobs()
            && (self.gpus == 1 || !device.is_mig_instance())
            && self.allowed.as_ref().is_none_or(|allowed| allowed.contains(key))
    }

    fn could_use(&self, device: &Device, host: &Host) -> bool {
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

/// "this machine has 2 × NVIDIA H100 (79.6G)".
fn describe_offer(inventory: &Inventory, needs: &Needs, is_narrowed: bool) -> String {
    let visible =
        |device: &&Device| needs.allowed.as_ref().is_none_or(|allowed| allowed.contains(&device.key()));
    let usable = |device: &&Device| device.takes_jobs() || device.health == Health::Forbidden;
    let mut kinds: Vec<(String, usize)> = Vec::new();
    for device in inventory.devices.iter().filter(visible).filter(usable) {
        let mut notes = vec![match (device.ailment(), device.memory) {
            (Some(problem), _) => problem,
            (None, Some(memory)) => memory.total.to_string(),
            (None, None) => "reports no memory figures, so leave out --mem".to_owned(),
        }];
        if device.is_mig_instance() && needs.gpus > 1 {
            notes.push("a job can have only one MIG instance".to_owned());
        }
        let kind = format!("{} ({})", device.name.as_deref().unwrap_or("GPU"), notes.join("; "));
        match kinds.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, number)) => *number += 1,
            None => kinds.push((kind, 1)),
        }
    }
    let subject = if is_narrowed {
        "--pin, --exclude and any CUDA_VISIBLE_DEVICES leave"
    } else if needs.allowed.is_some() {
        "CUDA_VISIBLE_DEVICES and device permissions leave"
    } else {
        "this machine has"
    };
    if kinds.is_empty() {
        return format!("{subject} no GPU to use");
    }
    format!("{subject} {}", list(kinds.iter().map(|(kind, number)| format!("{number} × {kind}")), 6))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::Memory;

    const HOST: Host = Host {
        under_pressure: false,
        cpus: MilliCpus::cores(8),
        ram: Bytes::gib(64),
        ram_available: None,
        max_running: 9,
        max_unbooked: 9,
    };

    fn h100s(count: u32) -> Inventory {
        let memory = Memory {
            total: Bytes::mib(81_559),
            reserved: Some(Bytes::mib(500)),
            free: Bytes::ZERO,
            unified: false,
        };
        let gpu = |index| Device {
            index,
            name: Some("NVIDIA H100".into()),
            memory: Some(memory),
            ..Device::default()
        };
        Inventory { devices: (0..count).map(gpu).collect(), ..Inventory::default() }
    }

    fn admit(request: Request, node: &Inventory) -> Result<Needs, String> {
        request
            .admit(&HOST, Some(node), Millis::ZERO)
            .map(Option::unwrap)
            .map_err(|refusal| refusal.to_string())
    }

    fn mem(gib: u64) -> Request {
        Request { mem: Some(Bytes::gib(gib)), ..Request::default() }
    }

    #[test]
    fn the_size_on_the_box_means_the_whole_card() {
        let node = h100s(1);
        let portion =
            |gib| admit(mem(gib), &node).map(|needs| needs.portion(&node.devices[0], &node.devices[0].key()));
        assert_eq!(portion(79), Ok(Some(Portion::Share(Bytes::gib(79)))));
        assert_eq!(portion(80), Ok(Some(Portion::Whole)));
        assert_eq!(portion(86), Ok(Some(Portion::Whole)));
        assert_eq!(
            portion(87).unwrap_err(),
            "a request for 1 GPU with 87G can never be met: this machine has 1 × NVIDIA H100 (79.6G)"
        );
    }

    #[test]
    fn a_share_grows_by_half_up_to_the_whole_card() {
        let node = h100s(1);
        let after = |gib, peak: Option<u64>| {
            admit(mem(gib), &node).unwrap().larger_share(peak.map(Bytes::gib), &HOST, &node, &BTreeSet::new())
        };
        assert_eq!([after(20, Some(3)), after(20, Some(30))], [30, 45].map(|gib| Some(Bytes::gib(gib))));
        assert_eq!([after(60, None), after(80, None)], [Some(Bytes::mib(81_059)), None]);
    }

    #[test]
    fn without_gpus_only_an_explicit_demand_is_refused() {
        assert_eq!(admit(mem(20), &h100s(0)), Ok(Needs::default()));
        assert!(
            admit(Request { gpus: Some(1), ..Request::default() }, &h100s(0)).unwrap_err().contains("no GPU")
        );
    }

    #[test]
    fn only_a_gpu_request_waits_for_the_inventory() {
        assert_eq!(mem(1).admit(&HOST, None, Millis::ZERO), Ok(None));
        let cpu_only = Request { gpus: Some(0), ..Request::default() };
        assert_eq!(cpu_only.admit(&HOST, None, Millis::ZERO), Ok(Some(Needs::default())));
    }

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
