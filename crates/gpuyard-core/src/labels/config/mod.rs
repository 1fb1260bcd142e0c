//! The config file that gpu-feature-discovery shares with NVIDIA's device plugin.
//!
//! What that plugin would refuse is refused here too, used or not, so that labels never promise what it won't offer.

mod sharing;
#[cfg(test)]
mod tests;
mod yaml;

use self::yaml::{Case, Item, Table};
use super::go::{self, Interval};
use super::{LabelConfig, Sharing};

/// A ConfigMap can hold no more.
pub const LARGEST: usize = 1 << 20;

/// What is wrong with a config, and where in it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

type Result<T> = std::result::Result<T, ConfigError>;

/// Strategies stay text, since a bad one does no harm when a flag overrides it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ConfigFile {
    pub mig_strategy: Option<String>,
    pub discovery: Option<String>,
    pub fail_on_init_error: Option<bool>,
    pub use_node_feature_api: Option<bool>,
    pub oneshot: Option<bool>,
    pub no_timestamp: Option<bool>,
    pub sleep_interval: Option<Interval>,
    pub output_file: Option<String>,
    pub machine_type_file: Option<String>,
    pub sharing: Sharing,
    pub warnings: Vec<String>,
}

impl ConfigFile {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let document = yaml::parse(bytes)?;
        let (mut root, mut file) = (Item::root(&document).table(Case::Any)?, Self::default());
        if let Some(version) = root.get("version")
            && !matches!(version.value.as_str(), Some("" | "v1"))
        {
            return Err(version.wrong("v1"));
        }
        file.read_flags(root.table("flags")?)?;
        file.sharing = sharing::read(root.table("sharing")?, &mut file.warnings)?;
        sharing::check_patterns(root.table("resources")?, &mut file.warnings)?;
        let mut imex = root.table("imex")?;
        imex.boolean("required")?;
        for channel in imex.list("channelIDs")?.iter().filter(|channel| !channel.is_null()) {
            channel.integer()?;
        }
        root.finish(&mut file.warnings);
        Ok(file)
    }

    fn read_flags(&mut self, mut flags: Table) -> Result<()> {
        self.mig_strategy = flags.text("migStrategy")?.filter(|name| !name.is_empty());
        self.discovery = flags.text("deviceDiscoveryStrategy")?.filter(|name| !name.is_empty());
        self.fail_on_init_error = flags.boolean("failOnInitError")?;
        self.use_node_feature_api = flags.boolean("useNodeFeatureAPI")?;

        let mut own = flags.table("gfd")?;
        self.oneshot = own.boolean("oneshot")?;
        self.no_timestamp = own.boolean("noTimestamp")?;
        self.output_file = own.text("outputFile")?;
        self.machine_type_file = own.text("machineTypeFile")?;
        self.sleep_interval = own.get("sleepInterval").map(|item| self.read_interval(&item)).transpose()?;
        own.finish(&mut self.warnings);

        check_plugin_flags(&mut flags)?;
        flags.finish(&mut self.warnings);
        Ok(())
    }

    fn read_interval(&mut self, item: &Item) -> Result<Interval> {
        let Some(nanoseconds) = item.value.as_f64() else {
            return go::interval(item.value.as_str().unwrap_or_default())
                .map_err(|advice| item.refused(&advice));
        };
        if nanoseconds > 0.0 && nanoseconds < 1e6 {
            let (place, number) = (&item.place, item.value);
            self.warnings.push(format!("{place} is {number} nanoseconds; for seconds, write {number}s"));
        }
        Ok(go::of_nanoseconds(nanoseconds as i64))
    }
}

fn check_plugin_flags(flags: &mut Table) -> Result<()> {
    for key in ["mpsRoot", "nvidiaDriverRoot", "nvidiaDevRoot"] {
        flags.text(key)?;
    }
    for key in ["gdrcopyEnabled", "gdsEnabled", "mofedEnabled"] {
        flags.boolean(key)?;
    }
    let mut plugin = flags.table("plugin")?;
    plugin.boolean("passDeviceSpecs")?;
    for key in [
        "deviceIDStrategy",
        "cdiAnnotationPrefix",
        "nvidiaCTKPath",
        "containerDriverRoot",
        "sharedDevicesAllocationPolicy",
    ] {
        plugin.text(key)?;
    }
    let Some(strategy) = plugin.get("deviceListStrategy").filter(|item| !item.value.is_string()) else {
        return Ok(());
    };
    match strategy.list() {
        Ok(names) if names.iter().all(|name| name.value.is_string() || name.is_null()) => Ok(()),
        _ => Err(strategy.wrong("a name or a list of names")),
    }
}

impl LabelConfig {
    /// Reads the contents of gpu-feature-discovery's config file, in YAML or JSON and of at most 1 MiB.
    ///
    /// # Errors
    /// When gpu-feature-discovery would refuse it. The error names the line or the key.
    pub fn from_yaml(contents: impl AsRef<[u8]>) -> Result<Self> {
        fn choice<T: std::str::FromStr<Err = String> + Default>(
            key: &str,
            name: Option<String>,
        ) -> Result<T> {
            let parse = |name: String| {
                name.parse().map_err(|advice| ConfigError(format!("flags.{key} is {name:?}, and {advice}")))
            };
            Ok(name.map(parse).transpose()?.unwrap_or_default())
        }
        let (file, usual) = (ConfigFile::parse(contents.as_ref())?, Self::default());
        Ok(Self {
            mig_strategy: choice("migStrategy", file.mig_strategy)?,
            discovery: choice("deviceDiscoveryStrategy", file.discovery)?,
            sharing: file.sharing,
            machine_type_file: file.machine_type_file.map_or(usual.machine_type_file, Into::into),
            fail_on_init_error: file.fail_on_init_error.unwrap_or(usual.fail_on_init_error),
            timestamp: file.no_timestamp != Some(true),
            extra_labels: false,
        })
    }
}
