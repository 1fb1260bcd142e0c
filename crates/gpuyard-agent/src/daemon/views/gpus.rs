//! The GPUs and who is on them, as `gpus --json` prints them.

use gpuyard_api::metrics::Snapshot;
use gpuyard_api::view::{GpuView, MemoryView, OwnerKind, OwnerView};
use gpuyard_core::inventory::Inventory;
use gpuyard_core::ledger::{Account, Holder, Owner};
use gpuyard_core::metrics::IDLE_PERCENT;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::reservation::Reservation;
use gpuyard_core::units::Millis;
use gpuyard_core::visibility::Viewpoint;

use crate::daemon::shared::Shared;

pub fn views(
    shared: Shared,
    snapshot: Option<&Snapshot>,
    viewpoint: &Viewpoint,
    stale: bool,
) -> Result<Vec<GpuView>, Rejection> {
    let Some(inventory) = shared.engine.driver().inventory().filter(|known| !known.devices.is_empty()) else {
        return Ok(Vec::new());
    };
    let allowed = viewpoint
        .allowed(inventory)
        .map_err(|error| Rejection::new(ErrorCode::Invalid, error.to_string()))?;
    let is_allowed =
        |account: &Account| allowed.as_ref().is_none_or(|allowed| allowed.contains(&account.key));
    let view_of = |account| view(shared, inventory, snapshot, account, stale);
    let accounts = shared.engine.scheduler().accounts();
    let mut views = Vec::new();
    for gpu in accounts.clone().filter(|account| !account.device.is_mig_instance()) {
        let instances = accounts
            .clone()
            .filter(|other| other.device.is_mig_instance() && other.device.index == gpu.device.index);
        let mig_instances: Vec<_> = instances.filter(|instance| is_allowed(instance)).map(view_of).collect();
        if is_allowed(gpu) || !mig_instances.is_empty() {
            views.push(GpuView { mig_instances, ..view_of(gpu) });
        }
    }
    Ok(views)
}

fn view(
    shared: Shared,
    inventory: &Inventory,
    snapshot: Option<&Snapshot>,
    account: &Account,
    stale: bool,
) -> GpuView {
    let device = &account.device;
    let driver = shared.engine.driver();
    let is_held_unused = !account.holders.is_empty()
        && device.utilization_percent.is_some_and(|percent| percent <= IDLE_PERCENT);
    let mut sampled = snapshot.iter().flat_map(|snapshot| &snapshot.metrics.gpus);
    let sampled = sampled.find(|gpu| gpu.uuid == device.uuid && gpu.index == device.index);
    let idle = sampled.and_then(|gpu| gpu.idle_ms).filter(|_| is_held_unused).map(Millis);
    let driver_problem = driver.fault().map(|_| "the driver isn't working".to_owned());
    let has_it =
        |reservation: &&Reservation| inventory.with_instances(&reservation.gpus).contains(&account.key);
    let reservation = shared.engine.reservations().filter(has_it).min_by_key(|reservation| reservation.from);
    GpuView {
        server: None,
        index: device.index,
        mig_slot: device.label().mig,
        uuid: device.uuid.clone(),
        name: device.name.clone(),
        vendor: inventory.vendor,
        healthy: device.ailment().is_none() && driver_problem.is_none(),
        problem: account.problem().or(driver_problem).or(inventory.mig_problem(device).map(str::to_owned)),
        drained: account.drained,
        excluded: account.withheld,
        concerns: device.concerns(crate::now().0),
        idle_ms: idle,
        held_idle: idle.is_some_and(|idle| idle >= shared.config().metrics.idle_after),
        stale: stale || device.stale,
        read_ms: device.read_ms.map_or(driver.read_at(), Millis),
        memory: device.memory.map(|memory| MemoryView {
            total_bytes: memory.total,
            reserved_bytes: memory.reserved,
            used_bytes: memory.used(),
            free_bytes: memory.free,
            booked_bytes: account.holders.iter().filter_map(|holder| holder.booked).sum(),
            available_bytes: account.available().unwrap_or_default(),
            unified: memory.unified,
        }),
        utilization_percent: device.utilization_percent,
        owners: account.holders.iter().map(|holder| owner_view(shared, holder)).collect(),
        reserved_for: shared.engine.scheduler().kept_for(&account.key),
        reservation: reservation.map(|reservation| super::reservations::view(shared.engine, reservation)),
        compute_mode: device.compute_mode,
        bus_id: device.bus_id.clone(),
        core_mhz: device.core_mhz,
        numa_node: device.numa_node,
        cpus: device.cpus.clone(),
        links: device.links.clone(),
        mig_instances: Vec::new(),
    }
}

fn owner_view(shared: Shared, holder: &Holder) -> OwnerView {
    let is_service = shared.home().is_service;
    let unknown = OwnerView {
        kind: OwnerKind::Unknown,
        label: holder.to_string(),
        job: None,
        pid: None,
        name: None,
        user: None,
        whole: holder.whole,
        booked_bytes: holder.booked,
        used_bytes: holder.used,
    };
    match holder.owner.clone() {
        Owner::Job(id) => {
            let job = shared.find(id).ok();
            let name = job.as_ref().and_then(|job| shared.public_name(job));
            let user = job.map(|job| shared.engine.users().owner_name(&job));
            let label = user
                .as_ref()
                .filter(|_| is_service)
                .map_or_else(|| holder.to_string(), |user| format!("{user}'s {holder}"));
            OwnerView { kind: OwnerKind::Job, label, job: Some(id), name, user, ..unknown }
        }
        Owner::Claim { user, job, name } => {
            let label =
                if is_service { format!("{holder}, outside the service") } else { holder.to_string() };
            OwnerView { kind: OwnerKind::Claim, label, job: Some(job), name, user: Some(user), ..unknown }
        }
        Owner::Process { pid, name, user } => OwnerView {
            kind: OwnerKind::Process,
            pid: Some(pid),
            name: Some(name),
            user: Some(user),
            ..unknown
        },
        Owner::Unknown { pid } => OwnerView { pid: Some(pid), ..unknown },
    }
}
