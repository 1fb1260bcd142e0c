//! A time on the command line: a duration from now, or a date in the local time zone.

use std::str::FromStr;

use gpuyard_core::units::Millis;
use jiff::tz::TimeZone;

#[derive(Debug, Clone, Copy)]
pub enum Moment {
    Relative(Millis),
    Absolute(Millis),
}

impl FromStr for Moment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let dated = || {
            let local = || {
                text.trim().parse::<jiff::civil::DateTime>().ok()?.to_zoned_datetime(TimeZone::system()).ok()
            };
            let moment =
                text.trim().parse::<jiff::Timestamp>().ok().or_else(|| Some(local()?.timestamp()))?;
            Some(Self::Absolute(Millis(moment.as_millisecond().try_into().unwrap_or(0))))
        };
        text.parse().ok().map(Self::Relative).or_else(dated).ok_or(
            "it must be a duration such as 2h or 30d, or a date such as 2027-01-31 or '2027-01-31 09:00'",
        )
    }
}

impl Moment {
    /// With a duration taken as that long ago.
    pub fn past(self) -> Millis {
        match self {
            Self::Relative(span) => gpuyard_agent::now() - span,
            Self::Absolute(moment) => moment,
        }
    }
}

pub fn local(moment: Millis) -> String {
    let moment = jiff::Timestamp::from_millisecond(moment.0 as i64).unwrap_or(jiff::Timestamp::MAX);
    moment.to_zoned_datetime(TimeZone::system()).strftime("%F %T %Z").to_string()
}
