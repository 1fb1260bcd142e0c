//! The NVML calls that `nvml-wrapper` lacks, or makes only in their newest form.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_uint};

use gpuyard_core::inventory::Memory;
use gpuyard_core::sensors::RemappedRows;
use gpuyard_core::units::Bytes;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    NvmlLib, nvmlDevice_t, nvmlFieldValue_t, nvmlMemory_t, nvmlReturn_t, nvmlTemperature_v1_t,
};

use super::install::{LIBRARY, LoadedLibrary};

const MOST_PROCESSES: usize = 65_536;

// Errors that `nvml-wrapper` has no name for, and gives as `UnexpectedVariant`.
pub const INSUFFICIENT_RESOURCES: u32 = 23;
pub const STRUCT_VERSION_MISMATCH: u32 = 25;
const DEPRECATED: u32 = 26;
pub const NOT_READY: u32 = 27;
pub const GPU_NOT_FOUND: u32 = 28;

pub fn handle(device: &Device) -> nvmlDevice_t {
    // SAFETY: the handle is only passed back to the library that issued it, while `device` is alive.
    unsafe { device.handle() }
}

pub fn is_missing(error: &NvmlError) -> bool {
    matches!(
        error,
        NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound
            | NvmlError::UnexpectedVariant(DEPRECATED)
    )
}

/// The call that drivers before 510 have, in which reserved memory counts as used.
pub fn memory_v1(device: &Device) -> Result<Memory, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    let mut memory = nvmlMemory_t { total: 0, free: 0, used: 0 };
    // SAFETY: `memory` is the struct that the call fills.
    nvml_try(unsafe { call(handle(device), &mut memory) })?;
    Ok(Memory::own(Bytes(memory.total), None, Bytes(memory.free)))
}

/// Of its die. The call that older drivers have is deprecated since CUDA 13.
pub fn temperature(device: &Device) -> Result<f32, NvmlError> {
    let newer = nvml_sym(device.nvml().lib().nvmlDeviceGetTemperatureV.as_ref()).and_then(|call| {
        let version = size_of::<nvmlTemperature_v1_t>() as u32 | 1 << 24;
        let mut answer =
            nvmlTemperature_v1_t { version, sensorType: TemperatureSensor::Gpu.as_c(), temperature: 0 };
        // SAFETY: the struct begins with its size and version, and the driver writes that form of it.
        nvml_try(unsafe { call(handle(device), &mut answer) }).map(|()| answer.temperature as f32)
    });
    newer.or_else(|_| Ok(device.temperature(TemperatureSensor::Gpu)? as f32))
}

/// Why its clocks are lowered. The call's older name is deprecated since CUDA 13.
pub fn clock_reasons(device: &Device) -> Result<u64, NvmlError> {
    let library = device.nvml().lib();
    let ask = |call: &unsafe extern "C" fn(nvmlDevice_t, *mut u64) -> nvmlReturn_t| {
        let mut bits = 0;
        // SAFETY: the call writes one integer.
        nvml_try(unsafe { call(handle(device), &mut bits) })?;
        // All ones is NVML's "not available".
        if bits == u64::MAX { Err(NvmlError::NotSupported) } else { Ok(bits) }
    };
    nvml_sym(library.nvmlDeviceGetCurrentClocksEventReasons.as_ref())
        .and_then(ask)
        .or_else(|_| nvml_sym(library.nvmlDeviceGetCurrentClocksThrottleReasons.as_ref()).and_then(ask))
}

pub fn remapped_rows(device: &Device) -> Result<RemappedRows, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let [mut corrected, mut uncorrected, mut pending, mut failed] = [0; 4];
    // SAFETY: the call writes one integer through each pointer.
    nvml_try(unsafe { call(handle(device), &mut corrected, &mut uncorrected, &mut pending, &mut failed) })?;
    let mut rows = RemappedRows::default();
    rows.corrected = corrected;
    rows.uncorrected = uncorrected;
    rows.pending = pending != 0;
    rows.failed = failed != 0;
    Ok(rows)
}

/// Fields that hold small whole numbers. `nvml-wrapper` gives up on all if one has a type that it doesn't know.
pub fn fields<const N: usize>(device: &Device, ids: [u32; N]) -> [Option<u32>; N] {
    let Ok(call) = &device.nvml().lib().nvmlDeviceGetFieldValues else { return [None; N] };
    // SAFETY: the struct is plain numbers. A field that the driver skips keeps type 0, a double, and is not used.
    let mut values = ids.map(|id| nvmlFieldValue_t { fieldId: id, ..unsafe { std::mem::zeroed() } });
    // SAFETY: the call fills in as many structs as it is told there are.
    let answered = nvml_try(unsafe { call(handle(device), N as i32, values.as_mut_ptr()) }).is_ok();
    values.map(|field| whole_number(&field).filter(|_| answered))
}

fn whole_number(field: &nvmlFieldValue_t) -> Option<u32> {
    const UNSIGNED_INT: u32 = 1;
    const LONGS: std::ops::RangeInclusive<u32> = 2..=4;
    const SIGNED_INT: u32 = 5;
    const UNSIGNED_SHORT: u32 = 6;
    // SAFETY: every member of the union is a number, and all its bytes are set.
    unsafe {
        match field.valueType {
            _ if field.nvmlReturn != 0 => None,
            UNSIGNED_INT => Some(field.value.uiVal),
            SIGNED_INT => field.value.siVal.try_into().ok(),
            UNSIGNED_SHORT => Some(field.value.usVal.into()),
            kind if LONGS.contains(&kind) => field.value.ullVal.try_into().ok(),
            _ => None,
        }
    }
}

pub fn gpu_instance_id(instance: &Device) -> Result<u32, NvmlError> {
    let call = nvml_sym(instance.nvml().lib().nvmlDeviceGetGpuInstanceId.as_ref())?;
    let mut id = 0;
    // SAFETY: the call writes one integer.
    nvml_try(unsafe { call(handle(instance), &mut id) })?;
    Ok(id)
}

/// The newer form of the call asks `libcuda.so.1`, which a monitor's container may lack.
pub fn cuda_version(nvml: &Nvml) -> Option<u32> {
    let (call, mut number) = (nvml.lib().nvmlSystemGetCudaDriverVersion.as_ref().ok()?, 0);
    // SAFETY: the call writes one integer.
    nvml_try(unsafe { call(&mut number) }).ok()?;
    number.try_into().ok()
}

/// The library's own version, which can be asked when initialisation has failed.
pub fn library_version() -> Option<String> {
    // SAFETY: this is the library that `nvml-wrapper` has just loaded and run, with the same bindings.
    let library = unsafe { NvmlLib::new(LIBRARY) }.ok()?;
    LoadedLibrary::find().and_then(|file| file.version()).or_else(|| {
        let call = library.nvmlSystemGetNVMLVersion.as_ref().ok()?;
        let mut text = [0u8; 81];
        // SAFETY: the call writes at most the given length, which leaves the last byte zero.
        nvml_try(unsafe { call(text.as_mut_ptr().cast(), 80) }).ok()?;
        // The CUDA major version comes first: 12.570.133.20.
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.split_once('.')?.1.to_owned())
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum List {
    Compute,
    Graphics,
}

/// Each process's pid and memory, from the newest form of the call that the driver has.
pub fn processes(device: &Device, list: List) -> Result<Vec<(u32, Option<Bytes>)>, NvmlError> {
    let library = device.nvml().lib();
    let (v3, v2, v1) = match list {
        List::Compute => (
            &library.nvmlDeviceGetComputeRunningProcesses_v3,
            &library.nvmlDeviceGetComputeRunningProcesses_v2,
            &library.nvmlDeviceGetComputeRunningProcesses,
        ),
        List::Graphics => (
            &library.nvmlDeviceGetGraphicsRunningProcesses_v3,
            &library.nvmlDeviceGetGraphicsRunningProcesses_v2,
            &library.nvmlDeviceGetGraphicsRunningProcesses,
        ),
    };
    // Some 535 drivers added a field to the struct. They are the ones with the first call and not the second.
    let widened = library.nvmlDeviceGetConfComputeMemSizeInfo.is_ok()
        && library.nvmlDeviceGetRunningProcessDetailList.is_err();
    let older = |result: Result<_, NvmlError>, next: &dyn Fn() -> Result<_, NvmlError>| match result {
        Err(error) if is_missing(&error) => next(),
        other => other,
    };
    let newest = nvml_sym(v3.as_ref()).and_then(|call| fetch(device, *call, if widened { 4 } else { 3 }));
    older(older(newest, &|| fetch(device, *nvml_sym(v2.as_ref())?, 3)), &|| {
        fetch(device, *nvml_sym(v1.as_ref())?, 2)
    })
}

/// Every form of the struct starts with the pid and the memory, a word each; `stride` is its size in words.
fn fetch<Info>(
    device: &Device,
    call: unsafe extern "C" fn(nvmlDevice_t, *mut c_uint, *mut Info) -> nvmlReturn_t,
    stride: usize,
) -> Result<Vec<(u32, Option<Bytes>)>, NvmlError> {
    const WIDEST: usize = 8;
    let mut room = 64;
    loop {
        let mut words = vec![0u64; room * WIDEST];
        let mut count = room as c_uint;
        // SAFETY: the buffer is aligned for the struct, and holds `count` entries of twice its largest known size.
        match nvml_try(unsafe { call(handle(device), &mut count, words.as_mut_ptr().cast()) }) {
            Err(NvmlError::InsufficientSize(_)) if room < MOST_PROCESSES => {
                room = (room.max(count as usize) * 2).min(MOST_PROCESSES);
            }
            Err(error) => return Err(error),
            Ok(()) => {
                let entry = |entry: &[u64]| {
                    let [a, b, c, d, ..] = entry[0].to_ne_bytes();
                    (u32::from_ne_bytes([a, b, c, d]), (entry[1] != u64::MAX).then_some(Bytes(entry[1])))
                };
                return Ok(words.chunks_exact(stride).take(room.min(count as usize)).map(entry).collect());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_read_by_its_type() {
        let read = |kind, bits| {
            // SAFETY: the struct is plain numbers.
            let mut field = nvmlFieldValue_t { valueType: kind, ..unsafe { std::mem::zeroed() } };
            field.value.ullVal = bits;
            whole_number(&field)
        };
        assert_eq!(
            [0, 1, 3, 5, 6].map(|kind| read(kind, 40)),
            [None, Some(40), Some(40), Some(40), Some(40)]
        );
        assert_eq!([4, 5].map(|signed| read(signed, u64::MAX)), [None, None]);
    }
}
