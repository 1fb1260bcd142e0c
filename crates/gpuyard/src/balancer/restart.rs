use std::collections::BTreeMap;
use std::fmt;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpuyard_agent::sys::invocation::set_mask;
use gpuyard_agent::sys::signal::SignalExt;
use gpuyard_agent::sys::signal_targets::SignalTargets;
use gpuyard_core::load_balancer::MigratableWorkload;
use gpuyard_core::process::ProcessId;
use gpuyard_core::signal::Signal;
use gpuyard_probe::process::{ProcessIdExt, Tree};
use gpuyard_probe::{Depth, Gpus};

use super::{GpuDevice, Migrator, MigratorError, locked};

const LOOK_EVERY: Duration = Duration::from_millis(10);
const ARRIVAL_WITHIN: Duration = Duration::from_secs(600);
const DEATH_WITHIN: Duration = Duration::from_secs(30);

/// Runs each workload as a process, and moves it as `--move restart` does: it is signalled, has a while to save, and is
/// started on the target with `GPUYARD_RESTART_COUNT` raised. If it fails before it is seen there, it goes back.
///
/// Dropping this leaves the processes running.
///
/// ```no_run
/// # use std::{process::Command, sync::Arc, time::Duration};
/// # use gpuyard::*;
/// let migrator = Arc::new(RestartMigrator::new("USR1", Duration::from_secs(60))?);
/// let balancer = LoadBalancer::new(GpuDevice::discover()?, SelectionStrategy::LeastLoaded).with_migrator(migrator.clone());
/// let device = balancer.suggest_device(8 << 30)?;
/// let workload = balancer.register_workload(device.index(), 8 << 30, 0.9, 0)?;
/// migrator.start(workload, &device, || Command::new("./train"))?;
/// while migrator.try_wait(workload)?.is_none() {
///     balancer.rebalance()?;
///     std::thread::sleep(Duration::from_secs(5));
/// }
/// # Ok::<(), MigratorError>(())
/// ```
pub struct RestartMigrator {
    signal: Signal,
    grace: Duration,
    runs: Mutex<BTreeMap<u64, Arc<Mutex<Run>>>>,
}

struct Run {
    command: Box<dyn Fn() -> Command + Send>,
    child: Child,
    restarts: u32,
}

impl fmt::Debug for RestartMigrator {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("RestartMigrator")
            .field("signal", &self.signal)
            .field("grace", &self.grace)
            .finish_non_exhaustive()
    }
}

fn spawn(
    mut command: Command,
    device: &GpuDevice,
    restarts: u32,
    gpus: &mut Gpus,
) -> Result<Child, MigratorError> {
    // A discovered device's index counts within this process's own mask.
    let mask = device.uuid().map_or_else(|| device.index().to_string(), str::to_owned);
    let vendor = gpus.read(Depth::Features).map(|inventory| inventory.vendor).unwrap_or_default();
    set_mask(&mut command, vendor, &mask);
    let child = command.env("GPUYARD_RESTART_COUNT", restarts.to_string()).spawn();
    Ok(child.map_err(|error| format!("can't run {:?}: {error}", command.get_program()))?)
}

/// The memory that the driver lists for `pid` and its descendants on `device`.
fn used(gpus: &mut Gpus, device: &GpuDevice, pid: u32) -> Result<u64, MigratorError> {
    let inventory = gpus.read(Depth::Room)?;
    let there =
        inventory.devices.iter().filter(|gpu| gpu.uuid.is_some() && gpu.uuid.as_deref() == device.uuid());
    let listed = there.flat_map(|gpu| gpu.processes.iter().flatten());
    Ok(listed
        .filter(|it| it.local.as_ref().is_some_and(|local| local.lineage.contains(&pid)))
        .filter_map(|it| Some(it.memory?.0))
        .sum())
}

fn wait_until(patience: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !holds() {
        if started.elapsed() > patience {
            return false;
        }
        std::thread::sleep(LOOK_EVERY);
    }
    true
}

impl RestartMigrator {
    /// `signal` is a name such as `USR1`, and `grace` the time from that to `KILL`.
    ///
    /// # Errors
    /// If there is no such signal.
    pub fn new(signal: &str, grace: Duration) -> Result<Self, MigratorError> {
        Ok(Self { signal: signal.parse()?, grace, runs: Mutex::default() })
    }

    /// Starts a workload on `device`, and returns its pid. `command` is called again for each restart.
    ///
    /// # Errors
    /// If it can't be started, or has been already.
    pub fn start(
        &self,
        workload: u64,
        device: &GpuDevice,
        command: impl Fn() -> Command + Send + 'static,
    ) -> Result<u32, MigratorError> {
        let (first, mut runs) = (command(), locked(&self.runs));
        if runs.contains_key(&workload) {
            return Err(format!("workload {workload} has been started already").into());
        }
        let child = spawn(first, device, 0, &mut Gpus::default())?;
        let pid = child.id();
        runs.insert(workload, Arc::new(Mutex::new(Run { command: Box::new(command), child, restarts: 0 })));
        Ok(pid)
    }

    fn run(&self, workload: u64) -> Result<Arc<Mutex<Run>>, MigratorError> {
        Ok(locked(&self.runs)
            .get(&workload)
            .cloned()
            .ok_or_else(|| format!("workload {workload} has no process; `start` one"))?)
    }

    /// Its status, if it has ended; it is then forgotten. This waits for a move that is under way.
    ///
    /// # Errors
    /// If it has no process.
    pub fn try_wait(&self, workload: u64) -> Result<Option<ExitStatus>, MigratorError> {
        let status = locked(&*self.run(workload)?).child.try_wait()?;
        status.inspect(|_| _ = locked(&self.runs).remove(&workload));
        Ok(status)
    }

    /// Has it save and stop as for a move, and forgets it.
    ///
    /// # Errors
    /// If it has no process, or that can't be ended.
    pub fn stop(&self, workload: u64) -> Result<ExitStatus, MigratorError> {
        let status = self.halt(&mut locked(&*self.run(workload)?).child)?;
        locked(&self.runs).remove(&workload);
        Ok(status)
    }

    fn halt(&self, child: &mut Child) -> Result<ExitStatus, MigratorError> {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let (pid, began) = (child.id(), Instant::now());
        // Once their parent is gone they can't be found.
        let all: Vec<_> = ProcessId::of(pid).into_iter().chain(Tree::scan().descendants(pid, &[])).collect();
        let are_gone = || !all.iter().any(ProcessId::is_alive);
        let tree = Tree::below([std::process::id()]);
        let tops: Vec<_> = tree.children(std::process::id()).filter(|(child, _)| child.pid == pid).collect();
        let mut signalled = SignalTargets::signal(&tree, &tops, self.signal, Vec::new());
        if wait_until(self.grace, || signalled.have_finished()) {
            Signal::TERM.send_to(&all);
            wait_until(self.grace.saturating_sub(began.elapsed()), are_gone);
        }
        Signal::KILL.send_to(&all);
        wait_until(DEATH_WITHIN, are_gone).then_some(()).ok_or("its processes can't be killed")?;
        Ok(child.wait()?)
    }
}

impl Run {
    /// `is_expected` if it should show on the GPU.
    fn restart(
        &mut self,
        device: &GpuDevice,
        is_expected: bool,
        gpus: &mut Gpus,
    ) -> Result<(), MigratorError> {
        self.restarts += 1;
        self.child = spawn((self.command)(), device, self.restarts, gpus)?;
        let (pid, mut status) = (self.child.id(), None);
        let has_arrived = || {
            status = self.child.try_wait().ok().flatten();
            !is_expected || status.is_some() || used(gpus, device, pid).is_ok_and(|bytes| bytes > 0)
        };
        match (wait_until(ARRIVAL_WITHIN, has_arrived), status) {
            (false, _) => Err("it didn't use its new GPU".into()),
            (true, Some(status)) if !status.success() => {
                Err(format!("it failed on its new GPU ({status})").into())
            }
            (true, _) => Ok(()),
        }
    }
}

impl Migrator for RestartMigrator {
    fn migrate(
        &self,
        workload: &MigratableWorkload,
        source: &GpuDevice,
        target: &GpuDevice,
    ) -> Result<u64, MigratorError> {
        let run = self.run(workload.id)?;
        let (mut run, mut gpus) = (locked(&run), Gpus::default());
        // Under a broken driver, a process that was stopped could not start again.
        let bytes = used(&mut gpus, source, run.child.id())?;
        if run.child.try_wait()?.is_some() {
            return Err("it has finished".into());
        }
        self.halt(&mut run.child)?;
        let Err(problem) = run.restart(target, bytes > 0, &mut gpus) else { return Ok(bytes) };
        self.halt(&mut run.child)?;
        Err(match run.restart(source, false, &mut gpus) {
            Ok(()) => format!("{problem}, so it was started again where it was").into(),
            Err(worse) => format!("{problem}, and it doesn't run now, since {worse}").into(),
        })
    }
}
