//! Sampling outside a daemon. One that happens to run is asked for its jobs, and never waited for.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuyard_api::metrics::{RunningJobs, Snapshot};
use gpuyard_core::guard::Counted;
use gpuyard_core::inventory::DeviceKey;
use gpuyard_probe::Depth;

use super::{Input, Monitor};
use crate::client::Client;
use crate::formats::config::{Config, Watched};
use crate::helpers::driver::Sensor;
use crate::sys::os;

/// Opening the driver wakes every GPU, which takes seconds without persistence mode.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(1);
const DAEMON_PATIENCE: Duration = Duration::from_millis(500);
const GLIMPSE_EVERY: Duration = Duration::from_secs(1);

pub struct StandaloneMonitor {
    monitor: Monitor,
    sensor: Sensor,
    depth: Depth,
    /// A service may have no home.
    client: Option<Client>,
    config: Option<Watched>,
    running: Option<RunningJobs>,
    /// What the guards of pods have counted, where there are any.
    pub counted: Option<BTreeMap<DeviceKey, Counted>>,
    /// When the last sample was due.
    due: Option<Instant>,
}

impl StandaloneMonitor {
    /// `notify` is told if the config is bad, since the defaults are then used.
    pub fn new(with_activity: bool, notify: fn(&str)) -> Self {
        let client = Client::new(|_| {}).ok();
        let config = client.as_ref().and_then(|client| {
            Watched::load(&client.home)
                .inspect_err(|error| notify(&format!("{error}; using the defaults")))
                .ok()
        });
        let depth = if with_activity { Depth::Activity } else { Depth::Sensors };
        Self {
            monitor: Monitor::new(),
            sensor: Sensor::default(),
            depth,
            client,
            config,
            running: None,
            counted: None,
            due: None,
        }
    }

    /// The first comes at once and has no rates. Each later one comes `interval` after the last.
    pub fn next_sample(&mut self, interval: Duration) -> Snapshot {
        // Keeps time, but never makes up for a stop or a slow reader with a burst.
        let due = self.due.map(|last| (last + interval).max(Instant::now() + interval / 2));
        while let Some(left) = due.and_then(|due| due.checked_duration_since(Instant::now())) {
            std::thread::sleep(left.min(GLIMPSE_EVERY));
            if left > GLIMPSE_EVERY {
                self.read_driver(PATIENCE);
                self.monitor
                    .meter
                    .glimpse(self.monitor.counters.allowance().0, self.sensor.inventory.as_ref());
            }
        }
        if let Some(config) = &mut self.config {
            config.refresh();
        }
        self.read_driver(if due.is_none() { FIRST_PATIENCE } else { PATIENCE });
        self.due = due.or(Some(Instant::now()));
        if let Some(client) = &mut self.client {
            client.refresh_running_jobs(&mut self.running, DAEMON_PATIENCE);
        }

        if let (None, Some(running)) = (due, &self.running) {
            if let Some(inventory) = &mut self.sensor.inventory {
                inventory.adopt_xids(&running.xids);
            }
            self.monitor.meter.assume_idle(&running.idle);
        }

        let (inventory, driver_problem) = self.sensor.for_watching(true);
        let input = Input {
            inventory,
            driver_problem,
            running: self.running.take(),
            counted: self.counted.clone(),
            config: self.config(),
        };
        let snapshot = self.monitor.sample(&input);
        self.running = input.running;
        snapshot
    }

    /// The GPUs as the last sample found them.
    pub fn inventory(&self) -> Option<&gpuyard_core::inventory::Inventory> {
        self.sensor.inventory.as_ref()
    }

    fn config(&self) -> Config {
        self.config.as_ref().map(|config| config.current.clone()).unwrap_or_default()
    }

    /// A driver that hangs is waited for once, and not again until it answers or its reader is replaced.
    fn read_driver(&mut self, patience: Duration) {
        self.take_answer(Instant::now());
        self.sensor.enforce_deadline();
        if !self.sensor.is_asking() {
            self.sensor.want_to_watch(self.depth);
            self.sensor.ask_if_wanted(self.config().gpus.driver_deadline, |_| Ok(()));
            self.take_answer(Instant::now() + patience);
        }
    }

    fn take_answer(&mut self, until: Instant) {
        let left = || Some(until.saturating_duration_since(Instant::now()));
        while self.sensor.is_asking() && os::readable([self.sensor.socket()], left()) == [true] {
            self.sensor.receive();
        }
    }
}

impl Drop for StandaloneMonitor {
    /// A container may have nothing that collects orphans.
    fn drop(&mut self) {
        self.sensor.dismiss();
        let deadline = Instant::now() + Duration::from_millis(100);
        while self.sensor.has_dying_reader() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
