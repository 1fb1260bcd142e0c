//! What a GPU and its MIG instances are. It needs no call that gpu-feature-discovery doesn't make.
#![allow(unsafe_code)]

use std::ffi::c_uint;

use gpuyard_core::inventory::features::{
    COMPUTE_PROFILES, Clique, Features, GPU_PROFILES, MigShape, profile_name,
};
use gpuyard_core::units::Bytes;
use nvml_wrapper::Device as Handle;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{nvmlGpuFabricInfo_v2_t, nvmlReturn_t};

use super::device::cause;
use super::raw;
use crate::pci;

const FABRIC_COMPLETED: u8 = 3;
const SHARED_ENGINES: c_uint = 0;

fn is_absent(error: &NvmlError) -> bool {
    raw::is_missing(error) || matches!(error, NvmlError::NotSupported)
}

pub fn of_gpu(gpu: &Handle, bus_id: Option<&str>) -> Features {
    let mut features = Features::default();
    features.memory = total_memory(gpu).ok();
    features.pci_class = bus_id.and_then(pci::class);
    let failed = |what: &str, error| format!("its {what} can't be read ({})", cause(&error));
    let mut required = || {
        gpu.name().map_err(|error| failed("name", error))?;
        let capability =
            gpu.cuda_compute_capability().map_err(|error| failed("compute capability", error))?;
        features.compute_capability = capability.major.try_into().ok().zip(capability.minor.try_into().ok());
        features.mig_capable = match gpu.mig_mode() {
            Err(error) if !is_absent(&error) => return Err(failed("MIG mode", error)),
            mode => mode.is_ok(),
        };
        features.clique = match clique(gpu) {
            Err(error) if is_absent(&error) => None,
            other => other.map_err(|error| failed("NVLink fabric", error))?,
        };
        Ok(())
    };
    features.problem = required().err();
    features
}

fn total_memory(gpu: &Handle) -> Result<Bytes, NvmlError> {
    let total = match raw::memory_v1(gpu) {
        Err(error) if raw::is_missing(&error) => Bytes(gpu.memory_info()?.total),
        other => other?.total,
    };
    (total > Bytes::ZERO).then_some(total).ok_or(NvmlError::NotSupported)
}

/// # Safety
/// `T` must be plain numbers and pointers, and `call` must write no more than one.
unsafe fn filled<T>(call: impl FnOnce(*mut T) -> nvmlReturn_t) -> Result<T, NvmlError> {
    // SAFETY: zero is a value of every such field.
    let mut value: T = unsafe { std::mem::zeroed() };
    nvml_try(call(&raw mut value)).map(|()| value)
}

fn clique(gpu: &Handle) -> Result<Option<Clique>, NvmlError> {
    let (library, handle) = (gpu.nvml().lib(), raw::handle(gpu));
    let first_form = nvml_sym(library.nvmlDeviceGetGpuFabricInfo.as_ref())
        // SAFETY: the struct is the one in the call's signature.
        .and_then(|call| unsafe { filled(|info| call(handle, info)) });
    let (cluster, id, state, status) = match first_form {
        Ok(info) => (info.clusterUuid, info.cliqueId, info.state, info.status),
        Err(error) if raw::is_missing(&error) => {
            let call = nvml_sym(library.nvmlDeviceGetGpuFabricInfoV.as_ref())?;
            // SAFETY: the struct begins with its size and version, and the driver writes that form of it.
            let info = unsafe {
                filled(|info: *mut nvmlGpuFabricInfo_v2_t| {
                    (*info).version = size_of::<nvmlGpuFabricInfo_v2_t>() as u32 | 2 << 24;
                    call(handle, info.cast())
                })
            }?;
            (info.clusterUuid, info.cliqueId, info.state, info.status)
        }
        Err(error) => return Err(error),
    };
    Ok((state == FABRIC_COMPLETED && status == 0 && cluster != [0; 16]).then(|| Clique::new(cluster, id)))
}

/// An instance gives its profile's id, which differs between models. The table says which profile has that id here.
fn profile<T: Copy>(
    table: &[T],
    id: c_uint,
    id_of: impl Fn(c_uint) -> Result<c_uint, NvmlError>,
) -> Result<T, NvmlError> {
    for (number, entry) in (0..).zip(table) {
        match id_of(number) {
            Ok(found) if found == id => return Ok(*entry),
            Ok(_) | Err(NvmlError::NotSupported | NvmlError::InvalidArg) => {}
            Err(error) => return Err(error),
        }
    }
    Err(NvmlError::NotFound)
}

pub fn shape(gpu: &Handle, instance: &Handle) -> Result<MigShape, NvmlError> {
    let (library, parent, device) = (gpu.nvml().lib(), raw::handle(gpu), raw::handle(instance));
    // Calls an NVML function whose last argument is its result.
    macro_rules! ask {
        ($name:ident($($argument:expr),*)) => {
            nvml_sym(library.$name.as_ref()).and_then(|call| {
                // SAFETY: the handles are the library's own, and the result has the type in the call's signature.
                unsafe { filled(|result| call($($argument,)* result)) }
            })
        };
    }
    let attributes = ask!(nvmlDeviceGetAttributes_v2(device))?;
    let (gpu_id, compute_id) =
        (raw::gpu_instance_id(instance)?, ask!(nvmlDeviceGetComputeInstanceId(device))?);
    let gpu_part = ask!(nvmlDeviceGetGpuInstanceById(parent, gpu_id))?;
    let compute_part = ask!(nvmlGpuInstanceGetComputeInstanceById(gpu_part, compute_id))?;
    let gpu_profile = profile(&GPU_PROFILES, ask!(nvmlGpuInstanceGetInfo(gpu_part))?.profileId, |number| {
        Ok(ask!(nvmlDeviceGetGpuInstanceProfileInfo(parent, number))?.id)
    })?;
    let compute_id = ask!(nvmlComputeInstanceGetInfo_v2(compute_part))?.profileId;
    let compute_slices = profile(&COMPUTE_PROFILES, compute_id, |number| {
        Ok(ask!(nvmlGpuInstanceGetComputeInstanceProfileInfo(gpu_part, number, SHARED_ENGINES))?.id)
    })?;

    let mut shape = MigShape::default();
    shape.profile = profile_name(gpu_profile, compute_slices, attributes.memorySizeMB, total_memory(gpu)?);
    shape.memory_mib = attributes.memorySizeMB;
    shape.multiprocessors = attributes.multiprocessorCount;
    shape.gpu_slices = attributes.gpuInstanceSliceCount;
    shape.compute_slices = attributes.computeInstanceSliceCount;
    shape.copy_engines = attributes.sharedCopyEngineCount;
    shape.decoders = attributes.sharedDecoderCount;
    shape.encoders = attributes.sharedEncoderCount;
    shape.jpeg_engines = attributes.sharedJpegCount;
    shape.optical_flow_engines = attributes.sharedOfaCount;
    Ok(shape)
}
