//! `cuGetProcAddress`, which finds a function by its base name, a CUDA version and the kind of default stream.

use std::ffi::{c_char, c_int, c_void};

use super::errors::{INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, UNKNOWN};
use super::{
    allocations, arrays, contexts, copies, devices, errors, events, pools, put, require, streams,
    unsupported, virtual_memory,
};
use crate::node::Node;
use crate::{Code, Out, checkpoint, export};

const PER_THREAD_DEFAULT_STREAM: u64 = 2;

const FOUND: u32 = 0;
const SYMBOL_NOT_FOUND: u32 = 1;
const VERSION_NOT_SUFFICIENT: u32 = 2;

struct Function {
    symbol: &'static str,
    /// The CUDA version that brought this form of it, from `cudaTypedefs.h`.
    since: c_int,
    address: *const c_void,
}

macro_rules! functions {
    ($($module:ident::$name:ident $since:literal,)*) => {
        &[$(Function { symbol: stringify!($name), since: $since, address: $module::$name as *const c_void }),*]
    };
}

/// These are the library's own functions whatever else is loaded, because `build.rs` links it with `-Bsymbolic`.
const FUNCTIONS: &[Function] = functions! {
    allocations::cuMemGetInfo_v2 3020,
    allocations::cuMemAlloc_v2 3020,
    allocations::cuMemAllocPitch_v2 3020,
    allocations::cuMemAllocManaged 6000,
    allocations::cuMemFree_v2 3020,
    allocations::cuMemAllocHost_v2 3020,
    allocations::cuMemHostAlloc 2020,
    allocations::cuMemFreeHost 2000,
    arrays::cuArrayCreate_v2 3020,
    arrays::cuArray3DCreate_v2 3020,
    arrays::cuMipmappedArrayCreate 5000,
    arrays::cuArrayDestroy 2000,
    arrays::cuMipmappedArrayDestroy 5000,
    contexts::cuDevicePrimaryCtxRetain 7000,
    contexts::cuDevicePrimaryCtxRelease_v2 11000,
    contexts::cuDevicePrimaryCtxReset_v2 11000,
    contexts::cuDevicePrimaryCtxGetState 7000,
    contexts::cuCtxCreate_v2 3020,
    contexts::cuCtxCreate_v3 11040,
    contexts::cuCtxCreate_v4 12050,
    contexts::cuCtxDestroy_v2 4000,
    contexts::cuCtxSetCurrent 4000,
    contexts::cuCtxGetCurrent 4000,
    contexts::cuCtxPushCurrent_v2 4000,
    contexts::cuCtxPopCurrent_v2 4000,
    contexts::cuCtxGetDevice 2000,
    contexts::cuCtxGetDevice_v2 13000,
    contexts::cuCtxSynchronize 2000,
    contexts::cuCtxSynchronize_v2 13000,
    copies::cuMemcpyHtoD_v2 3020,
    copies::cuMemcpyDtoH_v2 3020,
    devices::cuInit 2000,
    devices::cuDriverGetVersion 2020,
    devices::cuDeviceGetCount 2000,
    devices::cuDeviceGet 2000,
    devices::cuDeviceGetName 2000,
    devices::cuDeviceGetAttribute 2000,
    devices::cuDeviceComputeCapability 2000,
    devices::cuDeviceTotalMem_v2 3020,
    devices::cuDeviceGetUuid_v2 11040,
    errors::cuGetErrorName 6000,
    errors::cuGetErrorString 6000,
    events::cuEventCreate 2000,
    events::cuEventDestroy_v2 4000,
    events::cuEventRecord 2000,
    events::cuStreamWaitEvent 3020,
    self::cuGetProcAddress 11030,
    self::cuGetProcAddress_v2 12000,
    self::cuGetExportTable 3000,
    pools::cuDeviceGetDefaultMemPool 11020,
    pools::cuDeviceGetMemPool 11020,
    pools::cuDeviceSetMemPool 11020,
    pools::cuMemPoolCreate 11020,
    pools::cuMemPoolDestroy 11020,
    pools::cuMemPoolTrimTo 11020,
    pools::cuMemPoolGetAttribute 11020,
    pools::cuMemPoolSetAttribute 11020,
    pools::cuMemAllocAsync 11020,
    pools::cuMemAllocAsync_ptsz 11020,
    pools::cuMemAllocFromPoolAsync 11020,
    pools::cuMemAllocFromPoolAsync_ptsz 11020,
    pools::cuMemFreeAsync 11020,
    pools::cuMemFreeAsync_ptsz 11020,
    streams::cuStreamCreate 2000,
    streams::cuStreamDestroy_v2 4000,
    streams::cuStreamSynchronize 2000,
    streams::cuStreamSynchronize_ptsz 7000,
    streams::cuStreamGetCtx 9020,
    streams::cuStreamGetCtx_v2 12050,
    streams::cuStreamGetDevice 12080,
    streams::cuStreamGetDevice_ptsz 12080,
    streams::cuStreamIsCapturing 10000,
    streams::cuStreamIsCapturing_ptsz 10000,
    streams::cuStreamBeginCapture_v2 10010,
    streams::cuStreamBeginCapture_v2_ptsz 10010,
    streams::cuStreamEndCapture 10000,
    streams::cuStreamEndCapture_ptsz 10000,
    streams::cuGraphDestroy 10000,
    unsupported::cuCtxFromGreenCtx 12040,
    unsupported::cuCtxGetStreamPriorityRange 5050,
    unsupported::cuDevResourceGenerateDesc 12040,
    unsupported::cuGraphChildGraphNodeGetGraph 10000,
    unsupported::cuGraphExecDestroy 10000,
    unsupported::cuGraphExecUpdate_v2 12000,
    unsupported::cuGraphInstantiateWithParams 12000,
    unsupported::cuGraphNodeFindInClone 10000,
    unsupported::cuGraphNodeSetParams 12020,
    unsupported::cuGraphReleaseUserObject 11030,
    unsupported::cuGraphRetainUserObject 11030,
    unsupported::cuGraphicsUnmapResources 3000,
    unsupported::cuGraphicsUnregisterResource 3000,
    unsupported::cuGreenCtxCreate 12040,
    unsupported::cuGreenCtxDestroy 12040,
    unsupported::cuGreenCtxStreamCreate 12050,
    unsupported::cuIpcOpenEventHandle 4010,
    unsupported::cuLaunchHostFunc 10000,
    unsupported::cuLibraryGetKernel 12000,
    unsupported::cuLibraryLoadData 12000,
    unsupported::cuLibraryLoadFromFile 12000,
    unsupported::cuLibraryUnload 12000,
    unsupported::cuLinkDestroy 5050,
    unsupported::cuMemImportFromShareableHandle 10020,
    unsupported::cuMemPoolImportFromShareableHandle 11020,
    unsupported::cuMemPoolImportPointer 11020,
    unsupported::cuMemPoolSetAccess 11020,
    unsupported::cuMipmappedArrayGetLevel 5000,
    unsupported::cuStreamCreateWithPriority 5050,
    unsupported::cuSurfObjectCreate 5000,
    unsupported::cuSurfObjectDestroy 5000,
    unsupported::cuTexObjectCreate 5000,
    unsupported::cuTexObjectDestroy 5000,
    unsupported::cuThreadExchangeStreamCaptureMode 10010,
    unsupported::cuUserObjectCreate 11030,
    unsupported::cuUserObjectRelease 11030,
    virtual_memory::cuMemGetAllocationGranularity 10020,
    virtual_memory::cuMemCreate 10020,
    virtual_memory::cuMemRelease 10020,
    virtual_memory::cuMemRetainAllocationHandle 11000,
    virtual_memory::cuMemAddressReserve 10020,
    virtual_memory::cuMemAddressFree 10020,
    virtual_memory::cuMemMap 10020,
    virtual_memory::cuMemUnmap 10020,
    virtual_memory::cuMemSetAccess 10020,
    checkpoint::cuCheckpointProcessGetState 12080,
    checkpoint::cuCheckpointProcessLock 12080,
    checkpoint::cuCheckpointProcessCheckpoint 12080,
    checkpoint::cuCheckpointProcessRestore 12080,
    checkpoint::cuCheckpointProcessUnlock 12080,
};

/// Gives the status of the search. The function is null unless that is [`FOUND`].
fn look_up(name: &Out<c_char>, out: &Out<*const c_void>, version: c_int, flags: u64) -> Result<u32, Code> {
    let name = name.text().ok_or(INVALID_VALUE)?;
    put(out, std::ptr::null())?;
    require(flags <= PER_THREAD_DEFAULT_STREAM && version <= Node::load().ok_or(UNKNOWN)?.cuda_version)?;
    let is_per_thread = |function: &Function| function.symbol.ends_with("_ptsz");
    let forms: Vec<_> = FUNCTIONS
        .iter()
        .filter(|function| function.symbol.split('_').next() == Some(&name))
        .filter(|function| flags == PER_THREAD_DEFAULT_STREAM || !is_per_thread(function))
        .collect();
    let old_enough = forms.iter().filter(|function| function.since <= version);
    match old_enough.max_by_key(|function| (function.since, is_per_thread(function))) {
        Some(function) => put(out, function.address).map(|()| FOUND),
        None if forms.is_empty() => Ok(SYMBOL_NOT_FOUND),
        None => Ok(VERSION_NOT_SUFFICIENT),
    }
}

export! {
    // This form has no status, so it fails where the other gives null.
    fn cuGetProcAddress(name: Out<c_char>, out: Out<*const c_void>, version: c_int, flags: u64) {
        if look_up(&name, &out, version, flags)? == FOUND { Ok(()) } else { Err(NOT_FOUND) }
    }

    fn cuGetProcAddress_v2(name: Out<c_char>, out: Out<*const c_void>, version: c_int, flags: u64, status: Out<u32>) {
        status.set(look_up(&name, &out, version, flags)?);
        Ok(())
    }

    // The driver's private tables are not imitated.
    fn cuGetExportTable(out: Out<*const c_void>, _id: *const c_void) {
        put(&out, std::ptr::null())?;
        Err(NOT_SUPPORTED)
    }
}
