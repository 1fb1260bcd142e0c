//! This process's place in its job's ledger: taking slots, and clearing those of the dead.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};

use super::account::Account;
use super::driver::{self, Device};
use super::lock;
use crate::ledger::{Gpu, Ledger, MAGIC, Slot};
use crate::{LEDGER_VARIABLE, sys};

/// A process loses its lock a moment before the driver has freed its memory. If its pid doesn't show when that is, as
/// after an `exec`, it is given this long.
const FREED_WITHIN_NS: u64 = 1_000_000_000;
const CLEAR_EVERY_NS: u64 = 10_000_000;
/// CUDA's numbers beyond this go uncounted.
const MOST_DEVICES: usize = 64;

static JOB: OnceLock<Option<Job>> = OnceLock::new();
/// The driver refuses to work in a forked child, and that must not touch its parent's slots.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

pub struct Job {
    pub ledger: &'static Ledger,
    file: File,
    /// By CUDA's number. It has none on a GPU that the job wasn't given.
    accounts: [OnceLock<Option<Account>>; MOST_DEVICES],
    /// The indexes of this process's slots. A lock on the file doesn't keep out other threads, so this does.
    own_slots: Mutex<Vec<usize>>,
    cleared_at: AtomicU64,
}

extern "C" fn note_fork() {
    IS_FORKED.store(true, SeqCst);
}

impl Job {
    /// `None` outside a guarded job.
    pub fn get() -> Option<&'static Self> {
        if IS_FORKED.load(SeqCst) {
            return None;
        }
        JOB.get_or_init(Self::open).as_ref()
    }

    fn open() -> Option<Self> {
        let file = OpenOptions::new().read(true).write(true).open(std::env::var_os(LEDGER_VARIABLE)?).ok()?;
        if file.metadata().ok()?.len() < size_of::<Ledger>() as u64 {
            return None;
        }
        // SAFETY: the mapping is large enough, aligned to a page, and never removed. Every pattern of bytes is a valid
        // ledger, and only its atomic fields change once the job has started.
        let ledger = unsafe { &*sys::map_shared(&file, size_of::<Ledger>())?.cast::<Ledger>() };
        if ledger.magic != MAGIC {
            return None;
        }
        ledger.processes.fetch_add(1, SeqCst);
        sys::call_in_forked_children(note_fork);
        Some(Self {
            ledger,
            file,
            accounts: [const { OnceLock::new() }; MOST_DEVICES],
            own_slots: Mutex::default(),
            cleared_at: AtomicU64::new(0),
        })
    }

    /// The daemon can't raise the limit in a file that has been deleted, as it may be when its user logs out.
    pub fn is_abandoned(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.nlink() == 0)
    }

    /// With its position among the job's.
    pub fn gpu(&self, device: Device) -> Option<(usize, &'static Gpu)> {
        let uuid = driver::uuid_of(device)?;
        self.ledger.gpus().iter().enumerate().find(|(_, gpu)| gpu.uuid == uuid)
    }

    pub fn account(&'static self, device: Device) -> Option<&'static Account> {
        let account = self.accounts.get(usize::try_from(device).ok()?)?;
        if let Some(known) = account.get() {
            return known.as_ref();
        }
        let gpu = self.gpu(device);
        account.get_or_init(|| self.join(device, gpu?.0)).as_ref()
    }

    pub fn join(&'static self, device: Device, position: usize) -> Option<Account> {
        let gpu = self.ledger.gpus().get(position)?;
        let slot = self.take_slot(position, gpu)?;
        Some(Account { job: self, device, position, gpu, slot, has_asked_for_measure: false.into() })
    }

    fn take_slot(&self, position: usize, gpu: &Gpu) -> Option<&'static Slot> {
        self.clear_the_dead(position, gpu);
        let mut own = lock(&self.own_slots);
        for (index, slot) in self.ledger.slots.iter().enumerate() {
            if slot.gpu.load(SeqCst) != 0 || own.contains(&index) || !sys::try_lock(&self.file, index) {
                continue;
            }
            // Another may have taken it and died since.
            if slot.gpu.load(SeqCst) != 0 {
                sys::unlock(&self.file, index);
                continue;
            }
            own.push(index);
            slot.pid.store(std::process::id().into(), SeqCst);
            slot.joined_at.store(sys::now(), SeqCst);
            self.ledger.slots_used.fetch_max(index as u64 + 1, SeqCst);
            slot.gpu.store(position as u64 + 1, SeqCst);
            return Some(slot);
        }
        None
    }

    /// Returns whether any is left whose memory the driver may still be freeing.
    pub fn clear_the_dead(&self, position: usize, gpu: &Gpu) -> bool {
        let own = lock(&self.own_slots);
        let mut is_any_dying = false;
        for (index, slot) in self.ledger.slots_of(position) {
            if own.contains(&index) || !sys::try_lock(&self.file, index) {
                continue;
            }
            let now = sys::now();
            if slot.gpu.load(SeqCst) == position as u64 + 1 {
                let died_at = slot.died_at.compare_exchange(0, now, SeqCst, SeqCst).err().unwrap_or(now);
                if now.saturating_sub(died_at) > FREED_WITHIN_NS || has_exited(slot.pid.load(SeqCst)) {
                    gpu.changed_at.store(now, SeqCst);
                    gpu.freed.fetch_add(slot.bytes.swap(0, SeqCst), SeqCst);
                    for field in [&slot.pending, &slot.calls, &slot.died_at, &slot.gpu] {
                        field.store(0, SeqCst);
                    }
                } else {
                    is_any_dying = true;
                }
            }
            sys::unlock(&self.file, index);
        }
        is_any_dying
    }

    /// The same, unless that has just been done, since it takes a system call for each other process.
    pub fn clear_the_dead_if_due(&self, position: usize, gpu: &Gpu, now: u64) {
        if now.saturating_sub(self.cleared_at.load(SeqCst)) > CLEAR_EVERY_NS {
            self.cleared_at.store(now, SeqCst);
            self.clear_the_dead(position, gpu);
        }
    }
}

/// Whether all its threads have closed their files.
fn has_exited(pid: u64) -> bool {
    let Ok(status) = std::fs::read(format!("/proc/{pid}/status")) else { return true };
    let status = String::from_utf8_lossy(&status);
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n")
}
