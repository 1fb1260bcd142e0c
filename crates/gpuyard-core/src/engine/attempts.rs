//! Following attempts until each has ended: by its shim's record, or without a shim by its processes.

use std::time::Duration;

use super::watch::Link;
use super::{AttemptAction, AttemptNews, Effect, Engine, Exit, Inspection, ShimOrder, StartFault};
use crate::job::{ActiveMove, Job, JobId, MoveMethod, Stage};
use crate::outcome::{Cause, Outcome};
use crate::policy::enforcement::{OFFENDERS_GRACE, cpu_weight};
use crate::policy::outcome::{self, Risk};
use crate::units::Bytes;

/// A shim exits just after it has recorded the end. Whatever is in its cgroup after this long is killed.
const EXIT_WITHIN: Duration = Duration::from_secs(1);

impl Engine {
    pub(super) fn take_attempt_news(&mut self, token: &str, news: AttemptNews) {
        // An earlier event of the same turn may have ended the attempt.
        let Some(id) = self.jobs.with_attempt(token).map(|job| job.id) else { return };
        match news {
            AttemptNews::Confined(cgroup) => {
                if let Some(attempt) = self.jobs.edit(id).and_then(Job::attempt_mut) {
                    attempt.cgroup = Some(cgroup);
                }
            }
            AttemptNews::Launched => self.take_launch(id),
            AttemptNews::StartFailed { cause, fault } => self.fail_to_start(id, cause, fault),
            AttemptNews::FoundCode(found) => {
                if let Some(job) = self.jobs.edit(id) {
                    job.note_code(found);
                }
            }
            AttemptNews::Counted(counts) => self.take_counts(id, counts, false),
            AttemptNews::Inspected(inspection) => self.take_inspection(id, inspection),
            AttemptNews::OrphansRemain => self.supervise_orphans(id),
            AttemptNews::OrphansGone { exit, log_bytes, risk } => {
                self.take_orphans_end(id, exit, log_bytes, risk)
            }
            AttemptNews::MoveOrderFailed { ticket, problem } => self.take_failed_order(id, ticket, problem),
            AttemptNews::Mover { ticket, status } => self.take_mover_status(id, ticket, status),
            AttemptNews::Warning(warning) => self.jobs.warn_for_shim(id, &warning),
        }
    }

    pub(super) fn set_link(&mut self, id: JobId, link: Link) {
        self.watches.entry(id).and_modify(|watch| watch.link = link);
    }

    fn is_of_this_boot(&self, job: &Job) -> bool {
        job.attempt().is_some_and(|attempt| attempt.boot_id == self.instance.boot_id)
    }

    /// Finds out how the attempt stands. One that has not started is taken back.
    pub(super) fn check_attempt(&mut self, id: JobId) {
        let (Some(job), Some(watch)) = (self.jobs.get(id), self.watches.get(&id)) else { return };
        let action = match watch.link {
            Link::Orphaned { .. } if !self.is_of_this_boot(job) => AttemptAction::Salvage,
            // A search reads every process, so it usually waits until those already known are gone.
            Link::Orphaned { .. } => AttemptAction::Search { thorough: self.must_stop(job) },
            // It has no record, and is looked for as soon as it is on disk.
            Link::Prepared if job.adopted().is_some() => return,
            _ => AttemptAction::Inspect,
        };
        self.act(id, action);
    }

    pub(super) fn poll_attempts(&mut self) {
        for id in self.attempt_ids() {
            let is_due = match self.watches.get(&id).map(|watch| watch.link) {
                Some(Link::Offered { until }) => self.now.has_reached(until),
                Some(Link::Polled | Link::Orphaned { .. }) => true,
                _ => false,
            };
            if is_due {
                self.check_attempt(id);
            }
        }
    }

    pub(super) fn inspect_ending_attempts(&mut self) {
        let ending = self.watches.iter().filter(|(_, watch)| matches!(watch.link, Link::Ending { .. }));
        for id in ending.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.act(id, AttemptAction::Inspect);
        }
    }

    fn take_inspection(&mut self, id: JobId, inspection: Inspection) {
        let (Some(job), Some(watch)) = (self.jobs.get(id), self.watches.get(&id)) else { return };
        let link = watch.link;
        match (inspection, link) {
            // The service's deadline has passed at the very tick that found the end.
            (
                Inspection::Ended { outcome, is_occupied: false, risk },
                Link::Orphaned { kill_at: Some(_) },
            ) if self.is_of_this_boot(job) => self.take_end(id, *outcome, false, risk),
            (_, Link::Orphaned { .. }) => {}
            // Its end has been taken in already, and the next round starts it again.
            (_, Link::Vacated { .. }) if job.cancelling().is_none() => {}
            (Inspection::Unreadable, _) => self.set_link(id, Link::Polled),
            (Inspection::Ended { outcome, risk, .. }, _)
                if !self.is_of_this_boot(job) && outcome::survives_reboot(job, &outcome) =>
            {
                self.take_end(id, *outcome, false, risk);
            }
            // A record's last lines may not have reached the disk before a power cut, so there "empty" proves nothing.
            _ if !self.is_of_this_boot(job) => self.orphan(id),
            (Inspection::Ended { outcome, is_occupied, risk }, _) => {
                self.take_end(id, *outcome, is_occupied, risk)
            }
            (Inspection::Void, _) => {
                if let Link::Offered { .. } = link {
                    self.intake.silent_clients.insert(id);
                    self.intake.announced.insert(id);
                }
                self.take_back(id);
            }
            (Inspection::Running { is_connected }, _) => {
                self.set_link(id, if is_connected { Link::Connected } else { Link::Polled });
                self.order_shim(id);
            }
            (Inspection::Abandoned, _) => {
                self.act(id, AttemptAction::TakeOver);
                self.orphan(id);
            }
        }
    }

    fn orphan(&mut self, id: JobId) {
        self.set_link(id, Link::Orphaned { kill_at: None });
        self.check_attempt(id);
    }

    /// An end counts once the job's processes are gone, and a failure once a reading has shown who had its memory.
    fn take_end(&mut self, id: JobId, outcome: Outcome, is_occupied: bool, risk: Risk) {
        let (Some(job), Some(watch)) = (self.jobs.get(id), self.watches.get_mut(&id)) else { return };
        // A `run` with no retries has returned by now, and its job must be seen to have ended.
        let has_returned = job.is_foreground() && !job.has_retries_left();
        let has_gpus = job.attempt().is_some_and(|attempt| !attempt.grant.bookings.is_empty());
        if watch.link == Link::Connected
            && outcome.deserves_retry()
            && has_gpus
            && !has_returned
            && self.driver.fault().is_none()
        {
            watch.failed_at = Some(self.now.steady);
            self.effects.push(Effect::ReadDriver);
        }
        if is_occupied || watch.awaits_reading(self.now) {
            let since = if let Link::Ending { since } = watch.link { since } else { self.now.steady };
            watch.link = Link::Ending { since };
            if is_occupied && self.now.since(since) > EXIT_WITHIN {
                self.act(id, AttemptAction::PurgeCgroup);
            }
        } else if let Cause::Postponed(cause) = outcome.cause {
            self.intake.announced.insert(id);
            self.fail_to_start(id, cause, StartFault::Shortage);
        } else {
            self.conclude(id, outcome, risk);
        }
    }

    /// Tells the shim all that it should know.
    pub(super) fn order_shim(&mut self, id: JobId) {
        let (Some(job), Some(watch)) = (self.jobs.get(id), self.watches.get(&id)) else { return };
        if watch.link != Link::Connected {
            return;
        }
        let order = match job.active_move().map(|active_move| (active_move.method(), active_move.stage)) {
            _ if job.cancelling().is_some() => Some(ShimOrder::Stop),
            Some((MoveMethod::Restart, Stage::Leaving)) if self.moves.is_on_disk(id) => Some(ShimOrder::Move),
            Some((_, Stage::Lost)) => Some(ShimOrder::Abandon),
            _ if job.options.means == MoveMethod::Live => Some(ShimOrder::Clock(job.image().is_none())),
            _ => None,
        };
        let has_new_limit = job.attempt().is_some_and(|attempt| attempt.has_new_limit);
        let limit = job.request.time.filter(|_| has_new_limit);
        if watch.is_offender {
            self.act(id, AttemptAction::Order(ShimOrder::Hurry(OFFENDERS_GRACE)));
        }
        if let Some(limit) = limit {
            self.act(id, AttemptAction::Order(ShimOrder::TimeLimit(limit)));
        }
        if let Some(order) = order {
            self.act(id, AttemptAction::Order(order));
        }
    }

    /// For a job without a shim, which would have kept its time limit.
    fn must_stop(&self, job: &Job) -> bool {
        let until = job.attempt().and_then(|attempt| attempt.grant.until);
        job.is_stopping() || until.is_some_and(|until| self.now.wall() + job.grace >= until)
    }

    fn supervise_orphans(&mut self, id: JobId) {
        let (Some(job), Some(watch)) = (self.jobs.get(id).cloned(), self.watches.get(&id)) else { return };
        let Link::Orphaned { kill_at } = watch.link else { return };
        let grace_ends = self.now.steady + watch.grace(&job).as_duration();
        match kill_at.map(|kill_at| kill_at.min(grace_ends)) {
            Some(kill_at) if self.now.has_reached(kill_at) => self.act(id, AttemptAction::Kill),
            Some(kill_at) => self.set_link(id, Link::Orphaned { kill_at: Some(kill_at) }),
            None if self.must_stop(&job) => {
                self.set_link(id, Link::Orphaned { kill_at: Some(grace_ends) });
                self.act(id, AttemptAction::AskToSave(job.stop_signal()));
            }
            None => {}
        }
        if job.adopted().is_none() {
            let warning = "its shim was killed, so its exit status is lost, and perhaps some of its output";
            self.jobs.warn(id, warning.to_owned());
        }
    }

    fn take_orphans_end(&mut self, id: JobId, exit: Option<Exit>, log_bytes: Option<Bytes>, risk: Risk) {
        let (Some(job), Some(watch)) = (self.jobs.get(id).cloned(), self.watches.get(&id)) else { return };
        let Link::Orphaned { kill_at } = watch.link else { return };
        let is_moves_end = job.active_move().is_some_and(ActiveMove::ends_its_processes);
        let was_signalled = kill_at.is_some() && !is_moves_end;
        if let Some(exit) = exit {
            let cause = match (was_signalled, job.cancelling()) {
                (false, _) => Cause::Exited,
                (true, Some(_)) => Cause::Cancelled,
                (true, None) => Cause::TimeLimit,
            };
            let outcome = Outcome { signal: exit.signal, ..Outcome::new(exit.code, cause, self.now.wall()) };
            return self.conclude(id, outcome, risk);
        }
        let move_end = outcome::end_of_move(&job, risk, false);
        let next = if self.is_of_this_boot(&job) {
            let reason = match job.adopted() {
                Some(_) => "it has ended, and its exit status is unknown, since it was adopted",
                None => "its shim was killed, so its exit status is unknown",
            };
            outcome::after_loss(
                &job,
                move_end.loss.unwrap_or_else(|| reason.to_owned()),
                was_signalled,
                self.now.wall(),
            )
        } else {
            outcome::after_reboot(&job, move_end.loss, self.now.wall())
        };
        if let Some(job) = self.jobs.edit(id) {
            job.log_bytes = log_bytes;
        }
        self.end_attempt(id, move_end.result, next);
    }

    /// The service's cgroup has the last word, since a shim is its user's, who may stop it or forge its files.
    pub(super) fn enforce_deadlines(&mut self) {
        for id in self.attempt_ids() {
            let (Some(job), Some(watch)) = (self.jobs.get(id), self.watches.get_mut(&id)) else { continue };
            let is_ours = |boot_id: &String| *boot_id == self.instance.boot_id;
            let Some(attempt) =
                job.attempt().filter(|attempt| attempt.cgroup.is_some() && is_ours(&attempt.boot_id))
            else {
                continue;
            };
            let grace = watch.grace(job);
            let is_late = watch.stop_deadline.has_passed(job, grace, self.now)
                && matches!(watch.link, Link::Connected | Link::Polled | Link::Orphaned { .. });
            let gpus = attempt.grant.bookings.len();
            let weight = cpu_weight(gpus, watch.cpu_weight, watch.usage.as_deref(), self.settings.boost);
            if watch.cpu_weight.replace(weight) != Some(weight) {
                self.act(id, AttemptAction::SetCpuWeight(weight));
            }
            if is_late {
                self.set_link(id, Link::Orphaned { kill_at: Some(self.now.steady) });
                self.check_attempt(id);
            }
        }
    }
}
