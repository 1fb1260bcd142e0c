//! What a submitted job takes from its submitter, byte for byte.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use gpuyard_core::raw::Raw;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<Raw>,
    pub cwd: Raw,
}

impl Command {
    /// That of a running process.
    pub fn of_process(pid: u32) -> Option<Self> {
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).ok().filter(|line| !line.is_empty())?;
        let words = line.strip_suffix(&[0]).unwrap_or(&line).split(|byte| *byte == 0);
        let cwd = std::fs::read_link(format!("/proc/{pid}/cwd")).unwrap_or_else(|_| "/".into());
        Some(Self { argv: words.map(|word| OsStr::from_bytes(word).into()).collect(), cwd: cwd.into() })
    }

    /// A name for a line of shell.
    pub fn name_of_line(line: &str) -> String {
        let words = line.split_whitespace().skip_while(|word| word.contains('=')).map(Raw::from);
        Self::name_of_words(&words.collect::<Vec<_>>())
    }

    pub fn default_name(&self) -> String {
        Self::name_of_words(&self.argv)
    }

    /// The script's name if an interpreter runs one, else the program's.
    pub fn name_of_words(argv: &[Raw]) -> String {
        let is_script = |word: &&Raw| {
            word.as_path()
                .extension()
                .is_some_and(|end| ["py", "sh", "jl", "R"].iter().any(|known| end == *known))
        };
        let word =
            argv.iter().filter(|word| !word.lossy().contains([' ', '='])).find(is_script).or(argv.first());
        let name = word.and_then(|word| word.as_path().file_name()).unwrap_or_default();
        name.to_string_lossy().chars().take(64).collect()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Context {
    pub variables: Vec<(Raw, Raw)>,
    pub attributes: Attributes,
}

/// A resource's number, its soft limit and its hard limit.
pub type Limit = (u32, u64, u64);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub umask: u32,
    pub limits: Vec<Limit>,
    pub nice: i32,
    pub cpus: Vec<u32>,
}

impl Context {
    pub fn set(&mut self, name: Raw, value: Raw) {
        self.variables.retain(|(other, _)| *other != name);
        self.variables.push((name, value));
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.variables.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()))
    }
}
