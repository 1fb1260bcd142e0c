//! Holding a submission to what the service allows its user.

use gpuyard_api::invocation::Context;
use gpuyard_api::lines;
use gpuyard_api::protocol::{Mode, Submission};
use gpuyard_core::identity::Identity;
use gpuyard_core::job::{MoveMethod, Options};
use gpuyard_core::raw::Raw;
use gpuyard_core::request::Request;
use gpuyard_core::units::Bytes;
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::inspect;

use super::Daemon;
use crate::job::Dependencies;
use crate::sys::os;

/// What one user's commands and environments may take of the database.
const MOST_STORED: Bytes = Bytes::mib(256);
/// A job's record, apart from what its user wrote.
const RECORD: usize = 1024;

/// What a submission takes of the database.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    /// The mean of its jobs, without what they share.
    pub each: Bytes,
    /// The most that all of it can take.
    pub total: Bytes,
}

impl Footprint {
    pub fn of(submission: &Submission, dependencies: Option<&Dependencies>) -> Self {
        let Submission { request, options, command, mode, more, .. } = submission;
        let each = lines::encode(&(request, options, &command.cwd)).len() + RECORD;
        let words = command.argv.iter().chain(more.iter().flat_map(|point| point.1.iter().chain(&point.2)));
        // JSON can take six bytes for one.
        let word_size = |word: &Raw| {
            if word.as_os_str().as_encoded_bytes().iter().all(|byte| (b' '..=b'~').contains(byte)) {
                word.as_os_str().len() + 3
            } else {
                lines::encode(word).len()
            }
        };
        let count = more.len() + 1;
        let each = each + words.map(word_size).sum::<usize>().div_ceil(count);
        let shared = lines::encode(&(mode, dependencies)).len();
        Self { each: Bytes(each as u64), total: Bytes((each * count + shared) as u64) }
    }
}

/// The client could say anything of its limits, so the kernel is asked. If it can't be, none goes above our own.
fn verify_limits(context: &mut Context, caller: &Identity, pid: Option<u32>) {
    let real = pid.and_then(|pid| inspect::limits(pid).filter(|_| inspect::owner(pid) == Some(caller.uid)));
    let claimed = std::mem::take(&mut context.attributes.limits);
    let capped = |(resource, soft, hard)| match claimed.iter().find(|limit| limit.0 == resource) {
        Some((_, their_soft, their_hard)) => {
            (resource, u64::min(hard, *their_soft), u64::min(hard, *their_hard))
        }
        None => (resource, soft, hard),
    };
    context.attributes.limits = real.unwrap_or_else(|| os::limits().into_iter().map(capped).collect());
}

impl Daemon {
    /// Refuses it, or fills in what the service decides.
    pub(super) fn impose_terms(
        &mut self,
        caller: &Identity,
        pid: Option<u32>,
        submission: &mut Submission,
        size: Bytes,
    ) -> Result<(), String> {
        self.check_room(caller.uid, submission.more.len() + 1)?;
        self.check_space(caller.uid, size)?;
        let Submission { request, options, mode, .. } = submission;
        self.check_terms(caller, caller.uid, request, options)?;
        if let Mode::Detached(context)
        | Mode::Foreground(_, Some(context))
        | Mode::Adopted(_, Some(context)) = mode
        {
            verify_limits(context, caller, pid);
        }

        let parent_id = options.parent.as_deref().and_then(crate::formats::attempt::job_of);
        let parent =
            parent_id.and_then(|id| self.jobs.get(&id)).filter(|parent| parent.uid() == Some(caller.uid));
        options.parent.take_if(|_| parent.is_none());
        // A job's fence is no limit on the jobs that it submits, unless it has chosen a mask from inside.
        let masks = |viewpoint: &Viewpoint| Viewpoint { minors: None, ..viewpoint.clone() };
        if let Some(outer) = parent
            .map(|parent| &parent.request.viewpoint)
            .filter(|outer| masks(outer) == masks(&request.viewpoint))
        {
            request.viewpoint = outer.clone();
        }
        if !self.home.of_user(Some(caller.uid)).attempts().exists() {
            crate::helpers::hook::set_up_user(&self.home, caller.uid, self.users.admins)
                .map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    /// Holds a job that `caller` submits or reruns to its owner's limits, and gives it their default time.
    pub(super) fn check_terms(
        &self,
        caller: &Identity,
        owner: u32,
        request: &mut Request,
        options: &Options,
    ) -> Result<(), String> {
        let allowed = self.users.allowed(owner);
        self.check_priority(caller, options.priority)?;
        request.time = request.time.or(allowed.default_time);
        if !self.users.is_admin(caller) {
            if let Some(most) = allowed.time.filter(|most| request.time > Some(*most)) {
                return Err(format!(
                    "your --time is limited to {most} (max_time); save and resume in parts, or ask an admin"
                ));
            }
            if options.grace > Some(allowed.grace) {
                return Err(format!("your --grace is limited to {} (max_grace)", allowed.grace));
            }
        }
        if options.means == MoveMethod::Live && !self.config.current.service.live_moves {
            return Err(
                "this server doesn't offer --move live (service.live_moves); use --move restart".to_owned()
            );
        }
        Ok(())
    }

    pub(super) fn check_room(&mut self, uid: u32, more: usize) -> Result<(), String> {
        match (self.users.allowed(uid).jobs, self.users.meet(uid)) {
            (most, user) if user.jobs + more > most => Err(format!(
                "{} may have {most} jobs queued or running (max_jobs) and has {}, so nothing was queued; wait, or cancel some",
                user.name, user.jobs
            )),
            _ => Ok(()),
        }
    }

    /// The user's oldest jobs that have ended make way.
    fn check_space(&mut self, uid: u32, more: Bytes) -> Result<(), String> {
        if more > MOST_STORED {
            return Err(format!(
                "a submission's commands and environment are limited to {MOST_STORED}; split it"
            ));
        }
        let measure = |daemon: &Self| daemon.store.size(uid).map_err(|error| error.to_string());
        let mut stored = self.users.meet(uid).stored.map_or_else(|| measure(self), Ok)?;
        if stored + more > MOST_STORED {
            // The running sum counts an environment for each submission, though it may be stored only once.
            stored = measure(self)? + self.journal.arriving_size();
        }
        for spares_recent_groups in [true, false] {
            if stored + more > MOST_STORED {
                let limit = Bytes(MOST_STORED.0 / 2).min(MOST_STORED - more);
                let pruned = self
                    .spared(spares_recent_groups)
                    .and_then(|spared| self.store.prune_users_jobs(uid, limit, &spared));
                self.remove_files(pruned.map_err(|error| error.to_string())?);
                stored = measure(self)? + self.journal.arriving_size();
            }
        }
        self.users.meet(uid).stored = Some(stored);
        if stored + more > MOST_STORED {
            return Err(format!(
                "your jobs' commands and environments are limited to {MOST_STORED} together; wait, or cancel some"
            ));
        }
        Ok(())
    }
}
