//! Giving GPUs to containers, with the guard, and following what the guard counts there.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;

use gpuyard_core::guard::{Counted, Turnover};
use gpuyard_core::inventory::{Device, DeviceKey};
use gpuyard_core::units::Bytes;
use gpuyard_guard::file::{self, GpuSnapshot};
use gpuyard_guard::ledger::NO_LIMIT;
use serde_json::json;

use super::Folders;
use super::cdi::{self, Cdi, Listing};
use super::grants::{self, Grant};

use crate::model::records::{Report, Uid};

/// What a container is to be started with.
pub struct Given {
    /// One for each GPU, and then the grant's own. There are none without CDI.
    pub cdi_devices: Vec<String>,
    pub variables: BTreeMap<String, String>,
}

/// What the guard has counted for one grant on one GPU.
#[derive(Clone, Copy, Default)]
pub struct Count {
    pub turnover: Turnover,
    /// With what has been measured beside its allocations.
    pub peak: Bytes,
}

struct Held {
    grant: Grant,
    ledger: Option<File>,
    /// Its spec has been written, for the guard as that is now.
    is_described: bool,
    /// `None` until the ledger has been read, so that an earlier agent's counts aren't taken for new.
    counts: Option<BTreeMap<DeviceKey, Count>>,
}

pub struct Handover {
    wish: Cdi,
    folders: Folders,
    /// The files and the GPUs for which `kind` was worked out.
    checked: Option<(Listing, Vec<DeviceKey>)>,
    kind: Result<Option<String>, String>,
    guard: Option<PathBuf>,
    held: BTreeMap<String, Held>,
    /// On the guard's clock.
    last_sample: u64,
    pub counted: BTreeMap<DeviceKey, Counted>,
}

impl Handover {
    pub fn new(wish: Cdi, folders: Folders) -> Self {
        let kind = Err("its GPUs have yet to be read".to_owned());
        let mut handover = Self {
            wish,
            folders,
            checked: None,
            kind,
            guard: None,
            held: BTreeMap::new(),
            last_sample: 0,
            counted: BTreeMap::new(),
        };
        for (name, grant) in grants::load(&handover.store()) {
            handover.held.insert(name, Held { grant, ledger: None, is_described: false, counts: None });
        }
        handover
    }

    fn store(&self) -> PathBuf {
        self.folders.state.join("grants")
    }

    fn paths(&self, name: &str) -> [PathBuf; 3] {
        [
            self.store().join(format!("{name}.json")),
            self.folders.specs[1].join(format!("{}{name}.json", cdi::PREFIX)),
            self.folders.ledgers.join("ledgers").join(name),
        ]
    }

    /// `folder` has the proxy, for containers that start from now on.
    pub fn set_guard(&mut self, folder: Option<PathBuf>) {
        if self.guard != folder {
            self.guard = folder;
            for held in self.held.values_mut() {
                held.is_described = false;
            }
        }
    }

    /// The error says why no GPU can be handed over.
    pub fn check(&mut self, devices: &[Device], driver_version: Option<&str>) -> Result<(), String> {
        let usable = |gpu: &&Device| gpu.takes_jobs() && gpu.uuid.is_some() && gpu.problem().is_none();
        let minor_of = |instance: &Device| {
            devices.iter().filter(|gpu| gpu.index == instance.index).find_map(|gpu| gpu.minor)
        };
        let gpus: Vec<_> =
            devices.iter().filter(usable).map(|gpu| Device { minor: minor_of(gpu), ..gpu.clone() }).collect();
        let now = Some((cdi::list(&self.folders.specs), gpus.iter().map(Device::key).collect()));
        if let Some((listing, _)) =
            now.as_ref().filter(|_| !gpus.is_empty() && (now != self.checked || self.kind.is_err()))
        {
            let kind = cdi::resolve(
                &self.wish,
                listing,
                &Vec::from_iter(&gpus),
                driver_version,
                &self.folders.specs[1],
            );
            match &kind {
                _ if kind == self.kind => {}
                Ok(Some(kind)) => tracing::info!("GPUs are handed over as CDI devices of the kind {kind}"),
                Ok(None) => {
                    tracing::info!("GPUs are handed over by NVIDIA_VISIBLE_DEVICES, and so without the guard")
                }
                Err(_) => {}
            }
            self.kind = kind;
            self.checked = now;
        }
        for name in Vec::from_iter(self.held.keys().cloned()) {
            self.describe(&name)?;
        }
        self.kind.clone().map(drop).or_else(|problem| if gpus.is_empty() { Ok(()) } else { Err(problem) })
    }

    /// Writes a grant's spec and ledger, unless they are there. A reboot takes both away.
    fn describe(&mut self, name: &str) -> Result<(), String> {
        let [_, spec, ledger] = self.paths(name);
        let Some(held) = self.held.get_mut(name).filter(|held| !held.is_described || !spec.exists()) else {
            return Ok(());
        };
        let is_guarded = self.guard.is_some() && held.grant.books();
        if is_guarded || ledger.exists() {
            let opened = held.grant.open_ledger(&ledger);
            held.ledger =
                opened.inspect_err(|error| tracing::warn!("{name} goes without the guard: {error}")).ok();
        }
        let guard = self.guard.as_deref().filter(|_| held.ledger.is_some());
        cdi::replace(&spec, &held.grant.spec(name, guard.zip(Some(&ledger))))?;
        held.is_described = true;
        Ok(())
    }

    pub fn grants(&self) -> impl Iterator<Item = (&String, &Grant)> {
        self.held.iter().map(|(name, held)| (name, &held.grant))
    }

    /// It can be repeated. `part` tells the grants of one owner apart.
    pub fn give(&mut self, part: &str, grant: Grant) -> Result<Given, String> {
        let mut variables = grant.variables();
        // A runtime that knows CDI replaces this, and one that doesn't needs it.
        let visible = if matches!(self.wish, Cdi::Kind(_)) { "void".to_owned() } else { grant.uuids() };
        variables.insert("NVIDIA_VISIBLE_DEVICES".to_owned(), visible);
        let Some(kind) = self.kind.clone()? else { return Ok(Given { cdi_devices: Vec::new(), variables }) };

        let name = format!("for-{}-{part}", grant.owner);
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Err(format!("{name:?} can't be a CDI device's name"));
        }
        let mut cdi_devices: Vec<_> = grant.gpus.iter().map(|gpu| format!("{kind}={}", gpu.uuid)).collect();
        cdi_devices.push(format!("{}={name}", grants::KIND));
        if self.held.get(&name).is_some_and(|held| held.grant.gpus != grant.gpus) {
            self.remove(&name);
        }
        if self.held.get(&name).is_none_or(|held| held.grant != grant) {
            cdi::replace(&self.paths(&name)[0], &json!(grant))?;
        }
        let new = || Held {
            grant: Grant::default(),
            ledger: None,
            is_described: false,
            counts: Some(BTreeMap::new()),
        };
        self.held.entry(name.clone()).or_insert_with(new).grant = grant;
        self.describe(&name).map(|()| Given { cdi_devices, variables })
    }

    fn remove(&mut self, name: &str) {
        // The record goes last, so that the others are never left without it.
        for path in self.paths(name).iter().rev() {
            _ = fs::remove_file(path);
        }
        self.held.remove(name);
    }

    pub fn take_back(&mut self, is_over: impl Fn(&Grant) -> bool) {
        for name in
            Vec::from_iter(self.grants().filter(|(_, grant)| is_over(grant)).map(|(name, _)| name.clone()))
        {
            self.remove(&name);
        }
    }

    /// Call with each sample. It tells each guard how much the driver has found beyond its own count.
    pub fn follow_guards(&mut self, report: &Report) {
        // The driver was asked for this sample at some time after the last.
        let asked = std::mem::replace(&mut self.last_sample, file::now());
        let read = |held: &Held| file::read(held.ledger.as_ref()?).filter(|snapshot| snapshot.processes > 0);
        let snapshots: Vec<_> = self
            .held
            .values()
            .map(|held| read(held).map(|snapshot| snapshot.gpus).unwrap_or_default())
            .collect();
        // A pod's containers can be on one GPU under different grants, and the driver's figure is for the pod.
        let mut by_pod = BTreeMap::<(Uid, String), Bytes>::new();
        for (held, snapshot) in self.held.values().zip(&snapshots) {
            for (portion, gpu) in held.grant.gpus.iter().zip(snapshot) {
                let pod = held.grant.pods.keys().next().cloned().unwrap_or_default();
                *by_pod.entry((pod, portion.uuid.clone())).or_default() += Bytes(gpu.counted);
            }
        }
        for (held, snapshot) in self.held.values_mut().zip(&snapshots) {
            let before = held.counts.take();
            let mut counts = BTreeMap::new();
            for (position, (portion, gpu)) in held.grant.gpus.iter().zip(snapshot).enumerate() {
                let key = DeviceKey(portion.uuid.clone());
                let reported = report.gpus.iter().find(|reported| reported.device.key() == key);
                let by_uid = reported.and_then(|reported| reported.pods.as_ref());
                let used: Bytes = held.grant.pods.keys().filter_map(|uid| by_uid?.get(uid).copied()).sum();
                let pod = held.grant.pods.keys().next().cloned().unwrap_or_default();
                let is_steady =
                    report.problem.is_none() && gpu.steady_since.is_some_and(|since| since < asked);
                let overhead =
                    is_steady.then(|| used - by_pod.get(&(pod, key.0.clone())).copied().unwrap_or_default());
                if let Some(ledger) = &held.ledger {
                    let measure = overhead.map(|overhead| (overhead.0 as i64, asked));
                    _ = file::set_limit(
                        ledger,
                        position,
                        portion.memory.map_or(NO_LIMIT, |memory| memory.0),
                        measure,
                    );
                }

                let earlier = before.as_ref().map(|counts| counts.get(&key).copied().unwrap_or_default());
                let peak = (Bytes(gpu.peak) + overhead.unwrap_or_default())
                    .min(portion.total.unwrap_or(Bytes(u64::MAX)));
                let count =
                    Count { turnover: turnover(gpu), peak: peak.max(earlier.unwrap_or_default().peak) };
                let counted = self.counted.entry(key.clone()).or_default();
                counted.turnover.add_growth(earlier.unwrap_or(count).turnover, count.turnover);
                if let Some(memory) = reported
                    .and_then(|reported| reported.device.memory)
                    .filter(|_| earlier.is_some_and(|it| count.peak > it.peak))
                {
                    counted.peak =
                        counted.peak.max((memory.used() - used + count.peak).min(memory.capacity()));
                }
                counts.insert(key, count);
            }
            held.counts = Some(counts);
        }
    }

    /// Over a pod's grants on one GPU. `None` if no process of it has loaded the guard.
    pub fn count_of(&self, pod: &Uid, gpu: &DeviceKey) -> Option<Count> {
        let own = self.held.values().filter(|held| held.grant.pods.contains_key(pod));
        own.filter_map(|held| held.counts.as_ref()?.get(gpu).copied()).reduce(|mut sum, count| {
            sum.turnover.add_growth(Turnover::default(), count.turnover);
            Count { peak: sum.peak.max(count.peak), ..sum }
        })
    }
}

fn turnover(gpu: &GpuSnapshot) -> Turnover {
    Turnover { allocated: Bytes(gpu.allocated), freed: Bytes(gpu.freed), failures: gpu.failures }
}

#[cfg(test)]
mod tests {
    use super::super::grants::Portion;
    use super::*;

    const UUID: &str = "GPU-00000000-0000-0000-0000-000000000001";

    #[test]
    fn a_grant_outlasts_a_reboot_and_leaves_nothing_once_it_is_taken_back() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let folders =
            Folders { specs: [at("etc"), at("run/cdi")], state: at("state"), ledgers: at("run/own") };
        let gpus = [Device { uuid: Some(UUID.into()), ..Device::default() }];
        let start = || {
            let mut handover = Handover::new(Cdi::Required, folders.clone());
            handover.set_guard(Some(at("guard")));
            handover
        };
        let share = Portion {
            uuid: UUID.into(),
            memory: Some(Bytes::gib(20)),
            total: Some(Bytes::gib(80)),
            ..Portion::default()
        };
        let grant = Grant { owner: "pod".into(), gpus: vec![share], ..Grant::default() };
        let mut handover = start();
        assert!(handover.check(&gpus, None).is_err() && handover.give("0", grant.clone()).is_err());

        let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": UUID, "containerEdits": {}}]});
        cdi::replace(&at("etc/nvidia.json"), &spec).unwrap();
        handover.check(&gpus, None).unwrap();
        let given = handover.give("0", grant).unwrap();
        assert_eq!(
            given.cdi_devices,
            [format!("nvidia.com/gpu={UUID}"), "gpuyard.io/grant=for-pod-0".into()]
        );
        assert_eq!(
            [&given.variables["NVIDIA_VISIBLE_DEVICES"], &given.variables["GPUYARD_MEM_FRACTION"]],
            [UUID, "0.2500"]
        );

        fs::remove_dir_all(at("run")).unwrap();
        let mut handover = start();
        handover.check(&gpus, None).unwrap();
        let paths = handover.paths("for-pod-0");
        assert!(paths.iter().all(|path| path.exists()));
        handover.take_back(|grant| grant.owner == "pod");
        assert!(!paths.iter().any(|path| path.exists()));
    }
}
