//! Accepting jobs, or saying why not.

use std::rc::Rc;
use std::time::{Duration, Instant};

use gpuyard_api::invocation::{Command, Context};
use gpuyard_api::protocol::{Mode, Point, Reply, Submission};
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::placement::spread::affinity_key;
use gpuyard_core::scheduler;
use gpuyard_core::units::Bytes;

use super::connections::{Connection, Pending};
use super::input_limits::check_limits;
use super::terms::Footprint;
use super::users::work_clock;
use super::{Daemon, capacity};
use crate::formats::home::SPACE_TO_KEEP;
use crate::formats::store::Arrival;
use crate::job::Job;

/// After this, a job is accepted unchecked, and judged once the driver answers.
const DRIVER_PATIENCE: Duration = Duration::from_secs(3);

/// A smaller submission fits in the space that is kept anyway.
const LARGE: Bytes = Bytes(128 << 10);

impl Daemon {
    pub(super) fn receive_submission(
        &mut self,
        connection: &mut Connection,
        mut submission: Box<Submission>,
        again: bool,
    ) -> Result<(), String> {
        let known = if again {
            self.store
                .id_with_token(submission.token, connection.caller.as_ref().map_or(0, |caller| caller.uid))
                .map_err(|error| error.to_string())?
        } else {
            None
        };
        if let Some(id) = known {
            connection.send(&Reply::Submitted(id));
            return Ok(());
        }
        check_limits(&submission)?;
        if self.is_outgrown_by(&submission, connection.pid) {
            connection.send(&Reply::Outgrown);
            return Ok(());
        }
        submission.request.viewpoint =
            self.relative_viewpoint(std::mem::take(&mut submission.request.viewpoint));
        connection.pending = Some(Pending::Submission {
            submission,
            asked: Instant::now(),
            until: Instant::now() + DRIVER_PATIENCE,
        });
        Ok(())
    }

    /// No process can raise its hard limits, or pass on higher ones. So a daemon that a restricted shell has
    /// started makes way for one from the submitter's.
    fn is_outgrown_by(&self, submission: &Submission, pid: Option<u32>) -> bool {
        let Mode::Detached(Context { attributes, .. }) = &submission.mode else { return false };
        let mounts = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
        submission.may_replace_daemon
            && self.seat.is_detached
            && self.keeper.is_none()
            && self.config.problem.is_none()
            && submission.options.parent.is_none()
            && capacity::exceeds_ours(attributes)
            // A job that is queued already may need what only this one has.
            && (capacity::covers_ours(attributes) || self.queued().next().is_none())
            // One in a container or a sandbox would take every later job in there with it.
            && pid.is_some_and(|pid| mounts(&pid.to_string()) == mounts("self"))
    }

    /// Takes the submissions that can be judged now.
    pub(super) fn take_submissions(&mut self) {
        let is_submitting =
            |connection: &Connection| matches!(connection.pending, Some(Pending::Submission { .. }));
        let submitting: Vec<u64> =
            self.connections.open.iter().filter(|(_, open)| is_submitting(open)).map(|(id, _)| *id).collect();
        for id in submitting {
            // The others stay, so that any pruning spares the jobs that they wait for.
            if let Some(mut connection) = self.connections.open.remove(&id) {
                self.take_submission(&mut connection);
                self.connections.open.insert(id, connection);
            }
        }
    }

    fn take_submission(&mut self, connection: &mut Connection) {
        let Some(Pending::Submission { submission, asked, until }) = &connection.pending else { return };
        let lacks_reading = match submission.mode {
            Mode::Adopted(..) => !self.sensor.has_answered_since(*asked),
            _ => !self.sensor.knows_the_machine() && submission.request.gpus != Some(0),
        };
        if lacks_reading && Instant::now() < *until {
            self.sensor.want();
        } else if let Some(Pending::Submission { submission, .. }) = connection.pending.take() {
            let (began, first) = (work_clock(), JobId(self.last_id.0 + 1));
            let action = match submission.mode {
                Mode::Detached(_) => "submit",
                Mode::Foreground(..) => "run",
                Mode::Adopted(..) => "adopt",
            };
            let refusal = self.accept(connection, *submission).err();
            let jobs = match self.last_id {
                last if last < first => String::new(),
                last if last == first => format!("job {first}"),
                last => format!("jobs {first}-{last}"),
            };
            self.audit(connection.caller.as_ref(), action, &jobs, refusal.as_ref());
            refusal.into_iter().for_each(|reason| connection.send(&Reply::Refused(reason)));
            self.users.bill(connection.caller.as_ref(), began);
        }
    }

    fn accept(&mut self, connection: &mut Connection, mut submission: Submission) -> Result<(), String> {
        let owner = connection.caller.clone();
        let after = std::mem::take(&mut submission.options.after);
        let (dependencies, blocker) =
            self.resolve_dependencies(owner.as_ref(), after, &submission.options.after_groups)?;
        let is_measured = owner.is_some() || !submission.more.is_empty();
        let footprint = if is_measured {
            Footprint::of(&submission, dependencies.as_deref())
        } else {
            Footprint::default()
        };
        self.chores.note_changes(submission.more.len());
        if let Some(owner) = &owner {
            self.impose_terms(owner, connection.pid, &mut submission, footprint.total)?;
        }
        let size = if owner.is_some() { footprint.each } else { Bytes::ZERO };
        self.check_disk(footprint.total)?;
        let Submission { token, mut request, mut options, command, mode, more, .. } = submission;
        let limits = &self.config.current.queue;
        if !more.is_empty() && self.jobs.len() + more.len() >= limits.max_jobs {
            return Err(format!(
                "the queue has room for {} more jobs, so none of the sweep was accepted; wait, split it, or raise queue.max_jobs",
                limits.max_jobs.saturating_sub(self.jobs.len())
            ));
        }
        if self.jobs.len() >= limits.max_jobs {
            return Err(format!(
                "the queue is full, with {} jobs; wait, cancel some, or raise queue.max_jobs",
                limits.max_jobs
            ));
        }
        let grace = options.grace.unwrap_or(limits.grace);
        if request.ram.is_some() {
            self.observe_host();
        }
        let (needs, adoption) = match mode {
            Mode::Adopted(process, _) => {
                let (needs, grant) = self.plan_adoption(process, owner.as_ref(), &mut request, grace)?;
                self.check_means(options.means, &request, Some(&needs))?;
                (Some(needs), Some((process, grant)))
            }
            _ => (self.admit(owner.as_ref(), &request, options.means, grace)?, None),
        };

        let (client, context) = match mode {
            Mode::Foreground(client, context) => (Some((client, self.boot_id.clone())), context),
            Mode::Adopted(_, context) => (None, context),
            Mode::Detached(context) => (None, Some(context)),
        };
        let context = context.map(Rc::new);
        let first = JobId(self.last_id.0 + 1);
        if !more.is_empty() {
            options.group.get_or_insert_with(|| format!("sweep-{first}"));
        }
        let uid = owner.as_ref().map(|owner| owner.uid);
        if let Some(name) = &options.group {
            self.start_group_if_new((uid.unwrap_or(0), name.clone()), first)
                .map_err(|error| error.to_string())?;
        }
        self.share_with_group(uid, &mut options);
        if let Some(stored) = uid.and_then(|uid| self.users.meet(uid).stored.as_mut()) {
            *stored += footprint.total;
        }
        let parent = options.parent.as_deref().and_then(|token| self.job_with_attempt(token));
        let mut model =
            Job { owner, dependencies, parent, ..Job::new(first, request, options, client, needs, grace) };
        if let Some(notice) = self.renumbering_notice(&model.request) {
            connection.send(&Reply::Notice(notice));
        }
        if let Some(notice) = model.cpu_notice() {
            connection.send(&Reply::Notice(notice.to_owned()));
        } else if let (Some(fault), None, true) =
            (&self.sensor.fault, &model.client, model.request.gpus != Some(0))
        {
            connection.send(&Reply::Notice(format!("the job waits, because {fault}")));
        }
        let first_point =
            Point(model.options.name.take(), command.argv, std::mem::take(&mut model.options.output));
        for Point(name, argv, output) in [first_point].into_iter().chain(more) {
            self.last_id.0 += 1;
            let (id, command) = (self.last_id, Command { argv, cwd: command.cwd.clone() });
            let affinity = affinity_key(name.clone().unwrap_or_else(|| command.default_name()).into_bytes());
            let mut job = Job { id, affinity, uuid: Some(uuid::Uuid::new_v4()), ..model.clone() };
            job.options.output = output;
            job.options.name = name;
            self.journal.arrived(Arrival { id, token, command, context: context.clone(), size });
            self.enlist(job);
        }
        if let Some(blocker) = &blocker {
            for id in (first.0..=self.last_id.0).map(JobId) {
                self.finish(id, JobState::Cancelled, Some(blocker.reason.clone()));
                self.jobs.entry(id).and_modify(|job| job.blocked_by = Some(blocker.job));
            }
        }
        adoption.into_iter().for_each(|(process, grant)| self.adopt(first, process, grant));
        (connection.pending, connection.owns) =
            (Some(Pending::Commit(self.last_id)), model.client.is_some().then_some(first));
        if let Some(blocker) = blocker.filter(|_| connection.owns.is_none()) {
            let others = if self.last_id == first { "" } else { ", like the rest of its sweep" };
            connection.send(&Reply::Notice(format!("job {first} is cancelled{others}: {}", blocker.reason)));
        }
        Ok(())
    }

    /// A commit writes everything twice, and one that failed would have had the disk full meanwhile.
    fn check_disk(&mut self, size: Bytes) -> Result<(), String> {
        let needed = if size > LARGE { size + size } else { Bytes::ZERO };
        let Some(free) = self.home.free_space().filter(|free| *free < SPACE_TO_KEEP + needed) else {
            return Ok(());
        };
        self.log_keeper.note_lack_of_space(None);
        let folder = self.home.state.display();
        Err(if free < SPACE_TO_KEEP {
            format!("the job was not accepted: the disk that holds {folder} is full, so free some space")
        } else {
            format!(
                "nothing was accepted: it needs {needed}, and the disk that holds {folder} is full but for {free}; free some space, or submit it in parts"
            )
        })
    }

    /// The job whose current attempt has this token.
    pub(super) fn job_with_attempt(&self, token: &str) -> Option<JobId> {
        let job = self.jobs.get(&crate::formats::attempt::job_of(token)?)?;
        job.attempt.as_ref().filter(|attempt| attempt.token == token).map(|_| job.id)
    }

    /// Makes a new or restored job known to the scheduler.
    pub(super) fn enlist(&mut self, mut job: Job) {
        if let Some(needs) = super::layout::repartitioned_needs(&job, self.sensor.inventory.as_ref()) {
            job.needs = Some(needs);
        }
        if let Some(parent) = job.options.parent.as_deref().and_then(|token| self.job_with_attempt(token)) {
            self.scheduler.note_parent(parent);
        }
        self.join_group(&job);
        self.count_in(&job);
        let group = job.group_key();
        let submission = scheduler::Submission {
            job: job.id,
            owner: job.uid().unwrap_or(0),
            priority: job.options.priority,
            needs: job.needs.clone(),
            after: job.awaited(),
            affinity: job.affinity,
            group: group.as_deref(),
            most_running: job.options.max_running,
        };
        match self.sibling_of(&job) {
            Some(sibling) => self.scheduler.submit_beside(submission, sibling),
            None => self.scheduler.submit(submission),
        }
        if job.dependencies.is_some() {
            self.last_dependent = Some(job.id);
        }
        if job.is_held {
            self.scheduler.set_parked(job.id, true);
        }
        self.unadmitted.extend(job.needs.is_none().then_some(job.id));
        self.jobs.insert(job.id, job);
    }

    /// A job, live or finished.
    pub(super) fn find(&self, id: JobId) -> Result<std::borrow::Cow<'_, Job>, String> {
        if let Some(job) = self.jobs.get(&id) {
            return Ok(std::borrow::Cow::Borrowed(job));
        }
        let stored = self.store.job(id).map_err(|error| error.to_string())?;
        stored
            .map(std::borrow::Cow::Owned)
            .ok_or_else(|| format!("there is no job {id}; `gpuyard ps --all` lists the jobs"))
    }
}
