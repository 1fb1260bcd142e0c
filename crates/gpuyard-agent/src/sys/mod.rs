//! The operating system: processes, signals, cgroups, users and clocks.

pub(crate) mod cgroup;
pub(crate) mod clock;
pub(crate) mod error;
pub(crate) mod fence;
pub mod http;
pub(crate) mod identity;
pub mod invocation;
pub mod logging;
pub(crate) mod os;
pub(crate) mod role;
pub mod signal;
pub mod signal_targets;
pub(crate) mod subprocess;
pub(crate) mod vfork;
