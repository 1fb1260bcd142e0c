//! gpuyard's daemon, store, helper processes and client. Internal: use the `gpuyard` crate.
//!
//! The crate is in layers, and each imports only those before it: `sys`, `formats`, `client`, `helpers`, `foreground`,
//! `monitor`, `daemon`, `dispatch`.

pub mod client;
pub mod daemon;
mod dispatch;

pub mod foreground;
pub mod formats;
pub mod helpers;

pub mod monitor;
pub mod sys;

pub use self::dispatch::run_helper;
pub use self::sys::clock::now;
pub use self::sys::error::{Error, Result};
pub use self::sys::identity::{group_id, user_id};
pub use self::sys::os::{end_with_this_thread, exit_when_unread, ignores, is_a_shells_foreground, random};
