//! What must hold between the disk, the machine and the engine. None of it goes by the engine's own books.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpuyard_core::engine::{Changes, Engine, Setting};
use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::job::{Job, JobId, JobState, MoveMethod, MoveOutcome};
use gpuyard_core::ledger::Booking;
use gpuyard_core::moves::Purpose;
use gpuyard_core::policy::limits::Caps;
use gpuyard_core::reservation::{Beneficiary, Reservations};
use gpuyard_core::scheduler::Grant;
use gpuyard_core::units::{Bytes, Millis};

use crate::dice::Dice;
use crate::machine::{CAPACITY, Machine};

#[derive(Default)]
pub struct Disk {
    pub jobs: BTreeMap<JobId, Rc<Job>>,
    /// Those of them that have not ended.
    pub live: BTreeMap<JobId, Rc<Job>>,
    /// Every run after the first must be a counted retry or restart, until the job has ended.
    restarts_at_last_start: BTreeMap<JobId, u32>,
    /// In the order in which they were saved.
    pub settings: Vec<Setting>,
}

impl Disk {
    pub fn commit(&mut self, changes: &Changes, machine: &Machine, dice: &mut Dice) {
        for job in &changes.jobs {
            let before = self.jobs.insert(job.id, job.clone());
            if job.has_ended() {
                self.live.remove(&job.id);
                self.restarts_at_last_start.remove(&job.id);
            } else {
                self.live.insert(job.id, job.clone());
            }
            note_changes(before.as_deref(), job, dice);
            check_result(before.as_deref(), job, machine);
        }
        self.check_bookings();
    }

    pub fn with_attempt(&self, token: &str) -> Option<&Rc<Job>> {
        self.live.values().find(|job| job.attempt().is_some_and(|attempt| attempt.token == token))
    }

    /// No GPU is promised twice.
    fn check_bookings(&self) {
        let mut by_gpu: BTreeMap<&DeviceKey, Vec<&Booking>> = BTreeMap::new();
        for booking in
            self.live.values().filter_map(|job| job.attempt()).flat_map(|attempt| &attempt.grant.bookings)
        {
            by_gpu.entry(&booking.device).or_default().push(booking);
        }
        for (gpu, bookings) in by_gpu {
            let booked: Bytes = bookings.iter().map(|booking| booking.bytes).sum();
            assert!(booked <= CAPACITY, "{gpu:?} is overcommitted: {bookings:?}");
        }
    }

    /// Whatever runs is on disk, with a booking where it runs. So no job runs twice at once, and none is forgotten.
    pub fn check_processes(&self, machine: &Machine) {
        for process in machine.processes.values().filter(|process| process.has_begun()) {
            let Some((id, token)) = &process.attempt else { continue };
            let attempt =
                self.live.get(id).and_then(|job| job.attempt()).filter(|attempt| attempt.token == *token);
            let Some(attempt) = attempt else { panic!("attempt {token} runs, and the disk doesn't have it") };
            let is_booked = process.is_frozen || process.gpus.iter().all(|gpu| attempt.grant.has(gpu));
            assert!(is_booked, "attempt {token} is on a GPU that it has not booked");
        }
    }

    /// For a command that has just begun.
    pub fn check_start(&mut self, id: JobId, machine: &Machine) {
        let restarts = self.jobs[&id].restarts;
        assert!(
            self.restarts_at_last_start.insert(id, restarts) < Some(restarts),
            "job {id} is run again, and that is not counted"
        );
        assert!(!machine.work[&id].has_recorded_success, "job {id} had succeeded, and is run again");
        for other in self.jobs[&id].awaited() {
            // One that has been rerun since may be live again, but only if it had not succeeded.
            assert_eq!(
                self.jobs[other].label(),
                JobState::Succeeded,
                "job {id} was to run after job {other}"
            );
        }
    }

    pub fn reservations(&self) -> Reservations {
        let saved = self.settings.iter().rev().find_map(|setting| match setting {
            Setting::Reservations(all) => Some(all.clone()),
            _ => None,
        });
        saved.unwrap_or_default()
    }

    /// No GPU is reserved twice.
    pub fn check_reservations(&self, now: Millis) {
        let all = self.reservations().all;
        let all: Vec<_> = all.iter().filter(|reservation| reservation.until > now).collect();
        for (position, one) in all.iter().enumerate() {
            for other in &all[..position] {
                assert!(
                    one.until <= other.from || other.until <= one.from || one.gpus.is_disjoint(&other.gpus),
                    "{one:?} clashes with {other:?}"
                );
            }
        }
    }

    /// A job is started on a GPU that is reserved for another only if it will have ended, or can have saved, by then.
    pub fn check_place(&self, job: &Job, grant: &Grant, now: Millis, dice: &mut Dice) {
        for reservation in self.reservations().all {
            if reservation.until <= now || !grant.devices().any(|gpu| reservation.gpus.contains(gpu)) {
                continue;
            }
            if matches!(reservation.beneficiary, Beneficiary::User { uid, .. } if uid == job.uid().unwrap_or(0))
            {
                dice.note("started on its reservation");
                continue;
            }
            let ends_first =
                job.request.time.is_some_and(|limit| now + (limit - job.time_spent) <= reservation.from);
            let can_give_way = job.options.means != MoveMethod::Never && now + job.grace < reservation.from;
            assert!(ends_first || can_give_way, "job {} is started in the way of {reservation:?}", job.id);
            dice.note("started before a reservation");
        }
    }

    /// For a job that has just left the queue, and is on disk as running.
    pub fn check_quota(&self, job: &Job, caps: &Caps) {
        let placed = self.live.values().filter(|other| other.uid() == job.uid() && other.state().is_placed());
        let running = placed.clone().count();
        assert!(
            caps.running.is_none_or(|most| running <= most),
            "job {} makes {running} of its owner's run",
            job.id
        );
        let milli_gpus = |job: &Rc<Job>| {
            let needs = job.needs.as_ref().unwrap();
            u64::from(needs.gpus) * needs.mem.map_or(1000, |mem| (mem.0 * 1000 / CAPACITY.0).min(1000))
        };
        let held: u64 = placed.map(milli_gpus).sum();
        let takes_gpus = job.needs.as_ref().is_some_and(|needs| needs.gpus > 0);
        assert!(
            !takes_gpus || caps.milli_gpus.is_none_or(|most| held <= most),
            "job {} takes its owner to {held} milli-GPUs",
            job.id
        );
    }

    /// When the engine has nothing unsaved, a new daemon would find what it has.
    pub fn check_is_up_to_date(&self, engine: &Engine) {
        assert!(
            self.live.keys().copied().eq(engine.jobs().all().map(|job| job.id)),
            "the disk has other live jobs"
        );
        for (stored, job) in self.live.values().zip(engine.jobs().all()) {
            assert!(
                std::ptr::eq(&**stored, job) || essentials(stored) == essentials(job),
                "job {} has changed unsaved",
                job.id
            );
        }
    }
}

fn essentials(job: &Job) -> impl PartialEq {
    (
        (job.label(), job.is_held(), job.awaits_resume(), job.cancelling(), job.image()),
        job.attempt().map(|attempt| (&attempt.token, &attempt.grant.bookings, &attempt.cgroup)),
        job.active_move().map(|active_move| (active_move.ticket, active_move.stage)),
        (
            &job.needs,
            job.options.priority,
            job.options.max_running,
            job.restarts,
            job.moves.len(),
            &job.warnings,
        ),
    )
}

/// `succeeded` is true, and so is its absence.
fn check_result(before: Option<&Job>, job: &Job, machine: &Machine) {
    let id = job.id;
    if before.is_some_and(|before| before.label() == JobState::Succeeded) {
        assert_eq!(job.label(), JobState::Succeeded, "job {id} had succeeded");
    }
    let Some(work) = machine.work.get(&id).filter(|_| job.has_ended() && job.adopted().is_none()) else {
        return;
    };
    if job.label() == JobState::Succeeded {
        assert!(work.is_done, "job {id} counts as succeeded, and never finished its work");
    } else {
        assert!(!work.has_recorded_success, "job {id} finished its work, and counts as {}", job.label());
    }
    assert!(job.restarts - job.free_restarts <= job.options.retries, "job {id} was retried too often");
}

fn note_changes(before: Option<&Job>, job: &Job, dice: &mut Dice) {
    if before.is_none_or(|before| before.label() != job.label()) {
        match job.label() {
            JobState::Succeeded => dice.note("succeeded"),
            JobState::Failed => dice.note("failed"),
            JobState::Cancelled => dice.note("cancelled"),
            JobState::Lost => dice.note("lost"),
            JobState::Running if job.adopted().is_some() => dice.note("adopted"),
            _ => {}
        }
    }
    let known = before.and_then(|before| before.moves.last()).map(|(ticket, _)| *ticket);
    let Some((_, record)) = job.moves.last().filter(|(ticket, _)| Some(*ticket) != known) else { return };
    if !matches!(record.purpose, Purpose::Request | Purpose::Resumption) {
        dice.note("moved unasked");
    }
    if record.reason.starts_with("reservation ") {
        dice.note("gave way to a reservation");
    }
    dice.note(match record.means {
        _ if record.outcome == Some(MoveOutcome::Failed) => "move failed",
        _ if record.from.is_empty() => "resumed",
        _ if record.to.is_empty() => "suspended",
        MoveMethod::Live => "moved live",
        _ => "moved by restart",
    });
}
