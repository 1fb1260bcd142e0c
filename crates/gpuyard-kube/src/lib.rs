//! gpuyard's side of the Kubernetes API. Internal: use the `gpuyard` crate.

mod connection;
mod node_feature;
mod retry;

pub use self::connection::{Access, Error};
pub use self::node_feature::{NodeFeature, Outcome, Target};
