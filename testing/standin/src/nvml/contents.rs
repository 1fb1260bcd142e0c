//! What is on a device: memory, processes and utilisation.

use std::time::{SystemTime, UNIX_EPOCH};

use super::{
    ARGUMENT_VERSION_MISMATCH, Handle, INSUFFICIENT_SIZE, INVALID_ARGUMENT, NO_PERMISSION, NOT_FOUND,
    NOT_SUPPORTED, put,
};
use crate::node::Device;
use crate::usage::{self, Use};
use crate::{Code, Out, export};

#[repr(C)]
pub struct MemoryV1 {
    total: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
pub struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

const MEMORY_V2: u32 = size_of::<MemoryV2>() as u32 | 2 << 24;

#[repr(C)]
pub struct ProcessV1 {
    pid: u32,
    memory: u64,
}

#[repr(C)]
pub struct Process {
    head: ProcessV1,
    gpu_instance: u32,
    compute_instance: u32,
}

#[repr(C)]
pub struct Sample {
    pid: u32,
    microseconds: u64,
    sm: u32,
    memory_encoder_decoder: [u32; 3],
}

fn memory(device: &Device) -> Result<MemoryV2, Code> {
    if device.is_partitioned() && device.gpu.mig.as_ref().is_some_and(|mig| mig.restricted) {
        return Err(NO_PERMISSION);
    }
    let ((total, reserved), free) =
        device.size().zip(usage::free(device, &usage::seen(device))).ok_or(NOT_SUPPORTED)?;
    let retained = if device.instance.is_none() { device.gpu.retained_bytes } else { 0 };
    let free = device.lie("free_bytes").unwrap_or(free.saturating_sub(retained));
    let used = total.wrapping_sub(reserved).wrapping_sub(free);
    Ok(MemoryV2 { version: MEMORY_V2, total, reserved, free, used })
}

fn listed(device: &Device) -> Vec<Use> {
    if device.node.hide_processes { Vec::new() } else { usage::seen(device) }
}

/// NVML's way with arrays: `count` goes in as the room and comes out as the need.
fn put_all<T>(count: &Out<u32>, out: &Out<T>, items: Vec<T>) -> Result<(), Code> {
    let room = count.get().ok_or(INVALID_ARGUMENT)? as usize;
    put(count, items.len() as u32)?;
    if room < items.len() {
        return Err(INSUFFICIENT_SIZE);
    }
    items
        .into_iter()
        .enumerate()
        .try_for_each(|(position, item)| out.set_at(position, item))
        .ok_or(INVALID_ARGUMENT)
}

fn processes<T>(
    device: Handle,
    graphics: bool,
    count: Out<u32>,
    out: Out<T>,
    form: fn(Process) -> T,
) -> Result<(), Code> {
    device.call("processes", |device| {
        let entry = |it: Use| Process {
            head: ProcessV1 {
                pid: it.pid,
                memory: if device.node.hide_process_memory {
                    u64::MAX
                } else {
                    device.lie("process_bytes").unwrap_or(it.bytes)
                },
            },
            gpu_instance: device.instance.map_or(u32::MAX, |instance| instance.gi_id),
            compute_instance: device.instance.map_or(u32::MAX, |instance| instance.ci_id),
        };
        put_all(
            &count,
            &out,
            listed(&device).into_iter().filter(|it| it.graphics == graphics).map(entry).map(form).collect(),
        )
    })
}

/// MIG has no utilisation figures.
fn unpartitioned(device: Device) -> Option<Device> {
    device.is_whole().then_some(device)
}

export! {
    fn nvmlDeviceGetMemoryInfo(device: Handle, out: Out<MemoryV1>) {
        device.call("memory", |device| {
            let MemoryV2 { total, free, .. } = memory(&device)?;
            put(&out, MemoryV1 { total, free, used: total.wrapping_sub(free) })
        })
    }

    fn nvmlDeviceGetMemoryInfo_v2(device: Handle, out: Out<MemoryV2>) {
        device.call("memory", |device| match out.get().ok_or(INVALID_ARGUMENT)?.version {
            MEMORY_V2 => put(&out, memory(&device)?),
            _ => Err(ARGUMENT_VERSION_MISMATCH),
        })
    }

    fn nvmlDeviceGetComputeRunningProcesses(device: Handle, count: Out<u32>, out: Out<ProcessV1>) {
        processes(device, false, count, out, |process| process.head)
    }

    fn nvmlDeviceGetComputeRunningProcesses_v2(device: Handle, count: Out<u32>, out: Out<Process>) {
        processes(device, false, count, out, |process| process)
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Handle, count: Out<u32>, out: Out<Process>) {
        processes(device, false, count, out, |process| process)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(device: Handle, count: Out<u32>, out: Out<Process>) {
        processes(device, true, count, out, |process| process)
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(device: Handle, count: Out<u32>, _out: Out<Process>) {
        device.answer("processes", count, |_| Some(0))
    }

    fn nvmlDeviceGetUtilizationRates(device: Handle, out: Out<[u32; 2]>) {
        device.answer("utilization", out, |device| {
            let busy = usage::busy_percent(&unpartitioned(device)?);
            let busy = device.lie("utilization").map_or(busy, |lie| lie as u32);
            Some([busy, busy / 2])
        })
    }

    fn nvmlDeviceGetProcessUtilization(device: Handle, out: Out<Sample>, count: Out<u32>, _since: u64) {
        device.call("utilization", |device| {
            let microseconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
            let slowdown = usage::slowdown(&usage::seen(&device));
            let share = |it: Use| (f64::from(it.utilization) / slowdown).round() as u32;
            let sm = |it: Use| device.lie("process_utilization").map_or(share(it), |lie| lie as u32);
            let sample = |it: Use| Sample { pid: it.pid, microseconds, sm: sm(it), memory_encoder_decoder: [it.utilization / 2, 0, 0] };
            let busy = listed(&unpartitioned(device).ok_or(NOT_SUPPORTED)?).into_iter().filter(|it| it.utilization > 0);
            let samples: Vec<_> = busy.map(sample).collect();
            if samples.is_empty() { Err(NOT_FOUND) } else { put_all(&count, &out, samples) }
        })
    }
}
