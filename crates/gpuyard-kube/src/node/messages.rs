//! The fields that are used of the kubelet's device plugin API (`v1beta1`) and pod-resources API (`v1`), by their numbers there.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct Nothing {}

#[derive(Clone, PartialEq, Message)]
pub struct Options {
    #[prost(bool, tag = "2")]
    pub has_preferences: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Registration {
    #[prost(string, tag = "1")]
    pub version: String,
    /// The socket's name, in the kubelet's folder.
    #[prost(string, tag = "2")]
    pub endpoint: String,
    #[prost(string, tag = "3")]
    pub resource: String,
    #[prost(message, optional, tag = "4")]
    pub options: Option<Options>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Offer {
    #[prost(message, repeated, tag = "1")]
    pub slots: Vec<Slot>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Slot {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub health: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Choices {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<Choice>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Choice {
    #[prost(string, repeated, tag = "1")]
    pub available: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub required: Vec<String>,
    #[prost(int32, tag = "3")]
    pub size: i32,
}

/// Both the answer to [`Choices`] and the request to allocate.
#[derive(Clone, PartialEq, Message)]
pub struct Selections {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<Selection>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Selection {
    #[prost(string, repeated, tag = "1")]
    pub ids: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Allocations {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<Allocation>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Allocation {
    #[prost(btree_map = "string, string", tag = "1")]
    pub variables: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "5")]
    pub cdi_devices: Vec<CdiDevice>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CdiDevice {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct KubeletPods {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<KubeletPod>,
}

#[derive(Clone, PartialEq, Message)]
pub struct KubeletPod {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    /// Without the init containers that end.
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<Container>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<Devices>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Devices {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(string, repeated, tag = "2")]
    pub ids: Vec<String>,
}
