//! What `run` and `submit` both take.

use std::ffi::OsString;
use std::fmt::Display;
use std::str::FromStr;

use gpuyard_agent::client::Batch;
use gpuyard_agent::helpers::code::outside_own_copy;
use gpuyard_agent::sys::invocation::{self, command_here};
use gpuyard_api::invocation::Context;
use gpuyard_core::job::{Mem, MoveMethod, NotifyEvent, Options, Subscription, Update};
use gpuyard_core::request::{Auto, Request};
use gpuyard_core::selector::Selector;
use gpuyard_core::signal::Signal;
use gpuyard_core::units::{Bytes, MilliCpus, Millis};

use super::ids::{self, Ids};
use super::moment::{self, Moment};
use super::{code, variables};

// What `update` and `rerun` take too.
#[derive(clap::Args)]
pub struct Resources {
    /// How many GPUs [default: 1, or 0 on a machine with none]
    #[arg(long, value_name = "N", value_parser = count, allow_negative_numbers = true)]
    gpus: Option<u32>,
    /// Share each GPU, booking this much of its memory: a size such as 20G, auto to learn it, or whole [default: whole]
    #[arg(long, value_name = "SIZE", value_parser = mem, allow_hyphen_values = true)]
    mem: Option<Mem>,
    /// Only GPUs with this in their name, such as a100, or with any of a100,h100
    #[arg(long, value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    model: Vec<String>,
    /// Choose only among these GPUs, by index or UUID, such as 0,2
    #[arg(long, value_name = "GPU", value_delimiter = ',')]
    pin: Vec<Selector>,
    /// Keep off these GPUs, by index or UUID
    #[arg(long, value_name = "GPU", value_delimiter = ',')]
    exclude: Vec<Selector>,
    /// Book this many CPU cores, such as 8 or 0.5
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    cpus: Option<MilliCpus>,
    /// Book this much RAM, such as 32G
    #[arg(long, value_name = "SIZE", value_parser = positive::<Bytes>, allow_hyphen_values = true)]
    ram: Option<Bytes>,
    /// End it after this long, such as 90s, 2h30m or 3d
    #[arg(long, value_name = "DURATION", value_parser = positive::<Millis>, allow_hyphen_values = true)]
    time: Option<Millis>,
    /// Don't start before this: a duration such as 2h, a time such as 22:00, or a date
    #[arg(long, value_name = "WHEN", value_parser = moment::of_begin)]
    begin: Option<Moment>,
}

impl Resources {
    pub fn into_update(self) -> Update {
        let Self { gpus, mem, model, pin, exclude, cpus, ram, time, begin } = self;
        Update {
            gpus,
            mem,
            models: (!model.is_empty()).then_some(model),
            pin: (!pin.is_empty()).then_some(pin),
            exclude: (!exclude.is_empty()).then_some(exclude),
            cpus,
            ram,
            time,
            begin: begin.map(Moment::future),
            ..Update::default()
        }
    }
}

#[derive(clap::Args)]
pub struct JobOptions {
    #[command(flatten)]
    resources: Resources,
    /// What to call the job [default: its script or program]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Higher goes first
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = priority, allow_negative_numbers = true)]
    priority: i32,
    /// Start only once these jobs have succeeded; commas, spaces or line ends may separate them
    #[arg(long, value_name = "ID")]
    after: Vec<Ids>,
    /// Start only once every job that this group has now has succeeded
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    after_group: Vec<String>,
    /// Run it again, up to this many times, if it fails
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count, allow_negative_numbers = true)]
    retries: u32,
    /// Whether it may be moved, suspended or preempted: never, restart (it saves on --signal) or live (experimental)
    #[arg(long = "move", value_name = "HOW", default_value = "never")]
    means: MoveMethod,
    /// The first signal for a cancel, the time limit or a move [default: TERM]
    #[arg(long)]
    signal: Option<Signal>,
    /// The time from that signal to KILL [default: 10s]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    grace: Option<Millis>,
    /// Run the git checkout as it is now, whatever is edited later; data and output stay in the real folder
    #[arg(long)]
    snapshot: bool,
    /// Put UUIDs in CUDA_VISIBLE_DEVICES, not numbers
    #[arg(long)]
    uuids: bool,
    /// Put it in a group, which ps, wait, cancel and others take as a whole
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    group: Option<String>,
    /// What `gpuyard usage --by project` puts its use down to
    #[arg(long, value_name = "NAME", env = "GPUYARD_PROJECT", hide_env_values = true)]
    project: Option<String>,
    /// Give it this variable, which matters most with --server: a job there gets no others of yours
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub env: Vec<OsString>,
    /// Let only this many of its group run at once
    #[arg(long, value_name = "N", value_parser = at_least_one, allow_negative_numbers = true)]
    max_running: Option<usize>,
    #[command(flatten)]
    notify: Notify,
    /// Like --notify, with one start and one end for the whole group
    #[arg(long, value_name = "COMMAND", group = "subscription", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    notify_group: Option<String>,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("subscription").multiple(true))]
pub struct Notify {
    /// Run this shell command on the job's start, end, stall and idle, with $GPUYARD_EVENT, $GPUYARD_SUMMARY and more
    #[arg(long = "notify", value_name = "COMMAND", group = "subscription", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    line: Option<String>,
    /// Notify only of these events, such as end,stall [default: all]
    #[arg(long = "notify-on", value_name = "EVENT", value_delimiter = ',', requires = "subscription")]
    events: Vec<NotifyEvent>,
}

impl Notify {
    fn with(&self, line: Option<String>) -> Option<Box<Subscription>> {
        line.map(|line| Box::new(Subscription { line, events: self.events.clone() }))
    }

    pub fn subscription(&self) -> Option<Box<Subscription>> {
        self.with(self.line.clone())
    }
}

pub fn priority(text: &str) -> Result<i32, &'static str> {
    text.trim().parse().map_err(|_| "it must be a whole number, such as 10 or -1")
}

pub fn gpu_index(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "it must be a GPU's index, as `gpuyard gpus` shows")
}

pub fn pid(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "it must be one process id, such as 4242")
}

fn at_least_one(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().ok().filter(|number| *number > 0).ok_or("it must be a whole number, more than zero")
}

pub fn count(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "it must be a whole number, 0 or more")
}

pub fn positive<T: FromStr<Err: Display> + Default + PartialEq>(text: &str) -> Result<T, String> {
    let value = text.parse::<T>().map_err(|error| error.to_string())?;
    if value == T::default() { Err("it must be more than zero".to_owned()) } else { Ok(value) }
}

/// Without a `--`, one of ours that follows the command was probably meant for us.
fn mention_late_option(command: &[OsString]) {
    let is_ours = |name: &&str| ["--mem", "--gpus", "--each", "--max-running"].contains(name);
    let late = command.iter().filter_map(|word| word.to_str()?.split('=').next()).find(is_ours);
    if let Some(name) = late.filter(|_| !std::env::args_os().any(|word| word == "--")) {
        super::output::notice(&format!(
            "{name} comes after the command, so it is passed to that; put gpuyard's options first, then --"
        ));
    }
}

fn mem(text: &str) -> Result<Mem, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "auto" => Ok(Mem::Auto),
        "whole" => Ok(Mem::Whole),
        _ => positive(text).map(Mem::Size),
    }
}

impl JobOptions {
    /// For `run` and `shell`, whose job inherits this process's environment.
    pub fn adopt_variables(&self) -> anyhow::Result<()> {
        variables::adopt(&variables::resolve(&self.env)?)
    }

    /// A job that `travels` to another server gets its context, its GPUs' mask and the record of its code there.
    pub fn resolve(self, command: Vec<OsString>, travels: bool) -> anyhow::Result<Batch> {
        mention_late_option(&command);
        let Self {
            resources,
            name,
            priority,
            after,
            after_group,
            retries,
            signal,
            grace,
            snapshot,
            uuids,
            means,
            group,
            max_running,
            notify,
            notify_group,
            project,
            env,
        } = self;
        let mut context = if travels { Context::default() } else { invocation::capture_context() };
        for (name, value) in variables::resolve(&env)? {
            context.set(name, value);
        }
        let Resources { gpus, mem, model: models, pin, exclude, cpus, ram, time, begin } = resources;
        let wants_whole = mem == Some(Mem::Whole);
        let (mem, auto) = match mem {
            Some(Mem::Size(size)) => (Some(size), None),
            Some(Mem::Auto) => (None, Some(Auto::ByUser)),
            Some(Mem::Whole) | None => (None, None),
        };
        let request = Request {
            gpus,
            mem,
            auto,
            wants_whole,
            models,
            cpus,
            ram,
            time,
            viewpoint: if travels { Default::default() } else { invocation::viewpoint() },
            pin,
            exclude,
        };
        let mut command = command_here(command)?;
        // The copy that a job with a snapshot runs from goes at its end.
        if let Some(real) = outside_own_copy(command.cwd.as_path()) {
            command.cwd = real.into();
        }
        let code = match (snapshot, travels) {
            (true, _) => Some(code::snapshot(&command, travels)?),
            (false, true) => None,
            (false, false) => code::record(&command),
        };
        let options = Options {
            project: project.filter(|name| !name.is_empty()),
            is_named: name.is_some(),
            name,
            priority,
            after: ids::flatten(&after),
            after_groups: after_group,
            retries,
            signal,
            grace,
            uuids,
            means,
            group,
            max_running,
            notify: notify.subscription(),
            notify_group: notify.with(notify_group),
            begin: begin.map(Moment::future),
            code,
            ..Options::default()
        };
        Ok(Batch { request, options, command, context, more: Vec::new() })
    }
}
