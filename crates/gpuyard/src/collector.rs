//! [`Collector`]: metrics with no daemon.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use gpuyard_core::inventory::Inventory;
use gpuyard_core::metrics::{Meter, Metrics, Sample};
use gpuyard_probe::counters::Counters;
use gpuyard_probe::{Depth, DriverFault, Gpus, host};

/// Opening the driver wakes every GPU, which takes seconds without persistence mode.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(2);

type GpuReading = Result<Inventory, DriverFault>;

/// Reads the machine's [`Metrics`], in this process. Keep one, since rates and peaks come from earlier readings.
///
/// ```
/// let mut collector = gpuyard::Collector::new();
/// std::thread::sleep(std::time::Duration::from_millis(100));
/// let metrics = collector.collect();
/// if let Some(busy) = metrics.system.cpu_utilization {
///     println!("the CPUs were {busy:.0}% busy");
/// }
/// ```
#[derive(Debug)]
pub struct Collector {
    meter: Meter,
    counters: Counters,
    made: Instant,
    requests: Sender<()>,
    readings: Receiver<GpuReading>,
    /// The driver still owes an answer that was given up on.
    overdue: bool,
    last: Option<Inventory>,
}

impl Default for Collector {
    fn default() -> Self {
        Self::new()
    }
}

impl Collector {
    /// Takes a first reading, for which it waits up to 10 seconds on the GPU driver.
    pub fn new() -> Self {
        let ((requests, asked), (answers, readings)) = (mpsc::channel(), mpsc::channel());
        // If no thread starts, the channels close, and each reading says that the driver has not answered.
        _ = std::thread::Builder::new()
            .name("gpuyard-metrics".to_owned())
            .spawn(move || serve(&asked, &answers));
        let mut collector = Self {
            meter: Meter::new(host::name()),
            counters: Counters::default(),
            made: Instant::now(),
            requests,
            readings,
            overdue: false,
            last: None,
        };
        collector.collect_within(FIRST_PATIENCE);
        collector
    }

    /// Reads everything now. A GPU or a driver that hangs costs at most 2 seconds once, and then nothing until it
    /// answers again. What it last said is marked stale, and the other figures go on.
    pub fn collect(&mut self) -> Metrics {
        self.collect_within(PATIENCE)
    }

    fn collect_within(&mut self, patience: Duration) -> Metrics {
        let driver_problem = match self.ask(patience) {
            Some(reading) => {
                reading.map(|inventory| self.last = Some(inventory)).err().map(|fault| fault.to_string())
            }
            None => Some("the GPU driver isn't answering; see what `nvidia-smi` and `dmesg` say".to_owned()),
        };
        let known = self.last.iter_mut().flat_map(|inventory| &mut inventory.devices);
        for device in known {
            device.stale |= driver_problem.is_some();
        }
        self.meter.measure(Sample {
            at: self.made.elapsed(),
            timestamp: host::now(),
            host: self.counters.read(),
            inventory: self.last.as_ref(),
            driver_problem,
            ..Sample::default()
        })
    }

    fn ask(&mut self, patience: Duration) -> Option<GpuReading> {
        if self.overdue {
            // A late answer is too old to use, but shows that the driver is back.
            _ = self.readings.try_recv().ok()?;
        }
        self.requests.send(()).ok()?;
        let reading = self.readings.recv_timeout(patience).ok();
        self.overdue = reading.is_none();
        reading
    }
}

fn serve(requests: &Receiver<()>, answers: &Sender<GpuReading>) {
    let (mut driver, mut earlier) = (Gpus::default(), Inventory::default());
    for () in requests {
        let reading = driver.read(Depth::Sensors).map(|mut inventory| {
            inventory.remember(&earlier);
            earlier = inventory.clone();
            inventory
        });
        _ = answers.send(reading);
    }
}
