//! The daemon: it turns I/O into the engine's events, and the engine's effects into I/O. It decides nothing itself.
//!
//! It is one loop and one writer. Metrics are sampled and served by threads beside it, which change nothing. Each part
//! keeps its own files and processes, and may only read what is [`shared::Shared`]. Nothing in the loop waits for the
//! driver, a job or a client.

mod attempts;
mod claims;
mod database;
mod event_loop;
mod housekeeper;
mod instance;
mod intake;
mod machine;
mod notifier;
mod poller;
mod sampler;
mod server;
mod settings;
mod shared;
mod site;
mod startup;
mod views;

pub use self::startup::run;
pub(crate) use self::startup::run_detached;
