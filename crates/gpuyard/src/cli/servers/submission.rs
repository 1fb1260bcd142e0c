//! Sending jobs to a server, or to whichever would start them soonest.

use std::io::{Seek, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use gpuyard_agent::client::Batch;
use gpuyard_api::protocol::Point;
use gpuyard_api::view::JobView;
use gpuyard_core::engine::Prospect;
use gpuyard_core::job::JobId;
use gpuyard_core::policy::division;
use gpuyard_core::raw::Raw;
use gpuyard_core::sweep;
use gpuyard_core::text::{count, list};

use super::ask::{self, Failure, Question};
pub use super::parcel::{Parcel, SHELL};
use super::ssh::{Server, Session};
use super::{Call, forward, runs};
use crate::cli::output;

/// For one try, with a second more for each of [`SLOWEST_LINK`]'s bytes.
const TRY_FOR: Duration = Duration::from_secs(15);
const SLOWEST_LINK: u64 = 50_000;
const KEEP_TRYING_FOR: Duration = Duration::from_secs(90);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// While no server has made an offer.
const OFFERS_PATIENCE: Duration = Duration::from_secs(30);

pub struct Destination<'a> {
    pub call: &'a Call,
    /// With several, the jobs may go to any.
    pub servers: Vec<Arc<Server>>,
}

/// How many jobs each server gets, in the sweep's order.
pub type Division = Vec<(Arc<Server>, usize)>;

fn offered(parcel: &Parcel, question: Question) -> Result<Question, Failure> {
    Ok(Question { input: Some(parcel.pack(false).map_err(Failure::own)?), ..question })
}

impl Destination<'_> {
    /// Has the servers judge the jobs, and queues nothing. `None` if the one server's release knows no parcels.
    pub fn divide(&self, parcel: &Parcel) -> anyhow::Result<Option<Division>> {
        let Batch { options, more, .. } = &parcel.batch;
        let jobs = more.len() + 1;
        if let [server] = &self.servers[..] {
            return match offered(parcel, Question::default())
                .and_then(|question| server.json(&["remote", "check", "--json"], question))
            {
                Ok(()) => Ok(Some(vec![(server.clone(), jobs)])),
                Err(Failure::Older(_)) => Ok(None),
                Err(failure) => Err(failure.on(server).context("nothing was queued")),
            };
        }
        ensure!(
            options.after.is_empty() && options.after_groups.is_empty(),
            "a job can wait only for jobs of its own server; name that with --server, or in ids such as NAME:12"
        );
        let mut offers = self.offers(parcel.clone())?;
        // An array's tasks know each other by their ids, and a limit can't be divided finer than one for each.
        let most_servers =
            if options.array.is_some() { 1 } else { options.max_running.unwrap_or(usize::MAX) };
        loop {
            let prospects: Vec<_> = offers.iter().map(|(_, prospect)| prospect.clone()).collect();
            let shares = division::divide(jobs, &prospects);
            let used = shares.iter().enumerate().filter(|(_, share)| **share > 0);
            match used.clone().min_by_key(|(_, share)| **share) {
                Some((least, _)) if used.count() > most_servers => _ = offers.remove(least),
                _ => {
                    return Ok(Some(
                        offers
                            .into_iter()
                            .map(|(server, _)| server)
                            .zip(shares)
                            .filter(|(_, share)| *share > 0)
                            .collect(),
                    ));
                }
            }
        }
    }

    fn offers(&self, parcel: Parcel) -> anyhow::Result<Vec<(Arc<Server>, Prospect)>> {
        let wants_gpus = parcel.batch.request.gpus != Some(0);
        let ask = move |server: &Server| {
            server.json(
                &["remote", "offer", "--json"],
                offered(&parcel, Question::unattended(OFFERS_PATIENCE))?,
            )
        };
        let answers =
            ask::on_each(&self.servers, ask, |answers| !answers.iter().flatten().any(Result::is_ok));
        let mut offers = Vec::new();
        let mut last_failure = None;
        for (server, answer) in self.servers.iter().zip(answers) {
            match answer {
                Ok(prospect) => offers.push((server.clone(), prospect)),
                Err(failure) => {
                    output::notice(&format!("{} is passed over: {failure}", server.label()));
                    last_failure = Some(failure.on(server));
                }
            }
        }
        // Where `--gpus` is left to them, a machine with none would always start soonest.
        if offers.iter().any(|(_, offer): &(_, Prospect)| offer.gpus > 0) && wants_gpus {
            offers.retain(|(_, offer)| offer.gpus > 0);
        }
        match last_failure {
            Some(failure) if offers.is_empty() => {
                Err(failure.context("no server can take it, so nothing was queued"))
            }
            _ => Ok(offers),
        }
    }

    /// Prints the ids, or the jobs.
    pub fn submit(
        &self,
        mut parcel: Parcel,
        division: Option<Division>,
        wants_json: bool,
    ) -> anyhow::Result<ExitCode> {
        let Some(division) = division else { return self.submit_to_release(&parcel.batch) };
        let Batch { options, command, more, .. } = &mut parcel.batch;
        let mut points = vec![Point(options.name.clone(), command.argv.clone(), options.output.clone())];
        points.append(more);
        if points.len() > 1 {
            options.group.get_or_insert_with(|| format!("sweep-{:06x}", gpuyard_agent::random() & 0xff_ffff));
        }
        let (group, max_running, total) = (options.group.clone(), options.max_running, points.len());
        let mut points = points.into_iter();
        let mut queued = Vec::new();
        let mut status = ExitCode::SUCCESS;
        for (position, (server, share)) in division.iter().enumerate() {
            let first = total - points.len() + 1;
            let Batch { options, command, more, .. } = &mut parcel.batch;
            *more = points.by_ref().take(*share).collect();
            Point(options.name, command.argv, options.output) = more.remove(0);
            options.max_running =
                max_running.map(|most| (most + division.len() - 1 - position) / division.len());
            match deliver(server, &parcel) {
                Ok(ids) => queued.push((server, ids)),
                Err(error) if division.len() == 1 => return Err(error),
                Err(error) => {
                    output::notice(&format!("jobs {first} to {} of the sweep: {error:#}", first + share - 1));
                    status = ExitCode::FAILURE;
                }
            }
        }
        if total > 1 {
            let parts = queued
                .iter()
                .map(|(server, ids)| format!("{} on {}", count(ids.len(), "job"), server.label()));
            output::notice(&format!(
                "queued {}, as group {}",
                list(parts, usize::MAX),
                group.as_deref().unwrap_or_default()
            ));
        }
        print(&queued, group.filter(|_| total > 1), wants_json)?;
        Ok(status)
    }

    /// That takes only a command line, which can't be sent twice.
    fn submit_to_release(&self, batch: &Batch) -> anyhow::Result<ExitCode> {
        let server = &self.servers[0];
        let mut words = self.call.words(|_| true);
        let mut input = None;
        if let Some(from) = self.call.value("--from") {
            words.splice(from, ["--from=-".into()]);
            let mut file = tempfile::tempfile()?;
            for argv in [&batch.command.argv].into_iter().chain(batch.more.iter().map(|point| &point.1)) {
                let text = argv.last().map(Raw::lossy).unwrap_or_default();
                writeln!(file, "{}", &text[sweep::commands_start(&text)..])?;
            }
            file.rewind()?;
            input = Some(file);
        }
        let session = Session { needs_folder: true, ..forward::here() };
        let printed = server
            .ask(&words, Question { session, input, deadline: None })
            .map_err(|failure| failure.on(server))?;
        match ask::failure(printed.status, &printed.remarks) {
            _ if printed.status == 0 => printed.relay_remarks(server),
            failure @ Failure::Link(_) => return Err(in_doubt(server, failure)),
            failure => return Err(failure.on(server)),
        }
        if self.call.has("--json") {
            output::json(&forward::stamped(serde_json::from_slice(&printed.output)?, server))?;
            return Ok(ExitCode::SUCCESS);
        }
        for id in String::from_utf8_lossy(&printed.output).lines() {
            output::line(format!("{}:{}", server.label(), gpuyard_core::text::printable(id)))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// For `run` and `shell`. The job ends if the link does.
    pub fn attend(&self, parcel: &Parcel) -> anyhow::Result<ExitCode> {
        let Some(division) = self.divide(parcel)? else {
            let session = Session { needs_folder: true, ..forward::here() };
            return forward::attach(&self.servers[0], &self.call.words(|_| true), session, true);
        };
        let [(server, _)] = &division[..] else { bail!("no server has been chosen") };
        if self.servers.len() > 1 {
            output::notice(&format!("it goes to {}", server.label()));
        }
        let question = Question { input: Some(parcel.pack(true)?), ..Question::default() };
        let key: u64 =
            server.json(&["remote", "stage", "--json"], question).map_err(|failure| failure.on(server))?;
        runs::attend(server, key)
    }
}

/// A token makes it safe to send again, so a link that drops is only a delay.
fn deliver(server: &Server, parcel: &Parcel) -> anyhow::Result<Vec<JobId>> {
    let token = format!("--token={}", gpuyard_agent::random() as i64);
    let mut first_failure: Option<Instant> = None;
    loop {
        let question = Question {
            session: Session { is_separate: first_failure.is_some(), ..Session::default() },
            input: Some(parcel.pack(true)?),
            deadline: Some(Instant::now() + TRY_FOR + Duration::from_secs(parcel.size() / SLOWEST_LINK)),
        };
        let answer = server.ask(&["remote", "submit", "--json", &token], question).and_then(|printed| {
            // An answer that has been cut short is one that has not come.
            let ids = printed.json().map_err(|failure| {
                if printed.status == 0 { Failure::Link(failure.to_string()) } else { failure }
            })?;
            printed.relay_remarks(server);
            Ok(ids)
        });
        match (answer, first_failure) {
            (Ok(ids), _) => return Ok(ids),
            (Err(Failure::Link(cause)), None) => {
                output::notice(&format!(
                    "{}: {cause}; trying again, which can't queue a job twice",
                    server.label()
                ));
                first_failure = Some(Instant::now());
            }
            (Err(Failure::Link(_)), Some(since)) if since.elapsed() < KEEP_TRYING_FOR => {
                std::thread::sleep(RETRY_PAUSE)
            }
            (Err(failure), Some(_)) => return Err(in_doubt(server, failure)),
            (Err(failure), None) => return Err(failure.on(server)),
        }
    }
}

fn in_doubt(server: &Server, failure: Failure) -> anyhow::Error {
    let name = server.label();
    failure.on(server).context(format!("it is unknown whether it was queued; look with `gpuyard --server {name} ps --all` before you submit it again"))
}

fn print(
    queued: &[(&Arc<Server>, Vec<JobId>)],
    group: Option<String>,
    wants_json: bool,
) -> anyhow::Result<()> {
    let names =
        || queued.iter().flat_map(|(server, ids)| ids.iter().map(|id| format!("{}:{id}", server.label())));
    if !wants_json {
        return names().try_for_each(output::line);
    }
    let mut all = Vec::new();
    for (server, ids) in queued {
        let jobs = match &group {
            Some(group) => {
                server.json(&["ps", "--json", "--all", &format!("--group={group}")], Question::default())
            }
            None => server.json(&["show", "--json", &list(ids, 1)], Question::default()).map(|job| vec![job]),
        };
        let jobs: Vec<JobView> = jobs.map_err(|failure| {
            failure.on(server).context(format!("{} was queued, and can't be shown", list(names(), 8)))
        })?;
        let own = jobs.into_iter().filter(|job| ids.binary_search(&job.id).is_ok());
        all.extend(own.map(|job| JobView { server: Some(server.label()), ..job }));
    }
    output::json(&all)
}
