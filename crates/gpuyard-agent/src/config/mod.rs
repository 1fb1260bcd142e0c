//! `config.toml`. Every setting has a default, and the file need not exist.

mod team;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use gpuyard_core::ledger::Tolerance;
use gpuyard_core::placement::Policy;
use gpuyard_core::rebalance;
use gpuyard_core::scheduler::{QueuePolicy, Settings};
use gpuyard_core::selector::{MOST_SELECTORS, Selector};
use gpuyard_core::text::decode;
use gpuyard_core::units::{Bytes, Millis};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

pub(crate) use self::team::Allowed;
pub use self::team::{Bookings, GroupLimits, Limits, Overuse, Service};
use crate::error::{Doing, Error, Result};
use crate::exporter::{Address, HostLabel};
use crate::home::Home;

const LARGEST_FILE: Bytes = Bytes(64 << 10);

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub gpus: Gpus,
    pub placement: Placement,
    pub queue: Queue,
    pub jobs: Jobs,
    pub moves: Moves,
    pub notify: Notify,
    pub logs: Logs,
    pub metrics: Metrics,
    pub exporter: Exporter,
    pub bookings: Bookings,
    pub service: Service,
    pub limits: Limits,
    pub users: BTreeMap<String, Limits>,
    pub groups: BTreeMap<String, GroupLimits>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpus {
    #[serde(deserialize_with = "quantity")]
    pub idle_memory: Bytes,
    #[serde(deserialize_with = "number::<_, 0, 100>")]
    pub idle_utilization: usize,
    #[serde(deserialize_with = "deadline")]
    pub driver_deadline: Millis,
    #[serde(deserialize_with = "absolute")]
    pub claims_dir: PathBuf,
    #[serde(deserialize_with = "selectors")]
    pub exclude: Vec<Selector>,
}

impl Gpus {
    pub(crate) fn tolerance(&self) -> Tolerance {
        Tolerance { memory: self.idle_memory, utilization_percent: self.idle_utilization as u32 }
    }
}

impl Default for Gpus {
    fn default() -> Self {
        Self {
            idle_memory: Bytes::gib(2),
            idle_utilization: 10,
            driver_deadline: Millis::seconds(5),
            // Not under TMPDIR, which differs between users, nor /dev/shm, which logind empties at logout.
            claims_dir: PathBuf::from("/tmp/gpuyard-claims"),
            exclude: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Placement {
    /// `None` leaves it to the queue's policy.
    #[serde(deserialize_with = "some")]
    pub policy: Option<Policy>,
    pub bind_cpus: bool,
}

impl Default for Placement {
    fn default() -> Self {
        Self { policy: None, bind_cpus: true }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Queue {
    #[serde(deserialize_with = "quantity")]
    pub policy: QueuePolicy,
    #[serde(deserialize_with = "number::<_, 1, 1_000_000>")]
    pub max_jobs: usize,
    #[serde(deserialize_with = "number::<_, 1, 100_000>")]
    pub max_running: usize,
    /// Zero means one for each CPU, and at least 16.
    #[serde(deserialize_with = "number::<_, 0, 100_000>")]
    pub max_unbooked: usize,
    #[serde(deserialize_with = "number::<_, 1, 100_000_000>")]
    pub keep_finished: usize,
    #[serde(deserialize_with = "quantity")]
    pub keep_for: Millis,
    #[serde(deserialize_with = "quantity")]
    pub grace: Millis,
    pub hold_under_pressure: bool,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            policy: QueuePolicy::Default,
            max_jobs: 100_000,
            max_running: 1024,
            max_unbooked: 0,
            keep_finished: 100_000,
            keep_for: Millis::days(180),
            grace: Millis::seconds(10),
            hold_under_pressure: true,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Logs {
    #[serde(deserialize_with = "log_size")]
    pub per_job: Bytes,
    #[serde(deserialize_with = "log_size")]
    pub total: Bytes,
}

impl Default for Logs {
    fn default() -> Self {
        Self { per_job: Bytes::mib(32), total: Bytes::gib(2) }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Jobs {
    pub cgroups: bool,
    pub hook: bool,
    pub boost: bool,
}

impl Default for Jobs {
    fn default() -> Self {
        Self { cgroups: true, hook: true, boost: true }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Moves {
    pub automatic: bool,
    pub preempt: bool,
    #[serde(deserialize_with = "span")]
    pub patience: Millis,
    #[serde(deserialize_with = "span")]
    pub horizon: Millis,
    #[serde(deserialize_with = "quantity")]
    pub cooldown: Millis,
    #[serde(deserialize_with = "number::<_, 1, 64>")]
    pub max_in_flight: usize,
    #[serde(deserialize_with = "deadline")]
    pub deadline: Millis,
}

impl Moves {
    pub(crate) fn rebalancing(&self) -> rebalance::Settings {
        let Self { automatic, preempt: preempts, patience, horizon, cooldown, .. } = *self;
        rebalance::Settings { patience, horizon, cooldown, automatic, preempts }
    }
}

impl Default for Moves {
    fn default() -> Self {
        let rebalance::Settings { patience, horizon, cooldown, automatic, preempts: preempt } =
            Default::default();
        Self {
            automatic,
            preempt,
            patience,
            horizon,
            cooldown,
            max_in_flight: 2,
            deadline: crate::mover::DEADLINE,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Notify {
    #[serde(deserialize_with = "deadline")]
    pub deadline: Millis,
    #[serde(deserialize_with = "quantity")]
    pub stall_after: Millis,
}

impl Default for Notify {
    fn default() -> Self {
        Self { deadline: Millis::seconds(30), stall_after: Millis::seconds(600) }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    #[serde(deserialize_with = "quantity")]
    pub idle_after: Millis,
    pub history: bool,
    /// Keep reading the GPUs while the daemon has nothing else to do.
    pub always: bool,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { idle_after: gpuyard_core::metrics::IDLE_AFTER, history: true, always: false }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Exporter {
    /// Without it the daemon serves no metrics.
    #[serde(deserialize_with = "some")]
    pub listen: Option<Address>,
    pub dcgm: bool,
    #[serde(deserialize_with = "quantity")]
    pub dcgm_host_label: HostLabel,
}

fn quantity<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<T, D::Error> {
    // A bare number gets the unit's own advice, rather than "expected a string".
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        _ => String::new(),
    };
    text.parse().map_err(D::Error::custom)
}

fn some<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<Option<T>, D::Error> {
    quantity(from).map(Some)
}

fn selectors<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Selector>, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::Array(items) if items.len() <= MOST_SELECTORS => items
            .into_iter()
            .map(|item| quantity(item).map_err(|error: toml::de::Error| D::Error::custom(error.message())))
            .collect(),
        _ => Err(D::Error::custom(format!(
            "it must be a list of at most {MOST_SELECTORS} GPUs, such as [0, 3]"
        ))),
    }
}

fn within<T: PartialOrd + Display, E: serde::de::Error>(value: T, range: RangeInclusive<T>) -> Result<T, E> {
    if range.contains(&value) {
        Ok(value)
    } else {
        Err(E::custom(format!("it must be from {} to {}", range.start(), range.end())))
    }
}

fn number<'de, D: Deserializer<'de>, const LEAST: i64, const MOST: i64>(from: D) -> Result<usize, D::Error> {
    let value = toml::Value::deserialize(from)?
        .as_integer()
        .ok_or_else(|| D::Error::custom("it must be a whole number, without quotes"))?;
    within(value, LEAST..=MOST).map(|value| value as usize)
}

fn deadline<'de, D: Deserializer<'de>>(from: D) -> Result<Millis, D::Error> {
    within(quantity(from)?, Millis(100)..=Millis::seconds(600))
}

fn span<'de, D: Deserializer<'de>>(from: D) -> Result<Millis, D::Error> {
    within(quantity(from)?, Millis::seconds(1)..=Millis::seconds(3600))
}

fn log_size<'de, D: Deserializer<'de>>(from: D) -> Result<Bytes, D::Error> {
    within(quantity(from)?, Bytes(4 << 10)..=Bytes::gib(1 << 20))
}

fn absolute<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    Some(PathBuf::deserialize(from)?)
        .filter(|path| path.is_absolute())
        .ok_or_else(|| D::Error::custom("it must start with /"))
}

impl Config {
    pub fn scheduling(&self) -> Settings {
        Settings::new(self.queue.policy, self.placement.policy, None)
    }

    pub fn load(path: &Path) -> Result<Self> {
        let problem = |problem: String| Error::Config { place: path.display().to_string(), problem };
        let found = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            found => found.doing_to("read", path)?,
        };
        if !found.is_file() || found.len() > LARGEST_FILE.0 {
            return Err(problem(format!("it must be a plain file of at most {LARGEST_FILE}")));
        }
        let bytes = gpuyard_probe::read_up_to(path, LARGEST_FILE.0 as usize).doing_to("read", path)?;
        let text =
            decode(&bytes).ok_or_else(|| problem("it isn't UTF-8 text; save it as UTF-8".to_owned()))?;
        toml::from_str(&text).map_err(|error| {
            let before = text.get(..error.span().unwrap_or_default().start).unwrap_or_default();
            let number = before.matches('\n').count();
            let line: String = text.lines().nth(number).unwrap_or_default().trim().chars().take(80).collect();
            Error::Config {
                place: format!("{}:{}", path.display(), number + 1),
                problem: format!("`{line}`: {}", error.message().trim()),
            }
        })
    }
}

/// The config in force, which follows the file for as long as the file is good.
pub(crate) struct Watched {
    path: PathBuf,
    must_be_roots: bool,
    stamp: Option<(u64, u64, i64, i64)>,
    pub current: Config,
    /// What is wrong with the file now.
    pub problem: Option<String>,
}

impl Watched {
    pub fn load(home: &Home) -> Result<Self> {
        let (path, must_be_roots) = (home.config.clone(), home.is_service);
        let mut watched = Self {
            stamp: Self::stamp(&path),
            current: Config::default(),
            path,
            must_be_roots,
            problem: None,
        };
        watched.read().map(|()| watched)
    }

    fn read(&mut self) -> Result<()> {
        if self.must_be_roots {
            Home::check_config_owner(&self.path)?;
        }
        Config::load(&self.path).map(|config| self.current = config)
    }

    fn stamp(path: &Path) -> Option<(u64, u64, i64, i64)> {
        fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    }

    /// Returns whether the file had changed.
    pub fn refresh(&mut self) -> bool {
        let stamp = Self::stamp(&self.path);
        if stamp == self.stamp {
            return false;
        }
        self.stamp = stamp;
        self.problem = self.read().err().map(|error| format!("{error}; the last good config stays in force"));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        Config::load(file.path())
            .map_err(|error| error.to_string().replace(file.path().to_str().unwrap(), "FILE"))
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "\u{feff}[gpus]\r\n\r\nidle_memory =\u{a0}\"3 gb\"\r\n";
        let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            assert_eq!(load(bytes).unwrap().gpus.idle_memory, Bytes::gib(3));
        }
    }

    #[test]
    fn an_error_names_the_line_and_the_cause() {
        let error = |text: &str| load(text).unwrap_err();
        assert_eq!(
            error("[gpus]\nidle_memory = 2"),
            "FILE:2: `idle_memory = 2`: a size needs a unit, such as 20G or 512M"
        );
        assert_eq!(
            error("\n[queue]\nmax_running = 0"),
            "FILE:3: `max_running = 0`: it must be from 1 to 100000"
        );
        assert!(
            error("[logs]\nsize = \"1G\"")
                .starts_with("FILE:2: `size = \"1G\"`: unknown field `size`, expected")
        );
        assert!(error(&"#".repeat(70_000)).contains("at most 64K"));
    }
}
