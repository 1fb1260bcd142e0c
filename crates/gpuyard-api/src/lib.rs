//! What gpuyard's daemon and its clients say to each other. Internal: use the `gpuyard` crate.
#![forbid(unsafe_code)]

pub mod connection;
pub mod envelope;
pub mod event;
pub mod invocation;
pub mod library_path;
pub mod lines;
pub mod metrics;
pub mod order;
pub mod protocol;
pub mod view;

pub use gpuyard_core::rejection;
