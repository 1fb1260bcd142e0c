//! The guard: a proxy `libcuda.so.1` that holds a job to its booking. Internal: use the `gpuyard` crate.
//!
//! A job's processes count their allocations in one shared [`ledger`], and ask the daemon when they need more than it
//! allows. The daemon reads and writes that through [`file`].
//!
//! The guard must never break a job. So it doesn't panic, allows any call that it doesn't understand, and refuses only
//! with CUDA's own out-of-memory error.
#![allow(unsafe_code)]
#![cfg_attr(proxy, allow(dead_code))]

#[cfg(not(proxy))]
pub mod file;
pub mod ledger;
pub mod names;
#[doc(hidden)]
pub mod proxy;
mod sys;

/// The proxy, to be installed under [`names::PROXY`].
#[cfg(not(proxy))]
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/proxy.so"));

/// Tells one build of it from another.
#[cfg(not(proxy))]
pub const LIBRARY_DIGEST: &str = env!("PROXY_DIGEST");

/// Holds the path of the job's ledger. Without it the proxy does nothing.
pub const LEDGER_VARIABLE: &str = "GPUYARD_GUARD_LEDGER";
/// Holds the `CUDA_VISIBLE_DEVICES` that the job was given.
pub const GIVEN_MASK_VARIABLE: &str = "GPUYARD_VISIBLE_DEVICES";
