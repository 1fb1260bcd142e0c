//! A pretend CUDA program, whose one allocation goes through the real guard.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use gpuyard_core::units::Bytes;
use gpuyard_core::visibility::CUDA_MASK;
use gpuyard_probe::simulated;

use crate::cli::output;

/// Long enough for a reading or two.
const HOLD: Duration = Duration::from_millis(2500);

pub fn run(size: Bytes) -> anyhow::Result<ExitCode> {
    const OUTSIDE: &str = "this works only in one of the demo's jobs";
    let folder = std::env::var_os(simulated::VARIABLE).context(OUTSIDE)?;
    let gpu = std::env::var(CUDA_MASK).context(OUTSIDE)?;
    let file = Path::new(&folder).join(std::process::id().to_string());
    let allocate = || _ = std::fs::write(&file, format!("{gpu} {} 10", size.0 >> 20));
    if !gpuyard_guard::proxy::simulated::allocate(size.0, allocate).context(OUTSIDE)? {
        output::line(format!("CUDA_ERROR_OUT_OF_MEMORY for {size} (simulated)"))?;
        return Ok(ExitCode::FAILURE);
    }
    output::line(format!("allocated {size} on simulated GPU {gpu}"))?;
    std::thread::sleep(HOLD);
    Ok(ExitCode::SUCCESS)
}
