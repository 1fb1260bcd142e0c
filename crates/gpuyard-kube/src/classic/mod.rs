//! The classic mode: a device plugin, and an extender beside a second kube-scheduler.

mod booking;
pub mod extender;
pub mod plugin;
pub mod rebalance;
