//! The jobs in memory. Whatever changes one marks it as unsaved, so no change can be left out of the next commit.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::state::IllegalTransition;
use super::{Job, JobId, JobState, Transition};
use crate::metrics::usage::Totals;
use crate::units::Bytes;

const MOST_WARNINGS: usize = 32;
/// The rest are kept for what a job of many retries must still be told, such as a loss of output.
const MOST_REPEATED_WARNINGS: usize = 16;
const LONGEST_SHIM_WARNING: usize = 500;

/// Those that have not ended, and those whose last change is not on disk yet.
#[derive(Debug, Default)]
pub struct Jobs {
    jobs: BTreeMap<JobId, Rc<Job>>,
    unsaved: BTreeMap<JobId, Unsaved>,
    /// Counts the changes that can affect when a job starts.
    revision: u64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Unsaved {
    /// How the disk has it. `None` for a job that is new.
    pub stored_as: Option<JobState>,
    /// It has come to its end since the last commit.
    pub has_ended: bool,
}

impl Jobs {
    pub fn get(&self, id: JobId) -> Option<&Rc<Job>> {
        self.jobs.get(&id)
    }

    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.jobs.values().map(|job| &**job)
    }

    /// Those that have not ended.
    pub fn live(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.all().filter(|job| !job.has_ended())
    }

    pub fn live_after(&self, after: JobId) -> impl Iterator<Item = &Job> {
        let later = self.jobs.range(after..).map(|(_, job)| &**job);
        later.filter(move |job| job.id > after && !job.has_ended())
    }

    pub fn in_state(&self, state: JobState) -> impl Iterator<Item = &Job> {
        self.all().filter(move |job| job.label() == state)
    }

    /// The job whose current attempt has this token.
    pub fn with_attempt(&self, token: &str) -> Option<&Rc<Job>> {
        let job = self.get(super::job_of_token(token)?)?;
        job.attempt().filter(|attempt| attempt.token == token).map(|_| job)
    }

    pub fn unsaved_ids(&self) -> impl Iterator<Item = JobId> {
        self.unsaved.keys().copied()
    }

    pub(crate) fn is_unsaved(&self, id: JobId) -> bool {
        self.unsaved.contains_key(&id)
    }

    pub(crate) fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    /// Takes in a job as the disk has it.
    pub(crate) fn load(&mut self, job: Rc<Job>) {
        self.revision += 1;
        self.jobs.entry(job.id).or_insert(job);
    }

    /// Adds a job that is new, or with `stored_as` one that is being rerun.
    pub(crate) fn insert(&mut self, job: Job, stored_as: Option<JobState>) {
        self.revision += 1;
        self.unsaved.entry(job.id).or_insert(Unsaved { stored_as, has_ended: false }).has_ended = false;
        self.jobs.insert(job.id, Rc::new(job));
    }

    /// For a new job that the disk has refused.
    pub(crate) fn remove(&mut self, id: JobId) {
        self.revision += 1;
        self.jobs.remove(&id);
        self.unsaved.remove(&id);
    }

    /// Gives everything of a job but its state, which only [`Jobs::transition`] changes.
    pub(crate) fn edit(&mut self, id: JobId) -> Option<&mut Job> {
        self.revision += 1;
        self.edit_without_revision(id)
    }

    /// The same, for a change that no forecast depends on.
    pub(crate) fn edit_without_revision(&mut self, id: JobId) -> Option<&mut Job> {
        let job = self.jobs.get_mut(&id)?;
        self.unsaved.entry(id).or_insert(Unsaved { stored_as: Some(job.label()), has_ended: false });
        Some(Rc::make_mut(job))
    }

    pub(crate) fn transition(&mut self, id: JobId, transition: Transition) -> Result<(), IllegalTransition> {
        let Some(job) = self.edit(id) else { return Ok(()) };
        job.transition(transition)?;
        if job.has_ended() {
            self.unsaved.entry(id).and_modify(|unsaved| unsaved.has_ended = true);
        }
        Ok(())
    }

    /// These change with every sample, so they are saved only with the job's next other change.
    pub(crate) fn set_totals(&mut self, id: JobId, totals: &Totals) {
        if let Some(job) = self.jobs.get_mut(&id) {
            let own = &mut Rc::make_mut(job).totals;
            let peak = own.gpu_memory_peak_bytes.max(totals.gpu_memory_peak_bytes);
            **own = Totals { gpu_memory_peak_bytes: peak, ..totals.clone() };
        }
    }

    /// The same for a peak that the guard has seen between samples.
    pub(crate) fn raise_peak(&mut self, id: JobId, peak: Bytes) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.totals.gpu_memory_peak_bytes < Some(peak))
        {
            Rc::make_mut(job).totals.gpu_memory_peak_bytes = Some(peak);
        }
    }

    /// Returns whether the warning is new.
    pub(crate) fn warn(&mut self, id: JobId, warning: String) -> bool {
        self.warn_up_to(MOST_WARNINGS, id, warning)
    }

    /// For a kind of warning of which there can be any number.
    pub(crate) fn warn_if_few(&mut self, id: JobId, warning: String) -> bool {
        self.warn_up_to(MOST_REPEATED_WARNINGS, id, warning)
    }

    /// The shim runs as the job's user, who can make it say anything.
    pub(crate) fn warn_for_shim(&mut self, id: JobId, warning: &str) {
        self.warn(id, warning.chars().take(LONGEST_SHIM_WARNING).collect());
    }

    fn warn_up_to(&mut self, most: usize, id: JobId, warning: String) -> bool {
        let is_new =
            self.get(id).is_some_and(|job| job.warnings.len() < most && !job.warnings.contains(&warning));
        if is_new && let Some(job) = self.edit_without_revision(id) {
            job.warnings.push(warning);
        }
        is_new
    }

    /// In order of id.
    pub(crate) fn unsaved(&self) -> Vec<Rc<Job>> {
        self.unsaved.keys().filter_map(|id| self.jobs.get(id).cloned()).collect()
    }

    pub(crate) fn mark_saved(&mut self) -> BTreeMap<JobId, Unsaved> {
        std::mem::take(&mut self.unsaved)
    }

    /// Lets go of a job if it has ended and the disk has all of it.
    pub(crate) fn unload(&mut self, id: JobId) -> Option<Rc<Job>> {
        if self.get(id)?.has_ended() && !self.unsaved.contains_key(&id) {
            self.jobs.remove(&id)
        } else {
            None
        }
    }
}
