//! Heat, power, clocks and error counts.

use std::time::{SystemTime, UNIX_EPOCH};

use super::{ARGUMENT_VERSION_MISMATCH, Handle, INVALID_ARGUMENT, NOT_SUPPORTED, put};
use crate::node::Device;
use crate::{Code, Out, export, usage};

#[repr(C)]
pub struct Field {
    id: u32,
    scope: u32,
    timestamp_and_latency: [i64; 2],
    kind: u32,
    code: Code,
    value: u64,
}

#[repr(C)]
pub struct Temperature {
    version: u32,
    sensor: u32,
    celsius: i32,
}

fn milliwatts(device: Device) -> Option<u32> {
    let idle = device.gpu.milliwatts?;
    let range = device.gpu.limit_milliwatts.map(|limit| limit.saturating_sub(idle));
    Some(idle + range.map_or(0, |range| range / 100 * usage::busy_percent(&device)))
}

fn millijoules(device: Device) -> Option<u64> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_millis() as u64;
    Some(now.saturating_sub(device.gpu.loaded_ms?) * u64::from(device.gpu.milliwatts?) / 1000)
}

export! {
    fn nvmlDeviceGetTemperatureV(device: Handle, out: Out<Temperature>) {
        let asked = out.get().ok_or(INVALID_ARGUMENT)?;
        (asked.version == size_of::<Temperature>() as u32 | 1 << 24).then_some(()).ok_or(ARGUMENT_VERSION_MISMATCH)?;
        (asked.sensor == 0).then_some(()).ok_or(INVALID_ARGUMENT)?;
        device.answer("sensors", out, |device| Some(Temperature { celsius: device.gpu.celsius? as i32, ..asked }))
    }

    fn nvmlDeviceGetTemperature(device: Handle, _sensor: u32, out: Out<u32>) {
        device.call("deprecated", |_| Ok(()))?;
        device.answer("sensors", out, |device| device.gpu.celsius)
    }

    fn nvmlDeviceGetPowerUsage(device: Handle, out: Out<u32>) {
        device.answer("sensors", out, milliwatts)
    }

    fn nvmlDeviceGetEnforcedPowerLimit(device: Handle, out: Out<u32>) {
        device.answer("sensors", out, |device| device.gpu.limit_milliwatts)
    }

    fn nvmlDeviceGetPowerManagementLimit(device: Handle, out: Out<u32>) {
        device.answer("sensors", out, |device| device.gpu.limit_milliwatts)
    }

    fn nvmlDeviceGetTotalEnergyConsumption(device: Handle, out: Out<u64>) {
        device.answer("sensors", out, |device| device.lie("millijoules").or_else(|| millijoules(device)))
    }

    fn nvmlDeviceGetClockInfo(device: Handle, clock: u32, out: Out<u32>) {
        const MEMORY: u32 = 2;
        device.answer("sensors", out, |device| Some(device.gpu.clocks_mhz?[usize::from(clock == MEMORY)]))
    }

    fn nvmlDeviceGetCurrentClocksEventReasons(device: Handle, out: Out<u64>) {
        device.answer("sensors", out, |device| device.gpu.throttle_reasons)
    }

    fn nvmlDeviceGetCurrentClocksThrottleReasons(device: Handle, out: Out<u64>) {
        device.call("deprecated", |_| Ok(()))?;
        device.answer("sensors", out, |device| device.gpu.throttle_reasons)
    }

    fn nvmlDeviceGetTotalEccErrors(device: Handle, kind: u32, _counter: u32, out: Out<u64>) {
        device.answer("ecc", out, |device| device.gpu.ecc_errors?.get(kind as usize).copied())
    }

    fn nvmlDeviceGetRemappedRows(device: Handle, corrected: Out<u32>, uncorrected: Out<u32>, pending: Out<u32>, failed: Out<u32>) {
        device.call("remapped_rows", |Device { gpu, .. }| {
            let has_instances = gpu.mig.as_ref().is_some_and(|mig| mig.enabled && !mig.devices.is_empty());
            (!has_instances).then_some(()).ok_or(NOT_SUPPORTED)?;
            put(&corrected, gpu.remapped_rows[0]).and(put(&uncorrected, gpu.remapped_rows[1]))?;
            put(&pending, gpu.row_remapping_pending.into()).and(put(&failed, gpu.row_remapping_failed.into()))
        })
    }

    fn nvmlDeviceGetFieldValues(device: Handle, count: u32, fields: Out<Field>) {
        const UNSIGNED_INT: u32 = 1;
        device.call("fields", |device| {
            (0..count as usize).try_for_each(|position| {
                let asked = fields.get_at(position).ok_or(INVALID_ARGUMENT)?;
                let value = match asked.id {
                    82 => device.gpu.memory_celsius,
                    230 => device.gpu.recovery_action,
                    _ => None,
                };
                let code = if value.is_some() { 0 } else { NOT_SUPPORTED };
                let answer = Field { kind: UNSIGNED_INT, code, value: value.unwrap_or(0).into(), ..asked };
                fields.set_at(position, answer).ok_or(INVALID_ARGUMENT)
            })
        })
    }
}
