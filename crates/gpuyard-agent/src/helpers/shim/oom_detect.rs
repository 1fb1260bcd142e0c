//! Telling from the end of a job that a GPU ran out of memory, which the driver doesn't record.

use std::time::Duration;

use gpuyard_api::order::Order;
use gpuyard_core::guard;
use gpuyard_core::time::Moment;

use crate::formats::attempt::Files;
use crate::formats::guard_ledger::GuardLedger;
use crate::sys::clock;

const MOST_BYTES: usize = 32 << 10;
/// How HIP, CUDA, PyTorch, CuPy, cuBLAS, JAX and TensorFlow put it.
const PHRASES: [&str; 10] = [
    "hip out of memory",
    "hiperroroutofmemory",
    "cuda out of memory",
    "cuda error: out of memory",
    "cuda_error_out_of_memory",
    "cudaerrormemoryallocation",
    "cuda.memory.outofmemoryerror",
    "cublas_status_alloc_failed",
    "resource_exhausted: out of memory",
    "oom when allocating tensor",
];

pub fn guard_saw_it(order: &Order) -> bool {
    let ledger =
        order.guard.and_then(|_| gpuyard_guard::file::read(&GuardLedger::of(&order.token, None).open()?));
    let failures = ledger.into_iter().flat_map(|ledger| ledger.gpus).filter_map(|gpu| gpu.failed_at);
    guard::explains_failure(
        failures.max().map(|moment| Moment(Duration::from_nanos(moment))),
        clock::both().steady,
    )
}

/// Under `run` the output isn't ours to read, so there is only the exception that the hook saw a Python die of.
pub fn say_out_of_memory(oom_detect: Option<&[u8]>, files: &Files) -> bool {
    let words = match oom_detect {
        Some(words) => words.to_vec(),
        None => gpuyard_probe::read_up_to(&files.last_error(), MOST_BYTES).unwrap_or_default(),
    };
    let words = String::from_utf8_lossy(&words).to_ascii_lowercase();
    PHRASES.iter().any(|phrase| words.contains(phrase))
}
