use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;

use comfy_table::{Cell, Color};
use gpuyard_agent::client::Client;
use gpuyard_agent::formats::home::Home;
use gpuyard_api::view::{JobView, MOST_UNFOLDED, Omitted};
use gpuyard_core::job::JobState;
use gpuyard_core::text::{count, list};

use super::filter::Filter;
use super::report::text;
use super::table::{self, cell, optional};
use super::{moment, output};

const HELP: &str = "\
Examples:
  gpuyard ps
  gpuyard ps --all --group lr
  gpuyard ps --state failed,lost

MEM is the GPU memory that a job uses, and after the slash what it booked. START is an estimate for a job that \
waits, or ? if that is unknown. DETAIL says why it waits.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Ps {
    /// Include jobs that have ended
    #[arg(short, long)]
    all: bool,
    /// Only the jobs of this group, one by one
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    #[command(flatten)]
    filter: Filter,
    /// Every waiting job, however long the queue is
    #[arg(long)]
    full: bool,
    /// Print an array of jobs
    #[arg(long)]
    json: bool,
}

impl Ps {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        let (mut jobs, omitted) =
            if self.all || self.full || self.json || self.group.is_some() || !self.filter.is_empty() {
                (client.list(self.all || self.filter.wants_ended(), self.group.as_deref())?, Vec::new())
            } else {
                client.overview()?
            };
        jobs.retain(|job| self.filter.allows(job));
        if client.home.is_service && !client.home.is_private {
            mention_own_daemon();
        }
        self.print(jobs, &omitted, client.home.is_service).map(|()| ExitCode::SUCCESS)
    }

    /// What each server is asked, in the words of any release.
    pub fn query(&self) -> Vec<String> {
        let all = (self.all || self.filter.wants_ended()).then(|| "--all".to_owned());
        let group = self.group.as_ref().map(|name| format!("--group={name}"));
        ["ps".to_owned(), "--json".to_owned()].into_iter().chain(all).chain(group).collect()
    }

    pub fn print_merged(&self, mut jobs: Vec<JobView>) -> anyhow::Result<()> {
        jobs.retain(|job| self.filter.allows(job));
        let has_users = jobs.iter().any(|job| job.uid.is_some());
        self.print(jobs, &[], has_users)
    }

    fn print(&self, mut jobs: Vec<JobView>, omitted: &[Omitted], has_users: bool) -> anyhow::Result<()> {
        if self.json {
            return output::json(&jobs);
        }
        if jobs.is_empty() {
            let among = self.group.as_ref().map(|group| format!(" of group {group}")).unwrap_or_default();
            output::notice(&if !self.filter.is_empty() {
                "there is no such job".to_owned()
            } else if self.all {
                "no jobs yet".to_owned()
            } else {
                format!("no job{among} is running or queued; --all shows those that have ended")
            });
            return Ok(());
        }
        // The past, the present, then the queue in its order.
        jobs.sort_by_key(|job| {
            (job.state == JobState::Queued, !job.state.is_final(), job.position.unwrap_or(usize::MAX))
        });
        let columns = Columns {
            user: has_users,
            phase: jobs.iter().any(|job| job.training.is_some()),
            start: jobs.iter().any(|job| job.state == JobState::Queued),
        };
        columns.print(&jobs, omitted, self.group.is_none() && self.filter.is_empty())
    }
}

/// Jobs from before the service was installed are still in it.
fn mention_own_daemon() {
    let status = Home::own().and_then(|home| Client::at(home, |_| ()).status());
    if let Some(jobs) =
        status.ok().flatten().map(|own| own.running_jobs + own.queued_jobs).filter(|jobs| *jobs > 0)
    {
        output::notice(&format!(
            "your own daemon still has {}; `GPUYARD_OWN=1 gpuyard ps` lists them",
            count(jobs, "job")
        ));
    }
}

/// Those that aren't always there.
#[derive(Clone, Copy)]
struct Columns {
    user: bool,
    phase: bool,
    start: bool,
}

impl Columns {
    fn print(self, jobs: &[JobView], omitted: &[Omitted], folds: bool) -> anyhow::Result<()> {
        type Key<'a> = (&'a str, &'a str, &'a Option<String>);
        fn key(job: &JobView) -> Option<Key<'_>> {
            Some((&job.user, job.group.as_deref()?, &job.server))
        }
        let rest_of = |(user, name, _): Key| {
            omitted.iter().find(|rest| rest.user == user && rest.group.as_deref() == Some(name))
        };
        let mut groups: BTreeMap<Key, Vec<&JobView>> = BTreeMap::new();
        for job in jobs.iter().filter(|_| folds) {
            if let Some(group) = key(job) {
                groups.entry(group).or_default().push(job);
            }
        }
        groups.retain(|group, members| members.len() > MOST_UNFOLDED || rest_of(*group).is_some());
        let mut above = None;
        let rows = jobs.iter().filter_map(|job| {
            let cells = match key(job).and_then(|group| groups.get_key_value(&group)) {
                Some((_, members)) if members[0].id != job.id => return None,
                Some((group, members)) => {
                    above = None;
                    folded(group.1, members, rest_of(*group), self)
                }
                None => row(job, above.replace(job), self),
            };
            Some(self.with_user(cells, cell(&job.user)))
        });
        let others = omitted.iter().filter(|rest| rest.group.is_none()).map(|rest| {
            let mut cells = vec![
                cell(format!("{}-{}", rest.ids.0, rest.ids.1)),
                cell(table::ABSENT),
                table::state(JobState::Queued),
            ];
            cells.extend(
                (0..3 + usize::from(self.start) + usize::from(self.phase)).map(|_| cell(table::ABSENT)),
            );
            cells.push(cell(format!("{} more; --full lists them", rest.queued + rest.held)));
            self.with_user(cells, cell(&rest.user))
        });
        let mut header = self.with_user(vec!["ID", "NAME", "STATE", "GPU", "MEM", "TIME"], "USER");
        if self.start {
            header.push("START");
        }
        if self.phase {
            header.push("PHASE");
        }
        header.push("DETAIL");
        table::print_with_details(
            &header,
            &["ID", "NAME", "STATE", "GPU", "TIME", "START"],
            rows.chain(others),
        )
    }

    fn with_user<T>(self, mut cells: Vec<T>, user: T) -> Vec<T> {
        cells.splice(1..1, self.user.then_some(user));
        cells
    }
}

fn folded(name: &str, members: &[&JobView], rest: Option<&Omitted>, columns: Columns) -> Vec<Cell> {
    let mut counts: Vec<(String, usize)> = Vec::new();
    let shown =
        members.iter().map(|job| (if job.held { "held".to_owned() } else { job.state.to_string() }, 1));
    let unshown = rest
        .into_iter()
        .flat_map(|rest| [("queued".to_owned(), rest.queued), ("held".to_owned(), rest.held)]);
    for (state, more) in shown.chain(unshown).filter(|(_, more)| *more > 0) {
        match counts.iter_mut().find(|(known, _)| *known == state) {
            Some((_, count)) => *count += more,
            None => counts.push((state, more)),
        }
    }
    let (ids, live) = (
        members
            .iter()
            .map(|job| job.id.0)
            .chain(rest.into_iter().flat_map(|rest| [rest.ids.0.0, rest.ids.1.0])),
        members.iter().filter(|job| !job.state.is_final()),
    );
    let gpus: BTreeSet<_> = live.clone().flat_map(|job| &job.gpus).collect();
    let first_wait =
        live.filter_map(|job| job.reason.as_ref()).next().map(|reason| format!("; next: {reason}"));
    let counts = list(counts.iter().map(|(state, count)| format!("{count} {state}")), usize::MAX);
    let mut cells = vec![
        cell(table::on_server(
            &members[0].server,
            format!("{}-{}", ids.clone().min().unwrap_or(0), ids.max().unwrap_or(0)),
        )),
        cell(table::shortened(name, 20)),
        cell("group"),
        optional((!gpus.is_empty()).then(|| list(gpus, 8).replace(", ", ","))),
    ];
    cells.extend([cell(table::ABSENT), cell(table::ABSENT)]);
    if columns.start {
        cells.push(optional(members.iter().find_map(|job| start(job))));
    }
    if columns.phase {
        cells.push(cell(table::ABSENT));
    }
    cells.push(cell(counts + &first_wait.unwrap_or_default()));
    cells
}

fn row(job: &JobView, above: Option<&JobView>, columns: Columns) -> Vec<Cell> {
    let booked = job
        .booked_bytes
        .filter(|_| !job.books_whole_gpus)
        .or(job.request.mem_bytes)
        .map_or("whole".to_owned(), |mem| mem.to_string());
    let memory = job.gpu_memory_used_bytes.map_or(booked.clone(), |used| format!("{used}/{booked}"));
    let waits_alike = job.state == JobState::Queued && above.is_some_and(|above| above.reason == job.reason);
    let detail = match (&job.reason, job.warnings.last()) {
        (Some(_), _) if waits_alike => cell("as above"),
        (Some(reason), _) => cell(reason),
        (None, _) if let Some((alarm, true)) = job.training.as_ref().map(text::live) => {
            cell(alarm).fg(Color::DarkYellow)
        }
        (None, Some(warning)) => cell(warning).fg(Color::DarkYellow),
        (None, None) if job.held_idle => {
            cell(format!("its GPU has been {}", super::figures::idleness(job.totals.idle_ms)))
                .fg(Color::DarkYellow)
        }
        (None, None) if let Some(advice) = super::figures::unused_gpus(job) => {
            cell(advice).fg(Color::DarkYellow)
        }
        (None, None) => {
            let progress = job.training.as_ref().map(|training| text::live(training).0 + ": ");
            cell(progress.unwrap_or_default() + &table::shortened(&table::command(job), 100))
        }
    };
    let mut cells = vec![
        cell(table::on_server(&job.server, job.id)),
        optional((!job.name.is_empty()).then(|| table::shortened(&job.name, 20))),
        table::state(job.state),
        optional(table::gpus(job)),
        optional((job.request.gpus != Some(0)).then_some(memory)),
        optional(table::elapsed(job)),
    ];
    if columns.start {
        cells.push(optional(start(job)));
    }
    if columns.phase {
        cells.push(optional(job.training.as_ref().map(|training| training.phase)));
    }
    cells.push(detail);
    cells
}

/// `None` unless it is queued.
fn start(job: &JobView) -> Option<String> {
    (job.state == JobState::Queued).then(|| job.estimated_start_ms.map_or("?".to_owned(), moment::from_now))
}
