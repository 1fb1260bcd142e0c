//! gpuyard's side of Kubernetes. Internal: use the `gpuyard` crate.
//!
//! `model` is the cluster as plain values, and `node` is what a node agent does in either mode. `classic` has the
//! extender, the device plugin and the rebalancer, and `dra` has the driver for dynamic resource allocation.

mod agent;
mod api;
mod classic;
mod connection;
mod dra;
#[cfg(test)]
mod fuzz;
mod grpc;
mod http;
mod metrics;
mod model;
pub mod node;
mod node_feature;
mod retry;
mod watch;
pub mod webhook;

pub use self::agent::{Figures, NodeAgent};
pub use self::api::{Cluster, Mode};
pub use self::classic::{extender, rebalance};
pub use self::connection::{Access, Error};
pub use self::node_feature::{NodeFeature, Outcome, Target};
