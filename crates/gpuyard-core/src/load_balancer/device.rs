//! What the balancer knows of one device.

use std::collections::VecDeque;
use std::time::Duration;

use crate::placement::spread::Load;

const FEWEST_SAMPLES: usize = 3;

/// What doesn't change about a device.
#[derive(Debug, Clone, Copy)]
pub struct Spec {
    pub index: usize,
    pub capacity: Option<u64>,
    /// In any unit that all the devices share.
    pub performance: Option<f32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Reading {
    pub failed: bool,
    /// From 0 to 1.
    pub utilization: Option<f32>,
    pub memory_used: Option<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Counts {
    pub tasks: usize,
    pub time_us: u64,
    pub moved_from: usize,
    pub moved_to: usize,
}

#[derive(Debug, Default)]
pub(super) struct Device {
    pub index: usize,
    pub capacity: Option<u64>,
    pub performance: f32,
    pub reading: Reading,
    /// The memory that was in use before any of the workloads came.
    baseline: u64,
    pub registered: u64,
    /// Kept for workloads that are on their way here.
    pub incoming: u64,
    pub workloads: usize,
    intensity: f64,
    pub active_tasks: usize,
    /// Those that have started since the last reading.
    unseen_tasks: usize,
    samples: VecDeque<f32>,
    /// Moves to or from it that are under way.
    pub moving: usize,
    pub last_moved: Option<Duration>,
    pub counts: Counts,
}

impl Device {
    pub fn new(spec: &Spec, fastest: f32) -> Self {
        let performance = spec.performance.map_or(1.0, |performance| (performance / fastest).max(1e-6));
        Self { index: spec.index, capacity: spec.capacity, performance, ..Self::default() }
    }

    pub fn observe(&mut self, reading: Reading, window: usize) {
        self.reading = reading;
        if let Some(used) = reading.memory_used {
            self.baseline =
                if self.workloads == 0 && self.incoming == 0 { used } else { self.baseline.min(used) };
        }
        if reading.utilization.is_some() {
            self.unseen_tasks = 0;
            self.sample(window);
        } else {
            self.unseen_tasks = self.active_tasks;
        }
    }

    pub fn sample(&mut self, window: usize) {
        self.samples.push_back(self.demand().min(1.0));
        self.samples.drain(..self.samples.len().saturating_sub(window));
    }

    pub fn start_task(&mut self) {
        self.counts.tasks += 1;
        self.active_tasks += 1;
        self.unseen_tasks += 1;
    }

    pub fn complete_task(&mut self, duration_us: u64) {
        if self.active_tasks > 0 {
            self.counts.time_us = self.counts.time_us.saturating_add(duration_us);
            self.active_tasks -= 1;
            self.unseen_tasks = self.unseen_tasks.min(self.active_tasks);
        }
    }

    pub fn add(&mut self, bytes: u64, intensity: f32) {
        self.workloads += 1;
        self.registered = self.registered.saturating_add(bytes);
        self.intensity += f64::from(intensity);
    }

    pub fn remove(&mut self, bytes: u64, intensity: f32) {
        self.workloads -= 1;
        self.registered = self.registered.saturating_sub(bytes);
        self.intensity =
            if self.workloads == 0 { 0.0 } else { (self.intensity - f64::from(intensity)).max(0.0) };
    }

    /// Corrects the last reading for a workload that has since been moved away, or with a negative `intensity`, here.
    pub fn discount(&mut self, bytes: u64, intensity: f32) {
        self.reading.memory_used =
            self.reading.memory_used.map(|used| used.saturating_sub(bytes).max(self.baseline));
        self.reading.utilization = self.reading.utilization.map(|busy| (busy - intensity).clamp(0.0, 1.0));
    }

    /// The compute that is wanted of it, which is above 1 when its workloads slow each other.
    pub fn demand(&self) -> f32 {
        let seen = if self.unseen_tasks > 0 { 1.0 } else { self.reading.utilization.unwrap_or(0.0) };
        seen.max(self.intensity as f32)
    }

    fn charged(&self) -> u64 {
        let booked = self.baseline.saturating_add(self.registered);
        booked.max(self.reading.memory_used.unwrap_or(0)).saturating_add(self.incoming)
    }

    /// Nothing is promised of a device whose size is unknown.
    pub fn free(&self) -> u64 {
        self.capacity.unwrap_or(0).saturating_sub(self.charged())
    }

    pub fn fraction(&self, bytes: u64) -> f32 {
        self.capacity.map_or(0.0, |capacity| (bytes as f32 / capacity.max(1) as f32).min(1.0))
    }

    pub fn load(&self) -> Load {
        Load {
            jobs: (self.active_tasks + self.workloads).min(u32::MAX as usize) as u32,
            compute: self.demand().min(1.0),
            memory: self.fraction(self.charged()),
            performance: self.performance,
        }
    }

    /// The combined load, but counting demand beyond what the device can give.
    pub fn pressure(&self, compute_share: f32) -> f32 {
        Load { compute: self.demand(), ..self.load() }.combined(compute_share)
    }

    /// The least-squares slope of the last `count` samples.
    pub fn trend(&self, count: usize) -> f32 {
        let count = count.min(self.samples.len());
        if count < FEWEST_SAMPLES {
            return 0.0;
        }
        let offsets = (0..count).map(|at| at as f32 - (count - 1) as f32 / 2.0);
        let samples = self.samples.range(self.samples.len() - count..);
        let covariance: f32 = offsets.clone().zip(samples).map(|(offset, sample)| offset * sample).sum();
        covariance / offsets.map(|offset| offset * offset).sum::<f32>()
    }
}
