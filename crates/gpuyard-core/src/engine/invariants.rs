//! What must hold of the engine between any two events. The fault simulation checks it at each step.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Engine;
use crate::job::Job;
use crate::scheduler::Wait;

fn require(holds: bool, rule: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(rule()) }
}

impl Engine {
    pub fn check_invariants(&self) -> Result<(), String> {
        if let Some(defect) = &self.defect {
            return Err(defect.clone());
        }
        self.scheduler.check_invariants()?;
        require(self.scheduler.jobs().sorted().eq(self.jobs.live().map(|job| job.id)), || {
            "the scheduler's jobs are not those that are live".to_owned()
        })?;
        let leaving = self.placement.leaving.iter().map(|leaver| leaver.job).sorted();
        require(self.scheduler.leaving().sorted().eq(leaving), || {
            "the scheduler keeps GPUs for other attempts than those that are leaving".to_owned()
        })?;
        let started = self.jobs.all().filter(|job| job.attempt().is_some()).map(|job| job.id);
        require(self.watches.keys().copied().eq(started), || {
            "the watches are not those of the attempts".to_owned()
        })?;
        let moving = self.jobs.all().filter(|job| job.active_move().is_some()).map(|job| job.id);
        require(self.moves.under_way().eq(moving), || {
            "the moves under way are not those of the jobs".to_owned()
        })?;

        let mut counts: BTreeMap<u32, usize> = BTreeMap::new();
        for job in self.jobs.live() {
            self.check_job(job)?;
            if let Some(uid) = job.uid() {
                *counts.entry(uid).or_default() += 1;
            }
        }
        for user in self.users.all() {
            let count = counts.get(&user.identity.uid).copied().unwrap_or(0);
            require(user.jobs == count, || {
                format!("{} counts as having {} jobs, and has {count}", user.name, user.jobs)
            })?;
        }
        Ok(())
    }

    fn check_job(&self, job: &Job) -> Result<(), String> {
        let id = job.id;
        let held = job.attempt().filter(|_| job.state().is_placed()).map(|attempt| &attempt.grant);
        require(self.scheduler.grant_of(id) == held, || {
            format!("the scheduler has another grant for job {id} than its attempt")
        })?;
        require(job.needs.is_none() == self.intake.unadmitted.contains(&id), || {
            format!("job {id} is half admitted")
        })?;
        if let Some(name) = job.group_name() {
            require(self.groups.is_live(&name), || format!("job {id}'s group is forgotten"))?;
        }
        match self.wait_of(id) {
            None | Some(Wait::Dependencies { .. }) => Ok(()),
            Some(wait) => require((wait == Wait::Parked) == self.is_parked(job), || {
                format!("job {id} is wrongly parked, or not")
            }),
        }
    }
}
