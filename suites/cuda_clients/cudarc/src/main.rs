//! Allocates each size, in GiB, through cudarc.

use std::error::Error;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DriverError};

fn main() -> Result<(), Box<dyn Error>> {
    let context = CudaContext::new(0)?;
    let stream = context.default_stream();
    println!("total {}", context.total_mem()?);
    let mut kept = Vec::new();
    for size in std::env::args().skip(1) {
        let bytes = (size.parse::<f64>()? * f64::from(1 << 30)) as usize;
        // SAFETY: the memory is never read.
        match unsafe { stream.alloc::<u8>(bytes) } {
            Ok(memory) => {
                kept.push(memory);
                println!("ok");
            }
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => println!("out of memory"),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
