//! The functions that the proxy exports in the driver's place: memory calls, and never a launch or a copy.
//!
//! Each has the safety contract of the driver's function with its name.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod account;
mod allocations;
mod blocks;
mod contexts;
pub mod daemon;
mod driver;
mod job;
mod mask;
mod pools;
pub mod simulated;

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use self::account::Account;
use self::allocations::{Kind, size_of_array};
use self::driver::{Array2d, Array3d, Code, Device, Handle, Pointer, Properties, SUCCESS, query};
use self::job::Job;
use crate::ledger::NO_LIMIT;

/// Until CUDA has started, a process may still fork children that use it.
static HAS_STARTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// If the driver calls one of its own functions by name, that must not be counted again.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `wrapped` only in a guarded job whose CUDA has started.
fn guard(plain: impl FnOnce() -> Code, wrapped: impl FnOnce() -> Code) -> Code {
    if !HAS_STARTED.load(SeqCst) || Job::get().is_none() || IS_INSIDE.replace(true) {
        return plain();
    }
    let code = wrapped();
    IS_INSIDE.set(false);
    code
}

/// What the caller has passed by pointer, or the driver has just written there. Null gives `None`.
unsafe fn read<T: Copy>(pointer: *const T) -> Option<T> {
    // SAFETY: a pointer that isn't null is valid, by the contract of the call.
    (!pointer.is_null()).then(|| unsafe { pointer.read_unaligned() })
}

unsafe fn write<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: as above.
        unsafe { pointer.write_unaligned(value) };
    }
}

fn on_success(code: Code, action: impl FnOnce()) -> Code {
    if code == SUCCESS {
        action();
    }
    code
}

/// In each body, the name before `=>` is the same call to the real driver.
macro_rules! wrappers {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $call:ident => $body:expr;)*) => {
        $(
            #[cfg_attr(proxy, unsafe(no_mangle))]
            pub unsafe extern "C" fn $name($($argument: $kind),*) -> Code {
                // SAFETY: the caller keeps the driver's contract, and bodies follow only the pointers that it gave.
                unsafe {
                    let $call = || driver::$name($($argument),*);
                    guard($call, || $body)
                }
            }
        )*

        fn memory_wrapper_of(function: usize) -> Option<usize> {
            $({
                static ADDRESS: AtomicUsize = AtomicUsize::new(0);
                if function == driver::address_of(stringify!($name), &ADDRESS) {
                    return Some($name as *const () as usize);
                }
            })*
            None
        }
    };
}

wrappers! {
    fn cuDeviceTotalMem_v2(total: *mut usize, device: Device) call => on_success(call(), || {
        if let Some((size, real)) = size_shown(device).zip(read(total)) {
            write(total, real.min(size as usize));
        }
    });
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) call => on_success(call(), || {
        if let Some(account) = driver::current_device().and_then(Account::of) {
            account.job.ledger.has_asked_size.store(1, SeqCst);
            let shown = account.show(read(free).unwrap_or(0) as u64, read(total).unwrap_or(0) as u64);
            write(free, shown.0 as usize);
            write(total, shown.1 as usize);
        }
    });

    fn cuMemAlloc_v2(pointer: *mut Pointer, bytes: usize) call =>
        allocations::allocate(Kind::Plain, bytes as u64, call, || (read(pointer).unwrap_or(0), bytes as u64));
    fn cuMemAllocPitch_v2(pointer: *mut Pointer, pitch: *mut usize, width: usize, height: usize, element: c_uint) call =>
        allocations::allocate(Kind::Plain, width.saturating_mul(height) as u64, call, || {
            (read(pointer).unwrap_or(0), read(pitch).unwrap_or(width).saturating_mul(height) as u64)
        });
    fn cuMemFree_v2(pointer: Pointer) call => allocations::free(Kind::Plain, pointer, call);
    fn cuMemFreeAsync(pointer: Pointer, stream: Handle) call => allocations::free(Kind::Plain, pointer, call);
    fn cuMemFreeAsync_ptsz(pointer: Pointer, stream: Handle) call => allocations::free(Kind::Plain, pointer, call);

    fn cuArrayCreate_v2(array: *mut Handle, shape: *const Array2d) call => {
        let flat = |Array2d { width, height, format, channels }| Array3d { width, height, depth: 0, format, channels, flags: 0 };
        create_array(array, read(shape).map(flat), 1, call)
    };
    fn cuArray3DCreate_v2(array: *mut Handle, shape: *const Array3d) call => create_array(array, read(shape), 1, call);
    fn cuMipmappedArrayCreate(array: *mut Handle, shape: *const Array3d, levels: c_uint) call =>
        create_array(array, read(shape), levels, call);
    fn cuArrayDestroy(array: Handle) call => allocations::free(Kind::Array, array, call);
    fn cuMipmappedArrayDestroy(array: Handle) call => allocations::free(Kind::Array, array, call);

    fn cuMemCreate(block: *mut Handle, bytes: usize, properties: *const Properties, flags: u64) call =>
        blocks::create(read(properties).and_then(Properties::device), bytes as u64, call, || read(block).unwrap_or(0));
    fn cuMemRelease(block: Handle) call => blocks::release(block, call);
    fn cuMemRetainAllocationHandle(block: *mut Handle, address: *mut c_void) call =>
        on_success(call(), || blocks::note_retained(read(block).unwrap_or(0), address as Pointer));
    fn cuMemMap(pointer: Pointer, bytes: usize, offset: usize, block: Handle, flags: u64) call =>
        on_success(call(), || blocks::note_mapped(pointer, bytes as u64, block));
    fn cuMemUnmap(pointer: Pointer, bytes: usize) call => blocks::unmap(pointer, bytes as u64, call);

    fn cuMemAllocAsync(pointer: *mut Pointer, bytes: usize, stream: Handle) call =>
        allocate_in_stream(None, bytes, query(|status| driver::cuStreamIsCapturing(stream, status)), call);
    fn cuMemAllocAsync_ptsz(pointer: *mut Pointer, bytes: usize, stream: Handle) call =>
        allocate_in_stream(None, bytes, query(|status| driver::cuStreamIsCapturing_ptsz(stream, status)), call);
    fn cuMemAllocFromPoolAsync(pointer: *mut Pointer, bytes: usize, pool: Handle, stream: Handle) call =>
        allocate_in_stream(Some(pool), bytes, query(|status| driver::cuStreamIsCapturing(stream, status)), call);
    fn cuMemAllocFromPoolAsync_ptsz(pointer: *mut Pointer, bytes: usize, pool: Handle, stream: Handle) call =>
        allocate_in_stream(Some(pool), bytes, query(|status| driver::cuStreamIsCapturing_ptsz(stream, status)), call);
    fn cuMemPoolCreate(pool: *mut Handle, properties: *const Properties) call => on_success(call(), || {
        pools::note_created(read(pool).unwrap_or(0), read(properties).and_then(Properties::device))
    });
    fn cuMemPoolDestroy(pool: Handle) call => pools::destroy(pool, call);
    fn cuMemPoolTrimTo(pool: Handle, bytes: usize) call => on_success(call(), pools::recount);

    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: Device) call => contexts::retain(device, call);
    fn cuCtxDestroy_v2(context: Handle) call => on_success(call(), || allocations::forget_context(context));
    fn cuDevicePrimaryCtxReset_v2(device: Device) call => on_success(call(), || forget_device(device));
    fn cuDevicePrimaryCtxRelease_v2(device: Device) call => on_success(call(), || {
        if !driver::has_primary_context(device) {
            forget_device(device);
        }
    });
}

/// `None` if the job sees the whole GPU. This needs no context, so it takes no slot.
fn size_shown(device: Device) -> Option<u64> {
    let job = Job::get()?;
    job.ledger.has_asked_size.store(1, SeqCst);
    let (_, gpu) = job.gpu(device)?;
    (gpu.is_guess == 0 && gpu.limit.load(SeqCst) != NO_LIMIT).then_some(gpu.size)
}

unsafe fn create_array(
    array: *mut Handle,
    shape: Option<Array3d>,
    levels: u32,
    call: impl FnOnce() -> Code,
) -> Code {
    let bytes = shape.map_or(0, |shape| size_of_array(shape, levels));
    // SAFETY: the driver has just written the handle there.
    allocations::allocate(Kind::Array, bytes, call, || (unsafe { read(array) }.unwrap_or(0), bytes))
}

/// While a graph is being captured nothing is allocated, and another call could spoil the capture.
fn allocate_in_stream(
    pool: Option<Handle>,
    bytes: usize,
    capture: Option<c_int>,
    call: impl FnOnce() -> Code,
) -> Code {
    if capture != Some(0) {
        return call();
    }
    pools::allocate(pool.or_else(pools::current), bytes as u64, call)
}

fn forget_device(device: Device) {
    allocations::forget_device(device);
    pools::forget_device(device);
}

#[cfg_attr(proxy, unsafe(no_mangle))]
pub unsafe extern "C" fn cuInit(flags: c_uint) -> Code {
    /// A second thread must not take the changed mask for the script's own.
    static STARTING: Mutex<()> = Mutex::new(());

    // SAFETY: it takes only a number.
    let call = || unsafe { driver::cuInit(flags) };
    let Some(job) = Job::get().filter(|_| !HAS_STARTED.load(SeqCst) && !IS_INSIDE.replace(true)) else {
        return call();
    };
    let _starting = lock(&STARTING);
    let code = on_success(mask::initialise(job.ledger, call), || HAS_STARTED.store(true, SeqCst));
    IS_INSIDE.set(false);
    code
}

#[cfg_attr(proxy, unsafe(no_mangle))]
pub unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    function: *mut usize,
    version: c_int,
    flags: u64,
) -> Code {
    // SAFETY: the caller keeps the driver's contract.
    unsafe { on_success(driver::cuGetProcAddress(name, function, version, flags), || wrap(function)) }
}

#[cfg_attr(proxy, unsafe(no_mangle))]
pub unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: *mut usize,
    version: c_int,
    flags: u64,
    status: *mut c_int,
) -> Code {
    // SAFETY: the caller keeps the driver's contract.
    unsafe {
        on_success(driver::cuGetProcAddress_v2(name, function, version, flags, status), || wrap(function))
    }
}

/// Swaps only an address that is known to be a wrapped function's, so a version that is newer than this code passes.
unsafe fn wrap(function: *mut usize) {
    static ADDRESSES: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
    let others = [
        ("cuInit", cuInit as *const ()),
        ("cuGetProcAddress", cuGetProcAddress as *const ()),
        ("cuGetProcAddress_v2", cuGetProcAddress_v2 as *const ()),
    ];
    // SAFETY: the driver has just written there.
    let Some(real) = unsafe { read(function) }.filter(|real| *real != 0) else { return };
    let other =
        others.into_iter().zip(&ADDRESSES).find(|((name, _), known)| real == driver::address_of(name, known));
    if let Some(wrapper) = other.map(|((_, wrapper), _)| wrapper as usize).or_else(|| memory_wrapper_of(real))
    {
        // SAFETY: as above.
        unsafe { write(function, wrapper) };
    }
}
