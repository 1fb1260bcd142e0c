//! The one gate: whether a job could ever start here. Submissions, reruns and larger bookings all pass it.

use gpuyard_core::identity::Identity;
use gpuyard_core::job::{JobId, JobState, MoveMethod};
use gpuyard_core::request::{Needs, Request};
use gpuyard_core::units::{Bytes, Millis};

use super::Daemon;
use crate::OWN_FAILURE;
use crate::job::Job;

impl Daemon {
    /// `None` until the driver has said what the machine has.
    pub(super) fn admit(
        &self,
        owner: Option<&Identity>,
        request: &Request,
        means: MoveMethod,
        grace: Millis,
    ) -> Result<Option<Needs>, String> {
        let needs = request
            .admit(&self.host, self.sensor.for_admission(), grace)
            .map_err(|refusal| refusal.to_string())?;
        if let Some(needs) = &needs {
            self.check_needs(owner, needs)?;
        }
        self.check_means(means, request, needs.as_ref())?;
        Ok(needs)
    }

    fn check_needs(&self, owner: Option<&Identity>, needs: &Needs) -> Result<(), String> {
        if let Some(inventory) = self.sensor.for_admission()
            && !self.config.current.gpus.exclude.is_empty()
        {
            needs
                .check_pool(&self.host, inventory, &self.withheld())
                .map_err(|refusal| refusal.to_string())?;
        }
        let quotas = owner.map(|owner| self.users.quotas(owner)).unwrap_or_default();
        match self.scheduler.unmeetable_quota(&quotas, needs) {
            Some(quota) => Err(format!("the job could never start, since {quota}")),
            None => Ok(()),
        }
    }

    pub(super) fn check_means(
        &self,
        means: MoveMethod,
        request: &Request,
        needs: Option<&Needs>,
    ) -> Result<(), String> {
        if means == MoveMethod::Live && needs.is_none_or(|needs| needs.gpus > 0) {
            if request.gpus > Some(1) {
                return Err("--move live is for jobs with one GPU, since the driver hangs on NCCL; use --move restart".to_owned());
            }
            self.proof()?;
        }
        Ok(())
    }

    /// A job's needs with another `--mem`, if it could ever start with that.
    pub(super) fn readmit_with(&self, job: &Job, mem: Bytes) -> Result<Needs, String> {
        let needs = Needs { mem: Some(mem), ..job.needs.clone().ok_or(crate::helpers::driver::SLOW)? };
        let inventory = self.sensor.inventory.as_ref().ok_or(crate::helpers::driver::SLOW)?;
        needs.check_pool(&self.host, inventory, &self.withheld()).map_err(|refusal| refusal.to_string())?;
        self.check_needs(job.owner.as_ref(), &needs)?;
        Ok(needs)
    }

    /// Gives a job needs that [`Daemon::readmit_with`] has returned.
    pub(super) fn rebook(&mut self, id: JobId, needs: Needs) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.request.mem = needs.mem;
            job.needs = Some(needs.clone());
            self.scheduler.admit(id, needs);
        }
    }

    /// Judges the jobs that were accepted while the driver was silent.
    pub(super) fn admit_waiting(&mut self) {
        if self.sensor.for_admission().is_none() {
            return;
        }
        while let Some(id) = self.unadmitted.pop_first() {
            let verdict = self
                .jobs
                .get(&id)
                .map(|job| self.admit(job.owner.as_ref(), &job.request, job.options.means, job.grace));
            let Some((job, verdict)) = self.jobs.get_mut(&id).zip(verdict) else { continue };
            match verdict {
                Ok(needs) => {
                    job.needs = needs.clone();
                    job.cpu_notice().map(|notice| job.warn(notice.to_owned()));
                    needs.into_iter().for_each(|needs| self.scheduler.admit(id, needs));
                    self.journal.changed(id);
                }
                Err(refusal) => {
                    job.exit_code = Some(OWN_FAILURE.into());
                    self.finish(id, JobState::Failed, Some(refusal));
                }
            }
        }
    }
}
