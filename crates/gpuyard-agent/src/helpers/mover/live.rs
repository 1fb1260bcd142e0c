//! The helper that makes a live move. Each step follows from the driver's word on the process and from the move log, and
//! never from what this helper remembers, so that another can take over at any point.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use gpuyard_core::inventory::{DeviceKey, Inventory};
use gpuyard_core::live::{Image, MoveKind, Report};
use gpuyard_core::phases::Training;
use gpuyard_core::units::Millis;
use gpuyard_probe::nvidia::checkpoint::{State, Uuid};
use gpuyard_probe::nvidia::cuda::{Cuda, CudaError};
use gpuyard_probe::process::ProcessIdExt;
use gpuyard_probe::rings::{self, Detail};
use gpuyard_probe::{Depth, Gpus};
use nix::sys::signal::Signal;

use super::eligibility;
use crate::formats::move_log::{Call, Failure, Line, MoveLog, MoveLogState, MoveOrder};
use crate::sys::os;

/// A checkpoint or a restore may be this slow, in bytes a second: a quarter of the slowest that is reported.
const SLOWEST_COPY: f64 = 0.25e9;
/// NVML is reported to list a process for about a second after it has left.
const LISTING_LAG: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(10);
const LONGEST_STEP: Duration = Duration::from_secs(2);
/// A move takes four calls, and a retreat three more.
const MOST_STEPS: usize = 16;

/// Why this helper can't tell how the process stands.
struct Silence(String);

/// What is being waited for, and for how long at most.
type Alarm = (String, Duration);

struct Mover {
    move_log: Arc<MoveLog>,
    order: MoveOrder,
    alarms: Sender<Alarm>,
    gpus: Gpus,
}

pub fn run() -> ExitCode {
    // Ctrl-C on whoever asked for the move must not leave the process locked.
    _ = rustix::process::setsid();
    let _ignored = os::catch([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGXFSZ]);
    let Ok(move_log) = MoveLog::inherited().map(Arc::new) else { return ExitCode::FAILURE };
    let MoveLogState { order: Some(order), report: None, .. } = move_log.read() else {
        return ExitCode::FAILURE;
    };
    let Ok(alarms) = start_deadline_thread(move_log.clone()) else { return ExitCode::FAILURE };
    let mut mover = Mover { move_log, order, alarms, gpus: Gpus::default() };
    let outcome = mover.carry_out();
    // The driver's own clean-up can hang too.
    mover.allow("the exit", 1.0);
    conclude(&mover.move_log, outcome);
    std::mem::forget(mover);
    ExitCode::SUCCESS
}

fn conclude(move_log: &MoveLog, outcome: Result<Report, Silence>) {
    let logged = move_log.read();
    let line = match (outcome, logged.order.map(|order| order.kind)) {
        _ if logged.report.is_some() => return,
        (Ok(report), _) => Line::Report(report),
        (Err(Silence(cause)), _) if !logged.calls.is_empty() => Line::Silence(cause),
        (Err(Silence(cause)), Some(MoveKind::Resume { image, .. })) => {
            Line::Report(Report::Parked { image, trouble: Some(cause) })
        }
        (Err(Silence(cause)), _) => Line::Report(Report::Refused(cause)),
    };
    _ = move_log.write(&line);
}

/// Only Lock has a timeout of its own, so a thread ends the helper when anything else takes too long.
fn start_deadline_thread(move_log: Arc<MoveLog>) -> std::io::Result<Sender<Alarm>> {
    let (alarms, set) = mpsc::channel::<Alarm>();
    let watch = move || {
        let Ok(mut alarm) = set.recv() else { return };
        loop {
            match set.recv_timeout(alarm.1) {
                Ok(next) => alarm = next,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        conclude(
            &move_log,
            Err(Silence(format!("{} gave no answer within {}", alarm.0, Millis::from(alarm.1)))),
        );
        move_log.unlock();
        _ = nix::sys::signal::kill(nix::unistd::getpid(), Signal::SIGKILL);
    };
    std::thread::Builder::new().spawn(watch).map(|_| alarms)
}

/// Between steps the least work is in flight, and a lock is quickest.
fn await_step_boundary(folder: &Path) {
    let progress = || Training::of(&rings::read(folder, rustix::process::geteuid().as_raw(), Detail::Totals));
    let Some((steps, pace)) = progress().and_then(|now| Some((now.steps, now.steps_per_second?))) else {
        return;
    };
    let Some(step) = Duration::try_from_secs_f64(1.0 / pace).ok().filter(|step| *step <= LONGEST_STEP) else {
        return;
    };
    let until = Instant::now() + step.mul_f64(1.5);
    while Instant::now() < until && progress().is_some_and(|now| now.steps == steps) {
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Mover {
    fn allow(&self, what: &str, deadlines: f64) {
        _ = self.alarms.send((what.to_owned(), self.order.deadline.as_duration().mul_f64(deadlines)));
    }

    fn read_gpus(&mut self) -> Result<Inventory, Silence> {
        self.allow("the GPU driver", 3.0);
        self.gpus.read(Depth::Room).map_err(|fault| Silence(fault.to_string()))
    }

    /// Reads the GPUs until `holds`, or until NVML has had time to catch up.
    fn await_listing(&mut self, holds: impl Fn(&Inventory) -> bool) -> Result<Inventory, Silence> {
        let until = Instant::now() + LISTING_LAG.min(self.order.deadline.as_duration());
        loop {
            let inventory = self.read_gpus()?;
            if holds(&inventory) || Instant::now() > until {
                return Ok(inventory);
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }

    fn note(&self, line: &Line) -> Result<(), Silence> {
        self.move_log
            .write(line)
            .map_err(|error| Silence(format!("the move's record can't be written: {error}")))
    }

    fn target(&self) -> Option<DeviceKey> {
        match &self.order.kind {
            MoveKind::Move { target, .. } | MoveKind::Resume { target, .. } => Some(target.clone()),
            MoveKind::Suspend { .. } => None,
        }
    }

    fn carry_out(&mut self) -> Result<Report, Silence> {
        self.allow("CUDA", 3.0);
        let cuda = Cuda::open().map_err(|error| Silence(format!("CUDA didn't start: {error}")))?;
        let logged = self.move_log.read();
        let image = match logged.image.filter(|_| !logged.calls.is_empty()) {
            Some(image) => image,
            None => self.prepare(&cuda)?,
        };
        for _ in 0..MOST_STEPS {
            self.allow("cuCheckpointProcessGetState", 1.0);
            // A pid that has been given to another process must never reach the driver.
            let state = image.process.is_alive().then(|| cuda.state(image.process.pid));
            let logged = self.move_log.read();
            let report = match state.filter(|_| image.process.is_alive()) {
                None => Some(logged.gone()),
                Some(state) => {
                    self.step(&cuda, &image, state.map_err(|error| Silence(error.to_string()))?, &logged)?
                }
            };
            if let Some(report) = report {
                return Ok(report);
            }
        }
        Err(Silence("the driver's calls don't change how the process stands".to_owned()))
    }

    /// No call has changed anything yet, so an error is a refusal.
    fn prepare(&mut self, cuda: &Cuda) -> Result<Image, Silence> {
        let image = match self.order.kind.clone() {
            MoveKind::Resume { image, .. } => {
                eligibility::check_awake(image.process).map(|()| image).map_err(Silence)?
            }
            MoveKind::Move { root, source, .. } | MoveKind::Suspend { root, source } => {
                let inventory = self.read_gpus()?;
                let image = eligibility::find(&inventory, root, &source).map_err(Silence)?;
                self.target()
                    .iter()
                    .try_for_each(|target| eligibility::route(&inventory, &image, target).map(drop))
                    .map_err(Silence)?;
                self.allow("cuCheckpointProcessGetState", 1.0);
                if cuda.state(image.process.pid).map_err(|error| Silence(error.to_string()))?
                    != State::Running
                {
                    return Err(Silence("another program has locked or checkpointed it".to_owned()));
                }
                _ = self.alarms.send((
                    "the job's phases".to_owned(),
                    LONGEST_STEP * 2 + self.order.deadline.as_duration(),
                ));
                if let Some(folder) = &self.order.rings {
                    await_step_boundary(folder);
                }
                image
            }
        };
        self.note(&Line::Found(image.clone())).map(|()| image)
    }

    fn step(
        &mut self,
        cuda: &Cuda,
        image: &Image,
        state: State,
        logged: &MoveLogState,
    ) -> Result<Option<Report>, Silence> {
        let trouble = logged.trouble();
        let is_past_leaving = trouble.is_some()
            || logged.has_tried_to_restore()
            || matches!(self.order.kind, MoveKind::Resume { .. });
        let lost =
            |otherwise: &str| Ok(Some(Report::Lost(trouble.clone().unwrap_or_else(|| otherwise.to_owned()))));
        let (call, map) = match state {
            State::Running if is_past_leaving => return self.locate(image, logged).map(Some),
            State::Running => (Call::Lock, Vec::new()),
            State::Locked if logged.errors(&Call::Unlock).len() > 2 => return lost("it can't be unlocked"),
            State::Locked if is_past_leaving => (Call::Unlock, Vec::new()),
            State::Locked => (Call::Checkpoint, Vec::new()),
            State::Checkpointed => match self.choose_restore(image, logged)? {
                RestoreChoice::To(device, map) => (Call::Restore(device), map),
                RestoreChoice::Reconsider => return Ok(None),
                RestoreChoice::Nowhere(report) => return Ok(Some(report)),
            },
            State::Failed => return lost("the driver says that it has failed"),
            State::Changing => {
                std::thread::sleep(self.order.deadline.as_duration() / MOST_STEPS as u32);
                return Ok(None);
            }
        };
        self.call(cuda, image, call, &map).map(|()| None)
    }

    fn call(&mut self, cuda: &Cuda, image: &Image, call: Call, map: &[[Uuid; 2]]) -> Result<(), Silence> {
        self.note(&Line::Calling(call.clone()))?;
        let (pid, deadline) = (image.process.pid, self.order.deadline.as_duration());
        let copying = 3.0 + image.bytes.0 as f64 / SLOWEST_COPY / deadline.as_secs_f64();
        let (name, deadlines) = match call {
            Call::Lock => ("Lock", 1.5),
            Call::Checkpoint => ("Checkpoint", copying),
            Call::Restore(_) => ("Restore", copying),
            Call::Unlock => ("Unlock", 1.0),
        };
        self.allow(&format!("cuCheckpointProcess{name}"), deadlines);
        let result = match call {
            Call::Lock => cuda.lock(pid, deadline),
            Call::Checkpoint => cuda.checkpoint(pid),
            Call::Restore(_) => cuda.restore(pid, map),
            Call::Unlock => cuda.unlock(pid),
        };
        result.or_else(|error| {
            self.note(&Line::Failed(Failure {
                call: Some((call, error.code().unwrap_or(-1))),
                text: error.to_string(),
            }))
        })
    }

    /// For a process that is checkpointed: the target if all is well, else one try on the source, and never where it may not fit.
    fn choose_restore(&mut self, image: &Image, logged: &MoveLogState) -> Result<RestoreChoice, Silence> {
        let park = |trouble, is_pinned| {
            RestoreChoice::Nowhere(Report::Parked { image: Image { is_pinned, ..image.clone() }, trouble })
        };
        let Some(target) = self.target() else {
            self.await_listing(|inventory| places(inventory, image).is_empty())?;
            return Ok(park(None, false));
        };
        let Some(trouble) = logged.trouble() else {
            return match eligibility::route(&self.read_gpus()?, image, &target) {
                Ok(map) => Ok(RestoreChoice::To(target, map)),
                Err(text) => {
                    self.note(&Line::Failed(Failure { call: None, text })).map(|()| RestoreChoice::Reconsider)
                }
            };
        };
        let (on_target, on_source) = (
            logged.errors(&Call::Restore(target.clone())),
            logged.errors(&Call::Restore(image.source.clone())),
        );
        let is_pinned = image.is_pinned || !on_target.is_empty();
        // A resumption holds only its target, so that is the only place for it.
        if matches!(self.order.kind, MoveKind::Resume { .. })
            && (target != image.source || on_source.is_empty())
        {
            let is_beyond_help = on_target
                .iter()
                .any(|code| [CudaError::OUT_OF_MEMORY, CudaError::OPERATING_SYSTEM].contains(code));
            return Ok(if is_beyond_help {
                RestoreChoice::Nowhere(Report::Lost(trouble))
            } else {
                park(Some(trouble), is_pinned)
            });
        }
        if on_source.len() > usize::from(target == image.source) {
            return Ok(RestoreChoice::Nowhere(Report::Lost(trouble)));
        }
        let inventory =
            self.await_listing(|inventory| eligibility::route(inventory, image, &image.source).is_ok())?;
        Ok(match eligibility::route(&inventory, image, &image.source) {
            Ok(map) => RestoreChoice::To(image.source.clone(), map),
            Err(obstacle) => {
                park(Some(format!("{trouble}; it can't go back either, since {obstacle}")), is_pinned)
            }
        })
    }

    /// A driver can report success and move nothing, so only NVML's word counts.
    fn locate(&mut self, image: &Image, logged: &MoveLogState) -> Result<Report, Silence> {
        let restored = logged
            .calls
            .iter()
            .rev()
            .find_map(|call| if let Call::Restore(device) = call { Some(device) } else { None });
        let expected = restored.unwrap_or(&image.source);
        let inventory = self.await_listing(|inventory| {
            places(inventory, image) == [expected.clone()] || !image.process.is_alive()
        })?;
        match &places(&inventory, image)[..] {
            [on] => {
                let stayed =
                    (on != expected).then(|| "the driver reported success, and moved nothing".to_owned());
                Ok(Report::Running {
                    on: on.clone(),
                    bytes: image.bytes,
                    trouble: logged.trouble().or(stayed),
                })
            }
            _ if !image.process.is_alive() => Ok(logged.gone()),
            listed => Err(Silence(format!("it runs, and the driver lists it on {} GPUs", listed.len()))),
        }
    }
}

enum RestoreChoice {
    To(DeviceKey, Vec<[Uuid; 2]>),
    /// The move log has a new failure.
    Reconsider,
    Nowhere(Report),
}

fn places(inventory: &Inventory, image: &Image) -> Vec<DeviceKey> {
    let listing = inventory.devices.iter().filter(|gpu| {
        !gpu.stale && gpu.processes.iter().flatten().any(|listed| listed.pid == image.process.pid)
    });
    listing.map(|gpu| gpu.key()).collect()
}
