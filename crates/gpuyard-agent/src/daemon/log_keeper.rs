//! The logs of finished jobs: having them compressed, and making room when they are over a limit or the disk is short.
//!
//! [`gpuyard_core::retention`] chooses which make way. Each user has at most one packer at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::process::ChildStdout;
use std::time::{Duration, Instant};

use gpuyard_core::job::JobId;
use gpuyard_core::process::ProcessId;
use gpuyard_core::retention::{self, Relief, SMALL_LOG};
use gpuyard_core::signal::Signal;
use gpuyard_core::units::Bytes;
use gpuyard_probe::process::ProcessIdExt;

use super::poller::Source;
use super::{Daemon, log};
use crate::formats::home::{Disk, open_plain};
use crate::formats::logs::{self, Loss};
use crate::helpers::packer::Task;
use crate::job::Job;
use crate::sys::error::{Result, is_lack_of_space};
use crate::sys::identity::FsUidGuard;
use crate::sys::signal::SignalExt;

/// Its user could stop a packer, and so keep their logs over their limit.
const PACKING_DEADLINE: Duration = Duration::from_secs(1800);
/// A quota doesn't show in the free space, so a write of this size tests it.
const PROBE: usize = 256 << 10;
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
    pub fn job_ended(&mut self, job: &Job) {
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

    fn is_packing_for(&self, whose: Whose) -> bool {
        self.packing.values().any(|packing| packing.whose == whose)
    }
}

impl Daemon {
    pub(super) fn find_unpacked_logs(&mut self) {
        for (job, uid) in self.store.unpacked_logs().unwrap_or_default() {
            self.log_keeper.unpacked.insert(job, self.home.is_service.then_some(uid));
        }
        self.check_all_log_limits();
    }

    pub(super) fn check_all_log_limits(&mut self) {
        let users = self.home.users().into_iter().map(Some);
        self.log_keeper.grown.extend(users.chain((!self.home.is_service).then_some(None)));
    }

    /// At each turn, after the commit.
    pub(super) fn tend_logs(&mut self, ticked: bool) {
        if self.stopping.is_some() || !(std::mem::take(&mut self.log_keeper.is_due) || ticked) {
            return;
        }
        for packing in
            self.log_keeper.packing.values().filter(|packing| packing.since.elapsed() > PACKING_DEADLINE)
        {
            Signal::KILL.send_to(packing.process.as_slice());
        }
        if let Err(error) = self.make_space().and_then(|()| self.enforce_log_limits()) {
            log(error);
        }
        let mut next: BTreeMap<Whose, JobId> = BTreeMap::new();
        for (job, whose) in &self.log_keeper.unpacked {
            next.entry(*whose).or_insert(*job);
        }
        for (whose, job) in next {
            let cap = self.log_cap(whose);
            // A shim keeps to the cap, unless it goes on with a log that had been compressed already.
            let is_continued = self.find(job).is_ok_and(|job| job.restarts > 0);
            let limit = if is_continued { cap } else { Bytes(u64::MAX) };
            self.start_packing(job, limit, format!("it was over its cap of {cap}"));
        }
    }

    pub(super) fn log_cap(&self, whose: Whose) -> Bytes {
        let per_job = self.config.current.logs.per_job;
        whose.map_or(per_job, |uid| per_job.min(self.users.allowed(uid).logs))
    }

    /// With any change that is not on disk yet, as it may not be for as long as that is full.
    fn finished_logs(&self, whose: Whose) -> Result<Vec<(JobId, Bytes)>> {
        let mut logs = self.store.log_sizes(whose)?;
        logs.retain_mut(|(id, size)| {
            if let Some(job) = self.jobs.get(id) {
                *size = if job.state.is_final() { job.log_on_disk() } else { Bytes::ZERO };
            }
            *size > Bytes::ZERO
        });
        Ok(logs)
    }

    fn largest_running_log(&self, whose: Whose) -> Bytes {
        let running = self.watches.keys().filter_map(|id| self.jobs.get(id));
        let theirs = running.filter(|job| whose.is_none() || job.uid() == whose);
        theirs.filter_map(|job| self.measure_log(job)).max().unwrap_or_default()
    }

    /// Logs make way only while somebody has a use for the space.
    fn make_space(&mut self) -> Result<()> {
        let has_new_logs = std::mem::take(&mut self.log_keeper.has_new_logs);
        if self.jobs.is_empty() && self.log_keeper.refused.is_empty() && !has_new_logs {
            return Ok(());
        }
        if let Some(disk) =
            Disk::of(&self.home.state).filter(|disk| disk.free < retention::comfortable_space(disk.size))
        {
            self.log_keeper.refused.clear();
            let needed = retention::comfortable_space(disk.size) - disk.free;
            let relief = retention::to_free(
                &self.finished_logs(None)?,
                needed,
                disk.free,
                self.largest_running_log(None),
            );
            self.log_keeper.has_new_logs = relief != Relief::Nothing;
            self.relieve(relief, "the disk was short of space".to_owned());
        } else if self.log_keeper.probed.is_none_or(|then| then.elapsed() >= PROBE_EVERY)
            && let Some(whose) = self.log_keeper.refused.pop_first()
            && self.store.log_total(whose)? > Bytes::ZERO
            && self.is_out_of_quota(whose)
        {
            let relief = retention::to_free(
                &self.finished_logs(whose)?,
                FREED_FOR_QUOTA,
                Bytes::ZERO,
                self.largest_running_log(whose),
            );
            self.relieve(relief, "the disk quota was used up".to_owned());
        }
        Ok(())
    }

    pub(super) fn is_out_of_quota(&mut self, whose: Whose) -> bool {
        self.log_keeper.probed = Some(Instant::now());
        let _as_user = FsUidGuard::of(whose);
        let path = self.home.of_user(whose).attempts().join("probe");
        let opened = open_plain(&path, std::fs::File::options().write(true).create(true));
        // Zeros would take no space on a disk that compresses. NFS tells only at the sync.
        let noise: Vec<u8> = std::iter::repeat_with(crate::sys::os::random)
            .take(PROBE / 8)
            .flat_map(u64::to_le_bytes)
            .collect();
        let written = opened.and_then(|mut file| file.write_all(&noise).and_then(|()| file.sync_data()));
        _ = std::fs::remove_file(&path);
        written.is_err_and(|error| is_lack_of_space(&error))
    }

    fn enforce_log_limits(&mut self) -> Result<()> {
        for whose in std::mem::take(&mut self.log_keeper.grown) {
            let limit = match whose {
                Some(uid) => Some((self.users.allowed(uid).logs, "its owner's max_logs")),
                None => self.config.current.logs.total.map(|total| (total, "logs.total")),
            };
            let Some((limit, name)) = limit else { continue };
            if self.store.log_total(whose)? <= limit {
                continue;
            }
            // A log counts once it is as small as it gets without loss.
            let mut logs = self.finished_logs(whose)?;
            let keeper = &self.log_keeper;
            logs.retain(|(job, _)| !keeper.unpacked.contains_key(job) && !keeper.packing.contains_key(job));
            let relief = retention::to_fit(&logs, limit);
            if relief != Relief::Nothing {
                self.log_keeper.grown.insert(whose);
                self.relieve(relief, format!("finished logs were over {name} of {limit}"));
            }
        }
        Ok(())
    }

    fn relieve(&mut self, relief: Relief, why: String) {
        match relief {
            Relief::Nothing => {}
            Relief::Cut(job, limit) => self.start_packing(job, limit, why),
            Relief::Delete(jobs) => {
                for job in jobs.into_iter().take(MOST_DELETED_AT_ONCE) {
                    self.delete_log(job, &why);
                }
            }
        }
    }

    fn delete_log(&mut self, id: JobId, why: &str) {
        let Ok(uid) = self.find(id).map(|job| job.uid()) else { return };
        self.log_keeper.let_go(id);
        let as_user = FsUidGuard::of(uid);
        logs::remove(&self.home.of_user(uid).log(id));
        drop(as_user);
        self.note_log_size(id, Bytes::ZERO, Some(format!("its log has been deleted, because {why}")));
    }

    fn note_log_size(&mut self, id: JobId, size: Bytes, warning: Option<String>) {
        let Ok(mut job) = self.find(id).map(std::borrow::Cow::into_owned) else { return };
        job.packed_log_bytes = Some(size);
        if let Some(warning) = warning {
            job.warn(warning);
        }
        self.jobs.insert(id, job);
        self.journal.changed(id);
    }

    /// If that can't be done now, it is tried again at the next tick.
    fn start_packing(&mut self, id: JobId, limit: Bytes, why: String) {
        let Some(owner) = self.find(id).ok().filter(|job| job.state.is_final()).map(|job| job.owner.clone())
        else {
            return self.log_keeper.let_go(id);
        };
        let whose = owner.as_ref().map(|owner| owner.uid);
        if self.log_keeper.is_packing_for(whose) {
            return;
        }
        let task = Task { head: self.home.of_user(whose).log(id).into(), limit };
        let Ok(mut helper) = task.spawn(owner.as_ref()) else { return };
        let process = ProcessId::of(helper.id());
        match helper.stdout.take().filter(|report| self.poller.watch(report, Source::Packer(id)).is_ok()) {
            Some(report) => {
                self.log_keeper.unpacked.remove(&id);
                self.log_keeper
                    .packing
                    .insert(id, Packing { whose, process, report, limit, why, since: Instant::now() });
            }
            None => Signal::KILL.send_to(process.as_slice()),
        }
    }

    /// A packer writes once, just before it exits.
    pub(super) fn finish_packing(&mut self, id: JobId) {
        let Some(Packing { whose, mut report, limit, why, .. }) = self.log_keeper.packing.remove(&id) else {
            return;
        };
        let mut line = [0; 64];
        let loss =
            report.read(&mut line).ok().and_then(|length| serde_json::from_slice(&line[..length]).ok());
        self.log_keeper.is_due = true;
        let Some(size) =
            self.find(id).ok().filter(|job| job.state.is_final()).and_then(|job| self.measure_log(&job))
        else {
            return;
        };
        let warning = match loss {
            Some(Loss::Redraws) => {
                Some(format!("its log has lost its progress bars' redraws, and no line, because {why}"))
            }
            Some(Loss::Middle) => Some(format!("its log has lost its middle, because {why}")),
            Some(Loss::Nothing) | None => None,
        };
        self.note_log_size(id, size, warning);
        self.log_keeper.grown.insert(whose);
        // The smallest cut needs no room on the disk. If even that fails, the limit can be kept in only one way.
        match size {
            size if size <= limit => {}
            _ if limit > SMALL_LOG => self.start_packing(id, SMALL_LOG, why),
            _ => self.delete_log(id, &why),
        }
    }
}
