//! Jobs that have given up their GPUs. Each waits in the queue at its old rank, parked until it is to resume.

use gpuyard_core::job::{JobId, JobState, MoveOutcome, MoveRecord};
use gpuyard_core::live::Image;
use gpuyard_core::moves::Purpose;
use gpuyard_core::scheduler::Grant;

use crate::daemon::Daemon;
use crate::flight::{Flight, Suspension};

impl Daemon {
    pub(super) fn suspend_as(&mut self, id: JobId, suspension: Suspension) {
        self.scheduler.requeue(id);
        if let Some(job) = self.jobs.get_mut(&id) {
            (job.state, job.suspension, job.devices) =
                (JobState::Suspended, Some(Box::new(suspension)), Vec::new());
        }
        self.journal.changed(id);
        self.queue_suspended(id);
    }

    /// Tells the scheduler whether a suspended job wants GPUs, and which.
    pub(super) fn queue_suspended(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id).filter(|job| job.state == JobState::Suspended) else { return };
        let is_parked = job.is_asleep() || self.moves.naps.contains_key(&id);
        if let Some(needs) = self.needs_to_resume(job) {
            self.scheduler.admit(id, needs);
        }
        self.scheduler.set_parked(id, is_parked);
    }

    /// For a job that has no process, so that starting it is all there is to it.
    pub(in crate::daemon) fn note_resumption(&mut self, id: JobId, grant: &Grant) {
        if self.jobs.get(&id).is_some_and(|job| job.suspension.is_some()) {
            let view = self.resumption_view(id, grant);
            self.jobs.entry(id).and_modify(|job| {
                job.note_move(
                    crate::sys::os::random(),
                    MoveRecord { outcome: Some(MoveOutcome::Succeeded), ..view },
                )
            });
        }
    }

    pub(super) fn resumption_view(&self, id: JobId, target: &Grant) -> MoveRecord {
        self.move_view(
            id,
            &Grant::default(),
            Some(target),
            Purpose::Resumption,
            "there is room for it".to_owned(),
        )
    }

    pub(in crate::daemon) fn end_suspension(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id)
            && job.suspension.take().is_some_and(|suspension| suspension.image.is_some())
        {
            self.moves.naps.remove(&id);
            job.needs.clone().into_iter().for_each(|needs| self.scheduler.admit(id, needs));
            self.scheduler.set_parked(id, false);
        }
    }

    /// Its `run` is back, which wakes it unless it is held or suspended.
    pub(in crate::daemon) fn unpark(&mut self, id: JobId) {
        self.scheduler.set_parked(id, self.jobs.get(&id).is_some_and(|job| job.is_held));
        self.queue_suspended(id);
    }
}

impl Flight {
    /// One that was preempted comes back by itself, and so does one whose move was cut short.
    pub(super) fn suspension(&self, image: Option<Image>, trouble: Option<String>) -> Suspension {
        let wakes = self.target.is_some() || self.view.purpose != Purpose::Request;
        Suspension { reason: trouble.unwrap_or_else(|| self.view.reason.clone()), wakes, image }
    }
}
