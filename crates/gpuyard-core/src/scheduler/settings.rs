//! What can be chosen about the scheduler.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::placement::Policy;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Settings {
    pub placement: Policy,
    pub queue: QueuePolicy,
}

impl Settings {
    /// A strict queue goes with best fit unless told otherwise.
    pub fn new(queue: QueuePolicy, placement: Option<Policy>) -> Self {
        let usual = match queue {
            QueuePolicy::Default => Policy::Default,
            QueuePolicy::Fifo => Policy::BestFit,
        };
        Self { placement: placement.unwrap_or(usual), queue }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum QueuePolicy {
    /// Small jobs pass, and big ones are protected.
    #[default]
    Default,
    /// No job starts before one that is ahead of it.
    Fifo,
}

impl QueuePolicy {
    pub const ALL: [Self; 2] = [Self::Default, Self::Fifo];
}

impl fmt::Display for QueuePolicy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Default => "default",
            Self::Fifo => "fifo",
        })
    }
}

impl FromStr for QueuePolicy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        crate::text::one_of(text, &Self::ALL)
    }
}
