//! The small process that runs one attempt of a job, so that the job needs no daemon once it has started.
//!
//! It is a subreaper, so every process that the job starts stays its descendant. It keeps the time limit, copies
//! output to the log, waits for work that the job leaves in the background, ends the rest, and only then records the outcome.

mod background;
mod bounds;
mod branch;
mod code;
mod containers;
mod ending;
mod gpu_users;
mod hook_watch;
mod oom_detect;
mod output;
pub mod output_copier;
mod relay;
pub mod spawner;
mod spool;
mod start;
mod supervisor;
mod time_limit;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, ExitCode, Stdio};
use std::time::Duration;

use gpuyard_api::invocation::{Command, Context};
use gpuyard_api::order::{HookMode, Order};
use gpuyard_core::job::JobId;
use gpuyard_core::outcome::{Cause, Outcome};
use gpuyard_core::process::ProcessId;
use gpuyard_core::raw::Raw;
use gpuyard_probe::cgroup::Cgroups;
use gpuyard_probe::process::ProcessIdExt;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use self::bounds::Bounds;
use self::containers::Containers;
pub use self::output::Destination;
use self::output::Output;
use self::relay::Relay;
pub use self::relay::{Report, relayed};
pub use self::spawner::Spawner;
use self::supervisor::{Links, Supervisor};
use crate::client::Client;
use crate::formats::attempt::{Files, outcome_now};
use crate::formats::claims;
use crate::formats::home::Home;
use crate::helpers::code::WorkingCopy;
use crate::helpers::hook::{self, Hook};
use crate::sys::error::{Doing, Result};
use crate::sys::identity::Handover;
use crate::sys::role::Role;
use crate::sys::{os, subprocess};
use gpuyard_core::policy::outcome::OWN_FAILURE;

/// Everything that a shim needs.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub order: Order,
    pub attempts: Raw,
    pub command: Command,
    pub setting: Setting,
}

#[derive(Serialize, Deserialize)]
pub enum Setting {
    Detached {
        context: Context,
        destination: Destination,
    },
    /// The job inherits everything from the shim, and the shim from `run`, which listens on this socket.
    Foreground {
        client: RawFd,
        /// The home of the service, which the shim asks to be put in the job's cgroup.
        service: Option<Raw>,
    },
}

impl Launch {
    /// `stdin` is the shim's own, and the job's only in the foreground.
    pub fn spawn(&self, stdin: Stdio, handover: Option<Handover>) -> Result<Child> {
        let spawn = || {
            let file = subprocess::message_file(self, false)?;
            let mut command = Role::Shim.command();
            command.args([title_word(self.order.job), file.as_raw_fd().to_string()]).stdin(stdin);
            if let Setting::Detached { .. } = self.setting {
                detach_from_daemon(&mut command);
            }
            if let Some(handover) = &handover {
                handover.apply_to(&mut command);
            }
            command.spawn()
        };
        spawn().doing("start the job's shim")
    }

    fn receive() -> io::Result<Self> {
        let number = std::env::args()
            .nth(2)
            .and_then(|number| number.parse().ok())
            .ok_or(io::ErrorKind::InvalidInput)?;
        subprocess::read_message(os::inherited(number)?)
    }
}

/// What `ps` shows after a shim's name.
fn title_word(job: JobId) -> String {
    format!("job-{job}")
}

/// Keeps the daemon's environment and log from a helper.
fn detach_from_daemon(helper: &mut std::process::Command) {
    helper.env_clear().stdout(Stdio::null()).stderr(Stdio::null());
    // Where Slurm has no cgroups, a monitor tells a job's allocation by this.
    if let Some(job) = std::env::var_os("SLURM_JOB_ID") {
        helper.env("SLURM_JOB_ID", job);
    }
}

pub fn run() -> ExitCode {
    match Launch::receive() {
        Ok(launch) => serve(launch, None),
        Err(_) => ExitCode::from(OWN_FAILURE),
    }
}

/// A forked shim is given the spawner's `cgroups`, which saves it reading the long list of mounts.
fn serve(launch: Launch, cgroups: Option<Cgroups>) -> ExitCode {
    let mut relay = match launch.setting {
        Setting::Foreground { client, .. } => {
            os::inherited(client).ok().map(|socket| Relay::new(UnixStream::from(socket)))
        }
        Setting::Detached { .. } => {
            _ = rustix::process::setsid();
            None
        }
    };
    let report = match run_attempt(launch, cgroups, &mut relay) {
        Ok(outcome) => outcome.map_or(Report::Void, Report::Ended),
        Err(error) => Report::Failed(error.to_string()),
    };
    if let Some(relay) = relay {
        relay.report(&report);
    }
    ExitCode::SUCCESS
}

/// `None` if the attempt was not ours to run.
fn run_attempt(
    launch: Launch,
    cgroups: Option<Cgroups>,
    relay: &mut Option<Relay>,
) -> Result<Option<Outcome>> {
    // Only a job's own end ends its shim: `pkill gpuyard` and a terminal's signals must not.
    os::restore_default(libc::SIGCHLD);
    let others = [Signal::SIGCHLD, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGXFSZ];
    let signals = os::catch(relayed().chain(others)).doing("catch signals")?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).doing("become a subreaper")?;
    let own = os::this_process()?;

    let Launch { order, attempts, command, setting } = launch;
    if let (Setting::Foreground { service: Some(root), .. }, Some(_)) = (&setting, &order.confinement)
        && !Client::at(Home::service_in(root.as_path().to_owned()), |_| ()).enter(order.job, &order.token)?
    {
        return Ok(None);
    }
    let files = Files::new(attempts.as_path(), &order.token);
    let Ok(control) = files.listen() else { return Ok(None) };
    // The pipe must not break before the outcome is written, or the daemon would look too early.
    let _open_to_the_end = control.try_clone();
    let Some(mut record) = files.take(own)? else { return Ok(None) };
    let mut claim = order.claim.as_ref().and_then(|path| claims::Held::take(path.as_path(), own));
    if let Some(relay) = relay {
        relay.report(&Report::Started);
    }

    let (context, mut output) = match setting {
        Setting::Detached { context, destination } => (Some(context), Some(Output::new(&destination))),
        Setting::Foreground { .. } => (None, None),
    };
    let (mut bounds, cgroup_procs_files) = Bounds::set(&order, cgroups);
    if let Some(cgroup) = &bounds.cgroup {
        record.confined(Some(cgroup));
    }
    let state = attempts.as_path().parent().unwrap_or(attempts.as_path());
    let hook_folder = if order.hook == HookMode::Off { None } else { hook::install(state).ok() };
    let hook = hook_folder.map(|code| Hook {
        code,
        rings: gpuyard_probe::rings::folder_for(&order.token),
        mode: order.hook,
        cpu_weight: bounds.cgroup.as_ref().and_then(hook::cpu_weight),
    });
    let copy = code::prepare(&order, context.as_ref(), &mut record);
    let detached = context.as_ref().zip(output.as_mut());
    let detached = detached.map(|(context, output)| start::Detached { context, output });
    let started = copy.as_ref().map_err(|reason| start::own_failure(reason.clone())).and_then(|copy| {
        let aids = start::Aids { hook, copy: copy.as_ref() };
        start::start(&order, command, detached, cgroup_procs_files, aids, &attempts, own)
    });
    let mut outcome = match started {
        Ok(started) => {
            if !started.is_confined {
                bounds.do_without_cgroup();
                record.confined(None);
            }
            if let Some(main) = ProcessId::of(started.pid) {
                record.spawned(main);
            }
            let links = Links {
                signals,
                control,
                containers: Containers::new(&files, context.as_ref()),
                record: &mut record,
                claim: claim.as_mut(),
                relay: relay.as_mut(),
                output: output.as_mut(),
            };
            Supervisor::new(&order, own, started, links).run(&mut bounds)
        }
        Err(start::Failure { exit_code, cause }) => {
            if let (Cause::Unstartable(reason), Some(output)) = (&cause, &mut output) {
                output.write(format!("gpuyard: {reason}\n").as_bytes());
            }
            outcome_now(exit_code, cause)
        }
    };
    bounds.close(own, &mut outcome);
    outcome.warnings.extend(copy.ok().flatten().and_then(WorkingCopy::close));
    hook::store(&order.token, None, state, order.job);
    let oom_detect = output.as_ref().map(Output::oom_detect);
    outcome.out_of_memory = outcome.exit_code != 0
        && (oom_detect::guard_saw_it(&order) || oom_detect::say_out_of_memory(oom_detect, &files));
    if let Some(output) = output {
        output.close(&mut outcome);
    }
    // A copy-on-write disk that is full refuses even this. The outcome is worth waiting for space.
    while record.ended(&outcome).is_err_and(|error| crate::sys::error::is_lack_of_space(&error)) {
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(Some(outcome))
}
