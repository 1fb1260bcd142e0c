//! What outlives a daemon: GPUs, processes with their shims, and attempts' records.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuyard_core::engine::{Inspection, ShimOrder};
use gpuyard_core::inventory::{Device, DeviceKey, GpuProcess, Health, Inventory, LocalProcess, Memory};
use gpuyard_core::job::JobId;
use gpuyard_core::outcome::{Cause, Outcome, Stop};
use gpuyard_core::policy::outcome::Risk;
use gpuyard_core::process::ProcessId;
use gpuyard_core::time::{Moment, Now};
use gpuyard_core::units::Bytes;

use crate::dice::{Dice, Fault};
use crate::guards::Guards;

pub const CAPACITY: Bytes = Bytes::gib(80);

#[derive(Default)]
pub struct Machine {
    pub boot: u32,
    pub gpus: Vec<Gpu>,
    /// By pid.
    pub processes: BTreeMap<u32, Process>,
    /// By token.
    pub records: BTreeMap<String, Record>,
    pub work: BTreeMap<JobId, Work>,
    pub guards: Guards,
    /// The tokens of the shims that have exited since the daemon last looked.
    pub exited: Vec<String>,
    last_pid: u32,
}

#[derive(Default, Clone)]
pub struct Gpu {
    hung_until: Moment,
    lost_until: Moment,
}

pub enum Record {
    Empty,
    Void,
    Started,
    Ended(Box<Outcome>),
}

/// What a job's command really does.
#[derive(Debug, Clone)]
pub struct Work {
    pub left: Duration,
    /// On each of its GPUs.
    pub memory: Bytes,
    /// How many more times it fails at its end.
    pub failures: u32,
    /// A record says that it has finished, so nothing excuses running it again.
    pub has_recorded_success: bool,
    pub is_done: bool,
}

#[derive(Debug)]
pub struct Process {
    /// `None` outside the queue, also if it is adopted.
    pub attempt: Option<(JobId, String)>,
    pub user: String,
    pub gpus: Vec<DeviceKey>,
    pub memory: Bytes,
    pub shim: Shim,
    /// Its GPU memory is in RAM, and it stands still.
    pub is_frozen: bool,
    pub ends_at: Moment,
    /// When it stops for a signal or its time limit, and why.
    pub stops: Option<(Moment, Cause)>,
}

#[derive(Debug, PartialEq)]
pub enum Shim {
    /// It has been spawned, and takes the record then.
    Starting(Moment),
    Running,
    /// It takes no orders, as after SIGSTOP.
    Stopped,
    Gone,
}

pub fn key(gpu: usize) -> DeviceKey {
    DeviceKey(format!("GPU-{gpu}"))
}

pub fn process_id(pid: u32) -> ProcessId {
    ProcessId { pid, start: 0, namespace: 0 }
}

impl Process {
    pub fn token(&self) -> Option<&str> {
        self.attempt.as_ref().map(|(_, token)| token.as_str())
    }

    /// Its command has been started.
    pub fn has_begun(&self) -> bool {
        !matches!(self.shim, Shim::Starting(_))
    }

    pub fn is_on(&self, gpu: &DeviceKey) -> bool {
        self.has_begun() && !self.is_frozen && self.gpus.contains(gpu)
    }

    pub fn stop_by(&mut self, moment: Moment, cause: Cause) {
        if self.stops.as_ref().is_none_or(|(earlier, _)| moment < *earlier) {
            self.stops = Some((moment, cause));
        }
    }

    fn next_step(&self) -> Option<Moment> {
        if let Shim::Starting(moment) = self.shim {
            return Some(moment);
        }
        let end = Some(self.ends_at).filter(|_| !self.is_frozen);
        end.into_iter().chain(self.stops.as_ref().map(|(moment, _)| *moment)).min()
    }
}

impl Machine {
    pub fn new(gpus: usize) -> Self {
        Self { gpus: vec![Gpu::default(); gpus], ..Self::default() }
    }

    pub fn boot_id(&self) -> String {
        format!("boot-{}", self.boot)
    }

    pub fn new_pid(&mut self) -> u32 {
        self.last_pid += 1;
        self.last_pid
    }

    pub fn spawn(&mut self, process: Process) {
        let pid = self.new_pid();
        self.processes.insert(pid, process);
    }

    pub fn pid_of(&self, token: &str) -> Option<u32> {
        self.processes.iter().find(|(_, process)| process.token() == Some(token)).map(|(pid, _)| *pid)
    }

    pub fn free(&self, gpu: &DeviceKey) -> Bytes {
        CAPACITY
            - self.processes.values().filter(|process| process.is_on(gpu)).map(|process| process.memory).sum()
    }

    pub fn read(&self, now: Now) -> Inventory {
        let device = |(index, gpu): (usize, &Gpu)| {
            let key = key(index);
            let listed =
                self.processes.iter().filter(|(_, process)| process.is_on(&key)).map(|(pid, process)| {
                    let local = LocalProcess::new("python".to_owned(), process.user.clone(), vec![*pid]);
                    GpuProcess::new(*pid, Some(process.memory), false, Some(90), Some(local))
                });
            let listed: Vec<_> = listed.collect();
            Device {
                index: index as u32,
                name: Some("H100".to_owned()),
                health: if now.has_reached(gpu.lost_until) {
                    Health::Healthy
                } else {
                    Health::Lost("Xid 79".to_owned())
                },
                stale: !now.has_reached(gpu.hung_until),
                memory: Some(Memory::own(CAPACITY, None, self.free(&key))),
                utilization_percent: Some(if listed.is_empty() { 0 } else { 100 }),
                processes: Some(listed),
                uuid: Some(key.0),
                ..Device::default()
            }
        };
        Inventory {
            devices: self.gpus.iter().enumerate().map(device).collect(),
            host_pids: true,
            cuda_version: Some(13_000),
            driver_version: Some("615.1".to_owned()),
            ..Inventory::default()
        }
    }

    /// Voids a record that no shim has taken.
    pub fn inspect(&mut self, token: &str, risk: Risk) -> Inspection {
        let has_shim = self
            .pid_of(token)
            .is_some_and(|pid| matches!(self.processes[&pid].shim, Shim::Running | Shim::Stopped));
        match self.records.get_mut(token) {
            Some(Record::Ended(outcome)) => {
                Inspection::Ended { outcome: outcome.clone(), is_occupied: false, risk }
            }
            Some(Record::Started) if has_shim => Inspection::Running { is_connected: true },
            Some(Record::Started) | None => Inspection::Abandoned,
            Some(record) => {
                *record = Record::Void;
                Inspection::Void
            }
        }
    }

    pub fn order(&mut self, token: &str, order: ShimOrder, now: Now, dice: &mut Dice) {
        let Some(process) = self.processes.values_mut().find(|process| process.token() == Some(token)) else {
            return;
        };
        let saved_at = now.steady + dice.millis(0..300);
        match order {
            _ if matches!(process.shim, Shim::Stopped | Shim::Gone) => {}
            ShimOrder::Stop => process.stops = Some((saved_at, Cause::Cancelled)),
            ShimOrder::Move => process.stop_by(saved_at, Cause::Moved),
            ShimOrder::Abandon => process.stop_by(now.steady, Cause::Lost),
            ShimOrder::Hurry(_) | ShimOrder::TimeLimit(_) | ShimOrder::Clock(_) | ShimOrder::UsedGpu => {}
        }
    }

    pub fn next_step(&self) -> Option<Moment> {
        self.processes.values().filter_map(Process::next_step).min()
    }

    /// Returns the pids of those whose commands have begun.
    pub fn advance(&mut self, now: Now, dice: &mut Dice) -> Vec<u32> {
        let is_due = |process: &Process| process.next_step().is_some_and(|moment| now.has_reached(moment));
        let due: Vec<u32> =
            self.processes.iter().filter(|(_, process)| is_due(process)).map(|(pid, _)| *pid).collect();
        let mut begun = Vec::new();
        for pid in due {
            let process = &self.processes[&pid];
            if !process.has_begun() {
                if self.begin(pid, now, dice) {
                    begun.push(pid);
                }
            } else if let Some((_, cause)) =
                process.stops.clone().filter(|(moment, _)| process.is_frozen || *moment < process.ends_at)
            {
                self.stop(pid, cause, now);
            } else {
                self.finish(pid, now);
            }
        }
        begun
    }

    fn begin(&mut self, pid: u32, now: Now, dice: &mut Dice) -> bool {
        let process = &self.processes[&pid];
        let token = process.token().unwrap().to_owned();
        let Some(record @ Record::Empty) = self.records.get_mut(&token) else {
            self.processes.remove(&pid);
            self.exited.push(token);
            return false;
        };
        *record = Record::Started;
        let fits = process.gpus.iter().all(|gpu| self.free(gpu) >= process.memory);
        self.processes.get_mut(&pid).unwrap().shim = Shim::Running;
        if dice.strikes(Fault::StartFails) {
            self.exit(
                pid,
                Outcome::new(125, Cause::Postponed("no processes are left".to_owned()), now.wall()),
                now,
            );
        } else if !fits {
            self.exit(
                pid,
                Outcome { out_of_memory: true, ..Outcome::new(1, Cause::Exited, now.wall()) },
                now,
            );
        }
        self.processes.contains_key(&pid)
    }

    /// It saves what it has done.
    fn stop(&mut self, pid: u32, cause: Cause, now: Now) {
        let process = &self.processes[&pid];
        if let Some((job, _)) = &process.attempt {
            let work = self.work.get_mut(job).unwrap();
            work.left = work.left.min(process.ends_at.0.saturating_sub(now.steady.0));
        }
        self.exit(pid, Outcome { stop: Some(Stop::Handled), ..Outcome::new(0, cause, now.wall()) }, now);
    }

    fn finish(&mut self, pid: u32, now: Now) {
        let process = &self.processes[&pid];
        let mut exit_code = 0;
        if let Some((job, _)) = &process.attempt {
            let work = self.work.get_mut(job).unwrap();
            if work.failures > 0 {
                work.failures -= 1;
                exit_code = 1;
            } else {
                work.is_done = true;
                work.has_recorded_success = process.shim == Shim::Running;
            }
        }
        self.exit(pid, Outcome::new(exit_code, Cause::Exited, now.wall()), now);
    }

    pub fn kill(&mut self, pid: u32, now: Now) {
        self.exit(pid, Outcome { signal: Some(9), ..Outcome::new(137, Cause::Exited, now.wall()) }, now);
    }

    /// A stopped shim is taken for one that is killed along with its job.
    fn exit(&mut self, pid: u32, outcome: Outcome, now: Now) {
        let Some(Process { attempt: Some((_, token)), shim, .. }) = self.processes.remove(&pid) else {
            return;
        };
        if let (Shim::Running, Some(record)) = (&shim, self.records.get_mut(&token)) {
            *record =
                Record::Ended(Box::new(Outcome { ended_monotonic: Some(now.steady.0.into()), ..outcome }));
        }
        if shim != Shim::Gone {
            self.exited.push(token);
        }
    }

    /// `may_stop_shims` is for the service, which alone promises to end a job whose shim is stopped.
    pub fn inject_faults(&mut self, now: Now, may_stop_shims: bool, dice: &mut Dice) {
        let gpu = dice.random.usize(..self.gpus.len());
        if now.has_reached(self.gpus[gpu].hung_until) && dice.strikes(Fault::GpuHangs) {
            self.gpus[gpu].hung_until = now.steady + dice.millis(50..1500);
        }
        if now.has_reached(self.gpus[gpu].lost_until) && dice.strikes(Fault::GpuLost) {
            self.gpus[gpu].lost_until = now.steady + dice.millis(50..1500);
            let on_it = self.processes.iter().filter(|(_, process)| process.is_on(&key(gpu)));
            for pid in on_it.map(|(pid, _)| *pid).collect::<Vec<_>>() {
                self.kill(pid, now);
            }
        }
        let Some((pid, process)) = dice.pick(&mut self.processes) else { return };
        let (pid, token) = (*pid, process.token().map(str::to_owned));
        if process.shim != Shim::Gone && dice.strikes(Fault::ShimKilled) {
            if process.has_begun() {
                process.shim = Shim::Gone;
                process.stops = None;
            } else {
                self.processes.remove(&pid);
            }
            self.exited.extend(token);
        } else if process.shim == Shim::Running && may_stop_shims && dice.strikes(Fault::ShimStopped) {
            process.shim = Shim::Stopped;
            process.stops = None;
        } else if process.has_begun() && dice.strikes(Fault::ProcessKilled) {
            self.kill(pid, now);
        }
    }

    /// Records aren't synced, so each may lose its last lines.
    pub fn cut_power(&mut self, dice: &mut Dice) {
        self.boot += 1;
        self.processes.clear();
        self.guards.ledgers.clear();
        self.gpus.fill(Gpu::default());
        for (token, record) in &mut self.records {
            if dice.chance(0.3) {
                *record = Record::Empty;
                let job = gpuyard_core::job::job_of_token(token).unwrap();
                self.work.entry(job).and_modify(|work| work.has_recorded_success = false);
            }
        }
    }
}
