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
    /// With a duration taken as that long from now.
    pub fn future(self) -> Millis {
        match self {
            Self::Relative(span) => gpuyard_agent::now() + span,
            Self::Absolute(moment) => moment,
        }
    }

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

fn time_of_day(text: &str) -> Option<jiff::civil::Time> {
    let padded = format!("{:0>5}", text.trim());
    padded.parse().ok().filter(|_| padded.as_bytes()[2] == b':')
}

fn next(time: jiff::civil::Time, after: Millis) -> Option<Moment> {
    let start = jiff::Timestamp::from_millisecond(after.0 as i64).ok()?.to_zoned_datetime(TimeZone::system());
    let day = if time > start.time() { start.date() } else { start.date().tomorrow().ok()? };
    day.to_datetime(time).to_string().parse().ok()
}

/// For `--begin`, which also takes `now`, and a time of day as the next such.
pub fn of_begin(text: &str) -> Result<Moment, &'static str> {
    match time_of_day(text) {
        _ if text.trim() == "now" => Some(Moment::Relative(Millis::ZERO)),
        Some(time) => next(time, gpuyard_agent::now()),
        None => text.parse().ok(),
    }
    .ok_or(
        "it must be now, a duration such as 2h, a time such as 22:00, or a date such as '2027-01-31 09:00'",
    )
}

/// The end of a period. A time of day is the next such after its start.
#[derive(Debug, Clone, Copy)]
pub struct Until(Moment, Option<jiff::civil::Time>);

impl Until {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        Ok(Self(of_begin(text)?, time_of_day(text)))
    }

    pub fn after(self, start: Millis) -> Millis {
        self.1.and_then(|time| next(time, start)).unwrap_or(self.0).future()
    }
}

/// "in 12m", for a job that waits.
pub fn from_now(moment: Millis) -> String {
    let seconds = (moment - gpuyard_agent::now()).0.div_ceil(1000);
    // An estimate is no more exact than this.
    let step = match seconds {
        0..=1 => return "now".to_owned(),
        2..120 => 1,
        120..36_000 => 60,
        _ => 3600,
    };
    format!("in {}", Millis::seconds((seconds + step / 2) / step * step))
}
