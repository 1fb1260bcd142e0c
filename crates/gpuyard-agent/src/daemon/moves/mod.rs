//! Moving running jobs. A move is on disk before anything is done to its job, holds both places until it is verified,
//! and is picked up from its record by whichever daemon comes next.

mod live;
mod orders;
mod restart;
mod rounds;
mod suspension;
mod wishes;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use gpuyard_api::lines;
use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::job::{JobId, JobState, MoveMethod, MoveOutcome, MoveRecord, MoveTally};
use gpuyard_core::live::Report;
use gpuyard_core::moves::{Movable, Purpose, Rebalancer};
use gpuyard_core::scheduler::Grant;
use gpuyard_core::units::Millis;

pub use self::wishes::Petition;
use super::watch::{Link, Watch};
use super::{Daemon, log};
use crate::flight::{Flight, Stage, Suspension};
use crate::formats::attempt::Control;
use crate::job::Placed;

const MOVES_KEPT_FOR_CLIENTS: usize = 256;

#[derive(Default)]
pub struct Moves {
    rebalancer: Rebalancer,
    underway: BTreeMap<JobId, Progress>,
    pub drained: BTreeSet<DeviceKey>,
    /// When a rebalance that is still going on was asked for.
    asked: Option<Millis>,
    /// When a round last found nothing to do, with nothing under way.
    calm_at: Option<Instant>,
    keeps_room: bool,
    /// Suspended jobs whose resumption failed, and when to try again.
    naps: BTreeMap<JobId, Instant>,
    recent: VecDeque<(Instant, MoveRecord)>,
    tallies: BTreeMap<(MoveMethod, Purpose), MoveTally>,
}

/// What this daemon knows of a flight beyond its record.
struct Progress {
    /// Nothing has been done to the job yet.
    is_new: bool,
    /// When its stage began.
    since: Instant,
    look_at: Instant,
    /// How many movers this daemon has started for it.
    runs: u32,
    /// The mover's report, and when it came.
    report: Option<(Report, Instant)>,
    /// Why it can neither go on nor be undone for now.
    stuck: Option<String>,
}

impl Progress {
    fn new(is_new: bool) -> Self {
        Self { is_new, since: Instant::now(), look_at: Instant::now(), runs: 0, report: None, stuck: None }
    }

    /// Often at first, when the end is probably near.
    fn look_again(&mut self) {
        let elapsed = self.since.elapsed();
        let longest = Duration::from_millis(if elapsed < Duration::from_secs(20) { 40 } else { 250 });
        self.look_at = Instant::now() + (elapsed / 8).clamp(Duration::from_millis(2), longest);
    }
}

impl Moves {
    pub fn next_wake(&self) -> Option<Instant> {
        self.underway.values().map(|progress| progress.look_at).min()
    }

    pub fn tallies(&self) -> Vec<MoveTally> {
        self.tallies.values().copied().collect()
    }

    pub fn forget(&mut self, job: JobId) {
        self.rebalancer.forget(job);
    }

    fn active(&self) -> impl Iterator<Item = JobId> {
        self.underway.iter().filter(|(_, progress)| progress.stuck.is_none()).map(|(job, _)| *job)
    }
}

impl Daemon {
    fn flight(&self, id: JobId) -> Option<&Flight> {
        self.jobs.get(&id)?.flight.as_deref()
    }

    fn indexes(&self, grant: &Grant) -> Vec<u32> {
        self.placed(grant).iter().map(|device| device.label.index).collect()
    }

    pub(super) fn placed(&self, grant: &Grant) -> Vec<Placed> {
        let devices = grant.devices().filter_map(|key| self.sensor.inventory.as_ref()?.device(key));
        devices.map(|device| Placed { label: device.label(), uuid: device.uuid.clone() }).collect()
    }

    /// For a job that the last daemon left in flight or suspended.
    pub(super) fn restore_moves(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        for (_, past) in job.moves.iter().filter(|(_, past)| !past.from.is_empty() && !past.to.is_empty()) {
            let (bytes, took) =
                (job.totals.gpu_memory_peak_bytes.unwrap_or_default(), past.took_ms.unwrap_or_default());
            let succeeded = past.outcome == Some(MoveOutcome::Succeeded);
            self.moves.rebalancer.ended(
                id,
                past.means,
                bytes,
                succeeded.then_some(took),
                past.began_ms + took,
            );
        }
        if job.flight.is_some() {
            self.moves.underway.insert(id, Progress::new(false));
        } else if job.suspension.is_some() {
            self.scheduler.set_parked(id, job.is_asleep() || job.image().is_some());
            // What it needs depends on GPUs that haven't been read yet.
            self.moves.naps.extend(job.image().map(|_| (id, Instant::now())));
        }
    }

    /// Changes what an attempt holds, for the scheduler and for other gpuyards.
    fn hold(&mut self, id: JobId, grant: Grant) {
        // One that holds two places on its way is charged for one.
        let is_moving = self.flight(id).is_some_and(|flight| !flight.source.bookings.is_empty());
        self.charge(id, crate::now(), (!is_moving).then(|| self.gpus_in(&grant)));
        let Some(attempt) = self.jobs.get_mut(&id).and_then(|job| job.attempt.as_mut()) else { return };
        attempt.grant = grant.clone();
        self.watches.entry(id).and_modify(|watch| watch.has_gpus = !grant.bookings.is_empty());
        self.scheduler.regrant(id, grant);
        self.amend_claim(id);
        self.journal.changed(id);
    }

    /// Books a move, or with no `target` a suspension. It is made once it is on disk.
    fn begin_move(
        &mut self,
        job: &Movable,
        target: Option<Grant>,
        purpose: Purpose,
        reason: String,
        ticket: u64,
    ) -> Result<(), String> {
        let source = self.scheduler.grant_of(job.job).ok_or("it isn't running")?.clone();
        let mut held = target.as_ref().map_or_else(|| source.clone(), |target| source.with(target));
        if job.means == MoveMethod::Live {
            self.check_ram(job)?;
            held.ram += job.bytes;
        }
        let view = self.move_view(job.job, &source, target.as_ref(), purpose, reason);
        let flight = Flight { ticket, view, source, target, bytes: job.bytes, stage: Stage::Leaving };
        if job.means == MoveMethod::Live {
            self.write_order(job.job, &flight)?;
        }
        flight
            .target
            .iter()
            .for_each(|target| self.moves.rebalancer.began(job.job, &flight.source, target, crate::now()));
        self.take_off(job.job, flight, held);
        Ok(())
    }

    fn move_view(
        &self,
        id: JobId,
        source: &Grant,
        target: Option<&Grant>,
        purpose: Purpose,
        reason: String,
    ) -> MoveRecord {
        MoveRecord {
            job: id,
            means: self.jobs.get(&id).map(|job| job.options.means).unwrap_or_default(),
            purpose,
            reason,
            from: self.indexes(source),
            to: target.map(|target| self.indexes(target)).unwrap_or_default(),
            began_ms: crate::now(),
            took_ms: None,
            outcome: None,
            problem: None,
            warning: None,
            exit_code: None,
        }
    }

    fn take_off(&mut self, id: JobId, flight: Flight, held: Grant) {
        self.jobs
            .entry(id)
            .and_modify(|job| (job.state, job.flight) = (JobState::Moving, Some(Box::new(flight))));
        self.hold(id, held);
        self.journal.hurry(id);
        self.moves.underway.insert(id, Progress::new(true));
    }

    /// After each commit: does what each flight's record calls for.
    pub(super) fn advance_moves(&mut self) {
        let is_due = |progress: &Progress| {
            progress.look_at <= Instant::now() || (progress.stuck.is_none() && progress.runs > 0)
        };
        let due: Vec<_> = self
            .moves
            .underway
            .iter()
            .filter(|(_, progress)| is_due(progress))
            .map(|(job, _)| *job)
            .collect();
        for id in due {
            let Some(progress) = self.moves.underway.get_mut(&id) else { continue };
            progress.look_again();
            let was_new = std::mem::take(&mut progress.is_new);
            match (
                self.journal.problem().filter(|_| was_new),
                self.flight(id).map(|flight| flight.view.means),
            ) {
                (Some(problem), _) => self.turn_back(id, problem),
                (None, Some(MoveMethod::Live)) => self.advance_live(id),
                (None, _) => self.advance_restart(id, was_new),
            }
        }
    }

    /// Ends the flights that the latest reading has the last word on.
    pub(super) fn verify_moves(&mut self) {
        for id in self.moves.underway.keys().copied().collect::<Vec<_>>() {
            self.take_report(id);
            self.check_arrival(id);
        }
        self.wake_the_bereaved();
        if self.sensor.inventory.is_some() {
            let rested: Vec<_> = self
                .moves
                .naps
                .extract_if(.., |_, until| *until <= Instant::now())
                .map(|(job, _)| job)
                .collect();
            rested.into_iter().for_each(|job| self.queue_suspended(job));
        }
    }

    /// Ends a flight that has left its job as it was.
    fn turn_back(&mut self, id: JobId, problem: String) {
        let Some(job) = self.jobs.get(&id) else { return };
        match (job.image().cloned(), job.flight.as_ref().map(|flight| flight.source.clone())) {
            (Some(image), _) => self.park(id, image, Some(problem)),
            (None, Some(source)) => self.touch_down(id, source, Err(problem)),
            (None, None) => {}
        }
    }

    /// Ends a flight with its job running under `grant`.
    fn touch_down(&mut self, id: JobId, grant: Grant, outcome: Result<(), String>) {
        let (devices, view) = (self.placed(&grant), self.record_flight(id, outcome));
        self.hold(id, grant);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.state = JobState::Running;
        if !devices.is_empty() {
            job.devices = devices;
        }
        if let Some(view) = view.filter(|view| view.outcome == Some(MoveOutcome::Succeeded)) {
            job.placement = Some(view.to_string());
        }
        self.end_suspension(id);
        self.brief_shim(id);
    }

    /// Closes the record of a flight, whatever has become of its job.
    pub(super) fn record_flight(&mut self, id: JobId, outcome: Result<(), String>) -> Option<MoveRecord> {
        let logbook = self.logbook_path(id);
        let job = self.jobs.get_mut(&id)?;
        let Flight { ticket, mut view, bytes, .. } = *job.flight.take()?;
        let (took, succeeded) = (crate::now() - view.began_ms, outcome.is_ok());
        view.outcome = Some(if succeeded { MoveOutcome::Succeeded } else { MoveOutcome::Failed });
        (view.took_ms, view.problem) = (Some(took), outcome.err());
        job.note_move(ticket, view.clone());
        self.journal.changed(id);
        logbook.into_iter().for_each(|path| self.journal.discard_after_commit(path));

        let Moves { rebalancer, underway, recent, tallies, .. } = &mut self.moves;
        underway.remove(&id);
        if !succeeded || !(view.from.is_empty() || view.to.is_empty()) {
            rebalancer.ended(id, view.means, bytes, succeeded.then_some(took), crate::now());
        }
        let (means, purpose) = (view.means, view.purpose);
        let tally = tallies.entry((means, purpose)).or_insert(MoveTally {
            means,
            purpose,
            succeeded: 0,
            failed: 0,
            took_ms: Millis::ZERO,
        });
        *(if succeeded { &mut tally.succeeded } else { &mut tally.failed }) += 1;
        tally.took_ms += took;
        recent.drain(..recent.len().saturating_sub(MOVES_KEPT_FOR_CLIENTS - 1));
        recent.push_back((Instant::now(), view.clone()));
        log(format_args!("job {id}: {view}"));
        self.sensor.want();
        Some(view)
    }

    /// For a job whose attempt is over for good. Returns why a live move lost it, if one did.
    pub(super) fn ground(&mut self, id: JobId, has_succeeded: bool) -> Option<String> {
        let flight = self.flight(id).map(|flight| (flight.stage, flight.view.problem.clone()));
        let is_cancelled = self.jobs.get(&id)?.cancelling.is_some();
        let risk = self.risk_so_far(id);
        let may_be_lost = risk.is_some() || matches!(flight, Some((Stage::Lost, _)));
        let outcome = flight.as_ref().map(|flight| match flight {
            (Stage::Arriving, _) if has_succeeded => Ok(()),
            (_, Some(problem)) => Err(problem.clone()),
            _ if is_cancelled => Err("the job was cancelled".to_owned()),
            _ if has_succeeded => Err("the job had finished".to_owned()),
            _ => Err(match risk.clone() {
                Some(Some(trouble)) => format!("{trouble}, and the job ended"),
                Some(None) => "it died while the driver had its GPU memory".to_owned(),
                None => "the job ended meanwhile".to_owned(),
            }),
        });
        let view = outcome.and_then(|outcome| self.record_flight(id, outcome));
        self.end_suspension(id);
        let view = view.filter(|_| may_be_lost && !has_succeeded && !is_cancelled)?;
        Some(format!("it was lost in a live move: {}", view.problem?))
    }

    /// Tells the shim all that it should know. It takes each order once, however often it comes.
    pub(super) fn brief_shim(&mut self, id: JobId) {
        let (Some(Watch { link: Link::Pipe(pipe), .. }), Some(job)) =
            (self.watches.get(&id), self.jobs.get(&id))
        else {
            return;
        };
        if self.watches.get(&id).is_some_and(|watch| watch.involvement.must_hurry) {
            _ = lines::send(pipe, &Control::Hurry(super::bookings::OFFENDERS_GRACE));
        }
        let is_on_disk = self.moves.underway.get(&id).is_some_and(|progress| !progress.is_new);
        let order = match job.flight.as_ref().map(|flight| (flight.view.means, flight.stage)) {
            _ if job.cancelling.is_some() => Control::Stop,
            Some((MoveMethod::Restart, Stage::Leaving)) if is_on_disk => Control::Move,
            Some((_, Stage::Lost)) => Control::Abandon,
            _ if job.options.means == MoveMethod::Live => Control::Clock(job.image().is_none()),
            _ => return,
        };
        // If the shim is gone, the broken pipe is the next event.
        _ = lines::send(pipe, &order);
    }

    /// What a moving or suspended job is at.
    pub(super) fn describe_move(&self, id: JobId) -> Option<String> {
        let job = self.jobs.get(&id)?;
        if let Some(flight) = &job.flight {
            let cancelled = job.cancelling.as_ref().map(|_| "it is being cancelled".to_owned());
            let held = self.sensor.fault.as_ref().map(|fault| format!("it is held up, because {fault}"));
            let stuck = self.moves.underway.get(&id).and_then(|progress| progress.stuck.clone());
            return Some(
                cancelled
                    .or(stuck)
                    .or(held)
                    .map_or_else(|| flight.view.to_string(), |trouble| format!("{}; {trouble}", flight.view)),
            );
        }
        let Suspension { reason, wakes, .. } = job.suspension.as_deref()?;
        Some(match self.scheduler.explain(id, crate::now()) {
            _ if !wakes => format!("{reason}; `gpuyard resume {id}` lets it go on"),
            Some(wait) if !self.moves.naps.contains_key(&id) => {
                format!("{reason}; to resume: {}", self.describe_wait(id, &wait))
            }
            _ => format!("{reason}; it is tried again soon"),
        })
    }
}
