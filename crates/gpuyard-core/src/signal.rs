//! Signals and their names.

use std::fmt;
use std::str::FromStr;

use nix::sys::signal::Signal as Known;
use serde::{Deserialize, Serialize};

/// Stored by name, since numbers differ between architectures.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Signal(pub Known);

impl Signal {
    pub const HUP: Self = Self(Known::SIGHUP);
    pub const TERM: Self = Self(Known::SIGTERM);
    pub const KILL: Self = Self(Known::SIGKILL);

    fn from_number(number: i32) -> Option<Self> {
        Known::try_from(number).ok().map(Self)
    }

    pub fn number(self) -> i32 {
        self.0 as i32
    }

    pub fn can_be_caught(self) -> bool {
        !matches!(self.0, Known::SIGKILL | Known::SIGSTOP)
    }
}

pub fn name(number: i32) -> String {
    Signal::from_number(number).map_or_else(|| format!("signal {number}"), String::from)
}

impl FromStr for Signal {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_uppercase();
        let by_name = || format!("SIG{}", text.strip_prefix("SIG").unwrap_or(&text)).parse().ok().map(Self);
        text.parse()
            .ok()
            .map_or_else(by_name, Self::from_number)
            .ok_or("a signal is a name such as TERM, USR1 or SIGUSR1")
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.0.as_str())
    }
}

impl TryFrom<String> for Signal {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Signal> for String {
    fn from(signal: Signal) -> Self {
        signal.to_string()
    }
}
