//! NVIDIA's calls that take another process's GPU memory into its RAM and back. Any of them can hang.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::time::Duration;

use super::cuda::{Cuda, CudaError, call};

/// The CUDA versions that brought these calls, and a map of GPUs to restore by. The symbols are the same in both.
pub const SUSPENDS_FROM: u32 = 12_080;
pub const REMAPS_FROM: u32 = 13_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    Locked,
    Checkpointed,
    Failed,
    /// A checkpoint or a restore is under way.
    Changing,
}

pub type Uuid = [u8; 16];

/// From NVML's `GPU-…`.
pub fn parse_uuid(text: &str) -> Option<Uuid> {
    let digits = text.strip_prefix("GPU-")?.replace('-', "");
    u128::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 32).map(u128::to_be_bytes)
}

/// Every call's arguments take 64 bytes, and those that it doesn't name must be zero.
#[repr(C, align(8))]
struct LockArguments {
    timeout_ms: u32,
    reserved: [u32; 15],
}

#[repr(C)]
struct RestoreArguments {
    /// Each is the old UUID, then the new.
    pairs: *const [Uuid; 2],
    count: u32,
    reserved: [u32; 13],
}

const _: () = assert!(size_of::<LockArguments>() == 64 && size_of::<RestoreArguments>() == 64);

impl Cuda {
    pub fn state(&self, pid: u32) -> Result<State, CudaError> {
        let mut state = 0;
        call!(self, "cuCheckpointProcessGetState"(pid as c_int => c_int, &mut state => *mut c_int))?;
        Ok(match state {
            0 => State::Running,
            1 => State::Locked,
            2 => State::Checkpointed,
            3 => State::Failed,
            _ => State::Changing,
        })
    }

    pub fn lock(&self, pid: u32, timeout: Duration) -> Result<(), CudaError> {
        // Zero would wait for ever.
        let mut arguments = LockArguments {
            timeout_ms: timeout.as_millis().clamp(1, u32::MAX.into()) as u32,
            reserved: [0; 15],
        };
        call!(self, "cuCheckpointProcessLock"(pid as c_int => c_int, &mut arguments => *mut LockArguments))
    }

    pub fn checkpoint(&self, pid: u32) -> Result<(), CudaError> {
        call!(self, "cuCheckpointProcessCheckpoint"(pid as c_int => c_int, &mut [0; 8] => *mut [u64; 8]))
    }

    /// With no `map` it goes back where it was. Otherwise the map must have every GPU, used or not.
    pub fn restore(&self, pid: u32, map: &[[Uuid; 2]]) -> Result<(), CudaError> {
        let pairs = if map.is_empty() { std::ptr::null() } else { map.as_ptr() };
        let mut arguments = RestoreArguments { pairs, count: map.len() as u32, reserved: [0; 13] };
        call!(self, "cuCheckpointProcessRestore"(pid as c_int => c_int, &mut arguments => *mut RestoreArguments))
    }

    pub fn unlock(&self, pid: u32) -> Result<(), CudaError> {
        call!(self, "cuCheckpointProcessUnlock"(pid as c_int => c_int, &mut [0; 8] => *mut [u64; 8]))
    }
}
