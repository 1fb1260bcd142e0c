//! A user's command that is run when something happens to a job, and the helper process that runs it.
//!
//! The helper keeps the deadline, so a hanging command ends even if the daemon is gone.

use std::fmt;
use std::io::{self, Write};
use std::process::{Child, ExitCode, Stdio};
use std::str::FromStr;

use gpuyard_core::text::{one_of, printable};
use gpuyard_core::units::Millis;
use serde::{Deserialize, Serialize};

use crate::identity::{Handover, Identity};
use crate::invocation::{Context, Raw};
use crate::role::Role;
use crate::{errand, os};

pub(crate) const LONGEST_LINE: usize = 4096;
const LONGEST_COMPLAINT: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Start,
    End,
    Stall,
    Idle,
}

impl FromStr for Event {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text, &[Self::Start, Self::End, Self::Stall, Self::Idle])
    }
}

impl fmt::Display for Event {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Start => "start",
            Self::End => "end",
            Self::Stall => "stall",
            Self::Idle => "idle",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    /// For `sh -c`.
    pub line: String,
    /// All of them, if empty.
    pub events: Vec<Event>,
}

impl Subscription {
    pub(crate) fn wants(&self, event: Event) -> bool {
        self.events.is_empty() || self.events.contains(&event)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Delivery {
    pub line: String,
    pub cwd: Raw,
    pub context: Context,
    /// A variable without a value is removed, so that none of an outer job's passes for this one's.
    pub details: Vec<(String, Option<String>)>,
    pub deadline: Millis,
}

impl Delivery {
    /// The helper's output is empty, or the rest of a sentence about the command's failure.
    pub fn spawn(&self, owner: Option<&Identity>) -> io::Result<Child> {
        let mut helper = Role::Notifier.command();
        helper.env_clear();
        if let Some(owner) = owner {
            Handover { limits: self.context.attributes.limits.clone(), ..Handover::to(owner) }
                .apply_to(&mut helper);
        }
        helper
            .stdin(crate::lines::in_memory(self, true)?)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
    }

    fn make(self) -> Result<(), String> {
        let mut shell = std::process::Command::new("/bin/sh");
        shell
            .arg("-c")
            .arg(&self.line)
            .env_clear()
            .envs(self.context.pairs())
            .env_remove(crate::attempt::MARKER);
        for (name, value) in &self.details {
            match value {
                Some(value) => shell.env(name, value.replace('\0', "")),
                None => shell.env_remove(name),
            };
        }
        // That the folder is gone may be the very news.
        shell.current_dir(Some(self.cwd.as_path()).filter(|folder| folder.is_dir()).unwrap_or("/".as_ref()));
        let cpus = self.context.attributes.cpus.clone();
        os::prepare_job(&mut shell, Some(self.context.attributes), cpus);
        errand::run(shell, self.deadline).map(drop)
    }
}

pub(crate) fn run() -> ExitCode {
    _ = rustix::process::setsid();
    let delivery = serde_json::from_reader::<_, Delivery>(io::stdin().lock());
    if let Err(problem) =
        delivery.map_err(|error| format!("could not be read: {error}")).and_then(Delivery::make)
    {
        let brief: String = printable(&problem).chars().take(LONGEST_COMPLAINT).collect();
        _ = io::stdout().write_all(brief.as_bytes());
    }
    ExitCode::SUCCESS
}
