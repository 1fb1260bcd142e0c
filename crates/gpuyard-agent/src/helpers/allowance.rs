//! Telling a job what it booked, and keeping the frameworks that would take the whole card to that.
//!
//! PyTorch is left to the hook, since a version that doesn't know its setting refuses to start.

use gpuyard_api::order::Allowance;
use gpuyard_core::raw::Raw;
use gpuyard_core::shortfall::context_margin;
use gpuyard_core::units::Bytes;

const BYTES: &str = "GPUYARD_MEM_BYTES";
const FRACTION: &str = "GPUYARD_MEM_FRACTION";
/// What the hook lets PyTorch's allocator take on each GPU.
const POOL: &str = "GPUYARD_MEM_POOL_BYTES";
/// The frameworks' variables that gpuyard set, as `NAME=value` between spaces. It is there only under a limit.
const OURS: &str = "GPUYARD_MEM_SETTINGS";
/// The size of its largest GPU. It is there only if the guard shows the job its booking in its place.
const CARD: &str = "GPUYARD_MEM_CARD_BYTES";
/// The driver's own limit on its cgroup, which the processes there see as the GPU's size.
const DRIVER_LIMIT: &str = "GPUYARD_MEM_DRIVER_BYTES";
const SWITCH: &str = "GPUYARD_MEM_LIMIT";
/// Every JAX reads the older name, and fails if both are set.
const JAX: [&str; 2] = ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"];
const TENSORFLOW: &str = "TF_FORCE_GPU_ALLOW_GROWTH";
pub const VARIABLES: [&str; 6] = [BYTES, FRACTION, POOL, OURS, JAX[0], TENSORFLOW];

/// Rounded down, and never zero, which frameworks take for "unset".
fn fraction(part: Bytes, of: Bytes) -> String {
    let ten_thousandths = (part.0 as f64 / of.0.max(1) as f64 * 1e4).floor().clamp(1.0, 1e4);
    format!("{:.4}", ten_thousandths / 1e4)
}

/// A context doesn't shrink with the booking, so the margin gives way only to leave the pool a quarter.
fn pool(booked: Bytes, gpus: usize) -> Bytes {
    (booked - context_margin(gpus)).max(Bytes(booked.0 / 4))
}

pub fn is_turned_off(submitters: impl Fn(&str) -> Option<Raw>) -> bool {
    submitters(SWITCH).is_some_and(|value| value.as_os_str() == "0")
}

/// One of a job's variables, for a container that it starts. That has no guard, so its fractions are of the whole card,
/// or of the driver's limit if it stays in the job's cgroup.
pub fn unguarded(
    name: &str,
    is_in_cgroup: bool,
    variable: impl Fn(&str) -> Option<String>,
) -> Option<String> {
    let value = variable(name)?;
    let bytes = |name| variable(name)?.parse().ok().map(Bytes);
    let is_ours =
        || variable(OURS).is_some_and(|ours| ours.split(' ').any(|ours| ours == format!("{name}={value}")));
    let part = match name {
        FRACTION => bytes(BYTES),
        _ if name == JAX[0] && is_ours() => bytes(POOL),
        _ => None,
    };
    let seen = bytes(DRIVER_LIMIT).filter(|_| is_in_cgroup).or(bytes(CARD));
    Some(part.zip(seen).map_or(value, |(part, seen)| fraction(part, seen)))
}

/// Returns whether the job's frameworks are kept to its booking.
pub fn apply(
    allowance: Option<Allowance>,
    gpus: usize,
    is_guarded: bool,
    driver_limit: Option<Bytes>,
    job: &mut std::process::Command,
    submitters: impl Fn(&str) -> Option<Raw>,
) -> bool {
    // What an outer job was given is not the user's choice.
    let outer = submitters(OURS).map(|settings| settings.lossy()).unwrap_or_default();
    let is_inherited = |name: &str| {
        submitters(name)
            .is_some_and(|value| outer.split(' ').any(|ours| ours == format!("{name}={}", value.lossy())))
    };
    for name in VARIABLES
        .into_iter()
        .chain([CARD, DRIVER_LIMIT])
        .filter(|name| name.starts_with("GPUYARD_") || is_inherited(name))
    {
        job.env_remove(name);
    }
    let Some(Allowance { bytes, mut of, whole }) = allowance else { return false };
    // Frameworks take a fraction of the size that they see.
    if is_guarded && !whole {
        job.env(CARD, of.0.to_string());
        job.envs(driver_limit.map(|limit| (DRIVER_LIMIT, limit.0.to_string())));
        of = bytes;
    }
    job.env(BYTES, bytes.0.to_string()).env(FRACTION, fraction(bytes, of));
    if whole || is_turned_off(&submitters) {
        return false;
    }
    let pool = pool(bytes, gpus);
    let mut ours = Vec::new();
    for (names, value) in [(&JAX[..], fraction(pool, of)), (&[TENSORFLOW], "true".to_owned())] {
        if names.iter().all(|name| submitters(name).is_none() || is_inherited(name)) {
            job.env(names[0], &value);
            ours.push(format!("{}={value}", names[0]));
        }
    }
    job.env(POOL, pool.0.to_string()).env(OURS, ours.join(" "));
    true
}
