//! A guarded job that wants more than it has booked. Its booking grows first, with the claims locked, or it is refused.

use std::collections::BTreeMap;
use std::time::Duration;

use super::guard::share_on;
use super::{Answer, AttemptAction, Effect, Engine, RequestId};
use crate::inventory::DeviceKey;
use crate::job::JobId;
use crate::ledger::Owner;
use crate::policy::sizing;
use crate::request::Needs;
use crate::scheduler::Ceilings;
use crate::shortfall::context_margin;
use crate::text::list;
use crate::time::Moment;
use crate::units::Bytes;

/// How long a request waits for a reading, or after a wrong guess for room.
const PATIENCE: Duration = Duration::from_secs(4);
/// A program that tries one size after another doesn't wait for room each time.
const WAIT_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// In the order in which they came.
pub(super) type GrowthRequests = BTreeMap<RequestId, GrowthRequest>;

#[derive(Debug)]
pub(super) struct GrowthRequest {
    token: String,
    /// A position in the attempt's ledger.
    gpu: usize,
    bytes: Bytes,
    since: Moment,
    /// Once it waits for room, this is as far as the room that is kept for queued jobs lets it go.
    waits_within: Option<Bytes>,
    /// It is settled, and waits only for the driver to take the job's limit.
    is_decided: bool,
}

/// What a job would have to book for an allocation.
struct Want {
    job: JobId,
    device: DeviceKey,
    booked: Bytes,
    needed: Bytes,
    ceilings: Ceilings,
}

impl Engine {
    pub(super) fn request_growth(&mut self, id: RequestId, token: String, gpu: usize, bytes: Bytes) {
        if let Some(watch) = self.jobs.with_attempt(&token).and_then(|job| self.watches.get_mut(&job.id)) {
            watch.scouting.stop_shrinking();
            watch.guard.is_untold = true;
        }
        self.growth.insert(
            id,
            GrowthRequest {
                token,
                gpu,
                bytes,
                since: self.now.steady,
                waits_within: None,
                is_decided: false,
            },
        );
        self.emit(Effect::ReadDriver);
    }

    /// Whether one has come since the driver was last asked.
    pub(super) fn growth_awaits_reading(&self) -> bool {
        self.growth.values().any(|request| !self.driver.has_answered_since(request.since))
    }

    /// Before the queue's turn: those that wait take what has come free.
    pub(super) fn serve_waiting_growth(&mut self) {
        let waiting = self.growth.iter().filter_map(|(id, request)| Some((*id, request.waits_within?)));
        for (id, most) in waiting.collect::<Vec<_>>() {
            let Some(want) = self.want_of(id) else {
                self.conclude_growth(id);
                continue;
            };
            let most = most.min(want.ceilings.lowest());
            self.grow(&want, most);
            if want.needed <= most {
                self.conclude_growth(id);
            }
        }
    }

    /// After the queue's turn, when it is known what room is kept.
    pub(super) fn serve_new_growth(&mut self) {
        let is_due = |request: &GrowthRequest| {
            request.waits_within.is_none()
                && !request.is_decided
                && self.driver.has_answered_since(request.since)
        };
        let due = self.growth.iter().filter(|(_, request)| is_due(request));
        for id in due.map(|(id, _)| *id).collect::<Vec<_>>() {
            match self.want_of(id) {
                Some(want) if want.needed <= want.ceilings.lowest() => {
                    self.grow(&want, want.ceilings.lowest())
                }
                Some(want) => {
                    self.note_obstacle(&want);
                    if self.begin_waiting(id, &want) {
                        continue;
                    }
                }
                None => {}
            }
            self.conclude_growth(id);
        }
    }

    /// At each tick.
    pub(super) fn end_patience_with_growth(&mut self) {
        let over = self.growth.iter().filter(|(_, request)| self.now.since(request.since) >= PATIENCE);
        for id in over.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.answer_growth(id);
        }
    }

    fn conclude_growth(&mut self, id: RequestId) {
        if !self.growth.get(&id).is_some_and(|request| self.is_ahead_of_driver(request)) {
            self.answer_growth(id);
        } else if let Some(request) = self.growth.get_mut(&id) {
            request.waits_within = None;
            request.is_decided = true;
            self.pending.hurry();
        }
    }

    fn is_ahead_of_driver(&self, request: &GrowthRequest) -> bool {
        self.jobs.with_attempt(&request.token).is_some_and(|job| self.awaits_driver_limits(job.id))
    }

    /// After guards have been told their limits.
    pub(super) fn answer_decided_growth(&mut self) {
        let ready =
            self.growth.iter().filter(|(_, request)| request.is_decided && !self.is_ahead_of_driver(request));
        for id in ready.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.answer_growth(id);
        }
    }

    /// The guard finds the answer in its ledger.
    fn answer_growth(&mut self, id: RequestId) {
        self.growth.remove(&id);
        self.grant(id, Answer::Jobs(Vec::new()));
    }

    /// `None` if its booking is enough, or the attempt is over.
    fn want_of(&self, id: RequestId) -> Option<Want> {
        let request = self.growth.get(&id)?;
        let job = self.jobs.with_attempt(&request.token)?;
        let guard = &self.watches.get(&job.id)?.guard;
        // A shim asks before its job has begun, only to wait for the driver's limit.
        let gpu = guard.counts.as_ref().filter(|counts| counts.is_loaded)?.gpus.get(request.gpu)?;
        let (_, holder) = self.holder_on(job.id, &gpu.device)?;
        let measure = guard.measures.get(&gpu.device);
        let mut held =
            Bytes(gpu.counted.0.saturating_add_signed(measure.map_or(0, |measure| measure.correction)));
        if measure.is_none_or(|measure| measure.at < request.since) {
            held = held.max(gpu.counted).max(holder.used.unwrap_or_default()) + context_margin(1);
        }
        let (booked, needed) = (share_on(job, &gpu.device)?, held + request.bytes);
        let ceilings = self.scheduler.ceilings(job.id, &gpu.device).filter(|_| needed > booked)?;
        Some(Want { job: job.id, device: gpu.device.clone(), booked, needed, ceilings })
    }

    /// A size that the user gave is theirs to mend, but after our own wrong guess a neighbour's end may yet save the job.
    fn begin_waiting(&mut self, id: RequestId, want: &Want) -> bool {
        let Some((account, _)) = self.holder_on(want.job, &want.device) else { return false };
        let capacity = account.device.memory.map(|memory| memory.capacity()).unwrap_or_default();
        let most = Ceilings { free: capacity, ..want.ceilings.clone() }.lowest();
        let is_guess = self.jobs.get(want.job).is_some_and(|job| job.guess.is_some());
        let (Some(watch), Some(request)) = (self.watches.get_mut(&want.job), self.growth.get_mut(&id)) else {
            return false;
        };
        let has_just_waited =
            watch.waited_for_room.is_some_and(|then| self.now.since(then) < WAIT_AGAIN_AFTER);
        if !is_guess || want.needed > most || has_just_waited {
            return false;
        }
        watch.waited_for_room = Some(self.now.steady);
        request.waits_within = Some(most);
        self.learn_of_need(want.job, want.needed);
        true
    }

    fn grow(&mut self, want: &Want, most: Bytes) {
        let bytes = sizing::to_grow_to(want.needed).min(most);
        if bytes <= want.booked {
            return;
        }
        let Some(job) = self.jobs.edit(want.job) else { return };
        job.rebook(|booking| {
            if booking.device == want.device {
                booking.bytes = bytes;
            }
        });
        let (needs, asked) = (job.needs.clone().unwrap_or_default(), job.request.mem);
        self.follow_booking(want.job, Needs { mem: needs.mem.max(Some(bytes)), ..needs });
        match asked {
            Some(asked) => {
                let warning =
                    format!("it has used more than the {asked} that it booked, so its booking has grown");
                self.jobs.warn(want.job, warning);
            }
            None => self.learn_of_need(want.job, want.needed),
        }
    }

    /// Has everything else agree with a running job's changed booking.
    pub(super) fn follow_booking(&mut self, id: JobId, needs: Needs) {
        let Some(grant) = self.jobs.get(id).and_then(|job| Some(job.attempt()?.grant.clone())) else {
            return;
        };
        let gpus = crate::policy::fair_share::gpus_in(&grant, self.driver.inventory());
        self.charge(id, self.now.wall(), Some(gpus));
        self.scheduler.regrant(id, grant);
        self.set_needs(id, needs);
        self.act(id, AttemptAction::AmendClaim);
        self.pending.hurry();
        if let Some(watch) = self.watches.get_mut(&id) {
            watch.guard.is_untold = !watch.guard.gpus().is_empty();
        }
    }

    fn note_obstacle(&mut self, Want { job, device, needed, ceilings, .. }: &Want) {
        let Some((account, _)) = self.holder_on(*job, device) else { return };
        let others: Vec<_> =
            account.holders.iter().filter(|holder| holder.owner != Owner::Job(*job)).collect();
        let capacity = account.device.memory.map(|memory| memory.capacity()).unwrap_or_default();
        let obstacle = match ceilings {
            _ if *needed > capacity => format!("the GPU has only {capacity}"),
            Ceilings { quota: Some((most, quota)), .. } if needed > most => quota.to_string(),
            Ceilings { free, kept: Some((_, waiter)), .. } if needed <= free => {
                format!("the room there is kept for job {waiter}, which waits")
            }
            Ceilings { free, .. } if others.is_empty() => format!("other use leaves it only {free}"),
            Ceilings { free, .. } => format!("only {free} is left beside {}", list(others, 3)),
        };
        if let Some(watch) = self.watches.get_mut(job) {
            watch.guard.obstacle = Some(obstacle);
        }
    }
}
