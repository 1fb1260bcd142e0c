//! Performance counters (GPM), which Hopper and later GPUs have.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use gpuyard_core::sensors::Activity;
use nvml_wrapper::Device as Handle;
use nvml_wrapper_sys::bindings::{nvmlGpmMetricsGet_t, nvmlGpmSample_t};

use super::{Session, raw};

/// Graphics, any tensor, DRAM bandwidth, PCIe out, PCIe in.
const METRICS: [u32; 5] = [1, 5, 10, 20, 21];
/// The driver can't compare samples that are closer.
const SHORTEST_SPAN: Duration = Duration::from_millis(200);

pub struct Counters {
    nvml: Session,
    is_supported: Option<bool>,
    last: Option<(Instant, Sample)>,
    activity: Option<Activity>,
}

/// A buffer of the driver's, by its address.
struct Sample(Session, usize);

/// The struct ends in an array that grows with each driver, so there is room behind it.
#[repr(C)]
struct Query(nvmlGpmMetricsGet_t, [u8; 32 << 10]);

impl Sample {
    fn take(nvml: &Session, gpu: &Handle) -> Option<Self> {
        let library = nvml.lib();
        let (allocate, fill) =
            (library.nvmlGpmSampleAlloc.as_ref().ok()?, library.nvmlGpmSampleGet.as_ref().ok()?);
        let mut buffer = std::ptr::null_mut();
        // SAFETY: the call writes one handle.
        (unsafe { allocate(&mut buffer) } == 0).then_some(())?;
        let sample = Self(nvml.clone(), buffer.expose_provenance());
        // SAFETY: both handles are the library's own.
        (unsafe { fill(raw::handle(gpu), buffer) } == 0).then_some(sample)
    }

    fn buffer(&self) -> nvmlGpmSample_t {
        std::ptr::with_exposed_provenance_mut(self.1)
    }

    fn since(&self, earlier: &Self) -> Option<Activity> {
        let compare = self.0.lib().nvmlGpmMetricsGet.as_ref().ok()?;
        // SAFETY: it is numbers and pointers, for all of which zero is a value.
        let mut query: Query = unsafe { std::mem::zeroed() };
        query.0.version = 1;
        query.0.numMetrics = METRICS.len() as u32;
        query.0.sample1 = earlier.buffer();
        query.0.sample2 = self.buffer();
        for (metric, id) in query.0.metrics.iter_mut().zip(METRICS) {
            metric.metricId = id;
        }
        // SAFETY: both samples are alive, and the call fills in the struct's first `numMetrics` entries.
        (unsafe { compare((&raw mut query).cast()) } == 0).then_some(())?;
        let value = |position: usize| {
            let metric = &query.0.metrics[position];
            (metric.nvmlReturn == 0).then_some(metric.value as f32)
        };
        let mut activity = Activity::default();
        activity.engine_percent = value(0);
        activity.tensor_percent = value(1);
        activity.memory_bandwidth_percent = value(2);
        activity.pcie_sent_mbps = value(3);
        activity.pcie_received_mbps = value(4);
        Some(activity)
    }
}

impl Drop for Sample {
    fn drop(&mut self) {
        if let Ok(free) = &self.0.lib().nvmlGpmSampleFree {
            // SAFETY: the buffer is the library's own, and is freed once.
            unsafe { free(self.buffer()) };
        }
    }
}

impl Counters {
    pub fn new(nvml: Session) -> Self {
        Self { nvml, is_supported: None, last: None, activity: None }
    }

    /// The first call gives nothing.
    pub fn read(&mut self, gpu: &Handle) -> Option<Activity> {
        let is_supported = *self.is_supported.get_or_insert_with(|| gpu.gpm_support().unwrap_or(false));
        if is_supported && self.last.as_ref().is_none_or(|(then, _)| then.elapsed() >= SHORTEST_SPAN) {
            let (earlier, now) = (self.last.take(), Sample::take(&self.nvml, gpu));
            self.activity = now.as_ref().zip(earlier).and_then(|(now, (_, earlier))| now.since(&earlier));
            self.last = now.map(|sample| (Instant::now(), sample));
        }
        self.activity
    }
}
