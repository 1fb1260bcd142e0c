//! The time of day, which in a daemon jumps only when the daemon is ready for that.

use std::sync::atomic::{AtomicI64, Ordering};

use gpuyard_core::units::Millis;
use gpuyard_probe::host;

const NOT_FOLLOWED: i64 = i64::MIN;
/// Two clocks can't be read at one instant, so their difference wavers a little.
const SMALLEST_JUMP: u64 = 250;

/// The time of day less the monotonic clock.
static OFFSET: AtomicI64 = AtomicI64::new(NOT_FOLLOWED);

/// Milliseconds since the Unix epoch. Once [`follow`] has been called, it jumps only in that call.
pub fn now() -> Millis {
    match OFFSET.load(Ordering::Relaxed) {
        NOT_FOLLOWED => host::now(),
        offset => shifted(monotonic(), offset),
    }
}

/// A clock that nobody can set. It is the same for every process until the next boot.
pub fn monotonic() -> Millis {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Millis(time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000)
}

pub fn offset() -> i64 {
    match OFFSET.load(Ordering::Relaxed) {
        NOT_FOLLOWED => present_offset(),
        offset => offset,
    }
}

fn present_offset() -> i64 {
    loop {
        let (before, time, after) = (monotonic(), host::now(), monotonic());
        // A pause between the readings would pass for a jump.
        if (after - before).0 < SMALLEST_JUMP / 2 {
            return time.0 as i64 - before.0 as i64;
        }
    }
}

/// Brings [`now`] into line with the system's clock. Returns by how many milliseconds that has jumped, if it has.
pub fn follow() -> Option<i64> {
    let (known, present) = (OFFSET.load(Ordering::Relaxed), present_offset());
    if known != NOT_FOLLOWED && known.abs_diff(present) < SMALLEST_JUMP {
        return None;
    }
    OFFSET.store(present, Ordering::Relaxed);
    (known != NOT_FOLLOWED).then(|| present - known)
}

pub fn shifted(moment: Millis, by: i64) -> Millis {
    Millis(moment.0.saturating_add_signed(by))
}
