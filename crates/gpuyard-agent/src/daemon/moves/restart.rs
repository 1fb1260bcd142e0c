//! Moves by restart: the shim has the job save and stop, and a new attempt starts on the target.

use std::time::{Duration, Instant};

use gpuyard_core::job::{JobId, MoveMethod};
use gpuyard_core::ledger::{Booking, Owner};
use gpuyard_core::outcome::{Cause, Outcome, Stop};
use gpuyard_core::scheduler::Grant;
use gpuyard_core::signal::Signal;
use gpuyard_core::units::{Bytes, Millis};

use super::Progress;
use crate::daemon::Daemon;
use crate::daemon::watch::Link;
use crate::flight::Stage;
use crate::formats::claims::Folder;

/// A job may have a large data set to load before it touches its GPU.
const ARRIVAL_WITHIN: Duration = Duration::from_secs(600);

impl Daemon {
    pub(super) fn advance_restart(&mut self, id: JobId, was_new: bool) {
        match (self.flight(id).map(|flight| flight.stage), self.watches.get(&id).map(|watch| &watch.link)) {
            (_, Some(Link::Vacated(_))) | (Some(Stage::Arriving), _) => self.sensor.want(),
            _ if was_new => self.brief_shim(id),
            _ => {}
        }
    }

    /// Takes the end of an attempt that a move has stopped, or has started to no avail. Returns false for any other.
    pub(in crate::daemon) fn take_stop(&mut self, id: JobId, outcome: &Outcome, failure: &str) -> bool {
        let short_grace = self.describe_short_grace(id);
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.cancelling.is_none()) else { return false };
        let Some(flight) = job.flight.as_mut().filter(|flight| flight.view.means == MoveMethod::Restart)
        else {
            return false;
        };
        match flight.stage {
            Stage::Leaving if outcome.cause == Cause::Moved => {}
            // One that never used a GPU can't have failed because of it.
            Stage::Arriving | Stage::Returning if outcome.deserves_retry() && flight.bytes > Bytes::ZERO => {
                (flight.stage, flight.view.problem) =
                    (Stage::Returning, Some(format!("it failed there ({failure})")));
            }
            _ => return false,
        }
        let (suspension, sent) = (
            flight.target.is_none().then(|| flight.suspension(None, None)),
            job.options.signal.unwrap_or(Signal::TERM),
        );
        let warning = match outcome.stop {
            Some(Stop::Overstayed) => short_grace.map(|when| format!("a move killed it {when}")),
            Some(Stop::Unhandled) => {
                Some(format!("it didn't handle {sent}, so a move lost whatever it had not saved"))
            }
            Some(Stop::Handled) if outcome.exit_code == 128 + sent.number() => {
                Some(format!("it died of {sent}, so a move may have lost what it had not saved"))
            }
            Some(Stop::Handled) => {
                flight.view.exit_code = Some(outcome.exit_code);
                None
            }
            Some(Stop::HandledBelow) | None => None,
        };
        flight.view.warning = flight.view.warning.take().or(warning.clone());
        warning.into_iter().for_each(|warning| _ = job.warn(warning));
        job.log_bytes = outcome.log_bytes;
        job.totals.close(&outcome.totals);
        match suspension {
            Some(suspension) => {
                self.count_restart(id, outcome.ended);
                self.record_flight(id, Ok(()));
                self.retire_attempt(id);
                self.suspend_as(id, suspension);
            }
            // The attempt stays on the books, and so both places stay held, until a new reading shows what it has left.
            None => {
                self.watches
                    .entry(id)
                    .and_modify(|watch| watch.link = Link::Vacated((Instant::now(), outcome.ended)));
                self.journal.changed(id);
                self.sensor.want();
            }
        }
        true
    }

    pub(in crate::daemon) fn count_restart(&mut self, id: JobId, stopped: Millis) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.time_spent += stopped - job.started.take().unwrap_or(stopped);
            job.restarts += 1;
            job.free_restarts += 1;
        }
    }

    /// The jobs that have stopped for a move, each with when, if the latest reading is from after that.
    pub(in crate::daemon) fn vacated(&self) -> Vec<(JobId, Millis)> {
        let stopped = |id: &JobId| match self.watches.get(id)?.link {
            Link::Vacated((since, ended)) if self.sensor.has_answered_since(since) => Some((*id, ended)),
            _ => None,
        };
        self.moves.underway.keys().filter_map(stopped).collect()
    }

    /// In a container the ledger takes a stranger's memory for that of the job which is booked there. But a stopped job has none.
    fn can_start_on(&self, id: JobId, place: &Grant) -> bool {
        let is_free = |booking: &Booking| {
            let memory = self
                .sensor
                .inventory
                .as_ref()
                .and_then(|inventory| inventory.device(&booking.device)?.usable_memory());
            memory.filter(|memory| !memory.unified).is_none_or(|memory| match booking.whole {
                true => memory.used() <= self.config.current.gpus.idle_memory,
                false => memory.free >= booking.bytes,
            })
        };
        self.scheduler.has_room(id, place) && place.bookings.iter().all(is_free)
    }

    /// Starts a stopped job on its target, or else where it was, or else queues it.
    pub(super) fn land(&mut self, id: JobId, stopped: Millis, folder: Option<&Folder>) {
        let Some(flight) = self.flight(id).cloned() else { return };
        let onward = flight
            .target
            .clone()
            .filter(|target| flight.stage == Stage::Leaving && self.can_start_on(id, target));
        let back = Some(flight.source.clone()).filter(|source| self.can_start_on(id, source));
        let problem =
            flight.view.problem.clone().unwrap_or_else(|| "its target was taken meanwhile".to_owned());
        self.count_restart(id, stopped);
        let Some(place) = onward.clone().or(back) else {
            self.record_flight(id, Err(format!("{problem}, and its old place is gone too, so it is queued")));
            self.retire_attempt(id);
            return self.requeue(id);
        };
        let Some(job) = self.jobs.get(&id) else { return };
        let left =
            job.needs.as_ref().and_then(|needs| needs.duration).map(|duration| duration - job.time_spent);
        let place = Grant { until: left.map(|left| crate::now() + left), ..place };
        let old = self.watches.remove(&id);
        self.scheduler.regrant(id, place.clone());
        let held = if onward.is_some() { flight.source.with(&place) } else { place.clone() };
        match self.jobs.get_mut(&id).and_then(|job| job.flight.as_mut()).filter(|_| onward.is_some()) {
            Some(flight) => {
                (flight.stage, flight.target) = (Stage::Arriving, Some(place.clone()));
                self.moves.underway.insert(id, Progress::new(false));
            }
            None => {
                _ = self.record_flight(id, Err(format!("{problem}, so it was started again where it was")))
            }
        }
        self.prepare_attempt(id, &place, held, flight.view.reason, folder);
        // Only now that the new claim stands.
        old.into_iter().for_each(|watch| self.retire_watch(watch));
    }

    /// A job that was seen on its old GPUs has arrived when it is seen on a new one, and any other when it has started.
    pub(super) fn check_arrival(&mut self, id: JobId) {
        let Some(flight) = self.flight(id).filter(|flight| flight.stage == Stage::Arriving).cloned() else {
            return;
        };
        let (Some(target), Some(watch)) = (flight.target, self.watches.get_mut(&id)) else { return };
        if !matches!(watch.link, Link::Pipe(_) | Link::Orphaned(_)) || !watch.locate().is_complete {
            return;
        }
        let on_target = self
            .scheduler
            .accounts()
            .filter(|account| target.has(&account.key))
            .flat_map(|account| &account.holders);
        let is_seen = on_target
            .into_iter()
            .any(|holder| holder.owner == Owner::Job(id) && holder.used > Some(Bytes::ZERO));
        if is_seen || flight.bytes == Bytes::ZERO {
            self.touch_down(id, target, Ok(()));
        } else if self
            .moves
            .underway
            .get(&id)
            .is_some_and(|progress| progress.since.elapsed() > ARRIVAL_WITHIN)
        {
            let problem =
                format!("it has run there for {} without using the GPU", Millis::from(ARRIVAL_WITHIN));
            self.touch_down(id, target, Err(problem));
        }
    }
}
