//! Values as Go spells them, since gpu-feature-discovery's users write them so.

use std::time::Duration;

/// The time between passes. `None` is for ever.
pub type Interval = Option<Duration>;

const UNITS: [(&str, u128); 8] = [
    ("ns", 1),
    ("us", 1_000),
    ("\u{b5}s", 1_000),
    ("\u{3bc}s", 1_000),
    ("ms", 1_000_000),
    ("s", 1_000_000_000),
    ("m", 60_000_000_000),
    ("h", 3_600_000_000_000),
];

pub fn boolean(text: &str) -> Result<bool, String> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("it must be true or false".to_owned()),
    }
}

/// Decimal, or with `0x`, `0b`, `0o` or `0` in front.
pub fn integer(text: &str) -> Result<i64, String> {
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase().replace('_', "");
    let prefixes = [("0x", 16), ("0b", 2), ("0o", 8)];
    let (digits, radix) =
        (prefixes.iter().find_map(|(prefix, radix)| Some((digits.strip_prefix(prefix)?, *radix))))
            .unwrap_or((&digits, if digits.starts_with('0') { 8 } else { 10 }));
    let size = i64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with(['+', '-']));
    size.map(|size| if text.starts_with('-') { -size } else { size })
        .ok_or("it must be a whole number".to_owned())
}

/// `90s`, `1m30s`, `1.5h` or `infinite`. A negative one is no time at all.
pub fn interval(text: &str) -> Result<Interval, String> {
    if text == "infinite" {
        return Ok(None);
    }
    let length = nanoseconds(text.strip_prefix(['+', '-']).unwrap_or(text))
        .ok_or("it must be a time such as 60s, 1m30s or 2h (at most 292 years), or infinite")?;
    Ok(of_nanoseconds(if text.starts_with('-') { 0 } else { length }))
}

pub(super) fn of_nanoseconds(length: i64) -> Interval {
    (length < i64::MAX).then(|| Duration::from_nanos(length.try_into().unwrap_or(0)))
}

fn nanoseconds(mut text: &str) -> Option<i64> {
    let is_numeric = |character: char| character.is_ascii_digit() || character == '.';
    if text == "0" {
        return Some(0);
    }
    let mut total: i64 = 0;
    loop {
        let (number, rest) = text.split_at(text.find(|character| !is_numeric(character))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
        let unit = UNITS.iter().find(|(name, _)| *name == unit)?.1;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let places = (!fraction.contains('.')).then_some(fraction.len().min(18))?;
        let digits: u128 = format!("{whole}{}", &fraction[..places]).parse().ok()?;
        total =
            total.checked_add((digits.checked_mul(unit)? / 10_u128.pow(places as u32)).try_into().ok()?)?;
        if rest.is_empty() {
            return Some(total);
        }
        text = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_are_gos_durations() {
        let good =
            [("0", 0), ("-5s", 0), ("+1m30s", 90_000), ("1.5h", 5_400_000), (".5s1.s", 1_500), ("2000µs", 2)];
        for (text, milliseconds) in good {
            assert_eq!(interval(text), Ok(Some(Duration::from_millis(milliseconds))), "{text}");
        }
        assert_eq!(interval("infinite"), Ok(None));
        for text in ["", "60", "s", ".s", "1d", "1S", "1 s", "1..5s", "1m30", "--1s", "2562048h", "Infinite"]
        {
            assert!(interval(text).is_err(), "{text}");
        }
    }

    #[test]
    fn integers_have_gos_prefixes() {
        assert_eq!(
            ["10", "-0x10", "010", "0", "1_0"].map(|text| integer(text).unwrap()),
            [10, -16, 8, 0, 10]
        );
        assert!(["", "1.0", "+-1", "09"].iter().all(|text| integer(text).is_err()));
    }
}
