//! The real driver's functions, with the types and constants of `cuda.h`.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::{names, sys};

pub type Code = c_uint;
pub const SUCCESS: Code = 0;
pub const OUT_OF_MEMORY: Code = 2;
const NOT_FOUND: Code = 500;

pub type Device = c_int;
pub type Pointer = u64;
/// A context, stream, pool, array or block of physical memory.
pub type Handle = u64;

pub const POOL_RESERVED: c_int = 5;
pub const POOL_USED: c_int = 7;

/// How both `CUmemAllocationProp` and `CUmemPoolProps` begin.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Properties {
    kind: c_int,
    handle_types: c_int,
    location_kind: c_int,
    location: c_int,
}

impl Properties {
    /// `None` for memory that is the host's, or managed.
    pub fn device(self) -> Option<Device> {
        const PINNED: c_int = 1;
        const DEVICE: c_int = 1;
        (self.kind == PINNED && self.location_kind == DEVICE).then_some(self.location)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Array2d {
    pub width: usize,
    pub height: usize,
    pub format: c_int,
    pub channels: c_uint,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Array3d {
    pub width: usize,
    pub height: usize,
    pub depth: usize,
    pub format: c_int,
    pub channels: c_uint,
    pub flags: c_uint,
}

/// 0 if the driver has no such function. There is no lock, since the loader has its own and a caller may hold that.
pub fn address_of(name: &str, known: &AtomicUsize) -> usize {
    if known.load(Relaxed) == 0
        && let (Ok(library), Ok(name)) = (CString::new(names::DRIVER), CString::new(name))
    {
        known.store(sys::symbol(&library, &name), Relaxed);
    }
    known.load(Relaxed)
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $kind:ty),*);)*) => {$(
        pub unsafe fn $name($($argument: $kind),*) -> Code {
            static ADDRESS: AtomicUsize = AtomicUsize::new(0);
            let address = address_of(stringify!($name), &ADDRESS);
            if address == 0 {
                return NOT_FOUND;
            }
            // SAFETY: the header declares the function so, and the caller keeps to its contract.
            unsafe { std::mem::transmute::<usize, unsafe extern "C" fn($($kind),*) -> Code>(address)($($argument),*) }
        }
    )*};
}

functions! {
    fn cuInit(flags: c_uint);
    fn cuGetProcAddress(name: *const c_char, function: *mut usize, version: c_int, flags: u64);
    fn cuGetProcAddress_v2(name: *const c_char, function: *mut usize, version: c_int, flags: u64, status: *mut c_int);
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: Device);
    fn cuDeviceTotalMem_v2(total: *mut usize, device: Device);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);

    fn cuCtxGetCurrent(context: *mut Handle);
    fn cuCtxGetDevice(device: *mut Device);
    fn cuCtxDestroy_v2(context: Handle);
    fn cuDevicePrimaryCtxGetState(device: Device, flags: *mut c_uint, is_active: *mut c_int);
    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: Device);
    fn cuDevicePrimaryCtxRelease_v2(device: Device);
    fn cuDevicePrimaryCtxReset_v2(device: Device);

    fn cuMemAlloc_v2(pointer: *mut Pointer, bytes: usize);
    fn cuMemAllocPitch_v2(pointer: *mut Pointer, pitch: *mut usize, width: usize, height: usize, element: c_uint);
    fn cuMemFree_v2(pointer: Pointer);

    fn cuArrayCreate_v2(array: *mut Handle, shape: *const Array2d);
    fn cuArray3DCreate_v2(array: *mut Handle, shape: *const Array3d);
    fn cuArrayDestroy(array: Handle);
    fn cuMipmappedArrayCreate(array: *mut Handle, shape: *const Array3d, levels: c_uint);
    fn cuMipmappedArrayDestroy(array: Handle);

    fn cuMemCreate(block: *mut Handle, bytes: usize, properties: *const Properties, flags: u64);
    fn cuMemRelease(block: Handle);
    fn cuMemRetainAllocationHandle(block: *mut Handle, address: *mut c_void);
    fn cuMemMap(pointer: Pointer, bytes: usize, offset: usize, block: Handle, flags: u64);
    fn cuMemUnmap(pointer: Pointer, bytes: usize);

    fn cuMemAllocAsync(pointer: *mut Pointer, bytes: usize, stream: Handle);
    fn cuMemAllocAsync_ptsz(pointer: *mut Pointer, bytes: usize, stream: Handle);
    fn cuMemAllocFromPoolAsync(pointer: *mut Pointer, bytes: usize, pool: Handle, stream: Handle);
    fn cuMemAllocFromPoolAsync_ptsz(pointer: *mut Pointer, bytes: usize, pool: Handle, stream: Handle);
    fn cuMemFreeAsync(pointer: Pointer, stream: Handle);
    fn cuMemFreeAsync_ptsz(pointer: Pointer, stream: Handle);
    fn cuMemPoolCreate(pool: *mut Handle, properties: *const Properties);
    fn cuMemPoolDestroy(pool: Handle);
    fn cuMemPoolTrimTo(pool: Handle, bytes: usize);
    fn cuMemPoolGetAttribute(pool: Handle, attribute: c_int, value: *mut u64);
    fn cuDeviceGetMemPool(pool: *mut Handle, device: Device);
    fn cuDeviceGetDefaultMemPool(pool: *mut Handle, device: Device);
    fn cuStreamIsCapturing(stream: Handle, status: *mut c_int);
    fn cuStreamIsCapturing_ptsz(stream: Handle, status: *mut c_int);
}

/// The result of a call that writes it through a pointer.
pub fn query<T: Default>(call: impl FnOnce(*mut T) -> Code) -> Option<T> {
    let mut value = T::default();
    (call(&raw mut value) == SUCCESS).then_some(value)
}

pub fn current_device() -> Option<Device> {
    // SAFETY: the pointer is to a live value.
    query(|device| unsafe { cuCtxGetDevice(device) })
}

pub fn current_context() -> Option<Handle> {
    // SAFETY: the pointer is to a live value.
    query(|context| unsafe { cuCtxGetCurrent(context) })
}

pub fn uuid_of(device: Device) -> Option<[u8; 16]> {
    // SAFETY: the pointer is to a live value, and the driver checks the device.
    query(|uuid| unsafe { cuDeviceGetUuid_v2(uuid, device) })
}

pub fn has_primary_context(device: Device) -> bool {
    // SAFETY: the pointers are to live values, and the driver checks the device.
    query(|is_active| unsafe { cuDevicePrimaryCtxGetState(device, &mut 0, is_active) }) != Some(0)
}
