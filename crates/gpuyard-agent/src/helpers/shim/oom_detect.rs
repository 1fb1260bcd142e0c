//! Telling from the end of a job that a GPU ran out of memory, which the driver doesn't record.

use crate::formats::attempt::Files;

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

/// Under `run` the output isn't ours to read, so there is only the exception that the hook saw a Python die of.
pub fn say_out_of_memory(oom_detect: Option<&[u8]>, files: &Files) -> bool {
    let words = match oom_detect {
        Some(words) => words.to_vec(),
        None => gpuyard_probe::read_up_to(&files.last_error(), MOST_BYTES).unwrap_or_default(),
    };
    let words = String::from_utf8_lossy(&words).to_ascii_lowercase();
    PHRASES.iter().any(|phrase| words.contains(phrase))
}
