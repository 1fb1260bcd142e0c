//! When a group's name stands for a new group, and how long its failures are remembered.

use crate::units::Millis;

/// Each user has their own names. Outside the service the uid is 0.
pub type GroupName = (u32, String);

/// A group that nobody has waited for is over once it has had no job for this long. A loop that submits short jobs
/// pauses for less, and the next day's sweep comes later.
pub const LAPSES_AFTER: Millis = Millis::seconds(6 * 3600);
/// The failures of a group that has ended are kept this long beyond any limit, so that `rerun` still finds them.
pub const FAILURES_KEPT_FOR: Millis = Millis::days(7);

/// For a submission to a group that has no job left to end.
pub fn starts_afresh(was_waited_for: bool, since_last_end: Millis) -> bool {
    was_waited_for || since_last_end >= LAPSES_AFTER
}
