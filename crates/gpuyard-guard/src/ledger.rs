//! One attempt's counts, in a file that all its processes map.
//!
//! There is no lock to die under, and no running sum to leave wrong. Each process counts in a slot of its own, and a
//! GPU's use is the sum of its slots. A process locks its slot's byte of the file, so a slot without a lock is a dead
//! process's.
//!
//! A job outlives its daemon, so give the layout a new [`MAGIC`] only together with a way to read the old one. Times are
//! nanoseconds on the monotonic clock.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI64, AtomicU64};

pub const MAGIC: [u8; 8] = *b"gyguard1";
pub const MOST_GPUS: usize = 16;
/// One for each process and GPU. A process that finds none goes uncounted.
pub const MOST_SLOTS: usize = 512;
pub const NO_LIMIT: u64 = u64::MAX;

/// Every pattern of bytes is a valid one.
#[repr(C)]
pub struct Ledger {
    pub magic: [u8; 8],
    /// The shim's word on whether it gave the job the proxy. The guard doesn't read it.
    pub status: AtomicU64,
    pub gpu_count: u64,
    /// How many processes have started CUDA through the proxy.
    pub processes: AtomicU64,
    /// No slot from this one on has been used.
    pub slots_used: AtomicU64,
    /// Whether any process has asked how much memory there is.
    pub has_asked_size: AtomicU64,
    /// The attempt's token and the daemon's socket, each padded with zeros.
    pub token: [u8; 64],
    pub socket: [u8; 4096],
    /// In the order of the job's `CUDA_VISIBLE_DEVICES`.
    pub gpus: [Gpu; MOST_GPUS],
    pub slots: [Slot; MOST_SLOTS],
}

#[repr(C)]
pub struct Gpu {
    pub uuid: [u8; 16],
    /// The memory that the job is told there is.
    pub size: u64,
    /// Its booking is only a guess, which must not change how it sizes itself. So it is shown the GPU as if alone on it.
    pub is_guess: u64,
    /// What a process's context is taken to need until it has been measured.
    pub context: u64,

    /// The daemon writes these three, in this order.
    pub limit: AtomicU64,
    /// What the driver said the job had, less what was counted: contexts, modules and graphs.
    pub correction: AtomicI64,
    pub measured_at: AtomicU64,

    /// When a count last changed.
    pub changed_at: AtomicU64,
    /// The most that has been counted at once.
    pub peak: AtomicU64,
    pub allocated: AtomicU64,
    pub freed: AtomicU64,
    /// How many allocations have failed, the refused ones among them.
    pub failures: AtomicU64,
    /// When the latest allocation failed; 0 if it succeeded.
    pub failed_at: AtomicU64,
    pub refusals: AtomicU64,
    /// What would have been counted in all, had the last of those been allowed.
    pub refused_total: AtomicU64,
    /// [`BY_POSITION`] and [`BY_NUMBER`].
    pub reached: AtomicU64,
    /// The driver's own limit on the job, or 0. The daemon writes it for the shim.
    pub driver_limit: u64,
}

/// A process has come to this GPU by a mask that was read as positions.
pub const BY_POSITION: u64 = 1;
/// One has come by its number, which as a position would have meant another GPU.
pub const BY_NUMBER: u64 = 2;

/// It fills a cache line, so that processes don't slow each other.
#[repr(C, align(64))]
pub struct Slot {
    /// One more than its GPU's position; 0 while it is free.
    pub gpu: AtomicU64,
    pub pid: AtomicU64,
    /// When its context was made, or first seen. It is 0 while the process waits for room for that.
    pub joined_at: AtomicU64,
    pub bytes: AtomicU64,
    /// What calls that are under way are about to take.
    pub pending: AtomicU64,
    pub calls: AtomicU64,
    /// When it was first seen without its lock.
    pub died_at: AtomicU64,
}

/// What a job has of one GPU, or is about to.
pub struct Holding {
    /// Its allocations.
    pub counted: u64,
    /// Those and what has been measured beyond them.
    pub known: u64,
    /// That and the contexts that have yet to be measured.
    pub likely: u64,
}

pub fn text_of(padded: &[u8]) -> &[u8] {
    padded.split(|byte| *byte == 0).next().unwrap_or_default()
}

impl Ledger {
    pub fn gpus(&self) -> &[Gpu] {
        self.gpus.get(..self.gpu_count as usize).unwrap_or_default()
    }

    /// Those in use for the GPU at this position, each with its index.
    pub fn slots_of(&self, position: usize) -> impl Iterator<Item = (usize, &Slot)> {
        let used = self.slots.iter().enumerate().take(self.slots_used.load(SeqCst) as usize);
        used.filter(move |(_, slot)| slot.gpu.load(SeqCst) == position as u64 + 1)
    }

    pub fn holding(&self, position: usize, gpu: &Gpu) -> Holding {
        let measured_at = gpu.measured_at.load(SeqCst);
        let mut correction = gpu.correction.load(SeqCst);
        // Counts that were too high may have been put right since.
        if gpu.changed_at.load(SeqCst) > measured_at {
            correction = correction.max(0);
        }
        let mut counted = 0_u64;
        let mut contexts = 0_u64;
        for (_, slot) in self.slots_of(position) {
            // Bytes leave `pending` only after they have entered `bytes`, so in this order none is missed.
            counted =
                counted.saturating_add(slot.pending.load(SeqCst)).saturating_add(slot.bytes.load(SeqCst));
            if slot.joined_at.load(SeqCst) > measured_at {
                contexts = contexts.saturating_add(gpu.context);
            }
        }
        let known = counted.saturating_add_signed(correction);
        Holding { counted, known, likely: known.saturating_add(contexts) }
    }
}
