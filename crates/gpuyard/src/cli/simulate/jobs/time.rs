//! Times as traces write them: `5400`, `01:30:00`, `2-01:30:00`, `2026-04-01 09:00:00+08:00`.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use crate::cli::simulate::number::{Decimal, MILLION};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    Number,
    Clock,
    LocalDate,
    DateWithOffset,
}

/// In millionths: of the file's unit for a number, and otherwise of a second. A date counts from long ago.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Time {
    pub form: Form,
    pub value: u64,
}

/// What the text of a time leaves unsaid.
pub struct TimeConventions {
    /// The zone of dates that have no offset.
    pub zone: TimeZone,
    /// Whether `09:30` is known to be minutes and seconds.
    pub omits_hours: bool,
}

impl Form {
    pub fn is_date(self) -> bool {
        matches!(self, Self::LocalDate | Self::DateWithOffset)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Number => "a number",
            Self::Clock => "HH:MM:SS",
            Self::LocalDate => "a date without a UTC offset",
            Self::DateWithOffset => "a date with a UTC offset",
        }
    }
}

/// Whether the text is how Slurm, pandas or a database says that there is no value.
pub fn is_absent(text: &str) -> bool {
    let words = ["", "unknown", "none", "invalid", "nan", "nat", "n/a", "na", "null"];
    words.iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// Reads a date or `HH:MM:SS`, and gives `None` for what can only be a number. An error is the rest of a sentence.
pub fn read(text: &str, conventions: &TimeConventions) -> Result<Option<Time>, &'static str> {
    let separators = text.bytes().filter(|byte| matches!(byte, b'-' | b'/')).count();
    let is_dotted_date = text.len() >= 10
        && text.split('.').take(2).all(|part| part.len() == 2)
        && text.matches('.').count() == 2;
    if separators >= 2 || is_dotted_date || (text.contains(':') && text.contains(' ')) {
        let date = date(text, &conventions.zone);
        return date.map(Some).ok_or("isn't a date with the year first; write one like 2026-04-01 09:30:00");
    }
    if !text.contains(':') {
        return Ok(None);
    }
    if text.matches(':').count() == 1 && !conventions.omits_hours {
        return Err("could be hours or minutes; write it as HH:MM:SS");
    }
    let value = clock(text).ok_or("isn't a time; write one like 01:30:00, or 2-01:30:00 with days")?;
    Ok(Some(Time { form: Form::Clock, value }))
}

fn date(text: &str, zone: &TimeZone) -> Option<Time> {
    let text = text.replace(" UTC", "Z").replace(" +", "+").replace(" -", "-");
    let since_long_ago =
        |moment: Timestamp| moment.as_microsecond().abs_diff(Timestamp::MIN.as_microsecond());
    let has_offset = text.get(10..).is_some_and(|time| time.contains(['+', '-', 'Z', 'z']));
    // A day or a month that comes first would pass for a year.
    if !text.get(..4)?.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let text = text.replacen('/', "-", 2);
    if has_offset {
        return Some(Time { form: Form::DateWithOffset, value: since_long_ago(text.parse().ok()?) });
    }
    // Spreadsheets drop leading zeros, which ISO 8601 needs.
    let unpadded = ["%Y-%m-%d %H:%M:%S", "%Y-%m-%d %H:%M", "%Y-%m-%d"];
    let local = match text.parse::<DateTime>() {
        Ok(local) => local,
        Err(_) => unpadded.iter().find_map(|format| DateTime::strptime(format, &text).ok())?,
    };
    Some(Time { form: Form::LocalDate, value: since_long_ago(zone.to_timestamp(local).ok()?) })
}

/// The millionths of a second in `[[D-]HH:]MM:SS[.fraction]`.
fn clock(text: &str) -> Option<u64> {
    let whole = |text: &str| text.parse::<u32>().ok().map(u64::from);
    let (days, rest) = text.split_once('-').unwrap_or(("0", text));
    let (hours, minutes, seconds) = match rest.split(':').collect::<Vec<_>>()[..] {
        [hours, minutes, seconds] => {
            (whole(hours)?, whole(minutes).filter(|minutes| *minutes < 60)?, seconds)
        }
        [minutes, seconds] if rest == text => (0, whole(minutes)?, seconds),
        _ => return None,
    };
    let seconds = Decimal::read(&seconds.replace(',', "."), Some('.'))
        .ok()
        .filter(|seconds| seconds.0 < 60 * MILLION)?;
    let minutes = (whole(days)? * 24 + hours) * 60 + minutes;
    minutes.checked_mul(60 * MILLION)?.checked_add(seconds.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLURM: TimeConventions = TimeConventions { zone: TimeZone::UTC, omits_hours: true };

    fn seconds(text: &str) -> f64 {
        Decimal(read(text, &SLURM).unwrap().unwrap().value).as_f64()
    }

    #[test]
    fn a_clock_gives_seconds() {
        assert_eq!(seconds("01:30:05"), 5405.0);
        assert_eq!(seconds("2-01:00:00"), 176_400.0);
        assert_eq!(seconds("100:00:00"), 360_000.0);
        assert_eq!(seconds("09:30.250"), 570.25);
    }

    #[test]
    fn every_spelling_gives_the_same_date() {
        let value = |text| read(text, &SLURM).unwrap().unwrap().value;
        for text in [
            "2026-04-01T09:00:00",
            "2026-04-01 09:00",
            "2026/4/1 9:00:00",
            "2026-04-01 17:00:00+08:00",
            "2026-04-01 04:00:00 -0500",
            "2026-04-01T09:00:00.000Z",
            "2026-04-01 09:00:00 UTC",
        ] {
            assert_eq!(value(text) - value("2026-04-01"), 9 * 3600 * MILLION, "{text}");
        }
    }

    #[test]
    fn a_local_date_follows_its_zones_clock_changes() {
        let conventions =
            TimeConventions { zone: TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap(), ..SLURM };
        let value = |text| read(text, &conventions).unwrap().unwrap().value;
        assert_eq!(value("2026-03-29T03:30:00") - value("2026-03-29T01:30:00"), 3600 * MILLION);
    }

    #[test]
    fn what_is_ambiguous_or_no_time_is_refused() {
        for text in [
            "01/02/2026 09:00",
            "01/02/26",
            "01.02.2026",
            "2026-02-30",
            "1:60:00",
            "1-02:03",
            "-1:00:00",
            "4294967295-00:00:00",
        ] {
            assert!(read(text, &SLURM).is_err(), "{text}");
        }
        let problem = read("09:30", &TimeConventions { omits_hours: false, ..SLURM }).unwrap_err();
        assert!(problem.contains("could be hours or minutes"));
        for number in ["1.5e-3", "1 234 567", "12.345.678"] {
            assert_eq!(read(number, &SLURM), Ok(None), "{number}");
        }
    }
}
