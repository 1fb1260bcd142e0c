//! What to do, from the flags, the environment and the config file, in that order.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use gpuyard_core::labels::LabelConfig;
use gpuyard_core::labels::config::{self, ConfigFile};
use gpuyard_core::labels::go::{self, Interval};

use super::flags::{self, Given, Setting};

const OUTPUT_FILE: &str = "/etc/kubernetes/node-feature-discovery/features.d/gfd";
pub const USUAL_INTERVAL: Duration = Duration::from_secs(60);

pub enum Destination {
    NodeFeature,
    File(PathBuf),
    StandardOutput,
}

pub struct Plan {
    pub config: LabelConfig,
    /// One config serves a whole cluster, and GFD lets a node without GPUs run with any strategy.
    pub bad_strategy: Option<String>,
    pub destination: Destination,
    pub oneshot: bool,
    pub interval: Interval,
    pub keep_output: bool,
    pub warnings: Vec<String>,
}

fn load(path: &str) -> anyhow::Result<ConfigFile> {
    let bytes = gpuyard_probe::read_up_to(Path::new(path), config::LARGEST + 1)
        .with_context(|| format!("can't read the config file {path}"))?;
    ConfigFile::parse(&bytes).with_context(|| format!("can't use the config file {path}"))
}

impl Plan {
    pub fn new(given: &Given) -> anyhow::Result<Self> {
        let path = given.text(&flags::CONFIG_FILE).unwrap_or_default();
        let file = if path.is_empty() { ConfigFile::default() } else { load(&path)? };
        let strategy = |flag, key: &str, in_file: Option<String>| {
            given
                .get(flag)
                .cloned()
                .or(in_file.map(|text| Setting { text, source: format!("flags.{key} in {path}") }))
        };

        let (mut config, mut bad_strategy) = (LabelConfig::default(), None);
        if let Some(setting) = strategy(&flags::DISCOVERY, "deviceDiscoveryStrategy", file.discovery) {
            config.discovery = setting.parse(str::parse)?;
        }
        match strategy(&flags::MIG_STRATEGY, "migStrategy", file.mig_strategy)
            .map(|setting| setting.parse(str::parse))
        {
            Some(Ok(strategy)) => config.mig_strategy = strategy,
            Some(Err(error)) => bad_strategy = Some(error.to_string()),
            None => {}
        }
        if let Some(path) = given.text(&flags::MACHINE_TYPE_FILE).or(file.machine_type_file) {
            config.machine_type_file = path.into();
        }
        config.sharing = file.sharing;
        config.fail_on_init_error =
            given.switch(&flags::FAIL_ON_INIT_ERROR).or(file.fail_on_init_error) != Some(false);
        config.timestamp = given.switch(&flags::NO_TIMESTAMP).or(file.no_timestamp) != Some(true);
        config.extra_labels = given.switch(&flags::EXTRA_LABELS) == Some(true);

        let uses_api =
            given.switch(&flags::USE_NODE_FEATURE_API).or(file.use_node_feature_api) != Some(false);
        let destination = match given.text(&flags::OUTPUT_FILE).or(file.output_file).as_deref() {
            _ if uses_api => Destination::NodeFeature,
            Some("") => Destination::StandardOutput,
            path => Destination::File(path.unwrap_or(OUTPUT_FILE).into()),
        };
        Ok(Self {
            config,
            bad_strategy,
            destination,
            oneshot: given.switch(&flags::ONESHOT).or(file.oneshot) == Some(true),
            interval: given
                .value(&flags::SLEEP_INTERVAL, go::interval)
                .or(file.sleep_interval)
                .unwrap_or(Some(USUAL_INTERVAL)),
            keep_output: given.switch(&flags::KEEP_OUTPUT) == Some(true),
            warnings: file.warnings.iter().map(|warning| format!("in {path}, {warning}")).collect(),
        })
    }

    /// The file that would go stale once nothing refreshes it.
    pub fn file_to_remove(&self) -> Option<&Path> {
        match &self.destination {
            Destination::File(path) if !(self.oneshot || self.keep_output) && self.interval.is_some() => {
                Some(path)
            }
            _ => None,
        }
    }
}
