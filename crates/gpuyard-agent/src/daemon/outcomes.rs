//! What becomes of a job when an attempt ends, or when it is cancelled.

use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::ledger::Owner;
use gpuyard_core::outcome::{Cause, Outcome, Stop};
use gpuyard_core::signal;
use gpuyard_core::text::list;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_probe::process::ProcessIdExt;

use super::Daemon;
use super::watch::{Link, Watch};
use crate::job::Job;
use crate::sys::clock;

const CLIENT_GONE: &str = "its `gpuyard run` was interrupted or killed";
/// How long a `run` in another pid namespace, which can't be looked up, has to find a new daemon.
const RETURN_WITHIN: Millis = Millis::seconds(60);

impl Daemon {
    /// Closes the books on the current attempt. Its GPUs are released after the next reading.
    pub(super) fn retire_attempt(&mut self, id: JobId) -> Option<&mut Job> {
        self.charge(id, crate::now(), Some(0.0));
        self.ground(id, false);
        if let Some(tenant) = self.tenant(id) {
            self.placement.leave(tenant);
        }
        self.watches.remove(&id).into_iter().for_each(|watch| self.retire_watch(watch));
        let job = self.jobs.get_mut(&id)?;
        job.attempt = None;
        Some(job)
    }

    pub(super) fn retire_watch(&mut self, watch: Watch) {
        watch.claim.into_iter().for_each(|claim| claim.withdraw());
        watch.confinement.into_iter().for_each(|cgroup| self.warden.release(cgroup));
        watch.files.remove_rings();
        self.journal.remove_after_commit(watch.files);
    }

    /// Undoes an attempt that never ran.
    pub(super) fn take_back(&mut self, id: JobId) {
        self.record_flight(id, Err("it could not be started there, so it is queued".to_owned()));
        let Some(job) = self.retire_attempt(id) else { return };
        (job.started, job.devices) = (None, Vec::new());
        match job.cancelling.clone() {
            Some(reason) => self.finish(id, JobState::Cancelled, Some(reason)),
            None => self.requeue(id),
        }
    }

    pub(super) fn requeue(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id) {
            (job.state, job.started, job.devices) = (JobState::Queued, None, Vec::new());
            self.scheduler.requeue(id);
            self.journal.changed(id);
        }
    }

    fn retry(&mut self, id: JobId, reason: &str) {
        if let Some(job) = self.jobs.get_mut(&id) {
            (job.restarts, job.time_spent) = (job.restarts + 1, Millis::ZERO);
            job.note_failed_attempt(reason);
            self.requeue(id);
        }
    }

    pub(super) fn conclude(&mut self, id: JobId, mut outcome: Outcome) {
        if let Cause::Postponed(cause) = outcome.cause {
            // A job that never ran is charged nothing.
            self.charge(id, Millis::ZERO, Some(0.0));
            return self.postpone(id, cause);
        }
        self.date_outcome(id, &mut outcome);
        self.verify_outcome(id, &mut outcome);
        self.note_losses(id, &outcome);
        self.charge(id, outcome.ended, Some(0.0));
        if outcome.cause == Cause::Moved
            && self.jobs.get(&id).is_some_and(|job| job.is_out_of_time(outcome.ended))
        {
            outcome.cause = Cause::TimeLimit;
        }
        if outcome.cause == Cause::TimeLimit {
            self.record_flight(id, Err("the job reached its time limit".to_owned()));
        }
        let out_of_memory = outcome.out_of_memory.then(|| self.describe_out_of_memory(id));
        self.take_snapshot();
        if outcome.out_of_memory {
            self.count_out_of_memory(id);
        }
        let short_of_ram = outcome.ram_shortage.map(|shortage| shortage.to_string());
        let failure = short_of_ram.clone().or(out_of_memory).or(outcome.failure.clone()).unwrap_or_else(
            || match outcome.signal {
                Some(signal) => format!("killed by {}", signal::name(signal)),
                None => format!("exited with status {}", outcome.exit_code),
            },
        );
        if self.take_stop(id, &outcome, &failure) {
            return;
        }
        let harm = self.harm_to(id).filter(|_| outcome.deserves_retry() && short_of_ram.is_none());
        let lost = self.ground(id, outcome.cause == Cause::Exited && outcome.exit_code == 0);
        let Some(job) = self.retire_attempt(id) else { return };
        (job.log_bytes, job.out_of_memory) = (outcome.log_bytes, outcome.out_of_memory);
        job.totals.close(&outcome.totals);
        if let (Some(shortage), 0) = (&short_of_ram, outcome.exit_code) {
            job.warn(format!("one of its processes was {shortage}"));
        }
        let lost = lost.filter(|_| matches!(outcome.cause, Cause::Exited | Cause::Lost));
        let failure = lost.clone().map_or(failure.clone(), |lost| {
            if outcome.cause == Cause::Lost { lost } else { format!("{lost} ({failure})") }
        });
        let failure = match &harm {
            Some(harm) => format!("{failure}; {harm}"),
            None => failure,
        };
        if harm.is_some() && job.may_retry_freely() {
            job.free_restarts += 1;
            return self.retry(id, &format!("{failure}, so this uses no retry"));
        }
        if (outcome.deserves_retry() || outcome.cause == Cause::Lost) && job.has_retries_left() {
            let larger = outcome.out_of_memory.then(|| self.enlarge_booking(id)).flatten();
            let remedy = larger.map(|mem| format!("; the next books {mem}")).unwrap_or_default();
            return self.retry(id, &(failure + &remedy));
        }
        (job.exit_code, job.ended) = (Some(outcome.exit_code), Some(outcome.ended));
        let (state, reason) = match outcome.cause {
            Cause::Cancelled => (JobState::Cancelled, job.cancelling.clone()),
            Cause::Moved | Cause::Lost if job.cancelling.is_some() => {
                (JobState::Cancelled, job.cancelling.clone())
            }
            Cause::Moved => return self.restart_unplanned(id),
            Cause::Lost => (JobState::Lost, Some(failure)),
            Cause::Exited if lost.is_some() => (JobState::Lost, Some(failure)),
            Cause::ClientGone => (JobState::Cancelled, Some(CLIENT_GONE.to_owned())),
            Cause::TimeLimit => (JobState::Failed, job.request.time.map(time_is_up)),
            Cause::Unstartable(reason) | Cause::Postponed(reason) => (JobState::Failed, Some(reason)),
            Cause::Interrupted(signal) if outcome.exit_code == 128 + signal => {
                (JobState::Cancelled, Some(format!("interrupted by {}", signal::name(signal))))
            }
            Cause::Exited | Cause::Interrupted(_) if outcome.exit_code == 0 => (JobState::Succeeded, None),
            Cause::Exited | Cause::Interrupted(_) => (JobState::Failed, Some(failure)),
        };
        self.finish(id, state, reason);
    }

    /// The clock may have been set since the shim read it.
    fn date_outcome(&self, id: JobId, outcome: &mut Outcome) {
        let Some(job) = self.jobs.get(&id) else { return };
        if job.attempt.as_ref().is_some_and(|attempt| attempt.boot_id == self.boot_id) {
            let ended = outcome
                .ended_monotonic
                .map_or(outcome.ended, |moment| clock::shifted(moment, clock::offset()));
            outcome.ended = ended.min(crate::now()).max(job.started.unwrap_or_default());
        }
    }

    fn note_losses(&mut self, id: JobId, outcome: &Outcome) {
        let short_grace = self.describe_short_grace(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.unwritten_bytes = Some(outcome.unwritten_bytes).filter(|bytes| *bytes > Bytes::ZERO);
        for warning in &outcome.warnings {
            job.warn_for_shim(warning);
        }
        if outcome.left_behind > 0 {
            let processes = if outcome.left_behind == 1 { "process" } else { "processes" };
            job.warn(format!(
                "its command exited with {} {processes} still running, which had to be ended",
                outcome.left_behind
            ));
        }
        if outcome.stop == Some(Stop::Overstayed)
            && matches!(outcome.cause, Cause::Cancelled | Cause::TimeLimit)
            && let Some(when) = short_grace
        {
            job.warn(format!("it was killed {when}"));
        }
    }

    /// `None` if it has all that a GPU has or its quota allows, or wasn't sharing one.
    fn enlarge_booking(&mut self, id: JobId) -> Option<Bytes> {
        let job = self.jobs.get(&id)?;
        let needs = job.needs.as_ref()?;
        let (peak, inventory) = (job.totals.gpu_memory_peak_bytes, self.sensor.inventory.as_ref()?);
        let wanted = needs.larger_share(peak, &self.host, inventory, &self.withheld())?;
        let quotas = job.owner.as_ref().map(|owner| self.users.quotas(owner)).unwrap_or_default();
        let larger =
            self.scheduler.largest_share(&quotas, needs.gpus).map_or(wanted, |most| most.min(wanted));
        if Some(larger) <= needs.mem {
            return None;
        }
        let needs = self.readmit_with(job, larger).ok()?;
        self.rebook(id, needs);
        Some(larger)
    }

    /// For a job that was stopped for a move of which there is no record.
    fn restart_unplanned(&mut self, id: JobId) {
        self.jobs.entry(id).and_modify(|job| (job.exit_code, job.ended) = (None, None));
        self.count_restart(id, crate::now());
        self.requeue(id);
    }

    fn describe_out_of_memory(&self, id: JobId) -> String {
        let attempt = self.jobs.get(&id).and_then(|job| job.attempt.as_ref());
        let bookings = attempt.map(|attempt| attempt.grant.bookings.as_slice()).unwrap_or_default();
        let accounts = self
            .scheduler
            .accounts()
            .filter(|account| bookings.iter().any(|booking| booking.device == account.key));
        let neighbours: Vec<_> = accounts
            .flat_map(|account| &account.holders)
            .filter(|holder| holder.owner != Owner::Job(id))
            .collect();
        let booked = bookings
            .first()
            .filter(|booking| !booking.whole)
            .map(|booking| format!(", having booked {}", booking.bytes));
        let beside = (!neighbours.is_empty()).then(|| format!(", beside {}", list(neighbours, 3)));
        format!(
            "it says that the GPU ran out of memory{}{}",
            booked.unwrap_or_default(),
            beside.unwrap_or_default()
        )
    }

    /// Does what its shim could not.
    fn salvage(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        if let Some(attempt) = &job.attempt {
            crate::helpers::hook::store(&attempt.token, job.uid(), &self.home.of_user(job.uid()).state, id);
        }
        let log_bytes = self.measure_log(job);
        self.jobs.entry(id).and_modify(|job| job.log_bytes = log_bytes);
    }

    /// Ends an attempt of an earlier boot. A job that can restart does, and that uses up no retry.
    pub(super) fn lose_to_reboot(&mut self, id: JobId) {
        const REASON: &str = "the machine restarted while it ran";
        let attempt = self.jobs.get(&id).filter(|job| job.can_restart()).and_then(|job| job.attempt.as_ref());
        let Some(last_seen) = attempt.map(|attempt| attempt.charge.1) else {
            return self.lose(id, REASON, false);
        };
        self.salvage(id);
        self.count_restart(id, last_seen);
        self.retire_attempt(id)
            .into_iter()
            .for_each(|job| _ = job.warn(format!("{REASON}, so it was queued again")));
        self.requeue(id);
    }

    /// Ends an attempt whose processes are gone and whose outcome is unknown.
    pub(super) fn lose(&mut self, id: JobId, reason: &str, stopped_by_us: bool) {
        self.salvage(id);
        let lost = self.ground(id, false);
        let reason = lost.as_deref().unwrap_or(reason);
        let Some(job) = self.retire_attempt(id) else { return };

        match job.cancelling.clone() {
            Some(reason) => self.finish(id, JobState::Cancelled, Some(reason)),
            None if stopped_by_us => {
                let reason = job.request.time.map(time_is_up);
                self.finish(id, JobState::Failed, reason);
            }
            None if job.has_retries_left() && job.client.is_none() => self.retry(id, reason),
            None => self.finish(id, JobState::Lost, Some(reason.to_owned())),
        }
    }

    /// Ends a job that has no attempt. Unless it succeeded, those that waited for it are cancelled.
    pub(super) fn finish(&mut self, id: JobId, state: JobState, reason: Option<String>) {
        let doomed = self.scheduler.finish(id, state == JobState::Succeeded);
        let doomed = doomed
            .into_iter()
            .map(|(job, awaited)| (job, JobState::Cancelled, Some(never_succeeded(awaited)), Some(awaited)));
        for (id, state, reason, blocked_by) in [(id, state, reason, None)].into_iter().chain(doomed) {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            job.blocked_by = blocked_by;
            if let Some(uid) = job.uid().filter(|_| !job.state.is_final()) {
                let user = self.users.meet(uid);
                user.jobs = user.jobs.saturating_sub(1);
            }
            (job.state, job.reason, job.ended) = (state, reason, job.ended.or(Some(crate::now())));
            (job.suspension, job.is_held) = (None, false);
            self.moves.forget(id);
            self.unadmitted.remove(&id);
            self.unattended.remove(&id);
            self.journal.ended(id);
        }
    }

    pub(super) fn cancel(&mut self, id: JobId, reason: &str) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.state.is_final()) else { return };
        job.cancelling.get_or_insert_with(|| reason.to_owned());
        self.journal.changed(id);
        match self.watches.get(&id) {
            None => self.finish(id, JobState::Cancelled, Some(reason.to_owned())),
            Some(Watch { link: Link::Pipe(_), .. }) => self.brief_shim(id),
            Some(_) => self.check_attempt(id),
        }
    }

    /// A foreground job goes with its client, at whatever step.
    pub(super) fn client_left(&mut self, id: JobId) {
        // The usual case is that the job has just ended.
        self.check_attempt(id);
        self.cancel(id, CLIENT_GONE);
    }

    pub(super) fn check_unattended(&mut self) {
        let has_left = |id: &&JobId| {
            let Some((job, (client, boot_id))) =
                self.jobs.get(id).and_then(|job| Some((job, job.client.as_ref()?)))
            else {
                return false;
            };
            let overdue = job.attempt.is_none() && crate::now() - self.started > RETURN_WITHIN;
            *boot_id != self.boot_id || if client.is_visible() { !client.is_alive() } else { overdue }
        };
        let left: Vec<_> = self.unattended.iter().filter(has_left).copied().collect();
        for id in left {
            self.unattended.remove(&id);
            self.client_left(id);
        }
    }
}

fn time_is_up(limit: Millis) -> String {
    format!("reached its time limit of {limit}")
}

pub fn never_succeeded(awaited: JobId) -> String {
    format!("it was to run after job {awaited}, which did not succeed")
}
