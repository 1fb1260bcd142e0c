//! Whether live moves work on this host and driver. NVIDIA promises too little for that to be known without trying.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use gpuyard_api::lines;
use gpuyard_core::inventory::{ComputeMode, Device, DeviceKind, Inventory, Vendor};
use gpuyard_core::live::{Mask, MoveKind, Report, SelfTest};
use gpuyard_core::units::Bytes;
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::nvidia::checkpoint::{REMAPS_FROM, SUSPENDS_FROM};

use super::canary::Canary;
use super::carry_out;
use crate::formats::claims::Folder;
use crate::formats::config::Config;
use crate::formats::home::Home;
use crate::formats::move_log::MoveOrder;
use crate::sys::error::{Doing, Result};

/// The test takes a context's worth, and must not be what fills a GPU.
const ROOM_FOR_TEST: Bytes = Bytes::gib(2);

/// Why the self-test did not pass.
pub enum SelfTestError {
    /// The machine lacks what it takes.
    Unsupported(String),
    Failed(String),
}

/// The result for the driver that runs now.
pub fn load(home: &Home, inventory: &Inventory) -> Option<SelfTest> {
    let result: SelfTest =
        serde_json::from_slice(&gpuyard_probe::read_up_to(&home.self_test(), 4096).ok()?).ok()?;
    (Some(&result.driver_version) == inventory.driver_version.as_ref() && !result.masks.is_empty())
        .then_some(result)
}

/// The stored result, or what to do about there being none.
pub fn require(home: &Home, inventory: &Inventory) -> Result<SelfTest, String> {
    load(home, inventory).ok_or_else(|| match unsupported(inventory) {
            Some(reason) => format!("live moves can't work here, since {reason}; use --move restart"),
            None => "live moves have not passed their test under this driver; run `gpuyard doctor`, or use --move restart".to_owned(),
        })
}

/// `None` withdraws the result.
pub fn store(result: Option<&SelfTest>, home: &Home) -> Result<()> {
    match result {
        Some(result) => home
            .create()
            .and_then(|()| crate::formats::home::replace(&home.self_test(), &lines::encode(result))),
        None if home.self_test().exists() => {
            fs::remove_file(home.self_test()).doing_to("delete", &home.self_test())
        }
        None => Ok(()),
    }
}

/// Moves a throwaway process there and back, or where that can't be done, suspends and resumes it.
pub fn obtain(inventory: &Inventory, config: &Config) -> Result<SelfTest, SelfTestError> {
    unsupported(inventory).map_or(Ok(()), |reason| Err(SelfTestError::Unsupported(reason)))?;
    let gpus = quietest(inventory, config);
    let first = *gpus.first().ok_or_else(|| {
        SelfTestError::Unsupported(format!(
            "no GPU in persistence mode has {ROOM_FOR_TEST} free for the test"
        ))
    })?;
    let pair = gpus
        .iter()
        .enumerate()
        .find_map(|(at, one)| Some((*one, *gpus[at + 1..].iter().find(|other| other.is_twin_of(one))?)));
    let trial = Trial { inventory, config };
    let moved = match pair {
        _ if inventory.cuda_version < Some(REMAPS_FROM) => Err("moving needs driver 580 or later".to_owned()),
        None => Err("no two GPUs of one model had room for the test".to_owned()),
        Some((source, target)) => trial.masks(source, Some(target)),
    };
    let limit = moved.as_ref().err().cloned();
    let masks = moved.or_else(|_| trial.masks(first, None)).map_err(SelfTestError::Failed)?;
    Ok(SelfTest { driver_version: inventory.driver_version.clone().unwrap_or_default(), masks, limit })
}

fn unsupported(inventory: &Inventory) -> Option<String> {
    let too_old = inventory.cuda_version < Some(SUSPENDS_FROM) || inventory.driver_version.is_none();
    (inventory.vendor != Vendor::Nvidia || too_old)
        .then(|| "they need NVIDIA's driver 570 or later".to_owned())
}

/// The GPUs that could take the test, those where it is least in anybody's way first.
fn quietest<'a>(inventory: &'a Inventory, config: &Config) -> Vec<&'a Device> {
    let claims = Folder::open_existing(&config.gpus.claims_dir)
        .map(|folder| folder.read(|_| false, &mut BTreeMap::new()));
    let claimed: BTreeSet<_> =
        claims.into_iter().flatten().flat_map(|claim| claim.bookings).map(|booking| booking.device).collect();
    let is_in_use =
        |gpu: &Device| claimed.contains(&gpu.key()) || gpu.processes.iter().flatten().next().is_some();
    let suits = |gpu: &&Device| {
        gpu.kind == DeviceKind::Gpu
            && gpu.problem().is_none()
            && gpu.persistence_mode == Some(true)
            && gpu.usable_memory().is_some_and(|memory| memory.free >= ROOM_FOR_TEST && !memory.unified)
            && !(gpu.compute_mode == Some(ComputeMode::Exclusive) && is_in_use(gpu))
    };
    let mut gpus: Vec<_> = inventory.devices.iter().filter(suits).collect();
    gpus.sort_by_key(|gpu| (is_in_use(gpu), Reverse(gpu.usable_memory().map(|memory| memory.free))));
    gpus
}

struct Trial<'a> {
    inventory: &'a Inventory,
    config: &'a Config,
}

impl Trial<'_> {
    /// Showing a job GPUs that aren't its own is the last resort.
    fn masks(&self, source: &Device, target: Option<&Device>) -> Result<Vec<Mask>, String> {
        let (mut passed, mut first_failure) = (Vec::new(), None);
        for mask in [Mask::Number, Mask::Uuid, Mask::All] {
            if mask != Mask::All || (passed.is_empty() && target.is_some()) {
                match self.there_and_back(mask, source, target) {
                    Ok(()) => passed.push(mask),
                    Err(failure) => _ = first_failure.get_or_insert(failure),
                }
            }
        }
        first_failure.filter(|_| passed.is_empty()).map_or(Ok(passed), Err)
    }

    fn there_and_back(&self, mask: Mask, gpu: &Device, other: Option<&Device>) -> Result<(), String> {
        let (mut canary, root) = Canary::start(&mask.text(&Viewpoint::default(), self.inventory, gpu))?;
        let send =
            |kind| carry_out(&MoveOrder { kind, rings: None, deadline: self.config.moves.deadline }, None);
        let home = gpu.key();
        let back = match other.map(Device::key) {
            Some(away) => {
                send(MoveKind::Move { root, source: home.clone(), target: away.clone() })?.arrival(&away)?;
                canary.check()?;
                MoveKind::Move { root, source: away, target: home.clone() }
            }
            None => match send(MoveKind::Suspend { root, source: home.clone() })? {
                Report::Parked { image, .. } => MoveKind::Resume { image, target: home.clone() },
                Report::Running { trouble, .. } => return Err(trouble.unwrap_or_default()),
                report => return report.arrival(&home).map(drop),
            },
        };
        send(back)?.arrival(&home)?;
        canary.check()
    }
}
