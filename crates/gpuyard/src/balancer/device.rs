//! The devices that a balancer chooses between.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpuyard_core::load_balancer::{BalanceError, Reading, Spec, within};
use serde::{Deserialize, Serialize};

use super::locked;
use crate::DriverFault;

/// A balancer that looks less often than this many readings come misses the oldest.
const READINGS_KEPT: usize = 32;

/// A GPU that has been [discovered](Self::discover), or that the caller [describes](Self::new).
///
/// A clone or a deserialised copy is a description: it gets no live readings.
#[derive(Debug, Serialize, Deserialize)]
pub struct GpuDevice {
    index: usize,
    name: Option<String>,
    uuid: Option<String>,
    memory: Option<u64>,
    performance: Option<f32>,
    #[serde(skip)]
    pub(super) feed: Feed,
}

/// A device's latest readings.
#[derive(Debug, Default)]
pub(super) struct Feed {
    /// How many there have been, so that "nothing new" can be seen without the lock.
    count: AtomicU64,
    /// Each with the moment after which it is not to be believed, if there is one.
    latest: Mutex<VecDeque<(Reading, Option<Instant>)>>,
}

impl Feed {
    pub fn push(&self, reading: Reading, good_for: Option<Duration>) {
        let mut latest = locked(&self.latest);
        if latest.len() == READINGS_KEPT {
            latest.pop_front();
        }
        latest.push_back((reading, good_for.map(|span| Instant::now() + span)));
        self.count.fetch_add(1, Ordering::Release);
    }

    /// Gives `take` the readings that have come since `seen` of them had, and updates that.
    pub fn catch_up(&self, seen: &mut u64, mut take: impl FnMut(Reading, Option<Instant>)) {
        if self.count.load(Ordering::Acquire) != *seen {
            let latest = locked(&self.latest);
            let count = self.count.load(Ordering::Acquire);
            let new = (count - std::mem::replace(seen, count)).min(latest.len() as u64) as usize;
            for (reading, expires) in latest.range(latest.len() - new..) {
                take(*reading, *expires);
            }
        }
    }
}

impl Clone for GpuDevice {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), uuid: self.uuid.clone(), feed: Feed::default(), ..*self }
    }
}

impl GpuDevice {
    /// Describes a device with `memory` bytes. The balancer's methods know it by `index`.
    ///
    /// ```
    /// let device = gpuyard::GpuDevice::new(0, "A100", 80 << 30).with_performance(312.0)?;
    /// device.report(Some(0.25), Some(10 << 30))?;
    /// # Ok::<(), gpuyard::BalanceError>(())
    /// ```
    pub fn new(index: usize, name: impl Into<String>, memory: u64) -> Self {
        Self {
            index,
            name: Some(name.into()),
            uuid: None,
            memory: Some(memory),
            performance: None,
            feed: Feed::default(),
        }
    }

    pub(super) fn found(index: usize, device: &crate::Device) -> Self {
        Self {
            index,
            name: device.name.clone(),
            uuid: device.uuid.clone(),
            memory: device.memory.map(|memory| memory.capacity().0),
            performance: device.core_mhz.map(|speed| speed as f32),
            feed: Feed::default(),
        }
    }

    /// The GPUs that this process may use, with live readings. Without a driver there are none.
    ///
    /// It respects `CUDA_VISIBLE_DEVICES`, and numbers the GPUs as CUDA does under `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
    /// A GPU in MIG mode is given as the first of its instances that is visible. A thread reads the driver twice a
    /// second until the last of the devices is dropped. A reading is believed for 5 seconds, and a GPU that the driver
    /// reports as failed is not selected.
    ///
    /// ```
    /// for device in gpuyard::GpuDevice::discover()? {
    ///     println!("CUDA device {} is {:?}", device.index(), device.name());
    /// }
    /// # Ok::<(), gpuyard::DriverFault>(())
    /// ```
    ///
    /// # Errors
    /// When a driver is installed and does not work.
    pub fn discover() -> Result<Vec<Arc<Self>>, DriverFault> {
        super::sampler::start()
    }

    /// Sets its speed, in any unit that all of a balancer's devices share. Unless all have one, they count as equal.
    ///
    /// # Errors
    /// Unless `performance` is from 1e-9 to 1e30.
    pub fn with_performance(self, performance: f32) -> Result<Self, BalanceError> {
        within("performance", performance, 1e-9, 1e30)
            .map(|()| Self { performance: Some(performance), ..self })
    }

    /// Gives it a reading of your own: how busy it is, from 0 to 1, and the bytes in use. That stands until the next.
    ///
    /// # Errors
    /// If `utilization` is NaN or out of range.
    pub fn report(&self, utilization: Option<f32>, memory_used: Option<u64>) -> Result<(), BalanceError> {
        within("utilization", utilization.unwrap_or(0.0), 0.0, 1.0)?;
        self.feed.push(Reading { failed: false, utilization, memory_used }, None);
        Ok(())
    }

    /// What a balancer's methods know it by. For a discovered GPU, this is its CUDA device number.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Its model, if the driver gave one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Only a discovered GPU has one.
    pub fn uuid(&self) -> Option<&str> {
        self.uuid.as_deref()
    }

    /// The bytes that programs can have between them, if the driver says.
    pub fn memory(&self) -> Option<u64> {
        self.memory
    }

    /// For a discovered GPU, its CUDA cores times their highest clock in MHz, if the driver gives both.
    pub fn performance(&self) -> Option<f32> {
        self.performance
    }

    pub(super) fn spec(&self) -> Spec {
        // A deserialised device has been through no check.
        let performance = self.performance.filter(|speed| speed.is_finite() && *speed > 0.0);
        Spec { index: self.index, capacity: self.memory, performance }
    }
}
