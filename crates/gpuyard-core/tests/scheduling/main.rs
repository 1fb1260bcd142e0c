//! The ledger and the scheduler together, on a made-up machine.
#![allow(clippy::unwrap_used, clippy::panic)]

mod accounting;
mod blame;
mod charges;
mod cluster;
mod eviction;
mod machine;
mod order;
mod policies;
mod properties;
mod quotas;
mod rebalancing;
mod room;
mod sharing;
