//! What this process has of one GPU, and whether it may have more.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::driver::{Code, Device, OUT_OF_MEMORY, SUCCESS};
use super::job::Job;
use super::{daemon, pools};
use crate::ledger::{Gpu, Holding, NO_LIMIT, Slot, text_of};
use crate::sys;

/// A daemon that has been killed is back in about a second.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(20);

pub struct Account {
    pub job: &'static Job,
    pub device: Device,
    pub position: usize,
    pub gpu: &'static Gpu,
    pub slot: &'static Slot,
    /// A program that sizes itself by what is free is better served by its context's true size.
    pub has_asked_for_measure: AtomicBool,
}

/// A call into the driver that is under way, and the memory that it may take.
pub struct Call {
    account: &'static Account,
    pending: u64,
}

/// Memory that is counted until this is dropped.
pub struct Charge {
    pub account: &'static Account,
    bytes: u64,
}

impl Account {
    pub fn of(device: Device) -> Option<&'static Self> {
        Job::get()?.account(device)
    }

    fn holding(&self) -> Holding {
        self.job.ledger.holding(self.position, self.gpu)
    }

    /// It is counted first and checked after, so of two that race for the last room at most one gets it.
    pub fn begin(&'static self, pending: u64) -> Call {
        self.slot.calls.fetch_add(1, SeqCst);
        self.slot.pending.fetch_add(pending, SeqCst);
        Call { account: self, pending }
    }

    pub fn begin_if(&'static self, bytes: u64, total: fn(Holding) -> u64) -> Option<Call> {
        let call = self.begin(bytes);
        (bytes == 0 || total(self.holding()) <= self.gpu.limit.load(SeqCst)).then_some(call)
    }

    /// Settles whether the job may have `bytes` more. This can wait some seconds for the daemon.
    pub fn admit(&'static self, bytes: u64) -> Result<Call, Code> {
        // No GPU has this much, and the sums would overflow. The driver will say what is wrong.
        let bytes = if bytes >> 50 == 0 { bytes } else { 0 };
        if let Some(call) = self.begin_if(bytes, |holding| holding.likely) {
            return Ok(call);
        }
        let deadline = Instant::now() + PATIENCE;
        // A pod has no daemon to ask. Its node agent measures it once a second, unasked.
        let unasked_since = text_of(&self.job.ledger.socket).is_empty().then(sys::now);
        while Instant::now() < deadline {
            if self.job.is_abandoned() {
                return Ok(self.begin(bytes));
            }
            pools::recount();
            let is_any_dying = self.job.clear_the_dead(self.position, self.gpu);
            if let Some(call) = self.begin_if(bytes, |holding| holding.likely) {
                return Ok(call);
            }
            let asked_at = unasked_since.unwrap_or_else(sys::now);
            if !is_any_dying
                && (unasked_since.is_some() || daemon::ask_for(self.job.ledger, self.position, bytes).is_ok())
            {
                if let Some(call) = self.begin_if(bytes, |holding| holding.likely) {
                    return Ok(call);
                }
                if self.is_surely_over(bytes, asked_at) {
                    return Err(self.refuse(bytes));
                }
            }
            std::thread::sleep(PAUSE);
        }
        // With no word from the daemon, what may be within the booking is allowed.
        self.begin_if(bytes, |holding| holding.known).ok_or_else(|| self.refuse(bytes))
    }

    /// Whether asking again would change nothing. Other processes of the job can have taken what was granted, or kept
    /// the daemon from measuring.
    fn is_surely_over(&self, bytes: u64, asked_at: u64) -> bool {
        let changed_at = self.gpu.changed_at.load(SeqCst);
        let is_measured = self.gpu.measured_at.load(SeqCst) >= asked_at;
        is_measured
            && changed_at < asked_at
            && self.holding().known.saturating_add(bytes) > self.gpu.limit.load(SeqCst)
    }

    fn refuse(&self, bytes: u64) -> Code {
        self.gpu.refused_total.store(self.holding().counted.saturating_add(bytes), SeqCst);
        self.gpu.refusals.fetch_add(1, SeqCst);
        self.note_failure();
        OUT_OF_MEMORY
    }

    fn note_failure(&self) {
        self.gpu.failures.fetch_add(1, SeqCst);
        self.gpu.failed_at.store(sys::now(), SeqCst);
    }

    /// Makes the driver's figures for the GPU into those that the job is shown.
    pub fn show(&self, free: u64, total: u64) -> (u64, u64) {
        if self.gpu.limit.load(SeqCst) == NO_LIMIT {
            return (free, total);
        }
        pools::recount();
        self.job.clear_the_dead_if_due(self.position, self.gpu, sys::now());
        if self.slot.joined_at.load(SeqCst) > self.gpu.measured_at.load(SeqCst)
            && !self.has_asked_for_measure.swap(true, SeqCst)
        {
            _ = daemon::ask_for(self.job.ledger, self.position, 0);
        }
        let left = self.gpu.size.saturating_sub(self.holding().likely);
        if self.gpu.is_guess == 0 {
            (left.min(free), self.gpu.size.min(total))
        } else {
            (left.max(free), total)
        }
    }
}

impl Call {
    /// Gives the charge for `bytes` if the driver has allocated them, and else its error.
    pub fn finish(self, code: Code, bytes: u64) -> Result<Charge, Code> {
        let account = self.account;
        if code == OUT_OF_MEMORY {
            account.note_failure();
        }
        if code != SUCCESS {
            return Err(code);
        }
        account.gpu.failed_at.store(0, SeqCst);
        let mut charge = Charge { account, bytes: 0 };
        charge.set(bytes);
        Ok(charge)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.account.slot.pending.fetch_sub(self.pending, SeqCst);
        self.account.slot.calls.fetch_sub(1, SeqCst);
    }
}

impl Charge {
    pub fn nothing(account: &'static Account) -> Self {
        Self { account, bytes: 0 }
    }

    pub fn set(&mut self, bytes: u64) {
        let Account { job, position, gpu, slot, .. } = self.account;
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes == before {
            return;
        }
        let now = sys::now();
        gpu.changed_at.store(now, SeqCst);
        if bytes < before {
            slot.bytes.fetch_sub(before - bytes, SeqCst);
            gpu.freed.fetch_add(before - bytes, SeqCst);
            return;
        }
        slot.bytes.fetch_add(bytes - before, SeqCst);
        gpu.allocated.fetch_add(bytes - before, SeqCst);
        let sum = || {
            job.ledger
                .slots_of(*position)
                .map(|(_, slot)| slot.bytes.load(SeqCst))
                .fold(0, u64::saturating_add)
        };
        if sum() > gpu.peak.load(SeqCst) {
            job.clear_the_dead_if_due(*position, gpu, now);
            gpu.peak.fetch_max(sum(), SeqCst);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
