//! Moves that the daemon makes because a rule demands them, whatever they cost.

use gpuyard_core::job::{JobId, MoveMethod};
use gpuyard_core::moves::Purpose;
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
        self.begin_move(&job, None, purpose, reason.to_owned(), crate::sys::os::random())
    }

    pub(in crate::daemon) fn can_suspend(&self, id: JobId) -> bool {
        self.movable(id, &self.proof())
            .is_ok_and(|job| job.means != MoveMethod::Live || self.check_ram(&job).is_ok())
    }

    /// Has a job that has outgrown its booking book a tenth more than it uses, elsewhere or once there is room.
    /// Returns the audit trail's word for which it is.
    pub(in crate::daemon) fn move_to_more_room(
        &mut self,
        id: JobId,
        reason: &str,
    ) -> Result<&'static str, String> {
        let proof = self.proof();
        let mut job = self.movable(id, &proof)?;
        let stored = self.jobs.get(&id).ok_or("it has ended")?;
        let booked = stored.needs.as_ref().and_then(|needs| needs.mem);
        let used = job.needs.mem.filter(|used| Some(*used) > booked).ok_or("it is within its booking")?;
        let needs = self
            .readmit_with(stored, used + Bytes(used.0 / 10))
            .or_else(|_| self.readmit_with(stored, used))?;
        job.needs.mem = needs.mem;
        let target = self.target(&job, &[], proof.ok()).ok();
        let action = if target.is_some() { "move" } else { "suspend" };
        self.begin_move(&job, target, Purpose::Memory, reason.to_owned(), crate::sys::os::random())?;
        self.rebook(id, needs);
        Ok(action)
    }
}
