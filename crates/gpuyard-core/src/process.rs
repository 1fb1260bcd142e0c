//! How a process, and the cgroup of a job, are named in records.

use serde::{Deserialize, Serialize};

/// A process, told apart from any that reuses its pid during this boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    /// As /proc numbers it.
    pub pid: u32,
    /// In clock ticks since boot.
    pub start: u64,
    /// The pid namespace in which `pid` means something.
    pub namespace: u64,
}

/// The cgroup that was made for one attempt. It is stored in the attempt's record.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobCgroup {
    /// One in version 2, and one for each hierarchy in version 1.
    pub folders: Vec<String>,
    pub is_version_2: bool,
    /// Which of the folders counts RAM, and which CPU time.
    pub memory: Option<usize>,
    pub cpu: Option<usize>,
}
