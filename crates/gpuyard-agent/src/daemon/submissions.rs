//! Accepting jobs, or saying why not.

use std::rc::Rc;
use std::time::{Duration, Instant};

use gpuyard_core::inventory::Vendor;
use gpuyard_core::job::{JobId, JobState, Means};
use gpuyard_core::placement::spread::affinity_key;
use gpuyard_core::request::{Needs, Refusal, Request};
use gpuyard_core::scheduler;
use gpuyard_core::selector::MOST_SELECTORS;
use gpuyard_core::units::{Bytes, Millis};

use super::Daemon;
use super::connections::{Connection, Pending};
use super::outcomes::never_succeeded;
use super::terms::size_of_each;
use super::users::work_clock;
use crate::OWN_FAILURE;
use crate::home::SPACE_TO_KEEP;
use crate::invocation::Command;
use crate::job::Job;
use crate::notify::LONGEST_LINE;
use crate::protocol::{LONGEST_NAME, Mode, Point, Reply, Submission};
use crate::store::Arrival;

/// After this, a job is accepted unchecked, and judged once the driver answers.
const DRIVER_PATIENCE: Duration = Duration::from_secs(3);

const MOST_DEPENDENCIES: usize = 1024;
const MOST_MODELS: usize = 16;
const MOST_RETRIES: u32 = 1000;
const LONGEST_MASK: usize = 4096;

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
        submission.request.viewpoint =
            self.relative_viewpoint(std::mem::take(&mut submission.request.viewpoint));
        connection.pending = Some(Pending::Submission {
            submission,
            asked: Instant::now(),
            until: Instant::now() + DRIVER_PATIENCE,
        });
        Ok(())
    }

    /// Takes the submissions that can be judged now.
    pub(super) fn take_submissions(&mut self) {
        let mut connections = std::mem::take(&mut self.connections.open);
        for connection in connections.values_mut() {
            let Some(Pending::Submission { submission, asked, until }) = &connection.pending else {
                continue;
            };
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
        self.connections.open = connections;
    }

    fn accept(&mut self, connection: &mut Connection, mut submission: Submission) -> Result<(), String> {
        let (owner, mut size) = (connection.caller.clone(), Bytes::ZERO);
        if let Some(owner) = &owner {
            self.impose_terms(owner, connection.pid, &mut submission)?;
            size = size_of_each(&submission);
        }
        let Submission { token, mut request, mut options, command, mode, more } = submission;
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
        if self.home.free_space().is_some_and(|free| free < SPACE_TO_KEEP) {
            return Err(format!(
                "the job was not accepted: the disk that holds {} is full, so free some space",
                self.home.state.display()
            ));
        }
        let grace = options.grace.unwrap_or(limits.grace);
        if request.ram.is_some() {
            self.observe_host();
        }
        let (needs, adoption) = match mode {
            Mode::Adopted(process, _) => {
                let (needs, grant) = self.plan_adoption(process, owner.as_ref(), &mut request, grace)?;
                (Some(needs), Some((process, grant)))
            }
            _ => (self.admit(&request, grace).map_err(|refusal| refusal.to_string())?, None),
        };
        if adoption.is_none() {
            self.check_quotas(owner.as_ref(), needs.as_ref())?;
        }
        if options.means == Means::Live && needs.as_ref().is_none_or(|needs| needs.gpus > 0) {
            if request.gpus > Some(1) {
                return Err("--move live is for jobs with one GPU, since the driver hangs on NCCL; use --move restart".to_owned());
            }
            self.proof()?;
        }
        let mut failed_dependency = None;
        for awaited in &options.after {
            let state = self.find(*awaited).map_err(|reason| format!("--after: {reason}"))?.state;
            failed_dependency =
                failed_dependency.or((state.is_final() && state != JobState::Succeeded).then_some(*awaited));
        }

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
        self.share_with_group(uid, &mut options);
        if let Some(stored) = uid.and_then(|uid| self.users.meet(uid).stored.as_mut()) {
            *stored += Bytes(size.0 * (more.len() as u64 + 1));
        }
        let model = Job { owner, ..Job::new(first, request, options, client, needs, grace) };
        if let Some(notice) = model.cpu_notice() {
            connection.send(&Reply::Notice(notice.to_owned()));
        } else if let (Some(fault), None, true) =
            (&self.sensor.fault, &model.client, model.request.gpus != Some(0))
        {
            connection.send(&Reply::Notice(format!("the job waits, because {fault}")));
        }
        for Point(name, argv) in [Point(model.options.name.clone(), command.argv)].into_iter().chain(more) {
            self.last_id.0 += 1;
            let (id, command) = (self.last_id, Command { argv, cwd: command.cwd.clone() });
            let affinity = affinity_key(name.clone().unwrap_or_else(|| command.default_name()).into_bytes());
            let mut job = Job { id, affinity, ..model.clone() };
            job.options.name = name;
            self.journal.arrived(Arrival { id, token, command, context: context.clone(), size });
            self.enlist(job);
            failed_dependency
                .into_iter()
                .for_each(|awaited| self.finish(id, JobState::Cancelled, Some(never_succeeded(awaited))));
        }
        adoption.into_iter().for_each(|(process, grant)| self.adopt(first, process, grant));
        (connection.pending, connection.owns) =
            (Some(Pending::Commit(self.last_id)), model.client.is_some().then_some(first));
        if let Some(awaited) = failed_dependency.filter(|_| connection.owns.is_none()) {
            let others = if self.last_id == first { "" } else { ", like the rest of its sweep" };
            connection.send(&Reply::Notice(format!(
                "job {first} is cancelled{others}: {}",
                never_succeeded(awaited)
            )));
        }
        Ok(())
    }

    fn admit(&self, request: &Request, grace: Millis) -> Result<Option<Needs>, Refusal> {
        let inventory = self.sensor.for_admission();
        let needs = request.admit(&self.host, inventory, grace)?;
        if let Some((needs, inventory)) =
            needs.as_ref().zip(inventory).filter(|_| !self.config.current.gpus.exclude.is_empty())
        {
            needs.check_pool(&self.host, inventory, &self.withheld())?;
        }
        Ok(needs)
    }

    /// Makes a new or restored job known to the scheduler.
    pub(super) fn enlist(&mut self, job: Job) {
        let is_running = |(id, token): &(JobId, &String)| {
            self.jobs
                .get(id)
                .and_then(|parent| parent.attempt.as_ref())
                .is_some_and(|attempt| attempt.token == **token)
        };
        let named =
            job.options.parent.as_ref().and_then(|token| Some((crate::attempt::job_of(token)?, token)));
        if let Some((parent, _)) = named.filter(is_running) {
            self.scheduler.note_parent(parent);
        }
        self.join_group(&job);
        self.count_in(&job);
        self.scheduler.submit(scheduler::Submission {
            job: job.id,
            owner: job.uid().unwrap_or(0),
            priority: job.options.priority,
            needs: job.needs.clone(),
            after: &job.options.after,
            affinity: job.affinity,
            group: job.group_key().as_deref(),
            most_running: job.options.max_running,
        });
        if job.is_held {
            self.scheduler.set_parked(job.id, true);
        }
        self.unadmitted.extend(job.needs.is_none().then_some(job.id));
        self.jobs.insert(job.id, job);
    }

    /// Judges the jobs that were accepted while the driver was silent.
    pub(super) fn admit_waiting(&mut self) {
        if self.sensor.for_admission().is_none() {
            return;
        }
        while let Some(id) = self.unadmitted.pop_first() {
            let verdict = self.jobs.get(&id).map(|job| self.admit(&job.request, job.grace));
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
                    self.finish(id, JobState::Failed, Some(refusal.to_string()));
                }
            }
        }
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

fn check_limits(submission: &Submission) -> Result<(), String> {
    let Submission { request, options, command, more, mode, .. } = submission;
    let mut names =
        [&options.name, &options.group].into_iter().chain(more.iter().map(|point| &point.0)).flatten();
    let problem = if options.parent.as_ref().is_some_and(|token| token.len() > LONGEST_NAME) {
        format!("{} is limited to {LONGEST_NAME} bytes", crate::attempt::MARKER)
    } else if command.argv.is_empty() || more.iter().any(|point| point.1.is_empty()) {
        "the command is empty".to_owned()
    } else if names.any(|name| name.len() > LONGEST_NAME) {
        format!("--name, like --group, is limited to {LONGEST_NAME} bytes")
    } else if !more.is_empty() && !matches!(mode, Mode::Detached(_)) {
        "a sweep can't run in the foreground".to_owned()
    } else if options.max_running.is_some() && options.group.is_none() && more.is_empty() {
        "--max-running limits a group; name one with --group".to_owned()
    } else if options.notify_group.is_some() && options.group.is_none() && more.is_empty() {
        "--notify-group is for a group; name one with --group, or use --notify".to_owned()
    } else if options
        .subscriptions()
        .any(|subscription| subscription.line.len() > LONGEST_LINE || subscription.events.len() > 16)
    {
        format!(
            "a notification's command is limited to {LONGEST_LINE} bytes, and its events to 16; put it in a script"
        )
    } else if request.pin.len().max(request.exclude.len()) > MOST_SELECTORS {
        format!("--pin, like --exclude, is limited to {MOST_SELECTORS} GPUs")
    } else if matches!(mode, Mode::Adopted(..))
        && (options.retries > 0 || options.means != Means::Never || !options.after.is_empty())
    {
        "an adopted process can't be retried, moved or made to wait".to_owned()
    } else if options.after.len() > MOST_DEPENDENCIES {
        format!("--after is limited to {MOST_DEPENDENCIES} jobs")
    } else if let Some(signal) =
        options.signal.filter(|signal| options.means == Means::Restart && !signal.can_be_caught())
    {
        format!("no job can save on {signal}, so it can't go with --move restart; try --signal USR1")
    } else if options.retries > MOST_RETRIES {
        format!("--retries is limited to {MOST_RETRIES}")
    } else if request.models.len() > MOST_MODELS
        || request.models.iter().any(|model| model.len() > LONGEST_NAME)
    {
        format!("--model is limited to {MOST_MODELS} names of {LONGEST_NAME} bytes")
    } else if let Some((variable, _)) = [Vendor::Nvidia, Vendor::Amd]
        .into_iter()
        .flat_map(|vendor| request.viewpoint.masks(vendor))
        .find(|(_, mask)| mask.len() > LONGEST_MASK)
    {
        format!("{variable} is limited to {LONGEST_MASK} bytes")
    } else {
        return Ok(());
    };
    Err(problem)
}
