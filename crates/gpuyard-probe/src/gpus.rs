//! Every GPU of the machine, each read by a thread of its own, so that one that hangs costs only its own figures.

use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use gpuyard_core::inventory::{Device, Inventory};

use crate::amd::Amd;
use crate::nvidia::Nvidia;
use crate::process::Names;
use crate::simulated::Simulated;
use crate::{DriverFault, host};

/// More than any machine has, and few enough that a garbage count costs nothing.
pub(crate) const MOST_GPUS: u32 = 256;
/// How long the others wait for a GPU after the last of them has answered.
const PATIENCE: Duration = Duration::from_millis(750);
/// The driver starts sleeping GPUs one after another, and each can take over a second.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
/// Labels are read from a driver that has just started, and a slow GPU must not drop out of them.
const FEATURES_PATIENCE: Duration = Duration::from_secs(5);
/// A GPU that is only slow still gets jobs, on answers that come too late for their own reading.
const LATE_ANSWERS_LAST: Duration = Duration::from_secs(5);

/// How much to read, least first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Only what each device is: its name and its `features`, which the next three leave out.
    Features,
    /// Memory and processes as they are now, with sensors from the last second.
    Room,
    Sensors,
    /// Performance counters too, which a profiler may want for itself.
    Activity,
    /// Sensors and features.
    Everything,
}

impl Depth {
    pub(crate) fn wants_features(self) -> bool {
        matches!(self, Self::Features | Self::Everything)
    }

    /// A burst of job starts reads the driver many times a second, and has no use for sensors that often.
    pub(crate) fn wants_sensors(self, last_read: Option<Instant>) -> bool {
        self > Self::Room || last_read.is_none_or(|then| then.elapsed() > Duration::from_millis(900))
    }
}

/// One GPU, then its instances. An error is the whole driver's; one GPU's is its health.
pub(crate) type GpuReading = Result<Vec<Device>, DriverFault>;
pub(crate) type GpuReader = Box<dyn FnMut(Depth) -> GpuReading + Send>;

/// One vendor's GPUs.
pub(crate) trait Source: Send {
    fn count(&mut self) -> Result<u32, DriverFault>;
    fn reader(&self, index: u32) -> GpuReader;
    /// Adds what isn't any one GPU's to say, asking nothing of those that are stale.
    fn complete(&mut self, devices: Vec<Device>, depth: Depth) -> Result<Inventory, DriverFault>;
    /// The part of a file's path that shows a process to use these GPUs.
    fn library(&self) -> &'static str;
}

/// With its worker's position.
type Answer = (usize, GpuReading);

struct Worker {
    requests: Sender<Depth>,
    /// When it was asked, while it has yet to answer.
    asked: Option<Instant>,
    last: Vec<Device>,
    is_fresh: bool,
}

pub struct Gpus {
    source: Option<Box<dyn Source>>,
    workers: Vec<Worker>,
    answers: (Sender<Answer>, Receiver<Answer>),
    names: Names,
}

impl Default for Gpus {
    fn default() -> Self {
        Self { source: None, workers: Vec::new(), answers: mpsc::channel(), names: Names::default() }
    }
}

/// No job can use two vendors' GPUs, and AMD's beside NVIDIA's is nearly always the one that drives a screen.
fn open() -> Result<Option<Box<dyn Source>>, DriverFault> {
    if let Some(simulated) = Simulated::open() {
        return Ok(Some(Box::new(simulated)));
    }
    if let Some(mut nvidia) = Nvidia::open()?
        && nvidia.count()? > 0
    {
        return Ok(Some(Box::new(nvidia)));
    }
    Ok(Amd::open(Path::new("/")).map(|amd| Box::new(amd) as _))
}

impl Gpus {
    /// Pass the result through [`Inventory::remember`]. A call that is the whole driver's may block for ever, so a
    /// daemon reads from a process that it can abandon; and after an error only a new process can load a new library.
    pub fn read(&mut self, depth: Depth) -> Result<Inventory, DriverFault> {
        let Some(mut source) = self.source.take().map_or_else(open, |source| Ok(Some(source)))? else {
            return Ok(Inventory::default());
        };
        let inventory = self.read_from(source.as_mut(), depth);
        self.source = Some(source);
        inventory
    }

    pub(crate) fn read_from(
        &mut self,
        source: &mut dyn Source,
        depth: Depth,
    ) -> Result<Inventory, DriverFault> {
        let count = source.count()?.min(MOST_GPUS) as usize;
        while self.workers.len() < count {
            self.hire(source)?;
        }
        for worker in &mut self.workers {
            worker.is_fresh = false;
        }
        while let Ok(late) = self.answers.1.try_recv() {
            self.accept(late)?;
        }
        self.ask(count, depth)?;

        let report = |worker: &Worker| -> Vec<Device> {
            worker.last.iter().map(|device| Device { stale: !worker.is_fresh, ..device.clone() }).collect()
        };
        let mut inventory =
            source.complete(self.workers[..count].iter().flat_map(report).collect(), depth)?;
        inventory.vet();
        self.names.identify(&mut inventory, source.library());
        // So that a GPU that hangs keeps the names that it had.
        for (worker, named) in
            self.workers.iter_mut().zip(inventory.devices.chunk_by(|one, other| one.index == other.index))
        {
            for (last, named) in worker.last.iter_mut().zip(named) {
                last.processes.clone_from(&named.processes);
            }
        }
        Ok(inventory)
    }

    fn hire(&mut self, source: &dyn Source) -> Result<(), DriverFault> {
        let (position, (requests, asked)) = (self.workers.len(), mpsc::channel());
        let (mut read, answers) = (source.reader(position as u32), self.answers.0.clone());
        let serve = move || {
            for depth in asked {
                let mut reading = read(depth);
                let answering = reading
                    .iter_mut()
                    .flatten()
                    .filter(|device| device.uuid.is_some() || device.memory.is_some());
                for device in answering {
                    device.read_ms = Some(host::now().0);
                }
                _ = answers.send((position, reading));
            }
        };
        (std::thread::Builder::new().name(format!("gpuyard-gpu{position}")).spawn(serve)).map_err(
            |error| DriverFault::Failed(format!("no thread could be started to read it: {error}")),
        )?;
        let last = vec![Device { index: position as u32, ..Device::default() }];
        self.workers.push(Worker { requests, asked: None, last, is_fresh: false });
        Ok(())
    }

    /// Those that are still busy with an earlier question are neither asked nor waited for.
    fn ask(&mut self, count: usize, depth: Depth) -> Result<(), DriverFault> {
        let is_first =
            self.workers.iter().all(|worker| worker.last.iter().all(|device| device.read_ms.is_none()));
        let now = Instant::now();
        for worker in
            self.workers[..count].iter_mut().filter(|worker| worker.asked.is_none() && !worker.is_fresh)
        {
            worker.asked = worker.requests.send(depth).ok().map(|()| now);
        }
        // With no answer at all there would be nothing to report, so the first is waited for without end.
        let mut patience = if is_first { Duration::MAX } else { PATIENCE };
        while self.workers.iter().any(|worker| worker.asked == Some(now))
            && let Ok(answer) = self.answers.1.recv_timeout(patience)
        {
            if let (true, Some(worker)) = (is_first, self.workers.get_mut(answer.0)) {
                worker.asked = Some(Instant::now());
                patience = if depth.wants_features() { FEATURES_PATIENCE } else { FIRST_PATIENCE };
            }
            self.accept(answer)?;
        }
        Ok(())
    }

    fn accept(&mut self, (position, reading): Answer) -> Result<(), DriverFault> {
        if let Some(worker) = self.workers.get_mut(position)
            && worker.asked.take().is_some_and(|asked| asked.elapsed() < LATE_ANSWERS_LAST)
        {
            worker.last = reading?;
            worker.is_fresh = true;
        }
        Ok(())
    }
}
