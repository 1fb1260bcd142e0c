//! `--mem auto`: learning from attempts, and sizing the jobs that wait by that.

use std::collections::{BTreeMap, BTreeSet};

use super::Engine;
use crate::job::{Job, JobId, State};
use crate::metrics::IDLE_PERCENT;
use crate::metrics::usage::Consumer;
use crate::outcome::{Cause, Outcome};
use crate::policy::sizing::{self, Estimate, RUNS_KEPT, Run, SETTLED_WHEN_BUSY, SETTLED_WHEN_IDLE, Siblings};
use crate::request::Needs;
use crate::shortfall::context_margin;
use crate::time::{Moment, Now};
use crate::units::Bytes;

/// Only so many of a family are sized afresh at a time. Those behind them can't start before they have come up.
const MOST_RESIZED: usize = 512;
const FULL_PERCENT: u32 = 95;

/// By owner and [`sizing::Guess::family`].
pub(super) type Families = BTreeMap<(Option<u32>, u64), Family>;

#[derive(Debug, Default)]
pub(super) struct Family {
    /// Those that have not ended.
    members: BTreeSet<JobId>,
    siblings: Siblings,
}

/// How an attempt's needs have been going.
#[derive(Debug, Default)]
pub(super) struct Scouting {
    /// Its peak, and when that last rose.
    level: Option<(Bytes, Moment)>,
    /// Its use of the GPU's time in each sample since.
    busy_sum: f32,
    samples: u32,
    /// It has shared a full GPU, so it may have wanted more time than it got.
    was_crowded: bool,
    has_settled: bool,
    /// The share that its whole GPUs are to become, and whether its guard has been told to keep to that.
    shrinking: Option<(Bytes, bool)>,
}

impl Scouting {
    pub fn is_shrinking(&self) -> bool {
        self.shrinking.is_some()
    }

    /// Returns whether its peak has just settled.
    fn observe(&mut self, peak: Bytes, busy: Option<f32>, now: Now) -> bool {
        let (level, since) = *self.level.get_or_insert((peak, now.steady));
        if peak > level + Bytes(level.0 / 50) {
            *self =
                Self { level: Some((peak, now.steady)), was_crowded: self.was_crowded, ..Self::default() };
            return false;
        }
        if let Some(busy) = busy {
            self.busy_sum += busy;
            self.samples += 1;
        }
        let wait = if self.busy_percent() > IDLE_PERCENT { SETTLED_WHEN_BUSY } else { SETTLED_WHEN_IDLE };
        let has_just_settled = !self.has_settled && now.since(since) >= wait;
        self.has_settled |= has_just_settled;
        has_just_settled
    }

    fn busy_percent(&self) -> u32 {
        (self.busy_sum / self.samples.max(1) as f32).round() as u32
    }

    pub fn stop_shrinking(&mut self) {
        self.shrinking = None;
    }

    pub fn tell_shrinking(&mut self) -> Option<Bytes> {
        let (share, is_told) = self.shrinking.as_mut()?;
        *is_told = true;
        Some(*share)
    }
}

fn family_of(job: &Job) -> Option<(Option<u32>, u64)> {
    Some((job.uid(), job.guess.as_ref()?.family))
}

impl Engine {
    pub(super) fn join_family(&mut self, job: &Job) {
        if let Some(key) = family_of(job) {
            self.families.entry(key).or_default().members.insert(job.id);
        }
    }

    pub(super) fn leave_family(&mut self, id: JobId) {
        let Some(key) = self.jobs.get(id).and_then(|job| family_of(job)) else { return };
        let Some(family) = self.families.get_mut(&key) else { return };
        family.members.remove(&id);
        if family.members.is_empty() {
            self.families.remove(&key);
        }
    }

    /// At each sample.
    pub(super) fn scout(&mut self, id: JobId, usage: &Consumer) {
        let Some(job) = self.jobs.get(id) else { return };
        let Some(peak) = job.totals.gpu_memory_peak_bytes.filter(|peak| *peak > Bytes::ZERO) else { return };
        let is_crowded =
            job.attempt().into_iter().flat_map(|attempt| attempt.grant.devices()).any(|device| {
                self.holder_on(id, device).is_some_and(|(account, _)| {
                    account.holders.len() > 1 && account.device.utilization_percent >= Some(FULL_PERCENT)
                })
            });
        let Some(watch) = self.watches.get_mut(&id) else { return };
        watch.scouting.was_crowded |= is_crowded;
        let was_shrinking = watch.scouting.shrinking.is_some();
        let has_just_settled = watch.scouting.observe(peak, usage.gpu_utilization_percent, self.now);
        watch.guard.is_untold |= was_shrinking && watch.scouting.shrinking.is_none();
        // A context alone says only that the job has yet to begin.
        if has_just_settled
            && peak > context_margin(1)
            && let Some(run) = self.run_of(id, true)
        {
            self.teach_family(run);
        }
    }

    /// For a job that has turned out to need at least this much.
    pub(super) fn learn_of_need(&mut self, id: JobId, needed: Bytes) {
        self.teach_family(Run { job: id, peak: needed, busy_percent: 0, is_complete: false });
    }

    /// For an attempt that has ended.
    pub(super) fn learn_from_end(&mut self, id: JobId, outcome: &Outcome) {
        let has_succeeded = outcome.cause == Cause::Exited && outcome.exit_code == 0;
        let Some(run) = self.run_of(id, has_succeeded) else { return };
        if let Some(job) = self.jobs.get(id)
            && let Some(command) = job.command_digest
        {
            let uid = job.uid().unwrap_or(0);
            self.pending.books_mut().runs.push((uid, command, run));
        }
        self.teach_family(run);
    }

    /// Goes by a command's `stored` runs, oldest first, and by those that have ended since the last commit.
    pub fn history_of(&self, uid: u32, command: u64, stored: Vec<Run>) -> Option<Estimate> {
        let unsaved =
            self.pending.books().runs.iter().filter(|(owner, of, _)| (*owner, *of) == (uid, command));
        let runs = stored.into_iter().chain(unsaved.map(|(_, _, run)| *run));
        Estimate::of(runs.rev().take(RUNS_KEPT))
    }

    fn run_of(&self, id: JobId, is_through: bool) -> Option<Run> {
        let (job, watch) = self.jobs.get(id).zip(self.watches.get(&id))?;
        let grant = &job.attempt()?.grant;
        let mut peak = job.totals.gpu_memory_peak_bytes.filter(|peak| *peak > Bytes::ZERO)?;
        let counts = watch.guard.counts.as_ref().filter(|counts| counts.is_loaded);
        // It was gone before any reading had shown its context.
        if counts.is_some() && watch.guard.overhead.is_none() {
            peak += context_margin(grant.bookings.len());
        }
        let largest = self
            .scheduler
            .accounts()
            .filter_map(|account| account.device.memory)
            .map(|memory| memory.capacity());
        let refused = watch.guard.refused().filter(|refused| Some(*refused) <= largest.max());
        let may_have_asked = counts.is_none_or(|counts| counts.has_asked_size);
        let is_capped =
            refused.is_some() || (may_have_asked && sizing::may_have_filled(job.request.mem, peak));

        let mean = job.totals.gpu_utilization_mean_percent.map_or(0, |mean| mean.round() as u32);
        let expected = if watch.scouting.was_crowded { grant.busy_percent } else { 0 };
        Some(Run {
            job: id,
            peak: peak.max(refused.unwrap_or_default()),
            busy_percent: mean.max(watch.scouting.busy_percent()).max(expected),
            is_complete: is_through && !is_capped,
        })
    }

    fn teach_family(&mut self, run: Run) {
        let Some(job) = self.jobs.get(run.job) else { return };
        let Some((guess, family)) =
            job.guess.as_ref().zip(family_of(job).and_then(|key| self.families.get_mut(&key)))
        else {
            return;
        };
        family.siblings.observe(&guess.words, run);
        let members: Vec<JobId> = family.members.iter().copied().take(MOST_RESIZED).collect();
        let mut has_followers = false;
        for id in &members {
            self.size_by_siblings(*id);
            has_followers |= self.jobs.get(*id).is_some_and(|job| is_queued(job) && share_of(job).is_some());
        }
        if has_followers {
            for id in members {
                self.begin_shrinking(id);
            }
        }
    }

    fn siblings_estimate(&self, job: &Job) -> Option<Estimate> {
        self.families.get(&family_of(job)?)?.siblings.estimate(&job.guess.as_ref()?.words)
    }

    /// For a job that waits, if its family has learned anything.
    pub(super) fn size_by_siblings(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id).filter(|job| is_queued(job)) else { return };
        let Some(guess) = &job.guess else { return };
        if family_of(job)
            .and_then(|key| self.families.get(&key))
            .is_none_or(|family| family.siblings.is_empty())
        {
            return;
        }
        let estimate = self.siblings_estimate(job);
        let size =
            |estimate: &Option<Estimate>| estimate.as_ref().map(|known| (known.mem(), known.busy_percent()));
        if size(&estimate) != size(&guess.siblings)
            && let Some(guess) = self.jobs.edit(id).and_then(|job| job.guess.as_mut())
        {
            guess.siblings = estimate;
            self.size_by_guess(id);
        }
    }

    pub(super) fn size_by_guess(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id) else { return };
        let Some((guess, needs)) = job.guess.as_ref().zip(job.needs.as_ref()) else { return };
        let sized = sizing::by_guess(&self.gate(job.owner.as_ref()), guess.estimate(), needs);
        if sized != *needs {
            self.set_needs(id, sized);
        }
    }

    /// Once a scout's size is known, it gives back the rest of its GPUs, so that its siblings can follow it there.
    fn begin_shrinking(&mut self, id: JobId) {
        let (Some(job), Some(watch)) = (self.jobs.get(id), self.watches.get(&id)) else { return };
        let is_scout = job.runs_undisturbed() && share_of(job).is_none() && sizing::may_run_again(job);
        if !is_scout || watch.scouting.shrinking.is_some() {
            return;
        }
        let Some(needs) = self.needs_after_scouting(job) else { return };
        let is_guarded = job.may_be_guarded();
        if let Some((share, watch)) = needs.mem.zip(self.watches.get_mut(&id)) {
            watch.scouting.shrinking = Some((share, !is_guarded));
            watch.guard.is_untold |= is_guarded;
        }
    }

    /// `None` unless that is a share of each of its GPUs.
    fn needs_after_scouting(&self, job: &Job) -> Option<Needs> {
        let needs = sizing::by_guess(
            &self.gate(job.owner.as_ref()),
            Some(&self.siblings_estimate(job)?),
            job.needs.as_ref()?,
        );
        let mut devices = job.attempt()?.grant.devices();
        devices.all(|device| self.scheduler.could_share(device, &needs)).then_some(needs)
    }

    /// After a survey, which has shown what each scout had once its guard knew of the lower limit.
    pub(super) fn finish_shrinking(&mut self) {
        let told = self.watches.iter().filter_map(|(id, watch)| match watch.scouting.shrinking {
            Some((share, true)) => Some((*id, share)),
            _ => None,
        });
        for (id, share) in told.collect::<Vec<_>>() {
            let (Some(job), Some(watch)) = (self.jobs.get(id).cloned(), self.watches.get_mut(&id)) else {
                continue;
            };
            watch.scouting.shrinking = None;
            watch.guard.is_untold |= job.may_be_guarded();
            let overhead = watch.guard.overhead.unwrap_or_default();
            let counted = watch.guard.gpus().iter().map(|gpu| gpu.counted + overhead).max();
            let still_fits =
                counted.max(job.totals.gpu_memory_peak_bytes) <= Some(share) && job.runs_undisturbed();
            let Some(needs) =
                self.needs_after_scouting(&job).filter(|needs| still_fits && needs.mem >= Some(share))
            else {
                continue;
            };
            let estimate = self.siblings_estimate(&job);
            let Some(job) = self.jobs.edit(id) else { continue };
            job.rebook(|booking| {
                booking.bytes = needs.mem.unwrap_or(share);
                booking.whole = false;
            });
            if let Some(attempt) = job.attempt_mut() {
                attempt.grant.busy_percent = needs.busy_percent;
            }
            if let Some(guess) = &mut job.guess {
                guess.siblings = estimate;
            }
            self.follow_booking(id, needs);
        }
    }
}

fn is_queued(job: &Job) -> bool {
    matches!(job.state(), State::Queued { .. })
}

fn share_of(job: &Job) -> Option<Bytes> {
    job.needs.as_ref()?.mem
}
