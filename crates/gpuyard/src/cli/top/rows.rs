//! The lines of the lists: jobs, outside processes and the queue, filtered and in order.

use gpuyard_api::view::{JobView, TopSnapshot};
use gpuyard_core::job::{JobId, JobState, MoveRecord};
use gpuyard_core::metrics::usage::Consumer;
use gpuyard_core::units::Millis;

use crate::cli::{figures, table};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Key {
    Own(JobId),
    Colleagues(Option<String>, JobId),
    Process(u32),
}

pub struct Row<'a> {
    pub key: Key,
    /// A job that has only just started has none yet.
    pub usage: Option<&'a Consumer>,
    /// Only for this user's jobs.
    pub job: Option<&'a JobView>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Id,
    User,
    Name,
    Gpu,
    Memory,
    Busy,
    Cpu,
    Ram,
}

impl Order {
    const ALL: [Self; 8] =
        [Self::Id, Self::User, Self::Name, Self::Gpu, Self::Memory, Self::Busy, Self::Cpu, Self::Ram];

    pub fn next(self) -> Self {
        Self::ALL[(self as usize + 1) % Self::ALL.len()]
    }
}

const MOVE_SHOWN_FOR: Millis = Millis::seconds(30);

impl<'a> Row<'a> {
    pub fn is_queued(&self) -> bool {
        self.job.is_some_and(|job| job.state == JobState::Queued)
    }

    pub fn id(&self) -> String {
        match &self.key {
            Key::Own(id) | Key::Colleagues(_, id) => id.to_string(),
            Key::Process(pid) => format!("p{pid}"),
        }
    }

    pub fn name(&self) -> Option<&'a str> {
        self.job.map(|job| job.name.as_str()).or_else(|| self.usage?.name.as_deref())
    }

    pub fn user(&self) -> Option<&'a str> {
        self.job.map(|job| job.user.as_str()).or_else(|| self.usage?.user.as_deref())
    }

    pub fn places(&self) -> Option<String> {
        self.usage.and_then(figures::places).or_else(|| table::gpus(self.job?))
    }

    pub fn age(&self) -> Option<Millis> {
        let running = || Some(figures::whole_seconds(gpuyard_agent::now() - self.usage?.started_ms?));
        self.job.map_or_else(running, table::elapsed)
    }

    /// The daemon passes on nobody else's, but `ps` would show it here.
    pub fn command(&self) -> Option<String> {
        let outside = || gpuyard_probe::tasks::command_line(self.usage?.pid?, self.name()?);
        self.job.map(table::command).or_else(outside)
    }

    /// What most deserves saying, and whether it is a warning.
    pub fn note(&self) -> (String, bool) {
        if let Some(reason) = self
            .job
            .filter(|job| matches!(job.state, JobState::Moving | JobState::Suspended))
            .and_then(|job| job.reason.as_ref())
        {
            let is_suspended = self.job.is_some_and(|job| job.state == JobState::Suspended);
            return (format!("{}{reason}", if is_suspended { "suspended: " } else { "" }), true);
        }
        let idle =
            self.usage.filter(|usage| usage.held_idle).map(|usage| figures::idleness(usage.totals.idle_ms));
        let training = self.usage.and_then(|usage| usage.training.as_ref());
        let live = training.map(crate::cli::report::text::live);
        let alarm = live.clone().and_then(|(text, is_alarm)| is_alarm.then_some(text));
        let is_recent = |view: &&MoveRecord| {
            gpuyard_agent::now() < view.began_ms + view.took_ms.unwrap_or_default() + MOVE_SHOWN_FOR
        };
        let moved = self.job.and_then(|job| job.moves.last()).filter(is_recent).map(MoveRecord::to_string);
        let warning = alarm
            .or(moved)
            .or(idle)
            .or_else(|| figures::unused_gpus(self.job?))
            .or_else(|| self.job?.warnings.last().cloned());
        let plain = || match (&self.key, self.job) {
            (_, Some(job)) => match training.zip(live.as_ref()) {
                Some((training, (progress, _))) => {
                    format!("{}, {progress}: {}", training.phase, table::command(job))
                }
                None => table::command(job),
            },
            (Key::Process(_), _) => {
                let place = self.usage.and_then(figures::origin).unwrap_or_else(|| "outside".to_owned());
                self.command().map_or_else(|| place.clone(), |command| format!("{place}: {command}"))
            }
            _ => "in another queue".to_owned(),
        };
        warning.map_or_else(|| (plain(), false), |warning| (warning, true))
    }

    /// Every word must be somewhere in it. `gpu:2` means that it is on GPU 2.
    fn matches(&self, filter: &str) -> bool {
        let command = self.command().unwrap_or_default();
        let parts = [
            &self.id(),
            self.name().unwrap_or_default(),
            self.user().unwrap_or_default(),
            &self.note().0,
            &command,
        ];
        let text = parts.join(" ").to_lowercase();
        filter.to_lowercase().split_whitespace().all(|word| match word.strip_prefix("gpu:") {
            Some(index) => {
                self.usage.iter().flat_map(|usage| &usage.gpus).any(|on| on.index.to_string() == index)
            }
            None => text.contains(word),
        })
    }

    /// Names and numbers go up, and amounts down. What is unknown comes last.
    fn rank(&self, order: Order) -> (i64, Option<&'a str>) {
        let most_first = |amount: fn(&Consumer) -> Option<f32>| {
            (self.usage.and_then(amount).map_or(1, |amount| -(amount * 100.0) as i64), None)
        };
        match order {
            Order::Id => (0, None),
            Order::User => (self.user().is_none().into(), self.user()),
            Order::Name => (self.name().is_none().into(), self.name()),
            Order::Gpu => {
                (self.usage.and_then(|usage| usage.gpus.first()).map_or(i64::MAX, |on| on.index.into()), None)
            }
            Order::Memory => most_first(|usage| Some(usage.gpu_memory_bytes?.0 as f32)),
            Order::Busy => most_first(|usage| usage.gpu_utilization_percent),
            Order::Cpu => most_first(|usage| usage.cpu_cores),
            Order::Ram => most_first(|usage| Some(usage.ram_bytes?.0 as f32)),
        }
    }
}

/// What runs, in `order`, and then the queue in its own.
pub fn list<'a>(look: &'a TopSnapshot, filter: &str, order: Order, reversed: bool) -> Vec<Row<'a>> {
    let measured = look.snapshot.iter().flat_map(|snapshot| snapshot.jobs.iter().chain(&snapshot.processes));
    let own = look.jobs.iter().map(|job| {
        let usage = measured.clone().find(|usage| usage.own && usage.job == Some(job.id));
        Row { key: Key::Own(job.id), usage: usage.filter(|_| job.state != JobState::Queued), job: Some(job) }
    });
    let mut others: Vec<_> = measured.clone().filter(|usage| !usage.own).collect();
    others.sort_by_key(|usage| (usage.pid, &usage.user, usage.job));
    let others = others.into_iter().filter_map(|usage| {
        let key =
            usage.job.map(|id| Key::Colleagues(usage.user.clone(), id)).or(usage.pid.map(Key::Process))?;
        Some(Row { key, usage: Some(usage), job: None })
    });
    let shown = own.chain(others).filter(|row| filter.is_empty() || row.matches(filter));
    let (queued, mut running): (Vec<_>, Vec<_>) = shown.partition(Row::is_queued);
    running.sort_by_key(|row| row.rank(order));
    if reversed {
        running.reverse();
    }
    running.into_iter().chain(queued).collect()
}
