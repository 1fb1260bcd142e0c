//! A server's latest figures, about once a second, for `top` and `web`.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::process::{ChildStdout, Stdio};
use std::time::{Duration, Instant};

use gpuyard_agent::client::{Client, Events};
use gpuyard_agent::formats::history;
use gpuyard_agent::formats::home::Home;
use gpuyard_api::view::{JobView, TopSnapshot};
use gpuyard_core::job::JobState;
use gpuyard_core::metrics::history::resample;
use gpuyard_core::text::digest;
use gpuyard_core::units::{Bytes, Millis};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};

use super::ask::{self, Failure, Question};
use super::ssh::{LINK_FAILED, Server, Session};

const INTERVAL: Duration = Duration::from_millis(850);
/// While no job changes its state, a large server is asked less often, so that watching it stays cheap.
const RESTS_FOR_COSTS: u32 = 300;
const LONGEST_REST: Duration = Duration::from_secs(3);
/// A daemon that had nothing to do takes a sample only once it is asked.
const FIRST_TRIES: usize = 20;
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const FRESH: Millis = Millis::seconds(2);
/// After this, the link is opened afresh.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);
const LONGEST_LINE: Bytes = Bytes::mib(64);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const MOST_QUEUED: usize = 100;
const HISTORY: Millis = Millis::days(1);
const HISTORY_STEPS: usize = 720;

#[derive(Serialize, Deserialize)]
pub struct Feed {
    /// The same by whichever name the daemon is reached.
    pub daemon: Option<u32>,
    /// Of whoever has asked.
    pub uid: Option<u32>,
    pub top: TopSnapshot,
}

/// How busy each GPU has been, in equal steps.
#[derive(Serialize)]
pub struct History {
    from_ms: Millis,
    until_ms: Millis,
    busy_percent: BTreeMap<u32, Vec<Option<u8>>>,
}

impl History {
    pub fn read(home: &Home) -> Self {
        let until_ms = gpuyard_agent::now();
        let from_ms = until_ms - HISTORY;
        let points = history::read(&home.history(), from_ms);
        let steps = |index: u32| {
            let means = resample(&points, from_ms, until_ms, HISTORY_STEPS, |point| {
                point.gpu(index)?.utilization_percent
            });
            (index, means.into_iter().map(|mean| Some(mean?.round() as u8)).collect())
        };
        let gpus = points.last().into_iter().flat_map(|last| &last.gpus);
        Self { from_ms, until_ms, busy_percent: gpus.map(|gpu| steps(gpu.index)).collect() }
    }
}

/// This machine's, for as long as `take` wants more.
pub fn produce(mut take: impl FnMut(Feed) -> bool) -> gpuyard_agent::Result<()> {
    let mut client = Client::new(|_| ())?;
    let boot = gpuyard_probe::host::boot_id().unwrap_or_default();
    let daemon = Some(digest(&[&boot, &client.home.state.to_string_lossy()]));
    let mut first_tries = 0..FIRST_TRIES;
    let mut events = None;
    loop {
        // It is subscribed first, so that no change is missed.
        events = events.or_else(|| Client::new(|_| ()).and_then(Client::subscribe).ok());
        let began = Instant::now();
        let top = client.top_snapshot()?;
        let cost = began.elapsed();
        let taken = top.snapshot.as_ref().map_or(0, |snapshot| snapshot.metrics.system.timestamp_ms);
        if gpuyard_agent::now() - Millis(taken) > FRESH && first_tries.next().is_some() {
            std::thread::sleep(FIRST_PAUSE);
        } else if take(Feed { daemon, uid: Some(rustix::process::geteuid().as_raw()), top }) {
            std::thread::sleep(INTERVAL);
            let rest = (cost * RESTS_FOR_COSTS).min(LONGEST_REST).saturating_sub(INTERVAL);
            events.take_if(|events| await_change(events, rest).is_err());
        } else {
            return Ok(());
        }
    }
}

fn await_change(events: &mut Events, patience: Duration) -> gpuyard_agent::Result<()> {
    let began = Instant::now();
    let mut wait = patience;
    while events.next_event(Some(wait))?.is_some() && began.elapsed() < patience + INTERVAL / 10 {
        wait = Duration::from_millis(1);
    }
    Ok(())
}

/// Any server's, through any failure, for as long as `take` wants more.
pub fn follow(server: &Server, mut take: impl FnMut(Result<Feed, String>) -> bool) {
    loop {
        let mut take_feed = |feed| take(Ok(feed));
        let ending = match server.is_here() {
            true => produce(take_feed).map_err(Failure::own),
            false => stream(server, &mut take_feed).or_else(|failure| match failure {
                Failure::Older(_) => poll(server, &mut take_feed),
                failure => Err(failure),
            }),
        };
        if !ending.is_err_and(|failure| take(Err(failure.to_string()))) {
            return;
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}

/// A pipe that fails when it has been silent for too long.
struct Watched(ChildStdout);

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let patience = Timespec::try_from(LONGEST_SILENCE).ok();
        match rustix::event::poll(&mut [PollFd::new(&self.0, PollFlags::IN)], patience.as_ref())? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ => self.0.read(buffer),
        }
    }
}

fn stream(server: &Server, take: &mut impl FnMut(Feed) -> bool) -> Result<(), Failure> {
    let session = Session { is_unattended: true, is_marked: true, ..Session::default() };
    let mut command = server.command(&["remote", "feed"], &session).map_err(Failure::own)?;
    let remarks = tempfile::tempfile().map_err(Failure::own)?;
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(remarks.try_clone().map_err(Failure::own)?);
    let mut child = command.spawn().map_err(|error| Failure::own(format!("can't run ssh: {error}")))?;
    let mut lines =
        BufReader::new(Watched(child.stdout.take().ok_or_else(|| Failure::own("ssh has no output"))?));
    let mut line = Vec::new();
    let ending = loop {
        line.clear();
        match lines.by_ref().take(LONGEST_LINE.0).read_until(b'\n', &mut line) {
            Ok(0) => {
                let status = child.wait().ok().and_then(|status| status.code()).unwrap_or(LINK_FAILED);
                break Err(ask::failure(
                    status,
                    &String::from_utf8_lossy(&ask::contents(remarks).unwrap_or_default()),
                ));
            }
            Ok(_) if serde_json::from_slice(&line).is_ok_and(|feed| !take(feed)) => break Ok(()),
            Ok(_) => {}
            Err(_) => break Err(ask::late(LONGEST_SILENCE)),
        }
    };
    _ = child.kill();
    _ = child.wait();
    ending
}

/// For the first release, which has no feed.
fn poll(server: &Server, take: &mut impl FnMut(Feed) -> bool) -> Result<(), Failure> {
    loop {
        let mut jobs: Vec<JobView> = server.json(&["ps", "--json"], Question::unattended(LONGEST_SILENCE))?;
        let snapshot = Some(server.json(&["metrics", "--json"], Question::unattended(LONGEST_SILENCE))?);
        let queued_jobs = jobs.iter().filter(|job| job.state == JobState::Queued).count();
        jobs.sort_by_key(|job| (job.state == JobState::Queued, job.position.unwrap_or(usize::MAX)));
        jobs.truncate(jobs.len() - queued_jobs.saturating_sub(MOST_QUEUED));
        if !take(Feed {
            daemon: None,
            uid: None,
            top: TopSnapshot { snapshot, jobs, queued_jobs, reservations: Vec::new() },
        }) {
            return Ok(());
        }
        std::thread::sleep(INTERVAL);
    }
}
