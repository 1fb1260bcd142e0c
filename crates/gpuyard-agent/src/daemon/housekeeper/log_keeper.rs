//! The logs of finished jobs: having them compressed, and making room when they are over a limit or the disk is short.
//!
//! [`gpuyard_core::retention`] chooses which make way. Each user has at most one packer at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::process::ChildStdout;
use std::time::{Duration, Instant};

use gpuyard_core::engine::{Annotation, Event};
use gpuyard_core::job::{Job, JobId};
use gpuyard_core::process::ProcessId;
use gpuyard_core::retention::{self, Relief, SMALL_LOG};
use gpuyard_core::signal::Signal;
use gpuyard_core::units::Bytes;
use gpuyard_probe::process::ProcessIdExt;

use super::disk::{is_out_of_quota, log_cap, measure_log};
use crate::daemon::poller::Source;
use crate::daemon::shared::Shared;
use crate::formats::home::{Disk, Home};
use crate::formats::logs::{self, Loss};
use crate::formats::store::Store;
use crate::helpers::packer::Task;
use crate::sys::error::Result;
use crate::sys::identity::FsUidGuard;
use crate::sys::signal::SignalExt;

/// Its user could stop a packer, and so keep their logs over their limit.
const PACKING_DEADLINE: Duration = Duration::from_secs(1800);
const PROBE_EVERY: Duration = Duration::from_millis(250);
/// How much is freed at a time for a quota, since how short that is can't be known.
const FREED_FOR_QUOTA: Bytes = Bytes::mib(4);
const MOST_DELETED_AT_ONCE: usize = 1000;

/// A user of the service, or `None` for everybody.
type Whose = Option<u32>;

#[derive(Default)]
pub struct LogKeeper {
    unpacked: BTreeMap<JobId, Whose>,
    packing: BTreeMap<JobId, Packing>,
    /// Those whose logs may have passed their limit.
    grown: BTreeSet<Whose>,
    /// Those who may have been refused space.
    refused: BTreeSet<Whose>,
    probed: Option<Instant>,
    /// Something has changed since the last look at the disk.
    is_due: bool,
    has_new_logs: bool,
    /// What the engine is yet to be told of logs that have shrunk.
    notes: Vec<Event>,
}

struct Packing {
    whose: Whose,
    process: Option<ProcessId>,
    report: ChildStdout,
    limit: Bytes,
    /// The end of a sentence about any loss.
    why: String,
    since: Instant,
}

impl LogKeeper {
    pub fn new(home: &Home, store: &Store) -> Self {
        let mut keeper = Self::default();
        for (job, uid) in store.unpacked_logs().unwrap_or_default() {
            keeper.unpacked.insert(job, Some(uid).filter(|_| home.is_service));
        }
        keeper.check_all_limits(home);
        keeper
    }

    pub fn check_all_limits(&mut self, home: &Home) {
        self.grown.extend(home.users().into_iter().map(Some));
        if !home.is_service {
            self.grown.insert(None);
        }
    }

    pub fn note_ended(&mut self, job: &Job) {
        if job.packed_log_bytes.is_none() && job.log_on_disk() > Bytes::ZERO {
            self.grown.insert(job.uid());
            self.has_new_logs = true;
            if job.log_on_disk() > SMALL_LOG && !self.packing.contains_key(&job.id) {
                self.unpacked.insert(job.id, job.uid());
                self.is_due = true;
            }
        }
    }

    pub fn note_lack_of_space(&mut self, whose: Whose) {
        self.refused.insert(whose);
        self.is_due = true;
    }

    pub fn has_work(&self) -> bool {
        self.has_new_logs || !(self.unpacked.is_empty() && self.grown.is_empty() && self.refused.is_empty())
    }

    /// For a log that is about to be written again, or deleted.
    pub fn let_go(&mut self, job: JobId) {
        self.unpacked.remove(&job);
        if let Some(packing) = self.packing.remove(&job) {
            Signal::KILL.send_to(packing.process.as_slice());
        }
    }

    pub fn tend(&mut self, shared: Shared, ticked: bool) -> Vec<Event> {
        if !std::mem::take(&mut self.is_due) && !ticked {
            return Vec::new();
        }
        for packing in self.packing.values().filter(|packing| packing.since.elapsed() > PACKING_DEADLINE) {
            Signal::KILL.send_to(packing.process.as_slice());
        }
        let mut result = self.make_space(shared);
        // Until the engine has the new sizes, more would be deleted than need be.
        if result.is_ok() && self.notes.is_empty() {
            result = self.enforce_limits(shared);
        }
        if let Err(error) = result {
            tracing::error!("{error}");
        }
        self.pack_next(shared);
        std::mem::take(&mut self.notes)
    }

    fn pack_next(&mut self, shared: Shared) {
        let mut next: BTreeMap<Whose, JobId> = BTreeMap::new();
        for (job, whose) in &self.unpacked {
            next.entry(*whose).or_insert(*job);
        }
        for (whose, job) in next {
            let cap = log_cap(shared, whose);
            // A shim keeps to the cap, unless it goes on with a log that had been compressed already.
            let is_continued = shared.find(job).is_ok_and(|job| job.restarts > 0);
            let limit = if is_continued { cap } else { Bytes(u64::MAX) };
            self.start_packing(shared, job, limit, format!("it was over its cap of {cap}"));
        }
    }

    /// Logs make way only while somebody has a use for the space.
    fn make_space(&mut self, shared: Shared) -> Result<()> {
        let has_new_logs = std::mem::take(&mut self.has_new_logs);
        if shared.engine.jobs().is_empty() && self.refused.is_empty() && !has_new_logs {
            return Ok(());
        }
        if let Some(disk) =
            Disk::of(&shared.home().state).filter(|disk| disk.free < retention::comfortable_space(disk.size))
        {
            self.refused.clear();
            let needed = retention::comfortable_space(disk.size) - disk.free;
            let relief = retention::to_free(
                &finished_logs(shared, None)?,
                needed,
                disk.free,
                largest_running_log(shared, None),
            );
            self.has_new_logs = relief != Relief::Nothing;
            self.relieve(shared, relief, "the disk was short of space".to_owned());
        } else if self.probed.is_none_or(|then| then.elapsed() >= PROBE_EVERY)
            && let Some(whose) = self.refused.pop_first()
            && shared.store().log_total(whose)? > Bytes::ZERO
        {
            self.probed = Some(Instant::now());
            if is_out_of_quota(shared.home(), whose) {
                let logs = finished_logs(shared, whose)?;
                let relief = retention::to_free(
                    &logs,
                    FREED_FOR_QUOTA,
                    Bytes::ZERO,
                    largest_running_log(shared, whose),
                );
                self.relieve(shared, relief, "the disk quota was used up".to_owned());
            }
        }
        Ok(())
    }

    fn enforce_limits(&mut self, shared: Shared) -> Result<()> {
        for whose in std::mem::take(&mut self.grown) {
            let limit = match whose {
                Some(uid) => Some((shared.team().limits(uid).logs, "its owner's max_logs")),
                None => shared.config().logs.total.map(|total| (total, "logs.total")),
            };
            let Some((limit, name)) = limit else { continue };
            if shared.store().log_total(whose)? <= limit {
                continue;
            }
            // A log counts once it is as small as it gets without loss.
            let mut logs = finished_logs(shared, whose)?;
            logs.retain(|(job, _)| !self.unpacked.contains_key(job) && !self.packing.contains_key(job));
            let relief = retention::to_fit(&logs, limit);
            if relief != Relief::Nothing {
                self.grown.insert(whose);
                self.relieve(shared, relief, format!("finished logs were over {name} of {limit}"));
            }
        }
        Ok(())
    }

    fn relieve(&mut self, shared: Shared, relief: Relief, why: String) {
        match relief {
            Relief::Nothing => {}
            Relief::Cut(job, limit) => self.start_packing(shared, job, limit, why),
            Relief::Delete(jobs) => {
                for job in jobs.into_iter().take(MOST_DELETED_AT_ONCE) {
                    self.delete(shared, job, &why);
                }
            }
        }
    }

    fn delete(&mut self, shared: Shared, id: JobId, why: &str) {
        let Ok(job) = shared.find(id) else { return };
        self.let_go(id);
        let as_user = FsUidGuard::of(job.uid());
        logs::remove(&shared.home().of_user(job.uid()).log(id));
        drop(as_user);
        let warning = Some(format!("its log has been deleted, because {why}"));
        self.notes.push(Event::Annotate(job, Annotation::LogSize { bytes: Bytes::ZERO, warning }));
    }

    /// If that can't be done now, it is tried again at the next tick.
    fn start_packing(&mut self, shared: Shared, id: JobId, limit: Bytes, why: String) {
        let Some(job) = shared.find(id).ok().filter(|job| job.has_ended()) else { return self.let_go(id) };
        let whose = job.uid();
        if self.packing.values().any(|packing| packing.whose == whose) {
            return;
        }
        let task = Task { head: shared.home().of_user(whose).log(id).into(), limit };
        let Ok(mut helper) = task.spawn(job.owner.as_ref()) else { return };
        let process = ProcessId::of(helper.id());
        match helper.stdout.take().filter(|report| shared.poller.watch(report, Source::Packer(id)).is_ok()) {
            Some(report) => {
                self.unpacked.remove(&id);
                self.packing
                    .insert(id, Packing { whose, process, report, limit, why, since: Instant::now() });
            }
            None => Signal::KILL.send_to(process.as_slice()),
        }
    }

    /// A packer writes once, just before it exits.
    pub fn finish_packing(&mut self, shared: Shared, id: JobId) -> Vec<Event> {
        let Some(Packing { whose, mut report, limit, why, .. }) = self.packing.remove(&id) else {
            return Vec::new();
        };
        let mut line = [0; 64];
        let loss =
            report.read(&mut line).ok().and_then(|length| serde_json::from_slice(&line[..length]).ok());
        self.is_due = true;
        let Some(job) = shared.find(id).ok().filter(|job| job.has_ended()) else { return Vec::new() };
        let Some(bytes) = measure_log(shared.home(), &job) else { return Vec::new() };
        let warning = match loss {
            Some(Loss::Redraws) => {
                Some(format!("its log has lost its progress bars' redraws, and no line, because {why}"))
            }
            Some(Loss::Middle) => Some(format!("its log has lost its middle, because {why}")),
            Some(Loss::Nothing) | None => None,
        };
        self.notes.push(Event::Annotate(job, Annotation::LogSize { bytes, warning }));
        self.grown.insert(whose);
        // The smallest cut needs no room on the disk. If even that fails, the limit can be kept in only one way.
        if bytes > limit && limit > SMALL_LOG {
            self.start_packing(shared, id, SMALL_LOG, why);
        } else if bytes > limit {
            self.delete(shared, id, &why);
        }
        std::mem::take(&mut self.notes)
    }
}

/// With any change that is not on disk yet, as it may not be for as long as that is full.
fn finished_logs(shared: Shared, whose: Whose) -> Result<Vec<(JobId, Bytes)>> {
    let mut logs = shared.store().log_sizes(whose)?;
    logs.retain_mut(|(id, size)| {
        if let Some(job) = shared.engine.jobs().get(*id) {
            *size = if job.has_ended() { job.log_on_disk() } else { Bytes::ZERO };
        }
        *size > Bytes::ZERO
    });
    Ok(logs)
}

fn largest_running_log(shared: Shared, whose: Whose) -> Bytes {
    let theirs = shared.engine.started_jobs().filter(|job| whose.is_none() || job.uid() == whose);
    theirs.filter_map(|job| measure_log(shared.home(), job)).max().unwrap_or_default()
}
