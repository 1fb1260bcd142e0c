//! gpuyard's side of Kubernetes. Internal: use the `gpuyard` crate.

mod api;
mod ask;
mod booking;
mod connection;
mod constraints;
pub mod extender;
#[cfg(test)]
mod fuzz;
pub mod node;
mod node_feature;
mod objects;
mod quantity;
pub mod rebalance;
mod records;
mod retry;
mod site;
mod view;
mod watch;

pub use self::api::Cluster;
pub use self::connection::{Access, Error};
pub use self::node_feature::{NodeFeature, Outcome, Target};
