//! The ledger from outside the job. The job can truncate its file, so this never maps it.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;

use crate::ledger::{BY_NUMBER, BY_POSITION, Gpu, Ledger, MAGIC, MOST_GPUS};
use crate::sys;
pub use crate::sys::now;

/// What a job starts with on one GPU. See [`Gpu`] for the fields.
pub struct Terms {
    pub uuid: [u8; 16],
    pub size: u64,
    pub is_guess: bool,
    pub context: u64,
    pub limit: u64,
}

pub struct Snapshot {
    pub status: u64,
    pub processes: u64,
    pub has_asked_size: bool,
    pub gpus: Vec<GpuSnapshot>,
}

/// See [`Gpu`] for the fields.
pub struct GpuSnapshot {
    /// What its living processes have, or are about to.
    pub counted: u64,
    /// Since when that has been so. `None` while a call is under way, or a dead process's memory may be on its way out.
    pub steady_since: Option<u64>,
    pub peak: u64,
    pub allocated: u64,
    pub freed: u64,
    pub failures: u64,
    pub failed_at: Option<u64>,
    pub refusals: u64,
    pub refused_total: u64,
    /// Two masks that seem meant for different GPUs have both led to this one.
    pub has_mask_clash: bool,
}

fn empty() -> Box<Ledger> {
    // SAFETY: every pattern of bytes is a valid ledger.
    unsafe { Box::new_zeroed().assume_init() }
}

fn bytes_of(ledger: &mut Ledger) -> &mut [u8] {
    // SAFETY: as above. The padding has been initialised too, since the ledger never leaves its box.
    unsafe { std::slice::from_raw_parts_mut((&raw mut *ledger).cast(), size_of::<Ledger>()) }
}

fn pad(field: &mut [u8], text: &[u8]) -> io::Result<()> {
    field.get_mut(..text.len()).ok_or(io::ErrorKind::InvalidInput)?.copy_from_slice(text);
    Ok(())
}

/// Writes all of a new ledger, so that no process can find the file system full when it first touches a page.
pub fn write_new(file: &File, token: &str, socket: &[u8], gpus: &[Terms]) -> io::Result<()> {
    if gpus.len() > MOST_GPUS {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut ledger = empty();
    ledger.magic = MAGIC;
    ledger.gpu_count = gpus.len() as u64;
    pad(&mut ledger.token, token.as_bytes())?;
    pad(&mut ledger.socket, socket)?;
    for (gpu, terms) in ledger.gpus.iter_mut().zip(gpus) {
        gpu.uuid = terms.uuid;
        gpu.size = terms.size;
        gpu.is_guess = terms.is_guess.into();
        gpu.context = terms.context;
        gpu.limit = terms.limit.into();
    }
    file.write_all_at(bytes_of(&mut ledger), 0)
}

pub fn set_status(file: &File, status: u64) -> io::Result<()> {
    file.write_all_at(&status.to_ne_bytes(), offset_of!(Ledger, status) as u64)
}

/// `measure` is the correction, and when it was measured.
pub fn set_limit(file: &File, position: usize, limit: u64, measure: Option<(i64, u64)>) -> io::Result<()> {
    let mut bytes = limit.to_ne_bytes().to_vec();
    if let Some((correction, measured_at)) = measure {
        bytes.extend(correction.to_ne_bytes());
        bytes.extend(measured_at.to_ne_bytes());
    }
    let at = offset_of!(Ledger, gpus) + position * size_of::<Gpu>() + offset_of!(Gpu, limit);
    file.write_all_at(&bytes, at as u64)
}

pub fn set_driver_limit(file: &File, position: usize, limit: u64) -> io::Result<()> {
    let at = offset_of!(Ledger, gpus) + position * size_of::<Gpu>() + offset_of!(Gpu, driver_limit);
    file.write_all_at(&limit.to_ne_bytes(), at as u64)
}

/// Waits some seconds at most for the daemon to have the driver limit the job. Gives the largest limit, if every GPU has one.
pub fn await_driver_limit(file: &File) -> Option<u64> {
    crate::proxy::daemon::ask_for(&*copy_of(file)?, 0, 0).ok()?;
    let limits: Vec<u64> = copy_of(file)?.gpus().iter().map(|gpu| gpu.driver_limit).collect();
    limits.iter().copied().max().filter(|_| !limits.contains(&0))
}

fn copy_of(file: &File) -> Option<Box<Ledger>> {
    let mut ledger = empty();
    file.read_exact_at(bytes_of(&mut ledger), 0).ok()?;
    (ledger.magic == MAGIC).then_some(ledger)
}

pub fn read(file: &File) -> Option<Snapshot> {
    let ledger = copy_of(file)?;
    let processes = ledger.processes.load(SeqCst);
    // A whole call can fall inside one read, and then only a second shows it.
    let again = if processes > 0 { Some(copy_of(file)?) } else { None };
    let again = again.as_ref().unwrap_or(&ledger);
    let gpus = ledger.gpus().iter().zip(again.gpus()).enumerate().map(|(position, (gpu, gpu_again))| {
        let mut counted = 0_u64;
        let mut steady_since = Some(gpu_again.changed_at.load(SeqCst));
        for (index, slot) in ledger.slots_of(position) {
            let is_alive = sys::is_locked(file, index);
            if is_alive {
                counted =
                    counted.saturating_add(slot.pending.load(SeqCst)).saturating_add(slot.bytes.load(SeqCst));
            }
            if !is_alive || slot.calls.load(SeqCst) > 0 {
                steady_since = None;
            }
        }
        GpuSnapshot {
            counted,
            steady_since,
            peak: gpu.peak.load(SeqCst),
            allocated: gpu.allocated.load(SeqCst),
            // What a dead process had is freed, whether or not its slot has been cleared.
            freed: gpu
                .freed
                .load(SeqCst)
                .saturating_add(ledger.holding(position, gpu).counted.saturating_sub(counted)),
            failures: gpu.failures.load(SeqCst),
            failed_at: Some(gpu.failed_at.load(SeqCst)).filter(|moment| *moment > 0),
            refusals: gpu.refusals.load(SeqCst),
            refused_total: gpu.refused_total.load(SeqCst),
            has_mask_clash: gpu.reached.load(SeqCst) == BY_POSITION | BY_NUMBER,
        }
    });
    Some(Snapshot {
        status: ledger.status.load(SeqCst),
        processes,
        has_asked_size: ledger.has_asked_size.load(SeqCst) > 0,
        gpus: gpus.collect(),
    })
}
