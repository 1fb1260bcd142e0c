//! The other servers that a user reaches over SSH.

use std::fmt;
use std::str::FromStr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

const MOST_SERVERS: usize = 64;
const LONGEST_NAME: usize = 255;

/// What `ssh` is given: a host, an alias, or either after `user@`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct ServerName(String);

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Servers {
    #[serde(deserialize_with = "names")]
    pub names: Vec<ServerName>,
    #[serde(deserialize_with = "command")]
    pub ssh: Vec<String>,
}

impl Default for Servers {
    fn default() -> Self {
        Self { names: Vec::new(), ssh: vec!["ssh".to_owned()] }
    }
}

impl FromStr for ServerName {
    type Err = String;

    /// A name that `ssh` could take for an option, or pass to a shell, is refused.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c));
        if text == "all" || text == "any" {
            Err(format!("{text:?} can't be one server's name; give it another in ~/.ssh/config"))
        } else if !is_plain || text.len() > LONGEST_NAME {
            Err(format!(
                "a server's name is up to {LONGEST_NAME} letters, digits and ._-@, such as gpu2 or me@gpu2; a port goes in ~/.ssh/config"
            ))
        } else {
            Ok(Self(text.to_owned()))
        }
    }
}

impl TryFrom<String> for ServerName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for ServerName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

fn names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<ServerName>, D::Error> {
    let names = Vec::<ServerName>::deserialize(from)?;
    if names.len() > MOST_SERVERS {
        return Err(D::Error::custom(format!("it is limited to {MOST_SERVERS} servers")));
    }
    match names.iter().enumerate().find(|(at, name)| names[..*at].contains(name)) {
        Some((_, name)) => Err(D::Error::custom(format!("it has {name} twice"))),
        None => Ok(names),
    }
}

fn command<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let words = Vec::<String>::deserialize(from)?;
    if words.is_empty() { Err(D::Error::custom("it needs a program, as in [\"ssh\"]")) } else { Ok(words) }
}
