//! Putting an attempt into the terms that its shim takes.

use gpuyard_api::library_path::LibraryPath;
use gpuyard_api::order::{Allowance, Confinement, GuardOrder, HookMode, Order};
use gpuyard_core::inventory::{Device, Inventory};
use gpuyard_core::job::{Attempt, Job};
use gpuyard_core::ledger::Booking;
use gpuyard_core::scheduler::Grant;
use gpuyard_core::units::Bytes;
use gpuyard_core::visibility::Viewpoint;

use crate::daemon::shared::Shared;

/// Where an attempt runs.
pub struct Placing<'a> {
    pub grant: &'a Grant,
    pub near_cpus: Option<Vec<u32>>,
    pub confinement: Option<Confinement>,
    pub guard: Option<GuardOrder>,
    /// The machine as it looks from inside its fence.
    pub fenced: Option<Inventory>,
    pub library_path: LibraryPath,
}

pub fn build(shared: Shared, job: &Job, attempt: &Attempt, placing: Placing) -> Order {
    let Placing { grant, near_cpus, confinement, guard, fenced, library_path } = placing;
    let inventory = shared.engine.driver().inventory();
    let devices: Vec<_> = grant.devices().filter_map(|key| inventory?.device(key)).collect();
    let config = &shared.config().jobs;
    Order {
        job: job.id,
        uuid: job.uuid,
        token: attempt.token.clone(),
        claim: None,
        devices: devices.iter().map(|device| device.label()).collect(),
        uuids: devices
            .iter()
            .map(|device| device.uuid.clone().unwrap_or_else(|| device.index.to_string()))
            .collect(),
        minors: devices.iter().filter_map(|device| device.minor).collect(),
        visible_devices: visible_devices(job, attempt, inventory, fenced.as_ref(), &devices),
        vendor: inventory.map(|inventory| inventory.vendor).unwrap_or_default(),
        outer: Viewpoint { minors: None, ..job.request.viewpoint.clone() },
        near_cpus: near_cpus.map(|cpus| (cpus, grant.cpus)),
        cpu_limit: job.request.cpus.filter(|cpus| cpus.0 > 0),
        ram_limit: job.request.ram.map(|_| grant.ram),
        allowance: job.request.mem.and_then(|mem| allowance(mem, grant, &devices)),
        guard,
        smallest_booking: grant.bookings.iter().map(|booking| booking.bytes).min(),
        code: job.options.code.clone(),
        array: job.options.array,
        wants_cgroup: config.cgroups && job.owner.is_none(),
        confinement,
        hook: match (config.hook, config.boost) {
            (false, _) => HookMode::Off,
            (true, false) => HookMode::Watch,
            (true, true) => HookMode::Boost,
        },
        restarts: job.restarts,
        // A job that fails on arrival goes back.
        has_retries_left: job.has_retries_left() || job.active_move().is_some(),
        time_limit: job.request.time,
        time_spent: job.time_spent,
        means: job.options.means,
        signal: job.stop_signal(),
        grace: job.grace,
        ends_with_first_process: job.options.ends_with_first_process,
        library_path: Some(library_path),
    }
}

/// A booking that has grown doesn't change what the job is told, or it would grow again at each restart.
fn allowance(mem: Bytes, grant: &Grant, devices: &[&Device]) -> Option<Allowance> {
    let told = |booking: &Booking| if booking.whole { booking.bytes } else { booking.bytes.min(mem) };
    Some(Allowance {
        bytes: grant.bookings.iter().map(told).min()?,
        of: devices.iter().filter_map(|device| Some(device.memory?.total)).max()?,
        whole: grant.bookings.iter().all(|booking| booking.whole),
    })
}

/// `None` on a machine without GPUs.
fn visible_devices(
    job: &Job,
    attempt: &Attempt,
    inventory: Option<&Inventory>,
    fenced: Option<&Inventory>,
    devices: &[&Device],
) -> Option<String> {
    let Some(inventory) = inventory else { return Some(String::new()) };
    if inventory.devices.is_empty() {
        return None;
    }
    // CUDA numbers what the job can open: a foreground job what its client can, and any other what we can.
    let viewpoint = if job.is_foreground() { &job.request.viewpoint } else { &Viewpoint::default() };
    Some(match (fenced, attempt.mask, devices) {
        (Some(inside), ..) => Viewpoint::default().visible_devices(inside, devices, job.options.uuids),
        (None, Some(mask), [gpu]) => mask.text(viewpoint, inventory, gpu),
        (None, ..) => viewpoint.visible_devices(inventory, devices, job.options.uuids),
    })
}
