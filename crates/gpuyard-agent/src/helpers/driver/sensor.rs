//! The latest reading of the GPUs, and the child that takes it. One request is outstanding at a time.

use std::os::fd::BorrowedFd;
use std::process::Child;
use std::time::{Duration, Instant};

use gpuyard_api::library_path::LibraryPath;
use gpuyard_core::guard::DriverLimit;
use gpuyard_core::inventory::{Inventory, XidTallies};
use gpuyard_core::policy::admission::SLOW_DRIVER;
use gpuyard_core::units::Millis;
use gpuyard_probe::{Depth, DriverFault};

use super::{LibrarySearch, Reader, Reading, silence};

/// What the machine has changes far more slowly than what is free.
const INVENTORY_FOR: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// With nobody waiting for it, a broken driver is worth a new process less often.
const WATCHERS_RETRY_AFTER: Duration = Duration::from_secs(5);
/// A question that has been open this long makes the last answer stale.
const OVERDUE: Duration = Duration::from_millis(900);
/// Without persistence mode, opening the driver starts every GPU. So a new reader gets more time, and more again
/// each time that one runs out of it.
const DEADLINE_FACTORS: [u32; 4] = [3, 2, 6, 24];

const LIMITS_PER_QUESTION: usize = 32;

#[derive(Clone, Copy)]
struct Question {
    asked: Instant,
    due: Instant,
}

#[derive(Default)]
pub struct Sensor {
    /// The last good reading.
    pub inventory: Option<Inventory>,

    /// Why there is no newer one.
    pub fault: Option<DriverFault>,
    /// When the last answer, good or bad, was asked for, and when it came.
    answered: Option<(Instant, Instant)>,
    unprocessed: bool,
    wanted: Option<Depth>,
    question: Option<Question>,
    reader: Option<Reader>,
    abandoned: Option<Child>,
    missed_deadlines: usize,
    libraries: LibrarySearch,
    /// Those that the driver has yet to answer, and how many of them the reader has been given.
    limits: Vec<DriverLimit>,
    limits_given: usize,
    limit_results: Vec<(DriverLimit, Result<(), String>)>,

    /// What was known before the first reading, of GPUs that have not been seen since.
    pub inherited_xids: XidTallies,
}

impl Sensor {
    /// Has the driver read soon, unless it is being read already.
    pub fn want(&mut self) {
        self.want_at(Depth::Room);
    }

    /// It is set just before the next reading.
    pub fn limit(&mut self, limit: DriverLimit) {
        self.limits.push(limit);
        self.want();
    }

    pub fn take_limit_results(&mut self) -> Vec<(DriverLimit, Result<(), String>)> {
        std::mem::take(&mut self.limit_results)
    }

    pub fn has_seen_gpus(&self) -> bool {
        self.inventory.as_ref().is_some_and(|known| !known.devices.is_empty())
    }

    pub fn library_path(&self) -> LibraryPath {
        self.libraries.in_use()
    }

    /// Has another place tried for the driver, unless that has been found. Returns whether it is, since until then the
    /// machine is unknown again.
    pub fn offer_library_path(&mut self, path: LibraryPath) -> bool {
        let is_tried = !self.has_seen_gpus() && self.libraries.offer(path);
        if is_tried {
            self.answered = None;
            self.unprocessed = false;
            self.want();
        }
        is_tried
    }

    fn want_at(&mut self, depth: Depth) {
        if self.question.is_none() {
            self.wanted = self.wanted.max(Some(depth));
        }
    }

    /// For a sample. Without GPUs or with a broken driver each reading costs a new process, so those are fewer.
    pub fn want_to_watch(&mut self, depth: Depth) {
        let good_for = match (&self.fault, &self.inventory) {
            (Some(_), _) => WATCHERS_RETRY_AFTER,
            (None, Some(known)) if known.devices.is_empty() => INVENTORY_FOR,
            (None, _) => Duration::ZERO,
        };
        if !self.has_answered_within(good_for) {
            self.want_at(depth);
        }
    }

    /// The last good reading, all marked stale if there should have been a newer one, and why.
    pub fn for_watching(&self, is_current: bool) -> (Option<Inventory>, Option<String>) {
        let overdue = self.question.is_some_and(|question| question.asked.elapsed() > OVERDUE);
        let is_blocked = self.wanted.is_some()
            && self.abandoned.is_some()
            && !self.has_answered_within(WATCHERS_RETRY_AFTER);
        let silent = || (overdue || is_blocked).then(|| SLOW_DRIVER.to_owned());
        let problem = self.fault.as_ref().map(ToString::to_string).or_else(silent);
        let mut inventory = self.inventory.clone();
        if problem.is_some() || !is_current {
            for device in inventory.iter_mut().flat_map(|known| &mut known.devices) {
                device.stale = true;
            }
        }
        (inventory, problem)
    }

    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.reader.as_ref().map(Reader::socket)
    }

    pub fn is_asking(&self) -> bool {
        self.question.is_some()
    }

    fn has_answered_within(&self, age: Duration) -> bool {
        self.answered.is_some_and(|(_, came)| came.elapsed() < age)
    }

    pub fn is_busy(&self) -> bool {
        self.fault.is_none() && (self.wanted.is_some() || self.question.is_some())
    }

    /// When the question was asked, if its answer has come since the last call.
    pub fn take_answer(&mut self) -> Option<Instant> {
        let (asked, _) = self.answered.filter(|_| std::mem::take(&mut self.unprocessed))?;
        Some(asked)
    }

    fn retry_at(&self) -> Option<Instant> {
        self.answered.filter(|_| self.fault.is_some()).map(|(_, came)| came + RETRY_AFTER)
    }

    pub fn next_wake(&self) -> Option<Instant> {
        let retry = self.retry_at().filter(|retry| self.wanted.is_some() && *retry > Instant::now());
        let news = self.unprocessed.then(Instant::now);
        news.or(self.question.map(|question| question.due)).or(retry)
    }

    /// `watch` is given each new reader's socket.
    pub fn ask_if_wanted(&mut self, deadline: Millis, watch: impl FnOnce(BorrowedFd) -> crate::Result<()>) {
        let now = Instant::now();
        // Another reader would only get stuck beside one that can't be killed.
        let may_ask = !self.has_dying_reader() && self.retry_at().is_none_or(|retry| retry <= now);
        let Some(depth) = self.wanted.take_if(|_| may_ask) else { return };
        let factor = if self.reader.is_some() {
            1
        } else {
            DEADLINE_FACTORS[self.missed_deadlines.min(DEADLINE_FACTORS.len() - 1)]
        };
        self.question = Some(Question { asked: now, due: now + deadline.as_duration() * factor });
        let start = || {
            let reader = Reader::start(self.libraries.current.as_ref())?;
            watch(reader.socket()).map_err(|error| DriverFault::Failed(error.to_string()))?;
            Ok(reader)
        };
        match self.reader.take().map_or_else(start, Ok) {
            Ok(reader) => {
                let reader = self.reader.insert(reader);
                self.limits_given = self.limits.len().min(LIMITS_PER_QUESTION);
                if self.limits_given > 0 {
                    reader.ask_to_limit(&self.limits[..self.limits_given]);
                }
                reader.ask(depth);
            }
            Err(fault) => self.conclude(Err(fault)),
        }
    }

    pub fn receive(&mut self) {
        if self.limits_given > 0 {
            match self.reader.as_mut().and_then(Reader::receive::<Vec<_>>) {
                Some(Ok(results)) => {
                    let given = self.limits.drain(..std::mem::take(&mut self.limits_given));
                    self.limit_results.extend(given.zip(results));
                }
                Some(Err(fault)) => return self.conclude(Err(fault)),
                None => return,
            }
        }
        match self.reader.as_mut().and_then(Reader::receive) {
            Some(reading) if self.question.is_some() => {
                self.missed_deadlines = 0;
                self.conclude(reading);
            }
            // It died between questions, which says nothing about the driver.
            Some(_) => self.dismiss(),
            None => {}
        }
    }

    pub fn enforce_deadline(&mut self) {
        if let Some(Question { asked, due }) = self.question.filter(|question| Instant::now() >= question.due)
        {
            self.missed_deadlines += 1;
            self.conclude(Err(silence(due - asked)));
        }
    }

    pub fn has_dying_reader(&mut self) -> bool {
        self.abandoned.take_if(|child| !matches!(child.try_wait(), Ok(None)));
        self.abandoned.is_some()
    }

    pub fn dismiss(&mut self) {
        self.limits_given = 0;
        if let Some(reader) = self.reader.take() {
            self.abandoned = Some(reader.abandon());
        }
    }

    fn conclude(&mut self, reading: Reading) {
        let shows_gpus = reading.as_ref().is_ok_and(|now| !now.devices.is_empty());
        if !shows_gpus && !self.has_seen_gpus() && self.libraries.advance(reading.is_err()) {
            self.question = None;
            self.dismiss();
            return self.want();
        }
        self.answered = self.question.take().map(|question| (question.asked, Instant::now()));
        self.unprocessed = true;
        if !self.limits.is_empty() {
            self.want();
        }
        let earlier = self.inventory.as_ref().filter(|earlier| !earlier.devices.is_empty());
        let fault = match reading {
            Ok(now) if now.devices.is_empty() && earlier.is_some() => {
                Some(DriverFault::Failed("it no longer finds any GPU".to_owned()))
            }
            Ok(mut now) => {
                now.remember(earlier.unwrap_or(&Inventory::default()));
                if !self.inherited_xids.is_empty() {
                    now.adopt_xids(&self.inherited_xids);
                    self.inherited_xids.retain(|gpu, _| now.device(gpu).is_none());
                }

                self.inventory = Some(now);
                None
            }
            // The kernel still runs the driver that last worked.
            Err(DriverFault::Mismatch { library, kernel }) => Some(DriverFault::Mismatch {
                library,
                kernel: kernel.or_else(|| earlier?.driver_version.clone()),
            }),
            Err(fault) => Some(fault),
        };

        self.fault = fault;
        if self.fault.is_some() || self.inventory.as_ref().is_some_and(|now| now.devices.is_empty()) {
            self.dismiss();
        }
    }
}
