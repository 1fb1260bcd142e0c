//! gpuyard's decisions, as pure functions of their inputs. Internal: use the `gpuyard` crate.
#![forbid(unsafe_code)]

pub mod background;
pub mod charges;
pub mod group;
pub mod inventory;
pub mod job;
pub mod labels;
pub mod ledger;
pub mod load_balancer;
pub mod metrics;
pub mod moves;
pub mod phases;
pub mod placement;
pub mod request;
pub mod retention;
pub mod scheduler;
pub mod selector;
pub mod sensors;
pub mod shortfall;
pub mod simulation;
pub mod sweep;
pub mod text;
pub mod unhooked;
pub mod units;
pub mod visibility;
pub mod xids;
