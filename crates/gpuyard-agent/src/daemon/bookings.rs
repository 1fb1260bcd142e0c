//! Making bookings hold: against a job that takes what a neighbour has booked, and one that holds GPUs for nothing.

use std::collections::BTreeSet;

use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::ledger::{Account, Holder, Owner};
use gpuyard_core::rebalance::Purpose;
use gpuyard_core::text::list;
use gpuyard_core::units::{Bytes, Millis};

use super::{Daemon, log};
use crate::config::Overuse;

/// The neighbour may be about to allocate, so under the service no `--grace` counts for longer.
const LONGEST_GRACE: Millis = Millis::seconds(10);

fn excess(holder: &Holder) -> Bytes {
    holder.used.filter(|_| !holder.whole).unwrap_or_default() - holder.booked.unwrap_or_default()
}

/// The job of ours that is furthest over its booking, if the others could no longer have theirs.
fn offender(account: &Account) -> Option<(JobId, String)> {
    let ours = account.holders.iter().filter(|holder| matches!(holder.owner, Owner::Job(_)));
    let worst = ours.filter(|holder| excess(holder) > Bytes::ZERO).max_by_key(|holder| excess(holder))?;
    let Owner::Job(id) = worst.owner else { return None };
    let booked = account.holders.iter().filter(|holder| holder.booked.is_some());
    let neighbours: Vec<_> = booked.clone().filter(|holder| holder.owner != worst.owner).collect();
    let is_short = account.outside + booked.map(Holder::charge).sum() > account.device.memory?.capacity();
    let booking =
        worst.booked.map_or("which it was not given".to_owned(), |booked| format!("having booked {booked}"));
    let reason = format!(
        "it used {} of GPU {}, {booking}, and so endangered {}",
        worst.used?,
        account.device.label(),
        list(&neighbours, 3)
    );
    (is_short && !neighbours.is_empty()).then_some((id, reason))
}

impl Daemon {
    fn overuse(&self) -> Overuse {
        self.config.current.bookings.overuse.unwrap_or(if self.home.is_service {
            Overuse::Move
        } else {
            Overuse::Warn
        })
    }

    fn runs_on(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.state == JobState::Running && job.cancelling.is_none())
    }

    /// The jobs beside an offender that is being dealt with. They are not to be moved for its sake.
    pub(super) fn endangered(&self) -> BTreeSet<JobId> {
        let troubled = self
            .scheduler
            .accounts()
            .filter(|account| self.overuse() != Overuse::Warn && offender(account).is_some());
        let holders = troubled.flat_map(|account| &account.holders);
        holders.filter_map(|holder| if let Owner::Job(id) = holder.owner { Some(id) } else { None }).collect()
    }

    /// On a current reading. If any job can be moved, the claims must be locked.
    pub(super) fn uphold_bookings(&mut self) {
        let (overuse, accounts) =
            (self.overuse(), self.scheduler.accounts().filter(|account| !account.device.stale));
        for (id, reason) in
            accounts.filter(|_| overuse != Overuse::Warn).filter_map(offender).collect::<Vec<_>>()
        {
            if !self.runs_on(id) {
                continue;
            }
            // One that a move didn't help isn't moved again at once.
            let has_failed = self
                .jobs
                .get(&id)
                .and_then(|job| job.moves.last())
                .is_some_and(|(_, last)| last.purpose == Purpose::Memory && last.problem.is_some());
            if overuse == Overuse::Move && !has_failed && self.move_to_more_room(id, &reason).is_ok() {
                self.report_act(id, "move", &reason);
            } else {
                self.watches.entry(id).and_modify(|watch| watch.ward.stop_within(LONGEST_GRACE));
                self.stop_for(id, &format!("{reason}; give it a larger --mem"));
            }
        }

        let Some(most) = self.config.current.bookings.reclaim_idle else { return };
        let is_idle = |id: &JobId| {
            self.watches.get(id).and_then(|watch| watch.usage.as_ref()?.totals.idle_ms) >= Some(most)
        };
        for id in
            self.watches.keys().copied().filter(|id| is_idle(id) && self.runs_on(*id)).collect::<Vec<_>>()
        {
            let reason = format!("it held its GPU for {most} without using it (bookings.reclaim_idle)");

            match self.suspend_for(id, Purpose::Request, &reason) {
                Ok(()) => self.report_act(id, "suspend", &reason),
                Err(_) => self.stop_for(id, &reason),
            }
        }
    }

    fn stop_for(&mut self, id: JobId, reason: &str) {
        self.report_act(id, "cancel", reason);
        self.cancel(id, reason);
    }

    pub(super) fn report_act(&mut self, id: JobId, action: &str, reason: &str) {
        log(format_args!("{action} job {id}: {reason}"));
        self.audit(None, action, &format!("job {id}: {reason}"), None);
    }
}
