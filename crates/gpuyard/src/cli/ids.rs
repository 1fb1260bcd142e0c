//! Lists of job ids as people pass them on: with commas, or as the lines that a sweep printed, quoted or not.

use std::ffi::OsString;
use std::str::FromStr;

use gpuyard_core::job::JobId;

const AFTER: &str = "--after";

/// The ids in one argument.
#[derive(Clone)]
pub struct Ids(Vec<JobId>);

impl FromStr for Ids {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
        let ids = words.map(str::parse).collect::<Result<Vec<_>, _>>()?;
        if ids.is_empty() {
            Err("it has no job id; did the `submit` that was to print one fail?")
        } else {
            Ok(Self(ids))
        }
    }
}

pub fn flatten(lists: &[Ids]) -> Vec<JobId> {
    lists.iter().flat_map(|list| &list.0).copied().collect()
}

/// Joins the ids that follow an `--after` into its one value.
///
/// The parser can't be told to take several, since a command needs no `--` before it, and would be taken too.
pub fn join_after(
    mut words: Vec<OsString>,
    verb: impl FnOnce(&str) -> Option<clap::Command>,
) -> Vec<OsString> {
    let is_after = |word: &str| word == AFTER || word.starts_with("--after=");
    if !words.iter().any(|word| word.to_str().is_some_and(is_after)) {
        return words;
    }
    let Some(verb) = words.get(1).and_then(|name| verb(name.to_str()?)) else { return words };
    let takes_value = |word: &str| {
        verb.get_arguments()
            .any(|option| option.get_long() == word.strip_prefix("--") && option.get_action().takes_values())
    };
    let mut at = 2;
    // The command starts at `--`, or at the first word that is neither an option nor its value.
    while let Some(option) =
        words.get(at).and_then(|word| word.to_str()).filter(|word| word.starts_with("--") && *word != "--")
    {
        let joins = is_after(option);
        at += if takes_value(option) { 2 } else { 1 };
        if joins && at < words.len() {
            let is_id = |word: &&OsString| word.to_str().is_some_and(|word| word.parse::<Ids>().is_ok());
            let end = at + words[at..].iter().take_while(is_id).count();
            for id in words.drain(at..end).collect::<Vec<_>>() {
                words[at - 1].push(",");
                words[at - 1].push(id);
            }
        }
    }
    words
}
