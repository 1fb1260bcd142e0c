//! Keeping jobs in step with the machine when GPUs are repartitioned or renumbered.

use gpuyard_core::inventory::Inventory;
use gpuyard_core::job::JobState;
use gpuyard_core::request::{Needs, Request};

use super::{Daemon, log};
use crate::job::Job;

/// `None` if the job's needs are up to date.
pub fn repartitioned_needs(job: &Job, inventory: Option<&Inventory>) -> Option<Needs> {
    job.request.follow_partitions(job.needs.as_ref()?, inventory?)
}

impl Daemon {
    /// After each reading.
    pub(super) fn follow_layout(&mut self) {
        if !self.sensor.take_new_layout() {
            return;
        }
        let Some(inventory) = &self.sensor.inventory else { return };
        if let Some(news) = inventory.renumbering() {
            log(news);
        }
        for job in self.jobs.values_mut().filter(|job| !job.state.is_final()) {
            if let Some(needs) = repartitioned_needs(job, Some(inventory)) {
                job.needs = Some(needs.clone());
                // A suspended process can go back only to a GPU like the one that it left.
                if job.state != JobState::Suspended || job.image().is_none() {
                    self.scheduler.admit(job.id, needs);
                }
                self.journal.changed(job.id);
            }
            for placed in job.devices.iter_mut().filter(|placed| placed.uuid.is_some()) {
                let now = inventory.devices.iter().find(|device| device.uuid == placed.uuid);
                if let Some(label) = now.map(|device| device.label()).filter(|label| *label != placed.label) {
                    placed.label = label;
                    self.journal.changed(job.id);
                }
            }
        }
    }

    pub(super) fn renumbering(&self) -> Option<String> {
        self.sensor.inventory.as_ref()?.renumbering()
    }

    /// For a submitter whose numbers may not mean the GPUs that they think.
    pub(super) fn renumbering_notice(&self, request: &Request) -> Option<String> {
        let inventory = self.sensor.inventory.as_ref()?;
        inventory.renumbering().filter(|_| request.gpus != Some(0) && request.uses_numbers(inventory))
    }
}
