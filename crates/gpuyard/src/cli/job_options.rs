//! What `run` and `submit` both take.

use std::ffi::OsString;
use std::fmt::Display;
use std::str::FromStr;

use gpuyard_agent::sys::invocation::{self, command_here};
use gpuyard_api::invocation::Command;
use gpuyard_core::job::{MoveMethod, NotifyEvent, Options, Subscription};
use gpuyard_core::request::{Auto, Request};
use gpuyard_core::selector::Selector;
use gpuyard_core::signal::Signal;
use gpuyard_core::units::{Bytes, MilliCpus, Millis};

use super::ids::{self, Ids};

#[derive(clap::Args)]
pub struct JobOptions {
    /// How many GPUs [default: 1, or 0 on a machine with none]
    #[arg(long, value_name = "N", value_parser = count, allow_negative_numbers = true)]
    gpus: Option<u32>,
    /// Share each GPU, booking this much of its memory: a size such as 20G, or auto to learn it [default: whole GPUs]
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
    /// What to call the job [default: its script or program]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Higher goes first
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = priority, allow_negative_numbers = true)]
    priority: i32,
    /// End it after this long, such as 90s, 2h30m or 3d
    #[arg(long, value_name = "DURATION", value_parser = positive::<Millis>, allow_hyphen_values = true)]
    time: Option<Millis>,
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
    /// Put UUIDs in CUDA_VISIBLE_DEVICES, not numbers
    #[arg(long)]
    uuids: bool,
    /// Put it in a group, which ps, wait, cancel and others take as a whole
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    group: Option<String>,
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

fn count(text: &str) -> Result<u32, &'static str> {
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

#[derive(Clone, Copy)]
enum Mem {
    Size(Bytes),
    Auto,
}

fn mem(text: &str) -> Result<Mem, String> {
    if text.trim().eq_ignore_ascii_case("auto") { Ok(Mem::Auto) } else { positive(text).map(Mem::Size) }
}

impl JobOptions {
    pub fn resolve(self, command: Vec<OsString>) -> gpuyard_agent::Result<(Request, Options, Command)> {
        mention_late_option(&command);
        let Self {
            gpus,
            mem,
            model: models,
            cpus,
            ram,
            name,
            priority,
            time,
            after,
            after_group,
            retries,
            signal,
            grace,
            uuids,
            means,
            group,
            max_running,
            pin,
            exclude,
            notify,
            notify_group,
        } = self;
        let (mem, auto) = match mem {
            Some(Mem::Size(size)) => (Some(size), None),
            Some(Mem::Auto) => (None, Some(Auto::ByUser)),
            None => (None, None),
        };
        let request = Request {
            gpus,
            mem,
            auto,
            models,
            cpus,
            ram,
            time,
            viewpoint: invocation::viewpoint(),
            pin,
            exclude,
        };
        Ok((
            request,
            Options {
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
                ..Options::default()
            },
            command_here(command)?,
        ))
    }
}
