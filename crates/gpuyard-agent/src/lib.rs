//! gpuyard's daemon, store, shim and local API. Internal: use the `gpuyard` crate.

mod attempt;
mod cgroup;
pub mod claims;
pub mod client;
mod clock;
pub mod config;
pub mod container;
pub mod daemon;
pub mod driver;
mod errand;
mod error;
pub mod exporter;
mod fence;
mod flight;
pub mod foreground;
pub mod history;
pub mod home;
pub mod hook;
mod identity;
pub mod invocation;
mod job;
mod lines;
mod logout;
pub mod logs;
pub mod monitor;
pub mod mover;
pub mod notify;
mod os;
pub mod protocol;
mod role;
mod shim;
pub mod signal;
mod store;
pub mod view;

pub use self::clock::now;
pub use self::error::{Error, Result};
pub use self::role::run_helper;

/// The status of a job that gpuyard could not start or follow, and of `run` when gpuyard itself fails.
pub const OWN_FAILURE: u8 = 125;
