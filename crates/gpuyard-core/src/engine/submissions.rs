//! Accepting jobs, or saying why not: submissions, adoptions, reruns and changed bookings.

use std::collections::BTreeMap;
use std::rc::Rc;

use uuid::Uuid;

use super::placement::NODE;
use super::{Answer, Effect, Engine, NewJobs, PastJob, Prospect, Reply, RequestId, Variant, groups};
use crate::identity::Identity;
use crate::job::{Dependencies, Ending, Job, JobId, Origin};
use crate::policy::admission::{self, Gate, SLOW_DRIVER};
use crate::policy::sizing::Guess;
use crate::policy::{adoption, outcome, sizing};
use crate::rejection::{ErrorCode, Rejection};
use crate::request::{Auto, Needs, Request};
use crate::scheduler::{Grant, Submission};
use crate::visibility::Viewpoint;

impl Engine {
    pub(super) fn gate(&self, owner: Option<&Identity>) -> Gate<'_> {
        let team = &self.settings.team;
        Gate {
            host: &self.placement.host,
            inventory: self.driver.for_admission(self.now),
            withheld: self.withheld(),
            self_test: &self.moves.self_test,
            offers_live_moves: self.settings.offers_live_moves,
            team,
            quotas: owner.map(|owner| team.quotas(owner, &self.users.name(owner.uid))).unwrap_or_default(),
            scheduler: &self.scheduler,
        }
    }

    /// Whether the queue takes more jobs. `counts` has their number for each owner.
    pub fn check_room(&self, counts: &BTreeMap<Option<u32>, usize>) -> Result<(), Rejection> {
        for (uid, more) in counts {
            if let Some(uid) = *uid {
                let most = self.settings.team.limits(uid).jobs;
                admission::check_user_room(&self.users.name(uid), self.users.job_count(uid), *more, most)?;
            }
        }
        admission::check_queue_room(self.jobs.len(), counts.values().sum(), self.settings.max_jobs)
    }

    /// Whether a request gets `--mem auto`, and by whose choice. Outside the service the config is the user's own.
    pub fn auto_for(&self, request: &Request, is_adoption: bool) -> Option<Auto> {
        let is_left_to_us = request.mem.is_none() && !request.wants_whole && !is_adoption;
        let has_default = self.settings.sizes_by_default && request.gpus != Some(0);
        let by_default =
            has_default.then_some(if self.instance.is_service { Auto::ByAdmin } else { Auto::ByUser });
        request.auto.or(by_default).filter(|_| is_left_to_us)
    }

    pub(super) fn submit(
        &mut self,
        request: RequestId,
        owner: Option<Identity>,
        new: NewJobs,
    ) -> Result<(), Rejection> {
        let first = JobId(self.intake.last_id.0 + 1);
        let grace = new.options.grace.unwrap_or(self.settings.grace);
        let mut model = Job::new(first, new.origin, new.request, new.options, grace, self.now.wall());
        model.owner = owner;
        model.request.auto = self.auto_for(&model.request, model.adopted().is_some());
        if model.request.auto.is_some() {
            model.guess = Some(Box::default());
        }
        self.check_room(&BTreeMap::from([(model.uid(), new.variants.len())]))?;
        self.link_to_parent(&mut model);
        let adoption = match model.origin {
            Origin::Adopted(process) => Some(self.admit_adopted(&mut model, process.pid)?),
            Origin::Submitted | Origin::Foreground { .. } => {
                let caller = model.owner.clone();
                self.gate(caller.as_ref()).admit(&mut model, caller.as_ref())?;
                None
            }
        };

        for notice in self.submission_notices(&model) {
            self.reply(request, Reply::Notice(notice));
        }
        if new.is_dry_run {
            if let Some(blocker) = new.blocker {
                self.reply(
                    request,
                    Reply::Notice(format!("it would be cancelled at once: {}", blocker.reason)),
                );
            }
            let answer = match new.past {
                Some(past) => Answer::Prospect(self.judge_prospect(model, &new.variants, &past)),
                None => Answer::Jobs(Vec::new()),
            };
            self.reply(request, Reply::Done(answer));
            return Ok(());
        }
        self.reply(request, Reply::Numbered(first));
        model.options.array = model.options.array.map(|_| first);
        if new.variants.len() > 1 {
            model.options.group.get_or_insert_with(|| format!("sweep-{first}"));
        }
        if let Some(name) =
            model.group_name().filter(|name| !self.groups.is_live(name) && !new.continues_group)
        {
            self.pending.books_mut().new_groups.push((name, first));
        }
        self.share_max_running(&mut model);
        model.dependencies = new.dependencies.map(|dependencies| self.shared_list(dependencies));
        for variant in new.variants {
            self.add_job(&model, variant);
        }
        let last = self.intake.last_id;
        self.pending.note_submission(request, first, last);
        if let Some(sizing) =
            self.jobs.get(first).filter(|_| first == last).and_then(|job| sizing::describe(job))
        {
            self.reply(request, Reply::Notice(format!("job {first} books {sizing}")));
        }

        if let Some(blocker) = new.blocker {
            for id in (first.0..=last.0).map(JobId) {
                let ending = Ending::cancelled(&blocker.reason, self.now.wall());
                self.finish(id, Ending { blocked_by: Some(blocker.job), ..ending });
            }
            if !model.is_foreground() {
                let others = if last == first { "" } else { ", like the rest of its sweep" };
                self.reply(
                    request,
                    Reply::Notice(format!("job {first} is cancelled{others}: {}", blocker.reason)),
                );
            }
        } else if let Some(grant) = adoption {
            self.scheduler.adopt(first, grant.clone());
            self.start_attempt(first, grant, None);
            // Otherwise its memory would count twice until the next reading.
            self.settle_accounts();
        }
        Ok(())
    }

    fn judge_prospect(&mut self, mut job: Job, variants: &[Variant], past: &[PastJob]) -> Prospect {
        job.command_digest = variants.first().and_then(|variant| Some(variant.signature.as_ref()?.command));
        let Some(owner) = job.owner.clone() else { return self.prospect(&job, variants.len(), past) };
        // The scheduler knows only the quotas and reservations of those who have jobs.
        self.users.count_in(&owner);
        self.update_shares();
        let prospect = self.prospect(&job, variants.len(), past);
        self.users.count_out(owner.uid);
        prospect
    }

    fn add_job(&mut self, model: &Job, Variant { name, output, affinity, signature, history }: Variant) {
        self.intake.last_id.0 += 1;
        let mut job = model.clone();
        job.id = self.intake.last_id;
        job.uuid = Some(self.new_uuid());
        job.affinity = affinity;
        job.options.name = name;
        job.options.output = output;
        job.command_digest = signature.as_ref().map(|signature| signature.command);
        let has_history = history.is_some();
        if let Some((guess, signature)) = job.guess.as_mut().zip(signature) {
            **guess = Guess::new(signature, job.options.group.as_deref(), history);
        }
        let id = job.id;
        self.jobs.insert(job, None);
        self.enter(id);
        if has_history {
            self.size_by_guess(id);
        }
        self.size_by_siblings(id);
    }

    pub(super) fn new_uuid(&mut self) -> Uuid {
        let bits = u128::from((self.random)()) << 64 | u128::from((self.random)());
        uuid::Builder::from_random_bytes(bits.to_be_bytes()).into_uuid()
    }

    /// A loop of submits names the same jobs each time.
    fn shared_list(&self, dependencies: Dependencies) -> Rc<Dependencies> {
        let last = self.intake.last_dependent.and_then(|id| self.jobs.get(id)?.dependencies.clone());
        last.filter(|last| **last == dependencies).unwrap_or_else(|| Rc::new(dependencies))
    }

    /// Only a job of the same owner can be the parent.
    fn link_to_parent(&self, job: &mut Job) {
        let token = job.options.parent.as_deref();
        let Some(parent) =
            token.and_then(|token| self.jobs.with_attempt(token)).filter(|parent| parent.uid() == job.uid())
        else {
            job.options.parent = None;
            return;
        };
        job.parent = Some(parent.id);
        // A job's fence is no limit on the jobs that it submits, unless it has chosen a mask from inside.
        let masks = |viewpoint: &Viewpoint| Viewpoint { minors: None, ..viewpoint.clone() };
        if job.owner.is_some() && masks(&parent.request.viewpoint) == masks(&job.request.viewpoint) {
            job.request.viewpoint = parent.request.viewpoint.clone();
        }
    }

    fn submission_notices(&self, job: &Job) -> Vec<String> {
        let mut notices = Vec::new();
        let wants_gpus = job.request.gpus != Some(0);
        if let Some(inventory) = self.driver.inventory()
            && let Some(renumbering) = inventory.renumbering()
            && wants_gpus
            && job.request.uses_numbers(inventory)
        {
            notices.push(renumbering);
        }
        if let Some(notice) = job.cpu_notice() {
            notices.push(notice.to_owned());
        } else if let Some(fault) = self.driver.fault().filter(|_| wants_gpus && !job.is_foreground()) {
            notices.push(format!("the job waits, because {fault}"));
        }
        notices
    }

    /// A newcomer takes on its group's limit if it gives none, and the others take on one that it gives.
    fn share_max_running(&mut self, job: &mut Job) {
        let Some(name) = job.group_name().filter(|name| self.groups.is_live(name)) else { return };
        let present = self.groups.max_running(&name);
        job.options.max_running = job.options.max_running.or(present);
        if job.options.max_running == present {
            return;
        }
        let members = self
            .jobs
            .all()
            .filter(|other| other.uid() == job.uid() && other.options.group == job.options.group);
        for id in members.map(|other| other.id).collect::<Vec<_>>() {
            if let Some(other) = self.jobs.edit(id) {
                other.options.max_running = job.options.max_running;
            }
        }
    }

    /// Admits a process that runs already, and gives what it would hold.
    fn admit_adopted(&mut self, job: &mut Job, pid: u32) -> Result<Grant, Rejection> {
        // Jobs may have been started since the last pass made up the accounts.
        self.settle_accounts();
        let inventory =
            self.driver.inventory().ok_or_else(|| Rejection::new(ErrorCode::Unavailable, SLOW_DRIVER))?;
        let accounts =
            adoption::pin_to_its_gpus(&mut job.request, pid, inventory, self.scheduler.accounts())?;
        let caller = job.owner.clone();
        Gate { inventory: Some(inventory), ..self.gate(caller.as_ref()) }.admit(job, caller.as_ref())?;
        let needs = job.needs.clone().unwrap_or_default();
        let bookings =
            accounts.iter().map(|account| adoption::book(account, pid, &needs)).collect::<Result<_, _>>()?;
        let until = needs.duration.map(|duration| self.now.wall() + duration);
        if let Some(owner) = &job.owner {
            self.check_room_in_quota(job.id, owner, needs)?;
        }
        let grant = Grant { node: NODE, bookings, until, ..Grant::default() };
        self.check_unreserved(&grant, job.owner.as_ref()).map(|()| grant)
    }

    /// An adopted process can't wait for its turn, so it must fit beside its owner's bookings now. What it uses has
    /// counted as theirs all along.
    fn check_room_in_quota(&mut self, id: JobId, owner: &Identity, needs: Needs) -> Result<(), Rejection> {
        self.users.count_in(owner);
        self.update_shares();
        self.scheduler.submit(Submission {
            owner: owner.uid,
            priority: i32::MAX,
            ..Submission::new(id, needs)
        });
        let quota = self.scheduler.overbooked_quota(id).cloned();
        self.scheduler.finish(id, false);
        self.users.count_out(owner.uid);
        match quota {
            Some(quota) => Err(Rejection::new(
                ErrorCode::LimitReached,
                format!(
                    "it can't be adopted beside the jobs that run, since {quota}; try again when one has ended"
                ),
            )),
            None => Ok(()),
        }
    }

    /// Queues all of them again, or none if a submission of one would be refused.
    pub(super) fn rerun(&mut self, caller: Option<&Identity>, ended: Vec<Rc<Job>>) -> Result<(), Rejection> {
        let mut counts = BTreeMap::new();
        let mut jobs = Vec::new();
        for old in ended {
            let stored_as = old.label();
            let mut job = Rc::unwrap_or_clone(old).afresh(self.now.wall());
            let mut gate = self.gate(job.owner.as_ref());
            // The machine may have changed since it was last read, so then the job is judged when a reading comes.
            gate.inventory.take_if(|_| !self.driver.knows_the_machine(self.now));
            gate.admit(&mut job, caller).map_err(|Rejection { code, message }| {
                Rejection::new(code, format!("job {} can't be rerun, so none was: {message}", job.id))
            })?;
            *counts.entry(job.uid()).or_default() += 1;
            jobs.push((job, stored_as));
        }
        self.check_room(&counts)?;
        for (mut job, stored_as) in jobs {
            let id = job.id;
            self.emit(Effect::ReopenLog(id));
            if let Some(name) = job.group_name() {
                // The limit of a group that is still running counts, and not the one that the job had then.
                if self.scheduler.members_left(&groups::key(&name)) > 0 {
                    job.options.max_running = None;
                }
                self.share_max_running(&mut job);
                self.pending.books_mut().reopened_groups.insert(name, id);
            }
            self.jobs.insert(job, Some(stored_as));
            self.enter(id);
        }
        Ok(())
    }

    /// Judges the jobs that were accepted while the driver was silent.
    pub(super) fn admit_waiting(&mut self) {
        if self.driver.for_admission(self.now).is_none() {
            return;
        }
        while let Some(id) = self.intake.unadmitted.pop_first() {
            let Some(mut job) = self.jobs.get(id).map(|job| Job::clone(job)) else { continue };
            let gate = self.gate(job.owner.as_ref());
            if let Err(rejection) = gate.admit(&mut job, None) {
                self.finish(id, outcome::unstartable(rejection.message, self.now.wall()));
                continue;
            }
            if let Some(notice) = job.cpu_notice() {
                self.jobs.warn(id, notice.to_owned());
            }
            if let Some(needs) = job.needs {
                self.set_needs(id, needs);
            }
        }
    }

    /// Gives a job needs that the gate has passed.
    pub(super) fn set_needs(&mut self, id: JobId, needs: Needs) {
        let Some(job) = self.jobs.edit(id) else { return };
        job.needs = Some(needs.clone());
        // A suspended process can go back only to a GPU like the one that it left.
        if job.image().is_none() {
            self.scheduler.admit(id, needs);
        }
    }

    /// The same for a larger `--mem`.
    pub(super) fn rebook(&mut self, id: JobId, needs: Needs) {
        if let Some(job) = self.jobs.edit(id).filter(|job| job.guess.is_none()) {
            job.request.mem = needs.mem;
        }
        self.set_needs(id, needs);
    }
}
