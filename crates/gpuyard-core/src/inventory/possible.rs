//! What a reading can possibly be. Drivers pass on raw registers, underflows and their own "not available" values, so
//! any figure outside these wide bounds is absent.

use std::ops::RangeInclusive;

use super::{Device, Memory};
use crate::sensors::{Activity, Sensors};
use crate::units::Bytes;

/// An input with nothing wired to it reads -128, 127 or 255, and chips switch off before they get this hot.
const CELSIUS: RangeInclusive<f32> = -60.0..=126.0;
/// Of one board, or one CPU package.
pub const MOST_WATTS: f32 = 10_000.0;
/// A board overshoots its limit only briefly, and by far less.
const MOST_OF_POWER_LIMIT: f32 = 4.0;
/// That many watts for 30 years.
const MOST_JOULES: f64 = 1e13;
const MOST_CORE_MHZ: u32 = 10_000;
const MOST_MEMORY_MHZ: u32 = 50_000;
const MOST_CORES: u64 = 1 << 20;
/// NVML says that a fan can exceed 100%.
const MOST_FAN_PERCENT: u32 = 200;
const MOST_PCIE_MBPS: f32 = 1e6;
const MOST_MEMORY: Bytes = Bytes::gib(16 << 10);
/// A GPU has a few thousand spare rows at most.
const MOST_ROWS: u32 = 60_000;
/// Linux has 20 bits for it.
const MOST_MINOR: u32 = (1 << 20) - 1;

pub fn celsius(value: f32) -> Option<f32> {
    CELSIUS.contains(&value).then_some(value)
}

pub fn watts(value: f32) -> Option<f32> {
    (0.0..=MOST_WATTS).contains(&value).then_some(value)
}

pub fn percent(value: u32) -> Option<u32> {
    (value <= 100).then_some(value)
}

/// Of errors. The "not available" values begin just under 2³¹.
pub fn count(value: u64) -> Option<u64> {
    (value < 0x7fff_fff0).then_some(value)
}

/// For a driver that says what is used, rather than what is free.
pub fn memory(total: Bytes, used: Bytes) -> Option<Memory> {
    (used <= total).then(|| Memory::own(total, None, total - used))
}

fn size(value: Bytes) -> Option<Bytes> {
    (Bytes(1)..=MOST_MEMORY).contains(&value).then_some(value)
}

/// A ratio of two counters that are read one after the other can come out a little over.
fn measured_percent(value: f32) -> Option<f32> {
    (0.0..=101.0).contains(&value).then(|| value.min(100.0))
}

fn keep<T: Copy>(reading: &mut Option<T>, rule: impl FnOnce(T) -> Option<T>) {
    *reading = reading.and_then(rule);
}

fn up_to<T: PartialOrd + Default>(most: T) -> impl FnOnce(T) -> Option<T> {
    move |value| (T::default()..=most).contains(&value).then_some(value)
}

impl Device {
    pub(super) fn drop_impossible(&mut self) {
        keep(&mut self.memory, |memory| {
            let total = size(memory.total).filter(|total| memory.free <= *total)?;
            Some(Memory { reserved: memory.reserved.filter(|reserved| *reserved < total), ..memory })
        });
        keep(&mut self.utilization_percent, percent);
        keep(&mut self.minor, up_to(MOST_MINOR));
        keep(&mut self.core_mhz, up_to(MOST_CORES * u64::from(MOST_CORE_MHZ)));
        let total = self.memory.map_or(MOST_MEMORY, |memory| memory.total);
        for process in self.processes.iter_mut().flatten() {
            keep(&mut process.memory, up_to(total));
            keep(&mut process.utilization_percent, percent);
        }
        if let Some(features) = &mut self.features {
            keep(&mut features.memory, size);
        }
        drop_sensors(&mut self.sensors);
    }
}

fn drop_sensors(sensors: &mut Sensors) {
    keep(&mut sensors.temperature_celsius, celsius);
    keep(&mut sensors.memory_temperature_celsius, celsius);
    keep(&mut sensors.power_limit_watts, |limit| watts(limit).filter(|limit| *limit > 0.0));
    let most_watts = sensors.power_limit_watts.map_or(MOST_WATTS, |limit| limit * MOST_OF_POWER_LIMIT);
    keep(&mut sensors.power_watts, up_to(most_watts.min(MOST_WATTS)));
    keep(&mut sensors.energy_joules, up_to(MOST_JOULES));
    keep(&mut sensors.core_clock_mhz, up_to(MOST_CORE_MHZ));
    keep(&mut sensors.memory_clock_mhz, up_to(MOST_MEMORY_MHZ));
    keep(&mut sensors.memory_busy_percent, percent);
    keep(&mut sensors.encoder_percent, percent);
    keep(&mut sensors.decoder_percent, percent);
    keep(&mut sensors.fan_percent, up_to(MOST_FAN_PERCENT));
    keep(&mut sensors.pcie_replays, count);
    keep(&mut sensors.ecc_corrected, count);
    keep(&mut sensors.ecc_uncorrected, count);
    sensors.remapped_rows.take_if(|rows| rows.corrected.max(rows.uncorrected) > MOST_ROWS);
    if let Some(activity) = &mut sensors.activity {
        drop_activity(activity);
    }
}

fn drop_activity(activity: &mut Activity) {
    keep(&mut activity.engine_percent, measured_percent);
    keep(&mut activity.tensor_percent, measured_percent);
    keep(&mut activity.memory_bandwidth_percent, measured_percent);
    keep(&mut activity.pcie_sent_mbps, up_to(MOST_PCIE_MBPS));
    keep(&mut activity.pcie_received_mbps, up_to(MOST_PCIE_MBPS));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::GpuProcess;
    use crate::sensors::RemappedRows;

    fn sensors(whole: u32, real: f32) -> Sensors {
        let (whole_number, number, errors) = (Some(whole), Some(real), Some(u64::from(whole)));
        Sensors {
            temperature_celsius: number,
            memory_temperature_celsius: number,
            power_watts: number,
            power_limit_watts: number,
            energy_joules: Some(f64::from(real) * 1e6),
            core_clock_mhz: whole_number,
            memory_clock_mhz: whole_number,
            memory_busy_percent: whole_number,
            encoder_percent: whole_number,
            decoder_percent: whole_number,
            fan_percent: whole_number,
            pcie_replays: errors,
            ecc_corrected: errors,
            ecc_uncorrected: errors,
            remapped_rows: Some(RemappedRows { corrected: whole, ..RemappedRows::default() }),
            activity: Some(Activity {
                engine_percent: number,
                tensor_percent: number,
                memory_bandwidth_percent: number,
                pcie_sent_mbps: number,
                pcie_received_mbps: number,
            }),
            ..Sensors::default()
        }
    }

    fn vetted(mut sensors: Sensors) -> Sensors {
        drop_sensors(&mut sensors);
        sensors
    }

    #[test]
    fn every_sensor_keeps_a_possible_figure_and_loses_any_other() {
        assert_eq!(vetted(sensors(100, 100.0)), sensors(100, 100.0));
        let none = Sensors { activity: Some(Activity::default()), ..Sensors::default() };
        for real in [644_245_923.0, -273.0, f32::NAN, f32::INFINITY] {
            assert_eq!(vetted(sensors(u32::MAX, real)), none, "{real}");
        }
    }

    #[test]
    fn a_draw_is_judged_by_the_boards_own_limit() {
        let draw = |watts, limit| {
            vetted(Sensors { power_watts: Some(watts), power_limit_watts: Some(limit), ..Sensors::default() })
                .power_watts
        };
        assert_eq!(
            [draw(752.0, 700.0), draw(752.0, 80.0), draw(752.0, 0.0)],
            [Some(752.0), None, Some(752.0)]
        );
    }

    #[test]
    fn no_part_of_the_memory_is_larger_than_the_whole() {
        let read = |[total, reserved, free, held]: [u64; 4]| {
            let mut gpu = Device {
                memory: Some(Memory::own(Bytes(total), Some(Bytes(reserved)), Bytes(free))),
                processes: Some(vec![GpuProcess::new(1, Some(Bytes(held)), false, None, None)]),
                ..Device::default()
            };
            gpu.drop_impossible();
            (
                gpu.memory.map(|memory| memory.capacity().0),
                gpu.processes.unwrap()[0].memory.map(|held| held.0),
            )
        };
        assert_eq!(read([80, 1, 9, 70]), (Some(79), Some(70)));
        assert_eq!(read([80, 1, 9, 81]), (Some(79), None));
        assert_eq!(read([80, 81, 9, 70]), (Some(80), Some(70)));
        assert_eq!(read([80, 1, 81, 70]), (None, Some(70)));
        assert_eq!(read([u64::MAX, 1, 9, u64::MAX - 4096]), (None, None));
    }
}
