//! Moves that the daemon makes because a rule demands them, whatever they cost.

use gpuyard_core::job::JobId;
use gpuyard_core::rebalance::Purpose;
use gpuyard_core::units::Bytes;

use crate::daemon::Daemon;

impl Daemon {
    pub(in crate::daemon) fn suspend_for(
        &mut self,
        id: JobId,
        purpose: Purpose,
        reason: &str,
    ) -> Result<(), String> {
        let job = self.movable(id, &self.proof())?;
        self.begin_move(&job, None, purpose, reason.to_owned(), crate::os::random())
    }

    /// Moves a job that has outgrown its booking, and books a tenth more than it uses from then on.
    pub(in crate::daemon) fn move_to_more_room(&mut self, id: JobId, reason: &str) -> Result<(), String> {
        let proof = self.proof();
        let mut job = self.movable(id, &proof)?;
        let booked = self.jobs.get(&id).and_then(|job| job.needs.as_ref()?.mem);
        let larger = job.needs.mem.filter(|used| Some(*used) > booked).ok_or("it is within its booking")?;
        job.needs.mem = Some(larger + Bytes(larger.0 / 10));
        self.check_quotas(self.jobs.get(&id).and_then(|job| job.owner.as_ref()), Some(&job.needs))?;
        let target = self.target(&job, &[], proof.ok())?;
        self.begin_move(&job, Some(target), Purpose::Memory, reason.to_owned(), crate::os::random())?;
        if let Some(stored) = self.jobs.get_mut(&id) {
            stored.request.mem = job.needs.mem;
            stored.needs.iter_mut().for_each(|needs| needs.mem = job.needs.mem);
            stored.needs.clone().into_iter().for_each(|needs| self.scheduler.admit(id, needs));
        }
        Ok(())
    }
}
