//! Sizes, lengths of time and CPU counts, as people write them.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Text that is not a quantity. The message says how to write one.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UnitError(&'static str);

/// Arithmetic saturates: these figures come from drivers and other users, and must never wrap or panic.
macro_rules! quantity {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl $name {
            pub const ZERO: Self = Self(0);
        }

        impl Add for $name {
            type Output = Self;
            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                *self = *self + other;
            }
        }

        impl Sub for $name {
            type Output = Self;
            fn sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }
        }

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(items: I) -> Self {
                items.fold(Self::ZERO, Add::add)
            }
        }
    };
}

quantity! {
    /// An amount of memory. `20G`, `20GB`, `20GiB` and `20g` are all 20 × 2³⁰ bytes.
    Bytes
}
quantity! {
    /// A length of time, or a moment counted from the caller's epoch, in milliseconds.
    Millis
}
quantity! {
    /// Thousandths of a CPU core.
    MilliCpus
}

/// Splits "1.5G…" into 1.5 and "G…". Signs, exponents, "inf" and "nan" are not numbers here.
fn leading_number(text: &str) -> Option<(f64, &str)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, rest) = text.split_at(end);
    Some((number.parse().ok()?, rest.trim_start()))
}

impl Bytes {
    const LIMIT: Self = Self(1 << 50);

    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }
}

impl FromStr for Bytes {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        const FORM: UnitError =
            UnitError("a size is a number and a unit (K, M, G or T), such as 20G or 1.5G");
        let (number, unit) = leading_number(text.trim()).ok_or(FORM)?;
        let shift = match unit.to_ascii_lowercase().as_str() {
            "" => return Err(UnitError("a size needs a unit, such as 20G or 512M")),
            "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(FORM),
        };
        let size = Self((number * (1u64 << shift) as f64).ceil() as u64);
        if size > Self::LIMIT { Err(UnitError("a size is at most 1024T")) } else { Ok(size) }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, 'T'), (30, 'G'), (20, 'M'), (10, 'K')];
        let (shift, unit) = units.into_iter().find(|(shift, _)| self.0 >> shift > 0).unwrap_or((0, 'B'));
        let tenths = (self.0 as f64 / (1u64 << shift) as f64 * 10.0).round();
        write!(out, "{}{unit}", tenths / 10.0)
    }
}

impl Millis {
    const UNITS: [(&str, u64); 5] =
        [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
    const LIMIT: Self = Self::seconds(3650 * 86_400);

    pub const fn seconds(count: u64) -> Self {
        Self(count.saturating_mul(1000))
    }

    pub const fn days(count: u64) -> Self {
        Self::seconds(count * 86_400)
    }

    pub const fn as_duration(self) -> Duration {
        Duration::from_millis(self.0)
    }
}

impl From<Duration> for Millis {
    fn from(time: Duration) -> Self {
        Self(time.as_millis() as u64)
    }
}

impl FromStr for Millis {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        const FORM: UnitError = UnitError("a duration is written like 90s, 15m, 2h30m or 3d");
        let mut rest = text.trim();
        if rest == "0" {
            return Ok(Self::ZERO);
        }
        let mut total = Self::ZERO;
        loop {
            let (number, tail) = leading_number(rest).ok_or(FORM)?;
            let (unit, tail) =
                tail.split_at(tail.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(tail.len()));
            let (_, scale) =
                Self::UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)).ok_or(FORM)?;
            total += Self((number * *scale as f64).round() as u64);
            rest = tail.trim_start();
            if rest.is_empty() {
                return if total > Self::LIMIT {
                    Err(UnitError("a duration is at most 3650d"))
                } else {
                    Ok(total)
                };
            }
        }
    }
}

impl fmt::Display for Millis {
    /// The two largest units, and no milliseconds from a second up: "2h30m", "45s", "200ms".
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 < 1000 {
            return if self.0 == 0 { out.write_str("0s") } else { write!(out, "{}ms", self.0) };
        }
        let mut rest = self.0;
        for (name, scale) in Self::UNITS[..4].iter().skip_while(|(_, scale)| self.0 < *scale).take(2) {
            if rest >= *scale {
                write!(out, "{}{name}", rest / scale)?;
            }
            rest %= scale;
        }
        Ok(())
    }
}

impl MilliCpus {
    pub const fn cores(count: u64) -> Self {
        Self(count.saturating_mul(1000))
    }
}

impl FromStr for MilliCpus {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        match leading_number(text.trim()) {
            Some((cores, "")) if cores <= 1e6 => Ok(Self((cores * 1000.0).round() as u64)),
            _ => Err(UnitError("a CPU count is a number of cores up to 1000000, such as 4 or 0.5")),
        }
    }
}

impl fmt::Display for MilliCpus {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.0 as f64 / 1000.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_is_binary() {
        for text in ["20G", "20GB", "20GiB", "20g", " 20 gb ", "20480M"] {
            assert_eq!(text.parse(), Ok(Bytes::gib(20)), "{text}");
        }
        assert_eq!("1.5G".parse(), Ok(Bytes::mib(1536)));
    }

    #[test]
    fn bad_sizes_are_refused() {
        for text in
            ["20", "", "G", "-1G", "1e3G", "nanG", "1,5G", "1.2.3G", "20X", "99999999999999999999999T", "２G"]
        {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn durations_add_their_parts() {
        for (text, seconds) in [("90s", 90), ("15m", 900), ("2h30m", 9000), ("3d", 259_200), ("1.5H", 5400)] {
            assert_eq!(text.parse(), Ok(Millis::seconds(seconds)), "{text}");
        }
        for text in ["90", "", "h", "2h30", "-5s", "1w", "99999d", "1:30"] {
            assert!(text.parse::<Millis>().is_err(), "{text}");
        }
    }

    #[test]
    fn quantities_print_short() {
        assert_eq!(Bytes::mib(81_559).to_string(), "79.6G");
        assert_eq!(Bytes::gib(20).to_string(), "20G");
        assert_eq!(Millis::seconds(9007).to_string(), "2h30m");
        assert_eq!(Millis::seconds(3600).to_string(), "1h");
        assert_eq!(Millis(200).to_string(), "200ms");
        assert_eq!(MilliCpus(500).to_string(), "0.5");
    }
}
