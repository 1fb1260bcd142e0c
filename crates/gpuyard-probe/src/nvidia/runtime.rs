//! A trial allocation through NVIDIA's runtime, `libcudart`.
#![allow(unsafe_code)]

use std::ffi::{OsStr, c_int, c_void};

/// Gives the GPU's size before it has allocated, and after it has freed that. Call it only in a process of its own.
pub fn allocate(runtime: &OsStr, bytes: usize) -> Result<[usize; 2], String> {
    let check =
        |call: &str, code: c_int| if code == 0 { Ok(()) } else { Err(format!("{call} gave error {code}")) };
    let text = |error: libloading::Error| error.to_string();
    // SAFETY: this process exists only to load the runtime. `cuda_runtime_api.h` declares the functions so, and each
    // pointer is to a live value or from the runtime itself.
    unsafe {
        let runtime = std::mem::ManuallyDrop::new(libloading::Library::new(runtime).map_err(text)?);
        let get_info = runtime
            .get::<unsafe extern "C" fn(*mut usize, *mut usize) -> c_int>(b"cudaMemGetInfo")
            .map_err(text)?;
        let malloc = runtime
            .get::<unsafe extern "C" fn(*mut *mut c_void, usize) -> c_int>(b"cudaMalloc")
            .map_err(text)?;
        let free = runtime.get::<unsafe extern "C" fn(*mut c_void) -> c_int>(b"cudaFree").map_err(text)?;
        let [mut before, mut after] = [0; 2];
        let mut pointer = std::ptr::null_mut();
        check("cudaMemGetInfo", get_info(&mut 0, &raw mut before))?;
        check("cudaMalloc", malloc(&raw mut pointer, bytes))?;
        check("cudaFree", free(pointer))?;
        check("cudaMemGetInfo", get_info(&mut 0, &raw mut after))?;
        Ok([before, after])
    }
}
