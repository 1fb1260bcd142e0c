//! The settings for a server that several people share.

use gpuyard_core::policy::enforcement::Overuse;
use gpuyard_core::policy::limits::{Caps, UserLimits};
use gpuyard_core::units::{Bytes, MilliCpus, Millis};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::values::{log_limit, number, quantity, some, within};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Service {
    #[serde(deserialize_with = "some")]
    pub admin_group: Option<String>,
    #[serde(deserialize_with = "half_life")]
    pub half_life: Millis,
    pub fence: bool,
    pub jobs_only: bool,
    pub live_moves: bool,
    #[serde(deserialize_with = "quantity")]
    pub keep_audit: Millis,
}

impl Default for Service {
    fn default() -> Self {
        Self {
            admin_group: None,
            half_life: Millis::days(7),
            fence: true,
            jobs_only: false,
            live_moves: true,
            keep_audit: Millis::days(365),
        }
    }
}

/// What one user may have. Whatever `[users.NAME]` leaves out is as in `[limits]`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "weight")]
    weight: Option<f64>,
    #[serde(deserialize_with = "thousandths")]
    max_gpus: Option<u64>,
    #[serde(deserialize_with = "thousandths")]
    max_cpus: Option<u64>,
    #[serde(deserialize_with = "some")]
    max_ram: Option<Bytes>,
    #[serde(deserialize_with = "count")]
    max_running: Option<usize>,
    #[serde(deserialize_with = "count")]
    max_jobs: Option<usize>,
    #[serde(deserialize_with = "count")]
    max_connections: Option<usize>,
    max_priority: Option<i32>,
    #[serde(deserialize_with = "time")]
    default_time: Option<Millis>,
    #[serde(deserialize_with = "time")]
    max_time: Option<Millis>,
    #[serde(deserialize_with = "some")]
    max_grace: Option<Millis>,
    #[serde(deserialize_with = "log_limit")]
    max_logs: Option<Bytes>,
}

/// What the members of a Unix group may have together.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GroupLimits {
    #[serde(deserialize_with = "thousandths")]
    max_gpus: Option<u64>,
    #[serde(deserialize_with = "thousandths")]
    max_cpus: Option<u64>,
    #[serde(deserialize_with = "some")]
    max_ram: Option<Bytes>,
    #[serde(deserialize_with = "count")]
    max_running: Option<usize>,
}

impl GroupLimits {
    pub(crate) fn caps(&self) -> Caps {
        Caps {
            milli_gpus: self.max_gpus,
            cpus: self.max_cpus.map(MilliCpus),
            ram: self.max_ram,
            running: self.max_running,
        }
    }
}

impl Limits {
    /// Fills in what these leave out from `all`, and the rest from the defaults.
    pub(crate) fn over(&self, all: &Self) -> UserLimits {
        let default = UserLimits::default();
        let time = self.max_time.or(all.max_time);
        UserLimits {
            weight: self.weight.or(all.weight).unwrap_or(default.weight),
            at_once: Caps {
                milli_gpus: self.max_gpus.or(all.max_gpus),
                cpus: self.max_cpus.or(all.max_cpus).map(MilliCpus),
                ram: self.max_ram.or(all.max_ram),
                running: self.max_running.or(all.max_running).or(default.at_once.running),
            },
            jobs: self.max_jobs.or(all.max_jobs).unwrap_or(default.jobs),
            connections: self.max_connections.or(all.max_connections).unwrap_or(default.connections),
            priority: self.max_priority.or(all.max_priority).unwrap_or(default.priority),
            default_time: self.default_time.or(all.default_time).into_iter().chain(time).min(),
            time,
            grace: self.max_grace.or(all.max_grace).unwrap_or(default.grace),
            logs: self.max_logs.or(all.max_logs).unwrap_or(default.logs),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Bookings {
    /// `None` is to move under the service, and otherwise to warn.
    #[serde(deserialize_with = "some")]
    pub overuse: Option<Overuse>,
    #[serde(deserialize_with = "time")]
    pub reclaim_idle: Option<Millis>,
}

fn decimal<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    let value = toml::Value::deserialize(from)?;
    value
        .as_float()
        .or(value.as_integer().map(|whole| whole as f64))
        .ok_or_else(|| D::Error::custom("it must be a number, without quotes"))
}

fn weight<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    within(decimal(from)?, 0.001..=1000.0).map(Some)
}

fn thousandths<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    within(decimal(from)?, 0.0..=100_000.0).map(|amount| Some((amount * 1000.0).round() as u64))
}

fn count<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    number::<_, 0, 1_000_000>(from).map(Some)
}

fn half_life<'de, D: Deserializer<'de>>(from: D) -> Result<Millis, D::Error> {
    within(quantity(from)?, Millis::seconds(3600)..=Millis::days(365))
}

fn time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Millis>, D::Error> {
    within(quantity(from)?, Millis::seconds(1)..=Millis::days(3650)).map(Some)
}
