//! How far a running job's booking may grow.

use super::device::{DeviceState, Presence, is_running};
use super::queue::Rank;
use super::{Quota, Scheduler};
use crate::inventory::DeviceKey;
use crate::job::JobId;
use crate::request::{Needs, Portion};
use crate::units::{Bytes, Millis};

/// The most that a job could have booked on one GPU, by each thing that limits it.
#[derive(Debug, Clone, PartialEq)]
pub struct Ceilings {
    /// What the other jobs and outside use leave.
    pub free: Bytes,
    /// What leaves a waiting job the room that is kept for it.
    pub kept: Option<(Bytes, JobId)>,
    pub quota: Option<(Bytes, Quota)>,
}

impl Ceilings {
    pub fn lowest(&self) -> Bytes {
        let others =
            self.kept.map(|(bytes, _)| bytes).into_iter().chain(self.quota.as_ref().map(|(bytes, _)| *bytes));
        others.fold(self.free, Bytes::min)
    }
}

impl Scheduler {
    /// Whether a job with these needs would leave the rest of that GPU to others.
    pub fn could_share(&self, device: &DeviceKey, needs: &Needs) -> bool {
        let gpu = self.gpus().find(|gpu| gpu.account.key == *device);
        gpu.is_some_and(|gpu| {
            !gpu.others.one_process && matches!(gpu.portion(needs), Some(Portion::Share(_)))
        })
    }

    /// `None` unless the job runs on that GPU. Room is kept only as of the last pass.
    pub fn ceilings(&self, job: JobId, device: &DeviceKey) -> Option<Ceilings> {
        let grant = self.grant_of(job)?;
        let booking = grant.bookings.iter().find(|booking| booking.device == *device)?;
        let gpu = self.pools().get(grant.node)?.gpus.iter().find(|gpu| gpu.account.key == *device)?;
        let free = gpu.room(|rank: Rank, presence| rank.job != job && is_running(rank, presence));
        let kept = gpu.occupants.iter().filter_map(|waiter| {
            let Presence::Kept { from } = waiter.presence else { return None };
            let left = room_beside(gpu, job, waiter.rank, from);
            // A job that has to wait for this one's end anyway loses nothing.
            let is_gone_by_then = from.zip(grant.until).is_some_and(|(from, until)| until <= from);
            (left >= booking.bytes && !is_gone_by_then).then_some((left, waiter.rank.job))
        });
        Some(Ceilings { free, kept: kept.min(), quota: self.largest_share_now(job) })
    }
}

/// What would be left for `job` once the waiting job had started.
fn room_beside(gpu: &DeviceState, job: JobId, waiter: Rank, from: Option<Millis>) -> Bytes {
    gpu.room(|rank: Rank, presence| match (presence, from) {
        _ if rank.job == job => false,
        (Presence::Kept { .. }, _) => rank <= waiter,
        (Presence::Running { until }, Some(from)) => until.is_none_or(|until| until > from),
        (Presence::Running { .. }, None) => rank < waiter,
    })
}
