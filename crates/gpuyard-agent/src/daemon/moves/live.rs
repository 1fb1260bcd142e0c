//! Live moves: starting movers, and acting on their reports.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpuyard_core::inventory::{Device, DeviceKey};
use gpuyard_core::job::JobId;
use gpuyard_core::live::{Image, Report, SelfTest};
use gpuyard_core::moves::{Movable, Purpose};
use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::Grant;
use gpuyard_core::units::Bytes;
use gpuyard_probe::process::ProcessIdExt;

use crate::daemon::Daemon;
use crate::flight::{Flight, Stage};
use crate::formats::move_log::{MoveKind, MoveLog, MoveOrder};
use crate::helpers::mover::{self, self_test};
use crate::job::Job;

/// Movers that hang may never die, so after this many the next waits for a new daemon.
const MOST_RUNS: u32 = 32;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const NAP: Duration = Duration::from_secs(5);

impl Daemon {
    pub(in crate::daemon) fn proof(&self) -> Result<SelfTest, String> {
        self_test::require(
            &self.home,
            self.sensor
                .inventory
                .as_ref()
                .ok_or("the GPU driver has not answered yet; see `gpuyard doctor`")?,
        )
    }

    /// The GPUs that the driver could restore a job on that left `source`, which is one of them.
    pub(super) fn twins(
        &self,
        job: &Job,
        source: &DeviceKey,
        proof: Option<&SelfTest>,
    ) -> BTreeSet<DeviceKey> {
        let devices = self.sensor.inventory.iter().flat_map(|inventory| &inventory.devices);
        let own = devices.clone().find(|device| device.key() == *source);
        let mask = job.attempt.as_ref().and_then(|attempt| attempt.mask);
        let may_leave = proof
            .is_some_and(|proof| proof.can_move() && mask.is_some_and(|mask| proof.masks.contains(&mask)));
        let allowed = job.needs.as_ref().and_then(|needs| needs.allowed.as_ref());
        let others = devices
            .filter(|device| may_leave && own.is_some_and(|own| own.is_twin_of(device)))
            .map(Device::key);
        others
            .filter(|key| allowed.is_none_or(|allowed| allowed.contains(key)))
            .chain([source.clone()])
            .collect()
    }

    /// `None` unless its process lives on. That has its RAM already.
    pub(super) fn needs_to_resume(&self, job: &Job) -> Option<Needs> {
        let (image, needs) = (job.image()?, job.needs.clone()?);
        let allowed = self.twins(job, &image.source, self.proof().ok().filter(|_| !image.is_pinned).as_ref());
        Some(Needs {
            allowed: Some(allowed),
            mem: needs.mem.map(|mem| mem.max(image.room)),
            ram: Bytes::ZERO,
            ..needs
        })
    }

    /// The mover checks the machine and the job's cgroup. This is for what only the daemon knows.
    pub(super) fn check_ram(&self, job: &Movable) -> Result<(), String> {
        let used =
            self.watches.get(&job.job).and_then(|watch| watch.usage.as_ref()?.ram_bytes).unwrap_or_default();
        let (limit, free) =
            (self.jobs.get(&job.job).and_then(|job| job.request.ram), self.scheduler.free_ram(0));
        match limit {
            Some(limit) if used + job.bytes > limit => Err(format!(
                "its {} of GPU memory must pass through RAM, and its --ram is {limit}",
                job.bytes
            )),
            None if job.bytes > free => {
                Err(format!("its {} of GPU memory must pass through RAM, of which {free} is free", job.bytes))
            }
            _ => Ok(()),
        }
    }

    fn logbook_of(&self, id: JobId, flight: &Flight) -> Option<PathBuf> {
        let token = &self.jobs.get(&id)?.attempt.as_ref()?.token;
        Some(self.home.attempts().join(format!("{token}.move-{:x}", flight.ticket)))
    }

    pub(super) fn logbook_path(&self, id: JobId) -> Option<PathBuf> {
        self.logbook_of(id, self.flight(id)?)
    }

    /// What had gone wrong, if the driver had begun on the job's memory.
    pub(super) fn risk_so_far(&self, id: JobId) -> Option<Option<String>> {
        let story = MoveLog::open(&self.logbook_path(id)?).ok()?.read();
        story.has_put_at_risk().then(|| story.trouble())
    }

    /// What is left of a job whose suspended process has died goes on, and so needs its booking back.
    pub(super) fn wake_the_bereaved(&mut self) {
        let has_died = |id: &JobId| {
            self.jobs
                .get(id)
                .filter(|job| job.is_asleep())
                .and_then(Job::image)
                .is_some_and(|image| !image.process.is_alive())
        };
        for id in self.watches.keys().copied().filter(has_died).collect::<Vec<_>>() {
            if let Some(suspension) = self.jobs.get_mut(&id).and_then(|job| job.suspension.as_mut()) {
                (suspension.wakes, suspension.reason) = (true, "its suspended process has ended".to_owned());
                suspension.image.iter_mut().for_each(|image| image.is_pinned = true);
            }
            self.journal.changed(id);
            self.queue_suspended(id);
        }
    }

    pub(super) fn write_order(&self, id: JobId, flight: &Flight) -> Result<(), String> {
        let describe = || {
            let job = self.jobs.get(&id)?;
            let target = flight.target.as_ref().and_then(|target| target.devices().next().cloned());
            let kind = match job.image() {
                Some(image) => MoveKind::Resume { image: image.clone(), target: target? },
                None => {
                    let (root, source) =
                        (self.watches.get(&id)?.whereabouts.shim?, flight.source.devices().next()?.clone());
                    target.map_or(MoveKind::Suspend { root, source: source.clone() }, |target| {
                        MoveKind::Move { root, source, target }
                    })
                }
            };
            let token = &job.attempt.as_ref()?.token;
            let rings =
                (flight.view.purpose != Purpose::Failure).then(|| gpuyard_probe::rings::folder_for(token));
            Some((
                self.logbook_of(id, flight)?,
                MoveOrder { kind, rings, deadline: self.config.current.moves.deadline },
            ))
        };
        let (path, order) = describe().ok_or("its processes can't be found")?;
        // A daemon that died before its commit may have left one.
        _ = std::fs::remove_file(&path);
        MoveLog::create(&path, &order).map(drop).map_err(|error| error.to_string())
    }

    /// Takes the scheduler's grant for a job whose process is suspended.
    pub(in crate::daemon) fn begin_resuming(&mut self, id: JobId, grant: Grant) {
        let Some((source, bytes)) = self
            .jobs
            .get(&id)
            .and_then(|job| Some((job.attempt.as_ref()?.grant.clone(), job.image()?.bytes)))
        else {
            return;
        };
        let target = Grant { ram: source.ram, ram_baseline: source.ram_baseline, ..grant };
        let view = self.resumption_view(id, &target);
        let flight = Flight {
            ticket: crate::sys::os::random(),
            view,
            source,
            target: Some(target.clone()),
            bytes,
            stage: Stage::Leaving,
        };
        let written = self.write_order(id, &flight);
        self.take_off(id, flight, target);
        written.unwrap_or_else(|problem| self.turn_back(id, problem));
    }

    /// Sees to it that a mover is at work, until there is a report.
    pub(super) fn advance_live(&mut self, id: JobId) {
        let path = self.logbook_path(id).unwrap_or_default();
        let is_lost = self.flight(id).is_some_and(|flight| flight.stage == Stage::Lost);
        let owner = self.jobs.get(&id).and_then(|job| job.owner.clone());
        let Some(progress) = self.moves.underway.get_mut(&id) else { return };
        if is_lost {
            return progress.look_at = Instant::now() + LONGEST_PAUSE;
        }
        if progress.report.is_some() {
            return self.sensor.want();
        }
        let logbook = MoveLog::open(&path).map_err(|error| error.to_string());
        let is_idle = logbook.as_ref().is_ok_and(MoveLog::try_lock);
        let story = logbook.as_ref().map(MoveLog::read).unwrap_or_default();
        if let Some(report) = story.report {
            progress.report = Some((report, Instant::now()));
            return self.sensor.want();
        }
        if logbook.is_ok() && !is_idle {
            return;
        }
        let pause = Duration::from_millis(250 << progress.runs.min(8)).min(LONGEST_PAUSE);
        let is_owed_a_pause = progress.runs > 1 && progress.since.elapsed() < pause;
        let started = match logbook {
            Ok(_) if is_owed_a_pause || progress.runs >= MOST_RUNS => Ok(()),
            logbook => {
                (progress.runs, progress.since) = (progress.runs + 1, Instant::now());
                logbook.and_then(|logbook| {
                    mover::start(&logbook, None, owner.as_ref(), &self.sensor.library_path())
                        .map(drop)
                        .map_err(|error| error.to_string())
                })
            }
        };
        match started {
            Err(problem) if story.order.is_some() && story.calls.is_empty() => self.turn_back(id, problem),
            Ok(()) if progress.runs <= 2 && !is_owed_a_pause => {}
            started => {
                let cause =
                    started.err().or(story.trouble()).unwrap_or_else(|| "its mover keeps dying".to_owned());
                progress.stuck = Some(format!(
                    "{cause}, so how it stands is unknown; the driver is asked again, and `gpuyard cancel {id}` ends it"
                ));
                progress.look_at = Instant::now() + Duration::from_millis(250);
            }
        }
    }

    /// Waits for a reading from after the report, so that the ledger never sees the job where it has no booking.
    pub(super) fn take_report(&mut self, id: JobId) {
        let is_shown = |came: &Instant| self.sensor.fault.is_some() || self.sensor.has_answered_since(*came);
        let report = self
            .moves
            .underway
            .get(&id)
            .and_then(|progress| progress.report.clone())
            .filter(|(_, came)| is_shown(came));
        let (Some((report, _)), Some(flight)) =
            (report, self.flight(id).filter(|flight| flight.stage == Stage::Leaving))
        else {
            return;
        };
        let target = flight.target.as_ref().and_then(|target| target.devices().next().cloned());
        let is_resuming = flight.source.bookings.is_empty();
        let problem = || {
            report
                .clone()
                .arrival(&target.clone().unwrap_or(DeviceKey(String::new())))
                .err()
                .unwrap_or_default()
        };
        match &report {
            Report::Running { on, .. } if Some(on) == target.as_ref() || is_resuming => {
                let mut grant = flight.target.clone().unwrap_or_default();
                grant.bookings.iter_mut().for_each(|booking| booking.device = on.clone());
                let to = self.indexes(&grant);
                self.edit_flight(id, |flight| flight.view.to = to);
                self.touch_down(id, grant, Ok(()));
            }
            Report::Parked { image, trouble } => self.park(id, image.clone(), trouble.clone()),
            Report::Refused(_) | Report::Running { .. } => self.turn_back(id, problem()),
            // What is left of the job would go on as if its work were done.
            Report::Lost(_) | Report::Gone { trouble: Some(_) } => {
                let problem = problem();
                self.edit_flight(id, |flight| {
                    (flight.stage, flight.view.problem) = (Stage::Lost, Some(problem))
                });
                self.brief_shim(id);
            }
            Report::Gone { trouble: None } => {
                let grant = if is_resuming {
                    flight.target.clone().unwrap_or_default()
                } else {
                    flight.source.clone()
                };
                self.touch_down(id, grant, Err(problem()));
            }
        }
    }

    fn edit_flight(&mut self, id: JobId, edit: impl FnOnce(&mut Flight)) {
        self.jobs.get_mut(&id).and_then(|job| job.flight.as_deref_mut()).map(edit);
        self.journal.changed(id);
    }

    /// Ends a flight with its job's GPU memory in RAM.
    pub(super) fn park(&mut self, id: JobId, image: Image, trouble: Option<String>) {
        let Some(flight) = self.flight(id).cloned() else { return };
        let outcome = trouble
            .clone()
            .filter(|_| flight.target.is_some())
            .map_or(Ok(()), |trouble| Err(format!("{trouble}, so it is suspended until it can be resumed")));
        // Each try may preempt another job, so they come less and less often.
        let past = self.jobs.get(&id).into_iter().flat_map(|job| job.moves.iter().rev());
        let failures = past.take_while(|(_, view)| view.problem.is_some()).count().min(7);
        self.moves.naps.extend(outcome.is_err().then(|| (id, Instant::now() + NAP * (1 << failures))));
        self.record_flight(id, outcome);
        self.tenant(id).into_iter().for_each(|tenant| self.placement.leave(tenant));
        self.suspend_as(id, flight.suspension(Some(image), trouble));
        self.hold(id, Grant { bookings: Vec::new(), until: None, ..flight.source });

        self.brief_shim(id);
    }
}
