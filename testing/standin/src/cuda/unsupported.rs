//! Calls that only fail. numba-cuda's `cuda.core` refuses to start on a driver that lacks any of them.

use super::errors::NOT_SUPPORTED;
use crate::export;

/// C lets a caller pass more arguments than the callee reads.
macro_rules! unsupported {
    ($($name:ident),*) => {
        export! {$(
            fn $name() {
                Err(NOT_SUPPORTED)
            }
        )*}
    };
}

unsupported!(
    cuCtxFromGreenCtx,
    cuCtxGetStreamPriorityRange,
    cuDevResourceGenerateDesc,
    cuGraphChildGraphNodeGetGraph,
    cuGraphExecDestroy,
    cuGraphExecUpdate_v2,
    cuGraphInstantiateWithParams,
    cuGraphNodeFindInClone,
    cuGraphNodeSetParams,
    cuGraphReleaseUserObject,
    cuGraphRetainUserObject,
    cuGraphicsUnmapResources,
    cuGraphicsUnregisterResource,
    cuGreenCtxCreate,
    cuGreenCtxDestroy,
    cuGreenCtxStreamCreate,
    cuIpcOpenEventHandle,
    cuLaunchHostFunc,
    cuLibraryGetKernel,
    cuLibraryLoadData,
    cuLibraryLoadFromFile,
    cuLibraryUnload,
    cuLinkDestroy,
    cuMemImportFromShareableHandle,
    cuMemPoolImportFromShareableHandle,
    cuMemPoolImportPointer,
    cuMemPoolSetAccess,
    cuMipmappedArrayGetLevel,
    cuStreamCreateWithPriority,
    cuSurfObjectCreate,
    cuSurfObjectDestroy,
    cuTexObjectCreate,
    cuTexObjectDestroy,
    cuThreadExchangeStreamCaptureMode,
    cuUserObjectCreate,
    cuUserObjectRelease
);
