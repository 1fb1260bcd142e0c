//! The time of day, which in a daemon jumps only when the daemon is ready for that.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use gpuyard_core::time::{Moment, Now, shifted};
use gpuyard_core::units::Millis;
use gpuyard_probe::host;
use rustix::time::ClockId;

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
    read(ClockId::Monotonic).into()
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

/// Brings [`now`] into line with the system's clock, if that has jumped.
pub fn follow() {
    let known = OFFSET.load(Ordering::Relaxed);
    let present = present_offset();
    if known == NOT_FOLLOWED || known.abs_diff(present) >= SMALLEST_JUMP {
        OFFSET.store(present, Ordering::Relaxed);
    }
}

/// `Instant` is the monotonic clock too, but gives no reading. So one moment is taken on both.
static ANCHOR: LazyLock<(Instant, Moment)> =
    LazyLock::new(|| (Instant::now(), Moment(read(ClockId::Monotonic))));

fn read(clock: ClockId) -> Duration {
    rustix::time::clock_gettime(clock).try_into().unwrap_or_default()
}

/// The time as the engine takes it.
pub fn both() -> Now {
    LazyLock::force(&ANCHOR);
    Now { steady: moment_of(Instant::now()), offset: offset() }
}

pub fn moment_of(instant: Instant) -> Moment {
    let (anchor, moment) = *ANCHOR;
    moment + instant.saturating_duration_since(anchor)
}

pub fn instant_of(moment: Moment) -> Instant {
    let (anchor, anchors_moment) = *ANCHOR;
    anchor + moment.0.saturating_sub(anchors_moment.0)
}

/// This thread's CPU time.
pub fn thread_time() -> Duration {
    read(ClockId::ThreadCPUTime)
}
