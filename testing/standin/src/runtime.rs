//! A fake CUDA runtime, for the copy of this library that is installed as `libcudart.so.13`.
//!
//! It reaches the driver the way the real runtime does, and never calls the driver's code in its own copy.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use libloading::os::unix::{Library, RTLD_NOW};

use crate::{Code, Out, export, folder};

const VERSION: c_int = 13_000;

// The driver's errors are passed on as they are, since the runtime has the same numbers for them.
const INVALID_VALUE: Code = 1;
const INSUFFICIENT_DRIVER: Code = 35;
const UNKNOWN: Code = 999;

type GetProcAddress = unsafe extern "C" fn(*const c_char, *mut *mut c_void, c_int, u64, *mut u32) -> Code;

struct Driver {
    get_device: unsafe extern "C" fn(*mut c_int, c_int) -> Code,
    retain: unsafe extern "C" fn(*mut usize, c_int) -> Code,
    get_current: unsafe extern "C" fn(*mut usize) -> Code,
    set_current: unsafe extern "C" fn(usize) -> Code,
    allocate: unsafe extern "C" fn(Out<u64>, usize) -> Code,
    free: unsafe extern "C" fn(u64) -> Code,
    get_info: unsafe extern "C" fn(Out<usize>, Out<usize>) -> Code,
    /// Each device's primary context, which is retained only once.
    contexts: Mutex<BTreeMap<c_int, usize>>,
    _library: Library,
}

fn check(code: Code) -> Result<(), Code> {
    if code == 0 { Ok(()) } else { Err(code) }
}

fn driver_file() -> PathBuf {
    let bypasses = std::env::var_os("STANDIN_RUNTIME_BYPASS").is_some_and(|value| value == "1")
        || folder().join("runtime-bypasses").exists();
    if bypasses { folder().join("libcuda.so.1") } else { "libcuda.so.1".into() }
}

/// `standin` misspells every driver call's name in this copy, so whole names are put together only here.
fn full_name(ending: &str) -> Result<CString, Code> {
    CString::new(["cu", ending].concat()).map_err(|_| UNKNOWN)
}

/// `F` must be the type of that version of the function.
unsafe fn look_up<F>(get: GetProcAddress, ending: &str, version: c_int) -> Result<F, Code> {
    let (name, mut function, mut status) = (full_name(ending)?, std::ptr::null_mut(), 0);
    // SAFETY: the name is terminated, and the other pointers are to live values.
    check(unsafe { get(name.as_ptr(), &mut function, version, 0, &mut status) })?;
    if function.is_null() {
        return Err(INSUFFICIENT_DRIVER);
    }
    // SAFETY: the caller vouches for the type, and the pointer isn't null.
    Ok(unsafe { std::mem::transmute_copy(&function) })
}

impl Driver {
    fn open() -> Result<Self, Code> {
        // SAFETY: the driver is made to be loaded at run time, and each type is the one in cudaTypedefs.h.
        unsafe {
            let library = Library::open(Some(driver_file()), RTLD_NOW).map_err(|_| INSUFFICIENT_DRIVER)?;
            let name = full_name("GetProcAddress_v2")?;
            let get: GetProcAddress = *library.get(name.as_bytes()).map_err(|_| INSUFFICIENT_DRIVER)?;
            let init: unsafe extern "C" fn(u32) -> Code = look_up(get, "Init", 2000)?;
            let driver = Self {
                get_device: look_up(get, "DeviceGet", 2000)?,
                retain: look_up(get, "DevicePrimaryCtxRetain", 7000)?,
                get_current: look_up(get, "CtxGetCurrent", 4000)?,
                set_current: look_up(get, "CtxSetCurrent", 4000)?,
                allocate: look_up(get, "MemAlloc", 3020)?,
                free: look_up(get, "MemFree", 3020)?,
                get_info: look_up(get, "MemGetInfo", 3020)?,
                contexts: Mutex::default(),
                _library: library,
            };
            check(init(0)).map(|()| driver)
        }
    }

    fn get() -> Result<&'static Self, Code> {
        static DRIVER: OnceLock<Result<Driver, Code>> = OnceLock::new();
        DRIVER.get_or_init(Self::open).as_ref().map_err(|code| *code)
    }

    /// A thread that has no context gets the primary context of device 0.
    fn with_context() -> Result<&'static Self, Code> {
        let (driver, mut context) = (Self::get()?, 0);
        // SAFETY: the pointer is to a live value.
        check(unsafe { (driver.get_current)(&mut context) })?;
        if context == 0 {
            driver.set_device(0)?;
        }
        Ok(driver)
    }

    fn set_device(&self, ordinal: c_int) -> Result<(), Code> {
        let context = match self.contexts.lock().map_err(|_| UNKNOWN)?.entry(ordinal) {
            Entry::Occupied(retained) => *retained.get(),
            Entry::Vacant(absent) => {
                let (mut device, mut context) = (0, 0);
                // SAFETY: the pointers are to live values.
                unsafe {
                    check((self.get_device)(&mut device, ordinal))?;
                    check((self.retain)(&mut context, device))?;
                }
                *absent.insert(context)
            }
        };
        // SAFETY: the driver gave this context.
        check(unsafe { (self.set_current)(context) })
    }
}

export! {
    fn cudaRuntimeGetVersion(out: Out<c_int>) {
        out.set(VERSION).ok_or(INVALID_VALUE)
    }

    fn cudaSetDevice(ordinal: c_int) {
        Driver::get()?.set_device(ordinal)
    }

    fn cudaMalloc(out: Out<u64>, bytes: usize) {
        let driver = Driver::with_context()?;
        if bytes == 0 {
            return out.set(0).ok_or(INVALID_VALUE);
        }
        // SAFETY: the driver asks of the pointer what the runtime does.
        check(unsafe { (driver.allocate)(out, bytes) })
    }

    // Programs free a null pointer to make the runtime start.
    fn cudaFree(address: u64) {
        let driver = Driver::with_context()?;
        // SAFETY: the driver checks the address.
        if address == 0 { Ok(()) } else { check(unsafe { (driver.free)(address) }) }
    }

    fn cudaMemGetInfo(free: Out<usize>, total: Out<usize>) {
        let driver = Driver::with_context()?;
        // SAFETY: the driver asks of the pointers what the runtime does.
        check(unsafe { (driver.get_info)(free, total) })
    }
}
