//! Making, reading and writing the ledger of each attempt's guard.

use std::time::Duration;

use gpuyard_api::order::GuardOrder;
use gpuyard_core::guard::uuid_bytes;
use gpuyard_core::guard::{self, Counts, GpuCounts, GuardMode, GuardStatus, Limit, Turnover};
use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::job::{Job, Placed};
use gpuyard_core::ledger::Booking;
use gpuyard_core::policy::sizing::unmeasured_context;
use gpuyard_core::process::JobCgroup;
use gpuyard_core::scheduler::Grant;
use gpuyard_core::time::Moment;
use gpuyard_core::units::Bytes;
use gpuyard_guard::file::{self, GpuSnapshot, Terms};
use gpuyard_guard::ledger::NO_LIMIT;

use crate::daemon::shared::Shared;
use crate::formats::guard_ledger::GuardLedger;

fn ledger_of(job: &Job) -> Option<GuardLedger> {
    Some(GuardLedger::of(&job.attempt()?.token, job.uid()))
}

/// `None` if the attempt is not to be guarded, or can't be.
pub fn prepare(shared: Shared, job: &Job, grant: &Grant, cgroup: Option<&JobCgroup>) -> Option<GuardOrder> {
    let inventory = shared.engine.driver().inventory()?;
    if job.guard.is_some() || grant.bookings.is_empty() {
        return None;
    }
    let terms = |booking: &Booking| {
        let device = inventory.device(&booking.device)?;
        let size = match job.request.mem {
            Some(mem) if !booking.whole => mem.min(booking.bytes),
            _ => device.memory?.capacity(),
        };
        Some(Terms {
            uuid: uuid_bytes(device.uuid.as_deref()?)?,
            size: size.0,
            is_guess: job.guess.is_some(),
            context: unmeasured_context(booking.bytes).0,
            limit: if booking.whole { NO_LIMIT } else { booking.bytes.0 },
        })
    };
    let gpus = grant.bookings.iter().map(terms).collect::<Option<Vec<_>>>()?;
    let ledger = ledger_of(job)?;
    let made = ledger.create(&job.attempt()?.token, &shared.home().socket(), &gpus);
    made.inspect_err(|error| {
        tracing::warn!("job {} can't be guarded: {}: {error}", job.id, ledger.path.display())
    })
    .ok()?;
    Some(GuardOrder {
        needs_test: shared.config().jobs.guard == GuardMode::Auto,
        awaits_driver_limit: guard::cgroup_to_limit(job, cgroup, inventory).is_some(),
    })
}

/// `None` for an attempt that is known to have no guard.
pub fn counts(job: &Job) -> Option<Counts> {
    if !job.may_be_guarded() || job.attempt()?.grant.bookings.is_empty() {
        return None;
    }
    let Some(snapshot) = ledger_of(job)?.open().and_then(|file| file::read(&file)) else {
        return Some(Counts { status: Some(GuardStatus::Unavailable), ..Counts::default() });
    };
    // The ledger has the job's GPUs in the job's order. Their names in it are not to be trusted.
    let gpus = job
        .devices
        .iter()
        .zip(&snapshot.gpus)
        .map(|(placed, gpu)| gpu_counts(placed, gpu))
        .collect::<Option<_>>();
    Some(Counts {
        status: GuardStatus::from_number(snapshot.status),
        is_loaded: snapshot.processes > 0,
        has_asked_size: snapshot.has_asked_size,
        gpus: gpus.unwrap_or_default(),
    })
}

fn gpu_counts(placed: &Placed, gpu: &GpuSnapshot) -> Option<GpuCounts> {
    let moment = |nanoseconds| Moment(Duration::from_nanos(nanoseconds));
    Some(GpuCounts {
        device: DeviceKey(placed.uuid.clone()?),
        counted: Bytes(gpu.counted),
        steady_since: gpu.steady_since.map(moment),
        peak: Bytes(gpu.peak),
        turnover: Turnover {
            allocated: Bytes(gpu.allocated),
            freed: Bytes(gpu.freed),
            failures: gpu.failures,
        },
        failed_at: gpu.failed_at.map(moment),
        refusals: gpu.refusals,
        refused_total: Bytes(gpu.refused_total),
        has_mask_clash: gpu.has_mask_clash,
    })
}

pub fn set_limits(job: &Job, limits: &[Limit]) {
    let Some(file) = ledger_of(job).and_then(|ledger| ledger.open()) else { return };
    for (position, Limit { bytes, measure, in_driver }) in limits.iter().enumerate() {
        let measure = measure.map(|measure| (measure.correction, measure.at.0.as_nanos() as u64));
        _ = file::set_limit(&file, position, bytes.map_or(NO_LIMIT, |bytes| bytes.0), measure);
        if let Some(limit) = in_driver {
            _ = file::set_driver_limit(&file, position, limit.0);
        }
    }
}
