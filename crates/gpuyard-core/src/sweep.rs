//! Turning a file of commands, or one command and some lists of values, into a sweep's jobs.

use std::str::FromStr;

use crate::text::{list, read_text as decode};

pub const MOST_JOBS: usize = 100_000;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SweepError {
    #[error("it isn't text; save it as UTF-8")]
    NotText,
    #[error("it has no command; write one on each line")]
    Empty,
    #[error("line {0} ends in a backslash; each line is a job of its own, so join it with the next")]
    Continued(usize),
    #[error("a sweep is limited to {MOST_JOBS} jobs; split it")]
    TooLarge,
    #[error("--each has no {{{0}}}, only {1}; for the braces themselves, write {{{{{0}}}}}")]
    Unknown(String, String),
    #[error("the command has no {{{0}}}, so its jobs would be alike; add that, or drop --each {0}")]
    Unused(String),
    #[error("--each {0} is given twice; put its values in one list")]
    Repeated(String),
}

/// The shell commands in a file, without blank lines and comments.
pub fn commands(file: &[u8]) -> Result<Vec<String>, SweepError> {
    let text = decode(file).filter(|text| !text.contains('\0')).ok_or(SweepError::NotText)?;
    let mut commands = Vec::new();
    for (number, line) in
        (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
    {
        if line.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1 {
            return Err(SweepError::Continued(number));
        }
        if commands.len() == MOST_JOBS {
            return Err(SweepError::TooLarge);
        }
        commands.push(line.to_owned());
    }
    if commands.is_empty() { Err(SweepError::Empty) } else { Ok(commands) }
}

/// One `--each`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Axis {
    name: String,
    values: Vec<String>,
}

fn is_name(text: &[u8]) -> bool {
    let is_inner = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
    text.first().is_some_and(|first| first.is_ascii_alphabetic() || *first == b'_')
        && text.iter().all(is_inner)
}

impl FromStr for Axis {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, values) = text
            .split_once('=')
            .filter(|(name, _)| is_name(name.trim().as_bytes()))
            .ok_or("it is a name and its values, such as lr=1e-3,3e-4")?;
        let values: Vec<_> = values.split(',').map(|value| value.trim().to_owned()).collect();
        if values.iter().any(String::is_empty) {
            Err("one of its values is empty")
        } else {
            Ok(Self { name: name.trim().to_owned(), values })
        }
    }
}

enum Part<'a> {
    Text(&'a [u8]),
    Value(usize),
}

/// The name in the braces that `text` starts with.
fn braced(text: &[u8]) -> Option<&[u8]> {
    let inside = text.strip_prefix(b"{")?;
    Some(&inside[..inside.iter().position(|byte| *byte == b'}')?]).filter(|name| is_name(name))
}

/// Braces around anything but a name, as in JSON, are text. So is a shell's `${name}`, unless that is an axis.
fn parts<'a>(word: &'a [u8], axes: &[Axis]) -> Result<Vec<Part<'a>>, SweepError> {
    let (mut parts, mut start, mut at) = (Vec::new(), 0, 0);
    while at < word.len() {
        let escaped = word[at..]
            .strip_prefix(b"{")
            .and_then(braced)
            .filter(|name| word.get(at + name.len() + 3) == Some(&b'}'));
        let (part, length) = match (escaped, braced(&word[at..])) {
            (Some(name), _) => (Part::Text(&word[at + 1..][..name.len() + 2]), name.len() + 4),
            (_, Some(name)) if let Some(axis) = axes.iter().position(|axis| axis.name.as_bytes() == name) => {
                (Part::Value(axis), name.len() + 2)
            }
            (_, Some(name)) if !word[..at].ends_with(b"$") => {
                let known = list(axes.iter().map(|axis| format!("{{{}}}", axis.name)), 8);
                return Err(SweepError::Unknown(String::from_utf8_lossy(name).into_owned(), known));
            }
            _ => {
                at += 1;
                continue;
            }
        };
        parts.extend([Part::Text(&word[start..at]), part]);
        at += length;
        start = at;
    }
    parts.push(Part::Text(&word[start..]));
    Ok(parts)
}

/// Every combination of values, with the last axis changing fastest.
pub struct Grid<'a> {
    axes: &'a [Axis],
    pub points: usize,
}

/// A word with places for values.
pub struct Template<'a>(Vec<Part<'a>>);

impl<'a> Grid<'a> {
    pub fn new(axes: &'a [Axis]) -> Result<Self, SweepError> {
        if let Some((_, axis)) = axes
            .iter()
            .enumerate()
            .find(|(at, axis)| axes[..*at].iter().any(|earlier| earlier.name == axis.name))
        {
            return Err(SweepError::Repeated(axis.name.clone()));
        }
        let points = axes.iter().try_fold(1_usize, |points, axis| points.checked_mul(axis.values.len()));
        Ok(Self { axes, points: points.filter(|points| *points <= MOST_JOBS).ok_or(SweepError::TooLarge)? })
    }

    pub fn template<'b>(&self, word: &'b [u8]) -> Result<Template<'b>, SweepError> {
        parts(word, self.axes).map(Template)
    }

    /// The templates of a command, which must use every axis.
    pub fn command<'b>(
        &self,
        words: impl Iterator<Item = &'b [u8]>,
    ) -> Result<Vec<Template<'b>>, SweepError> {
        let templates = words.map(|word| self.template(word)).collect::<Result<Vec<_>, _>>()?;
        let is_used = |axis| {
            templates
                .iter()
                .flat_map(|word| &word.0)
                .any(|part| matches!(part, Part::Value(used) if *used == axis))
        };
        (0..self.axes.len())
            .find(|axis| !is_used(*axis))
            .map_or(Ok(()), |axis| Err(SweepError::Unused(self.axes[axis].name.clone())))?;
        Ok(templates)
    }

    pub fn fill(&self, template: &Template, point: usize) -> Vec<u8> {
        let value = |axis: usize| {
            let (stride, values): (usize, _) = (
                self.axes[axis + 1..].iter().map(|later| later.values.len()).product(),
                &self.axes[axis].values,
            );
            values[point / stride % values.len()].as_bytes()
        };
        let bytes = template.0.iter().flat_map(|part| match part {
            Part::Text(text) => *text,
            Part::Value(axis) => value(*axis),
        });
        bytes.copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(each: &[&str], word: &str) -> Result<Vec<String>, SweepError> {
        let axes: Vec<Axis> = each.iter().map(|text| text.parse().unwrap()).collect();
        let grid = Grid::new(&axes)?;
        let templates = grid.command([word.as_bytes()].into_iter())?;
        Ok((0..grid.points)
            .map(|point| String::from_utf8(grid.fill(&templates[0], point)).unwrap())
            .collect())
    }

    #[test]
    fn every_combination_is_filled_in_once_and_values_stay_text() {
        assert_eq!(
            expand(&["a=1, 2", "b={a},$(x)"], "{a}/{b}").unwrap(),
            ["1/{a}", "1/$(x)", "2/{a}", "2/$(x)"]
        );
        assert_eq!(
            expand(&["a=1"], r#"{"k":{a}} {{a}} ${HOME} {} {1..3} {"#).unwrap(),
            [r#"{"k":1} {a} ${HOME} {} {1..3} {"#]
        );
    }

    #[test]
    fn a_slip_is_refused() {
        assert_eq!(
            expand(&["lr=1"], "{lr}{rl}").unwrap_err().to_string(),
            "--each has no {rl}, only {lr}; for the braces themselves, write {{rl}}"
        );
        assert_eq!(expand(&["lr=1", "seed=1"], "{lr}"), Err(SweepError::Unused("seed".into())));
        assert_eq!(expand(&["a=1", "a=2"], "{a}"), Err(SweepError::Repeated("a".into())));
        let many: Vec<_> = (0..70).map(|number| format!("a{number}=1,2")).collect();
        assert_eq!(
            expand(&many.iter().map(String::as_str).collect::<Vec<_>>(), ""),
            Err(SweepError::TooLarge)
        );
        assert!(["lr", "=1", "lr=", "lr=1,,2", "1a=2"].iter().all(|text| text.parse::<Axis>().is_err()));
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        assert_eq!(
            commands("\u{feff}# mine\r\n\r\n  a 1 # x\r\nb 2".as_bytes()).unwrap(),
            ["a 1 # x", "b 2"]
        );
        assert_eq!(commands(b"a\n\nb \\\n c"), Err(SweepError::Continued(3)));
        assert_eq!(
            [commands(b"# none\n"), commands(b"a\0")],
            [Err(SweepError::Empty), Err(SweepError::NotText)]
        );
        assert_eq!(commands("a\n".repeat(MOST_JOBS + 1).as_bytes()), Err(SweepError::TooLarge));
    }
}
