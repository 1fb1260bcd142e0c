//! Single rules of the engine, each shown with a few events. `tests/faults` tests them all together.
#![allow(clippy::panic, clippy::unwrap_used)]

mod admission;
mod commits;
mod endings;
mod records;
mod reservations;
mod restarts;
mod rig;
mod scouts;
mod updates;
