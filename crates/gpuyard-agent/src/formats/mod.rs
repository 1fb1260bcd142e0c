//! What gpuyard keeps on disk, and where. Other versions of the program read and write these files too.

pub(crate) mod attempt;
pub mod claims;
pub mod config;
pub(crate) mod guard_ledger;
pub mod history;
pub mod home;
pub mod logs;
pub mod move_log;
pub(crate) mod store;
