//! Asking the rebalancer, at each reading, and carrying out what it plans.

use std::time::Instant;

use gpuyard_api::view::{PlanView, StepView};
use gpuyard_core::job::{JobId, JobState, MoveMethod};
use gpuyard_core::ledger::Owner;
use gpuyard_core::live::SelfTest;
use gpuyard_core::moves::{Movable, Plan, PlanContext, Purpose, Step};
use gpuyard_core::request::Needs;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_probe::inspect;
use gpuyard_probe::process::ProcessIdExt;

use crate::daemon::watch::Link;
use crate::daemon::{Daemon, log};
use crate::formats::claims::Folder;

impl Daemon {
    fn opted_in(&self) -> impl Iterator<Item = JobId> {
        self.watches
            .keys()
            .copied()
            .filter(|id| self.jobs.get(id).is_some_and(|job| job.options.means != MoveMethod::Never))
    }

    /// Whether a current reading would be of use here, with the claims locked.
    pub(in crate::daemon) fn wants_round(&self) -> bool {
        self.moves.keeps_room || self.opted_in().next().is_some() || self.connections.has_petitions()
    }

    /// The job as the rebalancer sees it, or why it can't be moved now.
    pub(super) fn movable(&self, id: JobId, proof: &Result<SelfTest, String>) -> Result<Movable, String> {
        let job = self.find(id)?;
        let (Some(grant), Some(needs), Some(watch), JobState::Running) =
            (self.scheduler.grant_of(id), &job.needs, self.watches.get(&id), job.state)
        else {
            return Err(format!(
                "it {} {}",
                if job.state == JobState::Succeeded || job.state == JobState::Failed { "has" } else { "is" },
                job.state
            ));
        };
        let Some(gpu) = grant.devices().next() else { return Err("it has no GPU".to_owned()) };
        if job.cancelling.is_some() {
            return Err("it is being cancelled".to_owned());
        }
        if job
            .client
            .as_ref()
            .is_some_and(|(client, _)| client.is_visible() && inspect::is_stopped(client.pid))
        {
            return Err("its `gpuyard run` is stopped; resume it with `fg`".to_owned());
        }
        if !matches!(watch.link, Link::Pipe(_)) || !watch.whereabouts.is_complete {
            return Err("its shim can't be reached".to_owned());
        }
        let holders = self.scheduler.accounts().flat_map(|account| &account.holders);
        let used: Vec<Bytes> = holders
            .filter(|holder| holder.owner == Owner::Job(id))
            .filter_map(|holder| holder.used)
            .collect();
        let allowed = match job.options.means {
            MoveMethod::Never => {
                return Err("it was not started with --move restart or --move live".to_owned());
            }
            MoveMethod::Restart => needs.allowed.clone(),
            MoveMethod::Live => Some(self.twins(&job, gpu, Some(proof.as_ref()?))),
        };
        let most = grant
            .bookings
            .iter()
            .filter(|booking| !booking.whole)
            .map(|booking| booking.bytes)
            .chain(used.iter().copied())
            .max();
        Ok(Movable {
            job: id,
            priority: job.options.priority,
            means: job.options.means,
            needs: Needs {
                allowed,
                mem: needs.mem.map(|mem| mem.max(most.unwrap_or_default())),
                ..needs.clone()
            },
            bytes: used.into_iter().sum(),
            started: job.started.unwrap_or_default(),
        })
    }

    /// The plans, and the jobs that they could have used.
    fn plans(&mut self, asked: Option<Millis>) -> (Vec<Plan>, Vec<Movable>, PlanContext) {
        let has_live = self
            .opted_in()
            .any(|id| self.jobs.get(&id).is_some_and(|job| job.options.means == MoveMethod::Live));
        let proof = if has_live { self.proof() } else { Err(String::new()) };
        let endangered = self.endangered();
        let is_ready = |job: &Movable| {
            !endangered.contains(&job.job)
                && (job.means != MoveMethod::Live || (job.bytes > Bytes::ZERO && self.check_ram(job).is_ok()))
        };
        let movable: Vec<_> =
            self.opted_in().filter_map(|id| self.movable(id, &proof).ok()).filter(is_ready).collect();
        let makes_room = |id| {
            self.flight(id)
                .is_some_and(|flight| matches!(flight.view.purpose, Purpose::Room | Purpose::Preemption))
        };
        let awaits_room = self.placement.has_leavers() || self.moves.active().any(makes_room);
        let context = PlanContext { now: crate::now(), asked, awaits_room };
        (self.moves.rebalancer.plan(&mut self.scheduler, movable.clone(), context), movable, context)
    }

    /// On a current reading, with the claims locked, and before the queue has its turn.
    pub(in crate::daemon) fn make_round(&mut self, folder: Option<&Folder>) {
        self.moves.rebalancer.settings = self.config.current.moves.rebalancing();
        self.moves.rebalancer.observe(
            &self.scheduler,
            |job| self.moves.underway.contains_key(&job),
            crate::now(),
        );
        for (id, stopped) in self.vacated() {
            self.land(id, stopped, folder);
        }
        self.grant_petitions();
        self.uphold_bookings();
        self.empty_for_maintenance();
        let (plans, movable, context) = self.plans(self.moves.asked);
        if !context.awaits_room {
            let room = plans.iter().find_map(|plan| plan.room.clone());
            self.moves.keeps_room = room.is_some();
            self.scheduler.keep_room(room);
        }
        for (plan, step) in plans.iter().flat_map(|plan| plan.steps.iter().map(move |step| (plan, step))) {
            let is_at_cap = self.moves.active().count() >= self.config.current.moves.max_in_flight;
            // A target may be one that an earlier step has yet to free.
            let has_room = |step: &Step| {
                step.target.as_ref().is_none_or(|target| self.scheduler.has_room(step.job, target))
            };
            // A live job may yet be refused, and then a restart beside it would have been for nothing.
            let is_live = |id| movable.iter().any(|job| job.job == id && job.means == MoveMethod::Live);
            if !is_live(step.job) && plan.steps.iter().any(|other| is_live(other.job) && has_room(other)) {
                continue;
            }
            let may_begin = has_room(step) && !is_at_cap;
            if let Some(job) = movable.iter().find(|job| job.job == step.job && may_begin)
                && let Err(reason) = self.begin_move(
                    job,
                    step.target.clone(),
                    plan.purpose,
                    plan.reason.clone(),
                    crate::sys::os::random(),
                )
            {
                log(format_args!("job {} can't be moved: {reason}", job.job));
                self.moves.rebalancer.refused(job.job, crate::now());
            }
        }
        if self.moves.active().next().is_none() && !context.awaits_room {
            (self.moves.asked, self.moves.calm_at) = (None, Some(Instant::now()));
        }
    }

    /// What a rebalance would do.
    pub(super) fn plan_views(&mut self) -> Vec<PlanView> {
        let (plans, movable, _) = self.plans(Some(crate::now()));
        let step_view = |step: gpuyard_core::moves::Step| StepView {
            job: step.job,
            means: movable.iter().find(|job| job.job == step.job).map(|job| job.means).unwrap_or_default(),
            from: self.scheduler.grant_of(step.job).map(|grant| self.indexes(grant)).unwrap_or_default(),
            to: step.target.map(|target| self.indexes(&target)).unwrap_or_default(),
            cost_seconds: step.cost,
        };
        let view = |Plan { purpose, reason, gain, steps, .. }| PlanView {
            purpose,
            reason,
            gain_seconds: gain,
            steps: steps.into_iter().map(step_view).collect(),
        };
        plans.into_iter().map(view).collect()
    }
}
