//! The logs of a group's jobs, as whole lines with an id before each.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpuyard_agent::client::Client;
use gpuyard_agent::formats::logs::{self, LastLines, Reader, Screen};
use gpuyard_api::view::JobView;
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::units::Bytes;

use super::{FOLLOW_INTERVAL, final_mark, locate};
use crate::cli::output;

/// Asking about a large group costs the daemon more, so it is asked for at most one part in this many of the time.
const RESTRAINT: u32 = 10;
const ASK_EVERY: Duration = Duration::from_millis(250);

struct Stream {
    id: JobId,
    reader: Reader,
    screen: Screen,
}

impl Stream {
    /// `None`, with a notice, for a job that has no log.
    fn open(client: &Client, job: &JobView, last: Option<usize>) -> anyhow::Result<Option<Self>> {
        let path = match locate(&client.home, job) {
            Ok(path) => path,
            Err(reason) => {
                output::notice(&reason.to_string());
                return Ok(None);
            }
        };
        let mut screen = Screen::default();
        let Some(count) = last else {
            return Ok(Some(Self { id: job.id, reader: Reader::new(path), screen }));
        };
        let LastLines { mut lines, is_open, reader } = logs::last_lines(&path, count, Bytes(u64::MAX))?;
        if let Some(unfinished) = lines.pop_back_if(|_| is_open) {
            screen.write(unfinished.as_bytes());
        }
        print_lines(job.id, lines)?;
        Ok(Some(Self { id: job.id, reader, screen }))
    }

    fn print_new_lines(&mut self) -> anyhow::Result<()> {
        while let Some(piece) = self.reader.next_piece()? {
            print_lines(self.id, self.screen.write(&piece.into_bytes()))?;
        }
        print_lines(self.id, self.screen.take_whole_lines())
    }

    fn finish(mut self, job: &JobView) -> anyhow::Result<()> {
        self.print_new_lines()?;
        print_lines(self.id, self.screen.finish().0.into_iter().chain(final_mark(job)))
    }
}

fn print_lines(id: JobId, lines: impl IntoIterator<Item = String>) -> anyhow::Result<()> {
    let text: String = lines.into_iter().map(|line| format!("{id}| {line}\n")).collect();
    if text.is_empty() { Ok(()) } else { output::bytes(text.as_bytes()) }
}

pub fn print(name: &str, last: Option<usize>, follow: bool) -> anyhow::Result<()> {
    let mut client = crate::cli::client()?;
    let mut follower = Follower::default();
    for job in client.list(true, Some(name))? {
        follower.seen.insert(job.id);
        if job.started_ms.is_none() && job.restarts == 0 && !job.state.is_final() {
            follower.queued.insert(job.id);
        } else if let Some(stream) = Stream::open(&client, &job, last)? {
            if follow && !job.state.is_final() {
                follower.streams.insert(job.id, stream);
            } else {
                stream.finish(&job)?;
            }
        }
    }
    if follow { follower.follow(&mut client, name) } else { Ok(()) }
}

#[derive(Default)]
struct Follower {
    seen: BTreeSet<JobId>,
    /// Those that have yet to start, and so have no log to look at.
    queued: BTreeSet<JobId>,
    streams: BTreeMap<JobId, Stream>,
}

impl Follower {
    fn follow(&mut self, client: &mut Client, name: &str) -> anyhow::Result<()> {
        loop {
            let began = Instant::now();
            let live: BTreeSet<_> = client.members(name, false)?.into_iter().collect();
            self.queued.extend(client.members(name, true)?.into_iter().filter(|id| self.seen.insert(*id)));
            let running: BTreeSet<_> = client
                .overview()?
                .0
                .iter()
                .filter(|job| job.state != JobState::Queued)
                .map(|job| job.id)
                .collect();
            let next_question = Instant::now() + ASK_EVERY.max(began.elapsed() * RESTRAINT);
            self.update(client, &live, &running)?;
            if self.queued.is_empty() && self.streams.is_empty() {
                return Ok(());
            }
            while Instant::now() < next_question {
                self.streams.values_mut().try_for_each(Stream::print_new_lines)?;
                std::thread::sleep(FOLLOW_INTERVAL);
            }
        }
    }

    fn update(
        &mut self,
        client: &mut Client,
        live: &BTreeSet<JobId>,
        running: &BTreeSet<JobId>,
    ) -> anyhow::Result<()> {
        let started = self.queued.iter().filter(|id| running.contains(id) || !live.contains(id));
        let ended = self.streams.keys().filter(|id| !live.contains(id));
        for id in started.chain(ended).copied().collect::<BTreeSet<_>>() {
            let stream = self.streams.remove(&id);
            self.queued.remove(&id);
            let job = match client.show(id) {
                Err(gpuyard_agent::Error::Refused(forgotten)) => {
                    output::notice(&forgotten.message);
                    continue;
                }
                job => job?,
            };
            match stream.map_or_else(|| Stream::open(client, &job, None), |stream| Ok(Some(stream)))? {
                Some(stream) if job.state.is_final() => stream.finish(&job)?,
                Some(stream) => _ = self.streams.insert(id, stream),
                None => {}
            }
        }
        Ok(())
    }
}
