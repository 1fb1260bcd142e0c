//! gpuyard's decisions, as pure functions of their inputs. Internal: use the `gpuyard` crate.
#![forbid(unsafe_code)]

pub mod audit;
pub mod background;
pub mod charges;
pub mod group;
pub mod identity;
pub mod inventory;
pub mod job;
pub mod labels;
pub mod ledger;
pub mod live;
pub mod load_balancer;
pub mod metrics;
pub mod moves;
pub mod outcome;
pub mod phases;
pub mod placement;
pub mod process;
pub mod raw;
pub mod rejection;
pub mod request;
pub mod retention;
pub mod scheduler;
pub mod selector;
pub mod sensors;
pub mod shortfall;
pub mod signal;
pub mod simulation;
pub mod sweep;
pub mod text;
pub mod unhooked;
pub mod units;
pub mod usage;
pub mod visibility;
pub mod xids;
