//! The cluster as plain values. Nothing here makes a request.

pub mod ask;
pub mod constraints;
pub mod gang;
pub mod objects;
mod other_plugin;
pub mod quantity;
pub mod quota;
pub mod records;
pub mod room;
pub mod site;
pub mod view;
