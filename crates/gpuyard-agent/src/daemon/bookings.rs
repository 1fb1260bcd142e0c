//! Making bookings hold: stopping a job that takes what a neighbour has booked, and telling the neighbour who did it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::ledger::{Holder, Owner};
use gpuyard_core::moves::Purpose;
use gpuyard_core::shortfall::{Shortfall, Shortfalls};
use gpuyard_core::text::list;
use gpuyard_core::units::Millis;

use super::{Daemon, log};
use crate::flight::Flight;
use crate::formats::config::Overuse;
use crate::job::Job;

/// The neighbour may allocate at any moment, so an offender has this long to save, whatever its `--grace`.
pub const OFFENDERS_GRACE: Millis = Millis::seconds(2);
/// A trainer that has run out of memory can take this long to exit.
const HARM_LASTS: Duration = Duration::from_secs(30);
/// How long a failure waits for a reading that shows whether somebody had the job's memory.
const READING_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Enforcement {
    detector: Shortfalls,
    /// As of the last reading.
    shortfalls: Vec<Shortfall>,
}

/// An attempt's part in shortfalls.
#[derive(Default)]
pub struct Involvement {
    /// It is being stopped as an offender.
    pub must_hurry: bool,
    /// When somebody last had memory that it had booked, and a sentence that says who.
    harm: Option<(Instant, String)>,
    /// When it failed, until a later reading has been examined.
    failed_at: Option<Instant>,
}

impl Involvement {
    pub fn grace(&self, job: &Job) -> Millis {
        if self.must_hurry { job.grace.min(OFFENDERS_GRACE) } else { job.grace }
    }

    pub fn note_failure(&mut self) {
        self.failed_at = Some(Instant::now());
    }

    pub fn awaits_reading(&self) -> bool {
        self.failed_at.is_some_and(|then| then.elapsed() < READING_PATIENCE)
    }
}

impl Daemon {
    fn overuse(&self) -> Overuse {
        self.config.current.bookings.overuse.unwrap_or(if self.home.is_service {
            Overuse::Move
        } else {
            Overuse::Warn
        })
    }

    pub(super) fn runs_on(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.state == JobState::Running && job.cancelling.is_none())
    }

    /// Whenever the accounts have been settled.
    pub(super) fn find_shortfalls(&mut self) {
        let idle_memory = self.config.current.gpus.idle_memory;
        let shortfalls = self.placement.enforcement.detector.find(self.scheduler.accounts(), idle_memory);
        for shortfall in &shortfalls {
            self.tell_neighbours(shortfall);
        }
        self.placement.enforcement.shortfalls = shortfalls;
        for watch in self.watches.values_mut() {
            watch.involvement.failed_at.take_if(|then| self.sensor.has_answered_since(*then));
        }
    }

    fn tell_neighbours(&mut self, shortfall: &Shortfall) {
        let gpu = shortfall.gpu;
        let culprits = shortfall.offenders.iter().chain(&shortfall.outsiders);
        let culprits = list(culprits.map(|holder| self.name_culprit(holder)), 3);
        let outsiders = list(shortfall.outsiders.iter().map(|holder| self.name_culprit(holder)), 3);
        for id in shortfall.neighbours.iter().filter_map(Holder::job) {
            let (Some(job), Some(watch)) = (self.jobs.get_mut(&id), self.watches.get_mut(&id)) else {
                continue;
            };
            watch.involvement.harm =
                Some((Instant::now(), format!("{culprits} took memory that it had booked on GPU {gpu}")));
            let warning = format!("{outsiders}, outside this queue, took booked memory of GPU {gpu}");
            if !shortfall.outsiders.is_empty() && job.warn_if_few(warning.clone()) {
                self.journal.changed(id);
                self.report_act(id, "warn", &warning);
            }
        }
    }

    /// Without its size, so that one that grows is not a new warning each second.
    fn name_culprit(&self, holder: &Holder) -> String {
        match holder.owner {
            Owner::Job(id) if let Some(uid) = self.jobs.get(&id).and_then(Job::uid) => {
                format!("{}'s job {id}", self.users.name(uid))
            }
            _ => Holder { booked: None, used: None, ..holder.clone() }.to_string(),
        }
    }

    /// Who took the memory of an attempt that has failed, unless it had had all that it booked.
    pub(super) fn harm_to(&self, id: JobId) -> Option<String> {
        let (job, (when, harm)) = (self.jobs.get(&id)?, self.watches.get(&id)?.involvement.harm.as_ref()?);
        let booked = job.attempt.as_ref()?.grant.bookings.iter().map(|booking| booking.bytes).max();
        (when.elapsed() < HARM_LASTS && job.totals.gpu_memory_peak_bytes < booked).then(|| harm.clone())
    }

    fn punishable(&self) -> impl Iterator<Item = &Shortfall> {
        let shortfalls = self.placement.enforcement.shortfalls.iter();
        shortfalls.filter(|shortfall| self.overuse() != Overuse::Warn && !shortfall.offenders.is_empty())
    }

    /// The jobs on a GPU whose offender is being dealt with. They are not to be moved for its sake.
    pub(super) fn endangered(&self) -> BTreeSet<JobId> {
        let holders =
            self.punishable().flat_map(|shortfall| shortfall.neighbours.iter().chain(&shortfall.offenders));
        holders.filter_map(Holder::job).collect()
    }

    /// On a current reading. If any job can be moved, the claims must be locked.
    pub(super) fn uphold_bookings(&mut self) {
        for shortfall in self.punishable().cloned().collect::<Vec<_>>() {
            for offender in &shortfall.offenders {
                let Some(id) = offender.job() else { continue };
                if self.runs_on(id) {
                    self.remove_offender(id, &describe_offence(offender, &shortfall));
                }
                self.hurry(id);
            }
        }
        self.reclaim_idle_gpus();
    }

    fn remove_offender(&mut self, id: JobId, reason: &str) {
        // One that a move didn't help isn't moved again at once.
        let last_move = self.jobs.get(&id).and_then(|job| job.moves.last());
        let has_failed =
            last_move.is_some_and(|(_, last)| last.purpose == Purpose::Memory && last.problem.is_some());
        if self.overuse() == Overuse::Move
            && !has_failed
            && let Ok(action) = self.move_to_more_room(id, reason)
        {
            self.report_act(id, action, reason);
        } else {
            self.stop_for(id, &format!("{reason}; give it a larger --mem"));
        }
    }

    /// Cuts short the grace of an offender that is stopping, for whatever reason it was told to.
    fn hurry(&mut self, id: JobId) {
        let (Some(job), Some(watch)) = (self.jobs.get(&id), self.watches.get_mut(&id)) else { return };
        let is_stopping =
            job.cancelling.is_some() || job.flight.as_deref().is_some_and(Flight::ends_its_processes);
        if is_stopping && !watch.involvement.must_hurry {
            watch.involvement.must_hurry = true;
            self.brief_shim(id);
        }
    }

    /// The end of a sentence that says that a job was killed before it had saved.
    pub(super) fn describe_short_grace(&self, id: JobId) -> Option<String> {
        let (job, involvement) = (self.jobs.get(&id)?, &self.watches.get(&id)?.involvement);
        let (grace, sent) =
            (involvement.grace(job), job.options.signal.unwrap_or(gpuyard_core::signal::Signal::TERM));
        let why = if grace < job.grace { "it had a neighbour's memory" } else { "give it a longer --grace" };
        Some(format!("{grace} after {sent}, perhaps before it had saved; {why}"))
    }

    pub(super) fn stop_for(&mut self, id: JobId, reason: &str) {
        self.report_act(id, "cancel", reason);
        self.cancel(id, reason);
    }

    pub(super) fn report_act(&mut self, id: JobId, action: &str, reason: &str) {
        log(format_args!("{action} job {id}: {reason}"));
        self.audit(None, action, &format!("job {id}: {reason}"), None);
    }
}

fn describe_offence(offender: &Holder, shortfall: &Shortfall) -> String {
    let booking = match offender.booked {
        Some(booked) => format!("having booked {booked}"),
        None => "which it was not given".to_owned(),
    };
    format!(
        "it used {} of GPU {}, {booking}, and so endangered {}",
        offender.charge(),
        shortfall.gpu,
        list(&shortfall.neighbours, 3)
    )
}
