//! The real binary, on the stand-in driver. A test named `pitfall_…` is a fault that users of similar tools met.
#![allow(clippy::unwrap_used, clippy::panic)]

mod bad_input;
mod daemon;
mod demo;
mod discovery;
mod driver_faults;
mod exporter;
mod foreground;
mod health;
mod labels;
mod library;
mod lifecycle;
mod logs;
mod metrics;
mod migrators;
mod moves_by_restart;
mod moves_live;
mod placement;
mod policies;
mod queue;
mod rebalancing;
mod rig;
mod simulate;
mod sweeps;
mod trainees;
mod usage;
