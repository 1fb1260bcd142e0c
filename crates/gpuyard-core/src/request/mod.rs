//! What a user asks for, and whether this machine could ever give it.

mod needs;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub(crate) use self::needs::is_zero;
pub use self::needs::{Instances, MOST_BUSY_PERCENT, Model, Needs, Portion};
use crate::inventory::{Device, DeviceKey, Health, Inventory};

use crate::selector::{self, Selector};
use crate::text::list;
use crate::units::{Bytes, MilliCpus, Millis};
use crate::visibility::{MaskError, Viewpoint};

/// A request as it was typed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub gpus: Option<u32>,
    /// Memory on each GPU. Without it the GPUs are whole.
    pub mem: Option<Bytes>,
    /// `mem` is left to gpuyard.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto: Option<Auto>,
    /// It has whole GPUs even where the config makes `auto` the default.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wants_whole: bool,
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

/// Who chose `--mem auto`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Auto {
    /// That is consent to running the job again if the guess is too low.
    ByUser,
    ByAdmin,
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
            let describes_gpus =
                self.mem.is_some() || self.auto.is_some() || !self.models.is_empty() || !self.pin.is_empty();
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

    /// The needs that it was admitted with, if its GPUs have gained MIG instances since. `None` if nothing changes.
    pub fn follow_partitions(&self, needs: &Needs, inventory: &Inventory) -> Option<Needs> {
        let allowed =
            needs.allowed.as_ref().filter(|_| inventory.devices.iter().any(Device::is_mig_instance))?;
        // A GPU that is excluded is not among the allowed, so only instances that were named are left to bar.
        let named = self.exclude.iter().filter(|selector| matches!(selector, Selector::Uuid(_)));
        let barred = named.flat_map(|selector| selector.devices(inventory)).map(Device::key).collect();
        let wider = allowed | &(&inventory.with_instances(allowed) - &barred);
        (wider != *allowed).then(|| Needs { allowed: Some(wider), ..needs.clone() })
    }

    /// Whether it names any GPU by a number, which the driver can change.
    pub fn uses_numbers(&self, inventory: &Inventory) -> bool {
        let masks = self.viewpoint.masks(inventory.vendor);
        let mut entries = masks.iter().flat_map(|(_, mask)| mask.split(','));
        self.pin.iter().chain(&self.exclude).any(|selector| matches!(selector, Selector::Index(_)))
            || entries.any(|entry| entry.trim().parse::<u32>().is_ok())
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
    use crate::inventory::{DeviceKind, Memory};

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
    fn a_choice_of_gpus_follows_them_through_a_repartition_but_one_of_instances_is_not_widened() {
        let partitioned = |uuids: &[&str]| {
            let mut node = h100s(2);
            for (slot, uuid) in (0..).zip(uuids) {
                node.devices[1].kind = DeviceKind::MigParent;
                let kind = DeviceKind::MigInstance { slot, shares_memory: false };
                node.devices.push(Device { kind, uuid: Some(uuid.to_string()), ..node.devices[1].clone() });
            }
            node
        };
        let after = partitioned(&["MIG-b", "MIG-c"]);
        let usable = |request: Request, before: &[&str]| {
            let needs = admit(request.clone(), &partitioned(before)).unwrap();
            let needs = request.follow_partitions(&needs, &after).unwrap_or(needs);
            let devices = after.devices.iter().filter(|device| needs.could_use(device, &HOST));
            devices.map(|device| device.label().to_string()).collect::<Vec<_>>()
        };
        let pin = |text: &str| Request { pin: vec![text.parse().unwrap()], ..mem(1) };
        let exclude = |text: &str| Request { exclude: vec![text.parse().unwrap()], ..mem(1) };
        let masked =
            Request { viewpoint: Viewpoint { mask: Some("1".into()), ..Viewpoint::default() }, ..mem(1) };
        for before in [&[][..], &["MIG-a"]] {
            for request in [pin("1"), exclude("0"), masked.clone()] {
                assert_eq!(usable(request, before), ["1:0", "1:1"]);
            }
            assert_eq!(usable(exclude("1"), before), ["0"]);
        }
        assert_eq!(usable(pin("MIG-b"), &["MIG-a", "MIG-b"]), ["1:0"]);
        assert_eq!(usable(exclude("MIG-b"), &["MIG-a", "MIG-b"]), ["0", "1:1"]);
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
}
