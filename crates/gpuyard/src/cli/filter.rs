//! Narrowing a list of jobs.

use gpuyard_api::view::JobView;
use gpuyard_core::job::JobState;
use gpuyard_core::text::one_of;

const STATES: [JobState; 8] = [
    JobState::Queued,
    JobState::Running,
    JobState::Moving,
    JobState::Suspended,
    JobState::Succeeded,
    JobState::Failed,
    JobState::Cancelled,
    JobState::Lost,
];

#[derive(clap::Args)]
pub struct Filter {
    /// Only jobs in one of these states, such as queued or failed,lost
    #[arg(long, value_delimiter = ',', value_parser = |text: &str| one_of(text, &STATES))]
    state: Vec<JobState>,
    /// Only this user's jobs
    #[arg(long)]
    pub user: Option<String>,
    /// Only jobs with this name
    #[arg(long)]
    name: Option<String>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.state.is_empty() && self.user.is_none() && self.name.is_none()
    }

    pub fn wants_ended(&self) -> bool {
        self.state.iter().any(|state| state.is_final())
    }

    pub fn allows(&self, job: &JobView) -> bool {
        (self.state.is_empty() || self.state.contains(&job.state))
            && self.user.as_ref().is_none_or(|user| *user == job.user)
            && self.name.as_ref().is_none_or(|name| *name == job.name)
    }
}

/// Whether it is the caller's, and isn't the job that the caller runs in.
pub fn is_own(job: &JobView) -> bool {
    let outer = std::env::var("GPUYARD_JOB_UUID").ok();
    job.uid.is_none_or(|uid| uid == rustix::process::geteuid().as_raw())
        && job.uuid.is_none_or(|uuid| Some(uuid.to_string()) != outer)
}
