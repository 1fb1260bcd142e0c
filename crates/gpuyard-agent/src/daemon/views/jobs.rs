//! One job, as `--json` prints it.

use gpuyard_api::view::{CodeView, JobView, RequestView};
use gpuyard_core::engine::Engine;
use gpuyard_core::guard::GuardStatus;
use gpuyard_core::job::{Job, JobId, JobState};
use gpuyard_core::ledger::Owner;
use gpuyard_core::policy::sizing;
use gpuyard_core::raw::Raw;
use gpuyard_core::rejection::Rejection;
use gpuyard_core::units::Bytes;

use super::Views;
use crate::daemon::attempts::{Attempts, guards};

const MOST_DEPENDENCIES_SHOWN: usize = 1024;
const MOST_COMMAND_BYTES: usize = 1024;

pub fn view(views: &Views, id: JobId) -> Result<JobView, Rejection> {
    let Views { shared, attempts, .. } = *views;
    let engine = shared.engine;
    let job = shared.find(id)?;
    let command = shared.database.command(id)?;
    let wait = engine.wait_of(id);
    let usage = engine.usage_of(id);
    let ending = job.ending();
    let background_work = || {
        let pids = usage.map_or(&[][..], |usage| &usage.pids);
        let is_awaited = job.adopted().is_none()
            && job.cancelling().is_none()
            && attempts.awaits_background_work(&job, pids);
        is_awaited
            .then(|| "its command has exited; waiting for the work that it left in the background".to_owned())
    };
    let reason =
        engine.describe(&job, wait.as_ref()).or_else(background_work).or_else(|| ending?.reason.clone());
    // Its shim may have decided since the last reading.
    let guard = job.guard.or_else(|| guards::counts(&job)?.status);
    let past_moves = job.moves.iter().map(|(_, record)| record);
    let estimate = wait.as_ref().and_then(|_| views.forecast().starts.get(&id).cloned());
    let estimated_gpus = estimate
        .iter()
        .flat_map(|estimate| &estimate.gpus)
        .filter_map(|key| engine.driver().inventory()?.device(key));
    Ok(JobView {
        id,
        server: None,
        uuid: job.uuid,
        name: job.options.name.clone().unwrap_or_else(|| command.default_name()),
        user: engine.users().owner_name(&job),
        uid: job.uid(),
        redacted: false,
        is_named: job.public_name().is_some(),
        state: job.label(),
        gpus: job.devices.iter().map(|device| device.label.index).collect(),
        gpu_uuids: job.devices.iter().map(|device| device.uuid.clone()).collect(),
        mig_slot: job.devices.first().and_then(|device| device.label.mig),
        placement: job.placement.clone().filter(|_| !job.devices.is_empty()),
        exit_code: ending.and_then(|ending| ending.exit_code),
        position: wait.as_ref().and_then(|_| views.position(id)),
        estimated_start_ms: wait.and_then(|_| views.estimated_start(id)),
        estimated_gpus: estimated_gpus.map(|gpu| gpu.index).collect(),
        estimated_end_ms: if job.has_ended() { None } else { views.forecast().ends.get(&id).copied() },
        reason,
        warnings: job.warnings.clone(),
        command: command.argv.iter().map(Raw::lossy).collect(),
        cwd: command.cwd.lossy(),
        code: code_view(attempts, &job),
        foreground: job.is_foreground(),
        priority: job.options.priority,
        group: job.options.group.clone(),
        project: job.options.project.clone(),
        held: job.is_held(),
        array: job.options.array,
        adopted: job.adopted().is_some(),
        request: request_view(&job),
        restarts: job.restarts,
        moves: past_moves.chain(job.active_move().map(|active_move| &active_move.record)).cloned().collect(),
        booked_bytes: job.booked().filter(|_| job.needs.as_ref().is_none_or(|needs| needs.gpus > 0)),
        books_whole_gpus: job.books_whole_gpus(),
        sizing: sizing::describe(&job),
        guarded: guard == Some(GuardStatus::On),
        unguarded_reason: guard.and_then(GuardStatus::obstacle).map(str::to_owned),
        gpu_memory_used_bytes: gpu_memory_used(engine, &job),
        gpu_utilization_percent: usage.and_then(|usage| usage.gpu_utilization_percent),
        pids: usage.map(|usage| usage.pids.clone()).unwrap_or_default(),
        cpu_cores: usage.and_then(|usage| usage.cpu_cores),
        ram_bytes: usage.and_then(|usage| usage.ram_bytes),
        held_idle: usage.is_some_and(|usage| usage.held_idle),
        unused_gpus: job.totals.unused_gpus(shared.config().metrics.idle_after).to_vec(),
        training: usage.and_then(|usage| usage.training.clone()),
        totals: (*job.totals).clone(),
        suggested_mem_bytes: job
            .totals
            .suggested_mem()
            .filter(|_| !job.out_of_memory && job.label() != JobState::Failed),
        submitted_ms: job.submitted,
        started_ms: job.started,
        earlier_runs_ms: job.time_spent,
        ended_ms: ending.map(|ending| ending.at),
        log_bytes: job.log_bytes,
        unwritten_bytes: job.unwritten_bytes,
        output: job.output_path().as_ref().map(Raw::lossy),
    })
}

fn code_view(attempts: &Attempts, job: &Job) -> Option<CodeView> {
    let code = job.options.code.as_ref()?;
    // The engine hears of the current attempt only at its end.
    let found = job.found_code.as_deref().cloned().into_iter().chain(attempts.found_code(job));
    let found = found.max_by_key(|found| found.has_changed);
    let submitted = code.revision.as_ref().or(found.as_ref().map(|found| &found.revision));
    Some(CodeView {
        commit: submitted.and_then(|revision| revision.commit.clone()),
        dirty: submitted.map(|revision| revision.edits.is_some()),
        changed: found.as_ref().map(|found| found.has_changed),
        started_commit: found.and_then(|found| found.revision.commit),
        snapshot: code.snapshot.as_ref().map(Raw::lossy),
    })
}

fn request_view(job: &Job) -> RequestView {
    let Job { request, options, .. } = job;
    RequestView {
        gpus: job.needs.as_ref().map(|needs| needs.gpus).or(request.gpus),
        mem_bytes: request.mem,
        mem_auto: request.auto.is_some(),
        models: request.models.clone(),
        pin: request.pin.clone(),
        exclude: request.exclude.clone(),
        cpus: request.cpus.map(|cpus| cpus.0 as f64 / 1000.0),
        ram_bytes: request.ram,
        time_ms: request.time,
        after: job.dependencies.as_ref().map(|dependencies| dependencies.named.clone()).unwrap_or_default(),
        after_groups: options.after_groups.clone(),
        retries: options.retries,
        means: options.means,
        signal: options.signal,
        grace_ms: options.grace,
        begin_ms: options.begin,
    }
}

/// `None` unless every GPU that it is on has a current figure for it.
fn gpu_memory_used(engine: &Engine, job: &Job) -> Option<Bytes> {
    if job.label() != JobState::Running || engine.driver().fault().is_some() {
        return None;
    }
    let mut total = None;
    for account in engine.scheduler().accounts() {
        for holder in account.holders.iter().filter(|holder| holder.owner == Owner::Job(job.id)) {
            *total.get_or_insert(Bytes::ZERO) += holder.used.filter(|_| !account.device.stale)?;
        }
    }
    total
}

pub fn shortened(mut job: JobView) -> JobView {
    job.request.after.truncate(MOST_DEPENDENCIES_SHOWN);
    let mut room = MOST_COMMAND_BYTES;
    job.command.retain_mut(|word| {
        let had_room = room > 0;
        word.truncate(word.floor_char_boundary(room));
        room = room.saturating_sub(word.len() + 1);
        had_room
    });
    job
}
