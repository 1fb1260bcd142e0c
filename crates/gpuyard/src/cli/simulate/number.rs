//! Numbers as spreadsheets write them: `12000`, `12,000`, `12 000,0`, `1.2E+04`.

use std::fmt;
use std::str::FromStr;

pub const MILLION: u64 = 1_000_000;
/// Enough for a time in milliseconds since 1970.
const LARGEST: u64 = 4_000_000_000_000;

/// A number from zero up, in millionths.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Decimal(pub u64);

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The value of digits in groups of three, such as `1,234,567`, whatever stands between the groups.
pub fn as_grouped(text: &str) -> Option<u64> {
    let between =
        text.chars().find(|c| !c.is_ascii_digit()).filter(|c| ",. '\u{202f}\u{2019}".contains(*c))?;
    let (head, rest) = text.split_once(between)?;
    let grouped = (1..=3).contains(&head.len())
        && !head.starts_with('0')
        && rest.split(between).all(|group| group.len() == 3 && is_digits(group));
    text.replace(between, "").parse().ok().filter(|_| grouped)
}

/// The decimal mark that a number shows to be in use, if it does: `1.5` and `1,234,567` both show a point.
pub fn decimal_mark(text: &str) -> Option<char> {
    let last = text.chars().rfind(|c| matches!(c, '.' | ','))?;
    match as_grouped(text) {
        None => Some(last),
        Some(number) if number >= MILLION => Some(if last == ',' { '.' } else { ',' }),
        Some(_) => None,
    }
}

impl Decimal {
    /// `mark` is needed only for a number such as `1,234`. An error is the rest of a sentence about the number.
    pub fn read(text: &str, mark: Option<char>) -> Result<Self, &'static str> {
        let (whole, millionths) = match text.parse::<u64>() {
            Ok(whole) => (whole, 0),
            Err(_) => Self::parts(text, mark)?,
        };
        if whole > LARGEST {
            Err("is above the limit of 4e12")
        } else {
            Ok(Self(whole * MILLION + millionths))
        }
    }

    fn parts(text: &str, mark: Option<char>) -> Result<(u64, u64), &'static str> {
        const UNREADABLE: &str = "isn't a number; write one like 1500, with no unit";
        if text
            .strip_prefix(['-', '\u{2212}'])
            .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        {
            return Err("is negative; it must be 0 or more");
        }
        let mark = match decimal_mark(text).or(mark) {
            None if as_grouped(text).is_some() && text.contains(['.', ',']) => {
                return Err("could have decimals or thousands; write it without a thousands separator");
            }
            mark => mark.unwrap_or('.'),
        };
        if text.contains(['e', 'E']) {
            let value =
                text.replace(mark, ".").parse().ok().filter(|value: &f64| *value >= 0.0).ok_or(UNREADABLE)?;
            return Ok((value as u64, (value.fract() * MILLION as f64).round() as u64));
        }
        let (whole, fraction) = text.split_once(mark).unwrap_or((text, ""));
        let whole = if whole.is_empty() && !fraction.is_empty() {
            Some(0)
        } else {
            whole.parse().ok().or_else(|| as_grouped(whole))
        };
        let millionths = format!("{fraction:0<6.6}").parse().ok().filter(|_| is_digits(fraction));
        whole.zip(millionths).ok_or(UNREADABLE)
    }

    pub fn whole(self) -> Option<u64> {
        self.0.is_multiple_of(MILLION).then_some(self.0 / MILLION)
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / MILLION as f64
    }
}

impl FromStr for Decimal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::read(text.trim(), Some('.')).map_err(|problem| format!("it {problem}"))
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.whole() {
            Some(whole) => write!(out, "{whole}"),
            None => {
                out.write_str(format!("{}.{:06}", self.0 / MILLION, self.0 % MILLION).trim_end_matches('0'))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, mark: Option<char>) -> String {
        Decimal::read(text, mark).map_or_else(str::to_owned, |number| number.to_string())
    }

    #[test]
    fn every_spelling_gives_the_same_number() {
        for text in [
            "1234567.5",
            "1234567,50",
            "1,234,567.5",
            "1.234.567,5",
            "1 234 567,5",
            "1'234'567.5",
            "1.2345675E+06",
        ] {
            assert_eq!(read(text, None), "1234567.5", "{text}");
        }
        assert_eq!(read("0,125", None), "0.125");
    }

    #[test]
    fn an_ambiguous_number_needs_the_mark() {
        assert!(read("12,000", None).contains("could have decimals or thousands"));
        assert_eq!((read("12,000", Some('.')), read("12,000", Some(','))), ("12000".into(), "12".into()));
    }

    #[test]
    fn what_is_no_number_is_refused() {
        for text in ["NaN", "inf", "4 cores", "1.2.3", "12,34,5", ".", "1e", "0x10", "1.+5", "-.5e1"] {
            assert!(Decimal::read(text, None).is_err(), "{text}");
        }
        assert!(read("-1", None).contains("negative"));
        assert!(read("1e999", None).contains("limit"));
    }
}
