//! One card's hwmon sensors and error counts.

use std::path::Path;
use std::time::Instant;

use gpuyard_core::inventory::possible;
use gpuyard_core::sensors::Sensors;

use crate::Depth;
use crate::files::{entries, field, number, record};

#[derive(Default)]
pub struct Watch {
    read_at: Option<Instant>,
    last: Sensors,
}

impl Watch {
    /// `folder` is the PCI device's.
    pub fn read(&mut self, folder: &Path, depth: Depth) -> Sensors {
        if depth.wants_sensors(self.read_at) {
            let mut now = read(folder);
            // The count can't be read while the card deals with an error, which is no sign of health.
            now.ecc_uncorrected = now
                .ecc_uncorrected
                .and_then(possible::count)
                .or(self.last.ecc_uncorrected.filter(|errors| *errors > 0));
            self.last = now;
            self.read_at = Some(Instant::now());
        }
        self.last.clone()
    }
}

fn read(folder: &Path) -> Sensors {
    let chip = entries(folder.join("hwmon")).map(|(_, chip)| chip).next();
    let value = |file: &str, unit: f64| {
        Some(number::<f64>(chip.as_ref()?.join(file))? / unit).filter(|value| value.is_finite())
    };
    // These are judged at once, so that another sensor can stand in.
    let celsius = |file| possible::celsius(value(file, 1e3)? as f32);
    let watts = |file| possible::watts(value(file, 1e6)? as f32);
    let whole = |file, unit| u32::try_from(value(file, unit)?.round() as i64).ok();
    let megahertz = |file| whole(file, 1e6);
    let errors = record(folder.join("ras/umc_err_count"));

    let mut sensors = Sensors::default();
    // The three are the edge, the hottest spot and the memory. Newer server cards have no edge sensor.
    sensors.temperature_celsius = celsius("temp1_input").or_else(|| celsius("temp2_input"));
    sensors.memory_temperature_celsius = celsius("temp3_input");
    sensors.power_watts = watts("power1_average").or_else(|| watts("power1_input"));
    sensors.power_limit_watts = watts("power1_cap");
    sensors.core_clock_mhz = megahertz("freq1_input");
    sensors.memory_clock_mhz = megahertz("freq2_input");
    sensors.fan_percent = whole("pwm1", 2.55);
    sensors.memory_busy_percent = number(folder.join("mem_busy_percent"));
    sensors.pcie_replays = number(folder.join("pcie_replay_count"));
    sensors.ecc_corrected = field(&errors, "ce:");
    sensors.ecc_uncorrected = field(&errors, "ue:");
    sensors
}
