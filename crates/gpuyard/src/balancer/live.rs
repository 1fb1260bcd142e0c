use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use gpuyard_agent::formats::home::Home;
use gpuyard_agent::formats::move_log::MoveOrder;
use gpuyard_agent::helpers::mover::{self, self_test};
use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::live::{Image, MoveKind, Report};
use gpuyard_core::load_balancer::MigratableWorkload;
use gpuyard_core::process::ProcessId;
use gpuyard_probe::process::ProcessIdExt;
use gpuyard_probe::{Depth, Gpus};

use super::{GpuDevice, Migrator, MigratorError, locked};

/// Moves other processes between [discovered](GpuDevice::discover) NVIDIA GPUs, with no help from them, as `--move live`
/// does. **Experimental.** It needs the `gpuyard` program, which makes the driver's calls, and a `gpuyard doctor` that
/// has passed its test of live moves.
///
/// A failed move is undone where the driver allows that, and the error says how the process stands. One that had to be
/// left suspended goes on at its next move.
///
/// ```no_run
/// # use std::sync::Arc;
/// # use gpuyard::*;
/// let migrator = Arc::new(LiveMigrator::new("gpuyard"));
/// let balancer = LoadBalancer::new(GpuDevice::discover()?, SelectionStrategy::LeastLoaded).with_migrator(migrator.clone());
/// let trainer = std::process::Command::new("./train").env("CUDA_VISIBLE_DEVICES", "0").spawn()?;
/// migrator.attach(balancer.register_workload(0, 8 << 30, 0.9, 0)?, trainer.id())?;
/// balancer.rebalance()?;
/// # Ok::<(), MigratorError>(())
/// ```
#[derive(Debug)]
pub struct LiveMigrator {
    program: PathBuf,
    /// Each workload's process, with its image while it is suspended.
    processes: Mutex<BTreeMap<u64, (ProcessId, Option<Image>)>>,
}

impl LiveMigrator {
    /// `program` is gpuyard's path, or its name on `PATH`.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self { program: program.into(), processes: Mutex::default() }
    }

    /// Says which process a workload is: the one that uses CUDA, or an ancestor of it.
    ///
    /// # Errors
    /// If there is no such process, or it is this one.
    pub fn attach(&self, workload: u64, pid: u32) -> Result<(), MigratorError> {
        let process = ProcessId::of(pid)
            .filter(|_| pid != std::process::id())
            .ok_or_else(|| format!("pid {pid} is no other process here"))?;
        let mut processes = locked(&self.processes);
        processes.retain(|_, (known, _)| known.is_alive());
        processes.insert(workload, (process, None));
        Ok(())
    }
}

impl Migrator for LiveMigrator {
    fn migrate(
        &self,
        workload: &MigratableWorkload,
        source: &GpuDevice,
        target: &GpuDevice,
    ) -> Result<u64, MigratorError> {
        let key = |device: &GpuDevice| {
            device
                .uuid()
                .map(|uuid| DeviceKey(uuid.to_owned()))
                .ok_or("a live move needs discovered GPUs, which have UUIDs")
        };
        let (id, source, target) = (workload.id, key(source)?, key(target)?);
        let (root, image) = locked(&self.processes)
            .get(&id)
            .cloned()
            .ok_or_else(|| format!("workload {id} has no process; `attach` one"))?;
        if let Some(limit) =
            self_test::require(&Home::locate()?, &Gpus::default().read(Depth::Features)?)?.limit
        {
            return Err(format!("no process can be moved live here, since {limit}").into());
        }
        let kind = match image {
            Some(image) => {
                MoveKind::Resume { target: if image.is_pinned { source } else { target.clone() }, image }
            }
            None => MoveKind::Move { root, source, target: target.clone() },
        };
        let report = mover::carry_out(
            &MoveOrder { kind, rings: None, deadline: gpuyard_agent::formats::config::MOVE_DEADLINE },
            Some(&self.program),
        )?;
        let image = if let Report::Parked { image, .. } = &report { Some(image.clone()) } else { None };
        locked(&self.processes).insert(id, (root, image));
        Ok(report.arrival(&target)?.0)
    }
}
