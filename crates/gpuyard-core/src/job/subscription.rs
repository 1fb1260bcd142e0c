//! A user's command that is run when something happens to a job.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::one_of;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NotifyEvent {
    Start,
    End,
    Stall,
    Idle,
}

impl FromStr for NotifyEvent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text, &[Self::Start, Self::End, Self::Stall, Self::Idle])
    }
}

impl fmt::Display for NotifyEvent {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Start => "start",
            Self::End => "end",
            Self::Stall => "stall",
            Self::Idle => "idle",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    /// For `sh -c`.
    pub line: String,
    /// All of them, if empty.
    pub events: Vec<NotifyEvent>,
}

impl Subscription {
    pub fn wants(&self, event: NotifyEvent) -> bool {
        self.events.is_empty() || self.events.contains(&event)
    }
}
