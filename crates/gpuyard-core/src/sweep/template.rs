//! Finding the places for `--each`'s values in a word, and checking that the values get through whole.

use super::SweepError;
use super::axis::{Axis, is_name};
use super::quoting::{Open, Quoting};
use crate::text::{list, printable};

pub(super) enum Part<'a> {
    Text(&'a [u8]),
    /// The index of an axis.
    Value(usize),
}

/// A word with places for values.
pub struct Template<'a>(pub(super) Vec<Part<'a>>);

impl<'a> Template<'a> {
    /// Braces that don't look meant for `--each`, as in JSON or `${HOME}`, are text.
    pub(super) fn new(word: &'a [u8], axes: &[Axis]) -> Result<Self, SweepError> {
        let mut parts = Vec::new();
        let mut start = 0;
        let mut at = 0;
        while at < word.len() {
            let follows_dollar = word[..at].ends_with(b"$");
            match place(&word[at..], follows_dollar, axes)? {
                Some((part, length)) => {
                    parts.push(Part::Text(&word[start..at]));
                    parts.push(part);
                    at += length;
                    start = at;
                }
                None => at += 1,
            }
        }
        parts.push(Part::Text(&word[start..]));
        Ok(Self(parts))
    }

    pub(super) fn uses(&self, axis: usize) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Value(used) if *used == axis))
    }

    /// For the text of a `sh -c`: refuses a value that the shell would split, expand or unquote.
    pub(super) fn check_for_shell(&self, axes: &[Axis]) -> Result<(), SweepError> {
        // In `sh -c {line}` the values are meant as commands.
        if let [Part::Text([]), Part::Value(_), Part::Text([])] = self.0[..] {
            return Ok(());
        }
        let mut quoting = Quoting::default();
        for part in &self.0 {
            match part {
                Part::Text(text) => {
                    for character in String::from_utf8_lossy(text).chars() {
                        quoting.read(character);
                    }
                }
                Part::Value(axis) => {
                    let Axis { name, values } = &axes[*axis];
                    if let Some(value) = values.iter().find(|value| !is_plain(value, quoting.innermost())) {
                        return Err(SweepError::ReadByShell { name: name.clone(), value: printable(value) });
                    }
                    // The values are plain here, so a letter can stand for them.
                    quoting.read('a');
                }
            }
        }
        Ok(())
    }
}

fn is_plain(value: &str, within: Option<Open>) -> bool {
    let special = match within {
        Some(Open::Comment) => "\n",
        Some(Open::Single) => "'",
        Some(Open::DollarSingle) => "'\\",
        Some(Open::Double) => "\"\\$`",
        _ => " \t\n'\"\\$`|&;<>()[]{}*?#",
    };
    !value.contains(|character| special.contains(character))
}

/// What replaces the braces that `text` starts with, and their length.
fn place<'a>(
    text: &'a [u8],
    follows_dollar: bool,
    axes: &[Axis],
) -> Result<Option<(Part<'a>, usize)>, SweepError> {
    if let Some(inside) = text.strip_prefix(b"{").and_then(braced)
        && text.get(inside.len() + 3) == Some(&b'}')
        && (is_name(inside) || resembled(inside, follows_dollar, axes).is_some())
    {
        return Ok(Some((Part::Text(&text[1..inside.len() + 3]), inside.len() + 4)));
    }
    let Some(inside) = braced(text) else {
        return Ok(None);
    };
    if !follows_dollar && let Some(axis) = axes.iter().position(|axis| axis.name.as_bytes() == inside) {
        return Ok(Some((Part::Value(axis), inside.len() + 2)));
    }
    let shown = || printable(&String::from_utf8_lossy(inside));
    if let Some(axis) = resembled(inside, follows_dollar, axes) {
        let sign = if follows_dollar { "$" } else { "" };
        return Err(SweepError::NearMiss { name: axis.name.clone(), sign, inside: shown() });
    }
    if !follows_dollar && is_name(inside) {
        let known = list(axes.iter().map(|axis| format!("{{{}}}", axis.name)), 8);
        return Err(SweepError::Unknown(shown(), known));
    }
    Ok(None)
}

/// What is inside the braces that `text` starts with, if no others are.
fn braced(text: &[u8]) -> Option<&[u8]> {
    let rest = text.strip_prefix(b"{")?;
    let end = rest.iter().position(|byte| b"{}".contains(byte))?;
    if rest[end] == b'}' { Some(&rest[..end]) } else { None }
}

/// The axis that braces seem meant for, in the manner of a shell, Hydra, Python or Jinja.
fn resembled<'a>(inside: &[u8], follows_dollar: bool, axes: &'a [Axis]) -> Option<&'a Axis> {
    let inside = inside.trim_ascii();
    let inside = if follows_dollar { inside.strip_prefix(b"#").unwrap_or(inside) } else { inside };
    axes.iter().find(|axis| match inside.strip_prefix(axis.name.as_bytes()) {
        None => false,
        Some([]) => true,
        Some([next, ..]) if follows_dollar => b":-=?+#%/^,[@".contains(next),
        Some([b':', format @ ..]) => is_format(format),
        Some(b"=" | b"!r" | b"!s") => true,
        // These are awk's `{n++}` and `{n+=1}`.
        Some([_, b'+' | b'=', ..]) => false,
        Some([next, ..]) => b"[*/+%".contains(next),
    })
}

/// Python's `.3f` or `03d`, as opposed to the rest of a dictionary.
fn is_format(text: &[u8]) -> bool {
    let options = match text {
        [options @ .., kind] if b"bdeEfFgGosxX%".contains(kind) => options,
        _ => text,
    };
    options.iter().all(|byte| byte.is_ascii_digit() || b".<>^+#,_".contains(byte))
}
