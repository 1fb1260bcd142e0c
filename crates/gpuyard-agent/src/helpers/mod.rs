//! The processes that work for the daemon or for a job, and what they share.

pub(crate) mod allowance;
pub mod code;
pub mod container;
pub mod driver;
pub mod guard;
pub mod hook;
pub(crate) mod logout;
pub mod mover;
pub(crate) mod notifier;
pub(crate) mod packer;
pub(crate) mod shim;
pub(crate) mod watchdog;
