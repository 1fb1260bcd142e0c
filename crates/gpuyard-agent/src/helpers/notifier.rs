//! A user's command that is run when something happens to a job, and the helper process that runs it.
//!
//! The helper keeps the deadline, so a hanging command ends even if the daemon is gone.

use std::io::{self, Write};
use std::process::{Child, ExitCode, Stdio};

use gpuyard_api::invocation::Context;
use gpuyard_core::identity::Identity;
use gpuyard_core::process::ProcessId;
use gpuyard_core::raw::Raw;
use gpuyard_core::text::printable;
use gpuyard_core::units::Millis;
use gpuyard_probe::process::ProcessIdExt;
use serde::{Deserialize, Serialize};

use crate::sys::identity::Handover;
use crate::sys::role::Role;
use crate::sys::{os, subprocess};

pub(crate) const LONGEST_LINE: usize = 4096;
/// So that one that hangs leaves room for the others.
pub(crate) const MOST_OF_ONE_COMMAND: usize = 4;
const LONGEST_COMPLAINT: usize = 200;

#[derive(Serialize, Deserialize)]
pub(crate) struct Delivery {
    pub line: String,
    pub cwd: Raw,
    /// A variable without a value is removed, so that none of an outer job's passes for this one's.
    pub details: Vec<(String, Option<String>)>,
    pub deadline: Millis,
}

/// The notifications that were still waiting when a daemon stopped.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Backlog {
    /// The helpers that were running, which go first.
    pub earlier: Vec<ProcessId>,
    pub contexts: Vec<Context>,
    /// Those of one lane are run in order. Each has the index of its context.
    pub lanes: [Vec<(Delivery, usize)>; MOST_OF_ONE_COMMAND],
}

fn helper(role: Role, owner: Option<&Identity>, context: Option<&Context>) -> std::process::Command {
    let mut helper = role.command();
    helper.env_clear().stdout(Stdio::null()).stderr(Stdio::null());
    if let Some(owner) = owner {
        let limits = context.map(|context| context.attributes.limits.clone()).unwrap_or_default();
        Handover { limits, ..Handover::to(owner) }.apply_to(&mut helper);
    }
    helper
}

impl Backlog {
    pub fn spawn(&self, owner: Option<&Identity>) -> io::Result<Child> {
        helper(Role::BacklogNotifier, owner, self.contexts.first())
            .stdin(subprocess::message_file(self, true)?)
            .spawn()
    }
}

impl Delivery {
    /// The helper's output is empty, or the rest of a sentence about the command's failure.
    pub fn spawn(&self, context: &Context, owner: Option<&Identity>) -> io::Result<Child> {
        let input = subprocess::message_file(&(self, context), true)?;
        helper(Role::Notifier, owner, Some(context)).stdin(input).stdout(Stdio::piped()).spawn()
    }

    fn make(&self, context: &Context) -> Result<(), String> {
        let mut shell = std::process::Command::new("/bin/sh");
        shell
            .arg("-c")
            .arg(&self.line)
            .env_clear()
            .envs(context.pairs())
            .env_remove(crate::formats::attempt::MARKER);
        for (name, value) in &self.details {
            match value {
                Some(value) => shell.env(name, value.replace('\0', "")),
                None => shell.env_remove(name),
            };
        }
        // That the folder is gone may be the very news.
        shell.current_dir(Some(self.cwd.as_path()).filter(|folder| folder.is_dir()).unwrap_or("/".as_ref()));
        os::prepare_like_job(&mut shell, context.attributes.clone());
        subprocess::run(shell, self.deadline).map(drop)
    }
}

pub(crate) fn run() -> ExitCode {
    _ = rustix::process::setsid();
    let delivery = serde_json::from_reader::<_, (Delivery, Context)>(io::stdin().lock());
    if let Err(problem) = delivery
        .map_err(|error| format!("could not be read: {error}"))
        .and_then(|(delivery, context)| delivery.make(&context))
    {
        let brief: String = printable(&problem).chars().take(LONGEST_COMPLAINT).collect();
        _ = io::stdout().write_all(brief.as_bytes());
    }
    ExitCode::SUCCESS
}

/// The helper that works through a [`Backlog`].
pub(crate) fn run_backlog() -> ExitCode {
    _ = rustix::process::setsid();
    let Ok(backlog) = serde_json::from_reader::<_, Backlog>(io::stdin().lock()) else {
        return ExitCode::FAILURE;
    };
    // Each of those ends by its deadline.
    while backlog.earlier.iter().any(ProcessId::is_alive) {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    let deliver = |lane: &[(Delivery, usize)]| {
        for (delivery, context) in lane {
            // There is no daemon to tell of a failure.
            _ = backlog.contexts.get(*context).map(|context| delivery.make(context));
        }
    };
    std::thread::scope(|threads| {
        for lane in &backlog.lanes {
            if std::thread::Builder::new().spawn_scoped(threads, || deliver(lane)).is_err() {
                deliver(lane);
            }
        }
    });
    ExitCode::SUCCESS
}
