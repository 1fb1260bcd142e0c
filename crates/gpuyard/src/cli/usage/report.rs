//! The rows of a report on use, for one server or several.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use gpuyard_agent::Error::Refused;
use gpuyard_agent::client::Client;
use gpuyard_api::view::GpuView;
use gpuyard_core::rejection::ErrorCode;
use gpuyard_core::units::Millis;
use gpuyard_core::usage::{Breakdown, HOUR, Hour, Use};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::cli::servers::ask::{self, PATIENCE, Question};
use crate::cli::servers::ssh::Server;

const JOULES_PER_KWH: f64 = 3.6e6;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum By {
    User,
    Group,
    Project,
    Model,
    Day,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    #[serde(alias = "user", alias = "group", alias = "project", alias = "model", alias = "day")]
    pub key: Option<String>,
    pub server: Option<String>,
    pub gpu_hours: f64,
    pub outside_gpu_hours: f64,
    pub idle_gpu_hours: Option<f64>,
    pub energy_kwh: Option<f64>,
    /// These two are a user's on one server.
    pub decayed_gpu_hours: Option<f64>,
    pub weight: Option<f64>,
    pub capacity_percent: Option<f64>,
    pub jobs: Option<u64>,
    pub mean_wait_seconds: Option<f64>,
    pub longest_wait_seconds: Option<f64>,
}

pub struct Report {
    pub by: By,
    /// Each server's.
    pub rows: Vec<Row>,
    pub totals: Vec<Row>,
    pub servers: Vec<String>,
    /// A sentence for each server that is left out.
    pub unknown: Vec<String>,
}

impl By {
    pub fn name(self) -> &'static str {
        ["user", "group", "project", "model", "day"][self as usize]
    }
}

fn timestamp(moment: Millis) -> Timestamp {
    Timestamp::from_millisecond(moment.0 as i64).unwrap_or(Timestamp::MAX)
}

/// In this machine's time zone.
fn day_of(hour: Hour) -> String {
    timestamp(hour.middle()).to_zoned_datetime(TimeZone::system()).date().to_string()
}

impl Row {
    fn of(key: Option<String>, used: Use) -> Self {
        let hours = |seconds: f64| seconds / 3600.0;
        Self {
            key,
            gpu_hours: hours(used.booked),
            outside_gpu_hours: hours(used.outside),
            // Idleness is sampled, so that of a short job can come out longer than the job.
            idle_gpu_hours: used.idle.map(|idle| hours(idle.min(used.booked + used.outside))),
            energy_kwh: used.joules.map(|joules| joules / JOULES_PER_KWH),
            jobs: Some(used.starts),
            mean_wait_seconds: (used.starts > 0).then(|| used.waited / used.starts as f64),
            longest_wait_seconds: (used.starts > 0).then_some(used.longest_wait),
            ..Self::default()
        }
    }

    fn as_use(&self) -> Use {
        let starts = self.jobs.unwrap_or(0);
        Use {
            booked: self.gpu_hours * 3600.0,
            outside: self.outside_gpu_hours * 3600.0,
            idle: self.idle_gpu_hours.map(|hours| hours * 3600.0),
            joules: self.energy_kwh.map(|energy| energy * JOULES_PER_KWH),
            starts,
            waited: self.mean_wait_seconds.unwrap_or(0.0) * starts as f64,
            longest_wait: self.longest_wait_seconds.unwrap_or(0.0),
        }
    }

    pub fn all_hours(&self) -> f64 {
        self.gpu_hours + self.outside_gpu_hours
    }

    /// Its key goes by the name of its kind.
    pub fn json(&self, by: By) -> serde_json::Value {
        let mut value = serde_json::to_value(self).unwrap_or_default();
        if let Some(fields) = value.as_object_mut() {
            let key = fields.remove("key").unwrap_or_default();
            fields.insert(by.name().to_owned(), key);
        }
        value
    }
}

fn summed(parts: impl IntoIterator<Item = (Option<String>, Use)>) -> Vec<Row> {
    let mut sums: BTreeMap<Option<String>, Use> = BTreeMap::new();
    for (key, used) in parts {
        *sums.entry(key).or_default() += used;
    }
    sums.into_iter().map(|(key, used)| Row::of(key, used)).collect()
}

fn own_rows(client: &mut Client, by: By, period: &Range<Millis>) -> gpuyard_agent::Result<Vec<Row>> {
    let breakdown =
        [Breakdown::User, Breakdown::Group, Breakdown::Project, Breakdown::Model, Breakdown::Hour]
            [by as usize];
    let parts = match client.usage_by(breakdown, period.start, period.end) {
        // A daemon of the first release knows only its users.
        Err(Refused(refusal)) if by == By::User && refusal.code != ErrorCode::Storage => Vec::new(),
        parts => parts?,
    };
    let day = |hour: Option<String>| Some(day_of(Hour(hour?.parse().ok()?)));
    let rows =
        summed(parts.into_iter().map(|(key, used)| (if by == By::Day { day(key) } else { key }, used)));
    if by != By::User {
        return Ok(rows);
    }
    let users = client.usage(period.start, period.end)?.into_iter().map(|user| {
        let key = Some(user.user);
        let waits = rows.iter().find(|row| row.key == key).cloned().unwrap_or_default();
        Row {
            key,
            gpu_hours: user.gpu_hours,
            outside_gpu_hours: user.outside_gpu_hours,
            idle_gpu_hours: user.idle_gpu_hours,
            energy_kwh: user.energy_kwh,
            decayed_gpu_hours: Some(user.decayed_gpu_hours),
            weight: Some(user.weight),
            ..waits
        }
    });
    Ok(users.collect())
}

/// Gives each its share of the GPUs that there are now, and puts them in order.
fn conclude(rows: &mut [Row], by: By, period: &Range<Millis>, gpus: &[GpuView]) {
    let places = gpus.iter().flat_map(|gpu| {
        if gpu.mig_instances.is_empty() { std::slice::from_ref(gpu) } else { &gpu.mig_instances }
    });
    let span =
        Hour::of(period.start).0 * HOUR..(period.end.0.div_ceil(HOUR) * HOUR).min(gpuyard_agent::now().0);
    for row in rows.iter_mut() {
        let count = places.clone().filter(|gpu| by != By::Model || gpu.name == row.key).count();
        let day = row.key.as_deref().filter(|_| by == By::Day).and_then(span_of_day).unwrap_or(span.clone());
        let capacity = count as f64 * span.end.min(day.end).saturating_sub(span.start.max(day.start)) as f64
            / HOUR as f64;
        row.capacity_percent = (capacity > 0.0).then(|| row.all_hours() / capacity * 100.0);
    }
    if by != By::Day {
        rows.sort_by(|one, other| other.all_hours().total_cmp(&one.all_hours()));
    }
}

fn span_of_day(date: &str) -> Option<Range<u64>> {
    let day: jiff::civil::Date = date.parse().ok()?;
    let start = |day: jiff::civil::Date| {
        let midnight =
            day.to_datetime(jiff::civil::Time::midnight()).to_zoned_datetime(TimeZone::system()).ok()?;
        u64::try_from(midnight.timestamp().as_millisecond()).ok()
    };
    Some(start(day)?..start(day.tomorrow().ok()?)?)
}

impl Report {
    /// With no servers, it is this machine's.
    pub fn gather(servers: &[Arc<Server>], by: By, period: Range<Millis>) -> anyhow::Result<Self> {
        let mut report =
            Self { by, rows: Vec::new(), totals: Vec::new(), servers: Vec::new(), unknown: Vec::new() };
        if servers.is_empty() {
            let mut client = crate::cli::client()?;
            report.rows = own_rows(&mut client, by, &period)?;
            let gpus = if report.rows.is_empty() {
                Vec::new()
            } else {
                client.gpus_from(Default::default()).unwrap_or_default()
            };
            conclude(&mut report.rows, by, &period, &gpus);
            report.totals = report.rows.clone();
            report.servers.push(gpuyard_probe::host::name());
            return Ok(report);
        }
        let mut query = vec!["usage".to_owned(), "--json".to_owned()];
        query.extend([
            format!("--since={}", timestamp(period.start)),
            format!("--until={}", timestamp(period.end)),
        ]);
        query.extend((by != By::User).then(|| format!("--by={}", by.name())));
        let ask = move |server: &Server| {
            let deadline = Question::unattended(PATIENCE).deadline;
            let question = || Question { deadline, ..Question::unattended(PATIENCE) };
            let rows: Vec<Row> = server.json(&query, question())?;
            Ok((rows, server.json::<Vec<GpuView>>(&["gpus", "--json"], question()).ok()))
        };
        let mut all_gpus = Some(Vec::new());
        for (server, answer) in servers.iter().zip(ask::on_each(servers, ask, |_| false)) {
            match answer {
                Ok((rows, gpus)) => {
                    report
                        .rows
                        .extend(rows.into_iter().map(|row| Row { server: Some(server.label()), ..row }));
                    report.servers.push(server.label());
                    all_gpus = all_gpus.zip(gpus).map(|(all, more)| [all, more].concat());
                }
                Err(failure) => report.unknown.push(format!("{} is unknown: {failure}", server.label())),
            }
        }
        anyhow::ensure!(!report.servers.is_empty(), "no server has answered; {}", report.unknown.join("; "));
        report.totals = summed(report.rows.iter().map(|row| (row.key.clone(), row.as_use())));
        conclude(&mut report.totals, by, &period, &all_gpus.unwrap_or_default());
        Ok(report)
    }
}
