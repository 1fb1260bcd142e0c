//! `libcuda.so.1`, loaded at run time.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::ManuallyDrop;

use libloading::Library;

/// CUDA starts threads, so its library is never unloaded.
pub struct Cuda(pub(super) ManuallyDrop<Library>);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CudaError {
    #[error("{0}")]
    NoLibrary(String),
    #[error("libcuda.so.1 lacks {0}")]
    Lacks(&'static str),
    #[error("{0} gave CUDA error {1}{meaning}", meaning = meaning(*.1))]
    Call(&'static str, i32),
}

impl CudaError {
    pub const OUT_OF_MEMORY: i32 = 2;
    pub const OPERATING_SYSTEM: i32 = 304;
    pub const ILLEGAL_STATE: i32 = 401;

    pub fn code(&self) -> Option<i32> {
        if let Self::Call(_, code) = self { Some(*code) } else { None }
    }
}

fn meaning(code: i32) -> &'static str {
    match code {
        1 => " (invalid value)",
        CudaError::OUT_OF_MEMORY => " (out of memory)",
        CudaError::OPERATING_SYSTEM => " (a system call failed)",
        CudaError::ILLEGAL_STATE => " (wrong state)",
        600 => " (its work did not finish in time)",
        800 => " (not permitted)",
        801 => " (not supported)",
        _ => "",
    }
}

/// Calls a function of CUDA's driver API, given its C signature's arguments.
macro_rules! call {
    ($cuda:expr, $name:literal($($argument:expr => $kind:ty),*)) => {
        // SAFETY: the types are those in cuda.h, and each pointer is to a live value with room for the result.
        match unsafe {
            $cuda.0.get::<unsafe extern "C" fn($($kind),*) -> c_int>($name.as_bytes()).map(|call| call($($argument),*))
        } {
            Ok(0) => Ok(()),
            Ok(code) => Err(CudaError::Call($name, code)),
            Err(_) => Err(CudaError::Lacks($name)),
        }
    };
}
pub(super) use call;

/// Memory on a GPU. It lasts as long as the process.
pub struct Buffer {
    address: u64,
    length: usize,
}

impl Cuda {
    pub fn open() -> Result<Self, CudaError> {
        // SAFETY: this is the driver's library, which every CUDA program loads.
        let library = unsafe { Library::new("libcuda.so.1") }
            .map_err(|error| CudaError::NoLibrary(error.to_string()))?;
        let cuda = Self(ManuallyDrop::new(library));
        call!(cuda, "cuInit"(0 => c_uint))?;
        Ok(cuda)
    }

    /// Copies `bytes` to the first GPU that this process sees.
    pub fn upload(&self, bytes: &[u8]) -> Result<Buffer, CudaError> {
        let (mut device, mut context, mut address) = (0, std::ptr::null_mut(), 0);
        call!(self, "cuDeviceGet"(&mut device => *mut c_int, 0 => c_int))?;
        call!(self, "cuDevicePrimaryCtxRetain"(&mut context => *mut *mut c_void, device => c_int))?;
        call!(self, "cuCtxSetCurrent"(context => *mut c_void))?;
        call!(self, "cuMemAlloc_v2"(&mut address => *mut u64, bytes.len() => usize))?;
        call!(self, "cuMemcpyHtoD_v2"(address => u64, bytes.as_ptr() => *const u8, bytes.len() => usize))?;
        Ok(Buffer { address, length: bytes.len() })
    }

    pub fn download(&self, buffer: &Buffer) -> Result<Vec<u8>, CudaError> {
        let mut bytes = vec![0; buffer.length];
        call!(self, "cuMemcpyDtoH_v2"(bytes.as_mut_ptr() => *mut u8, buffer.address => u64, buffer.length => usize))?;
        Ok(bytes)
    }
}
