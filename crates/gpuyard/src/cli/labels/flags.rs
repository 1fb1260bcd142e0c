//! gpu-feature-discovery's flags and variables, in Go's syntax, which `clap` can't follow.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{anyhow, bail};
use gpuyard_core::labels::go;

use crate::cli::output::wrapped;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Switch,
    /// With the word that stands for it in the help.
    Text(&'static str),
    /// Text that counts as not given when it is empty.
    Strategy,
    Interval,
    Fraction,
    Integer,
}

pub struct Flag {
    names: &'static [&'static str],
    /// The first that is set wins.
    variables: &'static [&'static str],
    kind: Kind,
    about: &'static str,
}

macro_rules! flags {
    ($($constant:ident: $kind:expr, $names:expr, $variables:expr, $about:literal;)*) => {
        $(pub const $constant: Flag = Flag { names: &$names, variables: &$variables, kind: $kind, about: $about };)*
        const ALL: &[Flag] = &[$($constant),*];
    };
}

flags! {
    ONESHOT: Kind::Switch, ["oneshot"], ["GFD_ONESHOT"], "Label once and exit";
    SLEEP_INTERVAL: Kind::Interval, ["sleep-interval"], ["GFD_SLEEP_INTERVAL"],
        "The time between passes, or infinite (default 60s)";
    USE_NODE_FEATURE_API: Kind::Switch, ["use-node-feature-api"], ["GFD_USE_NODE_FEATURE_API", "USE_NODE_FEATURE_API"],
        "Write a NodeFeature object, and no file (default true)";
    OUTPUT_FILE: Kind::Text("PATH"), ["output-file", "output", "o"], ["GFD_OUTPUT_FILE"],
        "With the API off, the file to write; empty is standard output \
         (default /etc/kubernetes/node-feature-discovery/features.d/gfd)";
    KEEP_OUTPUT: Kind::Switch, ["keep-output"], ["GFD_KEEP_OUTPUT"],
        "Leave the file when stopped, so that a restart takes no label off the node";
    EXTRA_LABELS: Kind::Switch, ["extra-labels"], ["GFD_EXTRA_LABELS"],
        "Add labels under gpuyard.io/ for each model, healthy GPUs, NVLink islands and AMD GPUs";
    MIG_STRATEGY: Kind::Strategy, ["mig-strategy"], ["GFD_MIG_STRATEGY", "MIG_STRATEGY"],
        "How MIG devices are offered: none, single or mixed (default none)";
    DISCOVERY: Kind::Strategy, ["device-discovery-strategy"], ["DEVICE_DISCOVERY_STRATEGY"],
        "Where to look for GPUs: auto, nvml, tegra or vfio (default auto)";
    FAIL_ON_INIT_ERROR: Kind::Switch, ["fail-on-init-error"], ["GFD_FAIL_ON_INIT_ERROR", "FAIL_ON_INIT_ERROR"],
        "Exit if the driver doesn't start; if false, label no GPU and look again later (default true)";
    NO_TIMESTAMP: Kind::Switch, ["no-timestamp"], ["GFD_NO_TIMESTAMP"], "Leave out nvidia.com/gfd.timestamp";
    MACHINE_TYPE_FILE: Kind::Text("PATH"), ["machine-type-file"], ["GFD_MACHINE_TYPE_FILE"],
        "The file with the machine's model (default /sys/class/dmi/id/product_name)";
    CONFIG_FILE: Kind::Text("PATH"), ["config-file"], ["GFD_CONFIG_FILE", "CONFIG_FILE"],
        "The device plugin's config, in YAML or JSON; SIGHUP reads it again";
    NODE_NAME: Kind::Text("NAME"), ["node-name"], ["NODE_NAME"], "This node; the NodeFeature object needs it";
    NAMESPACE: Kind::Text("NAME"), ["namespace"], ["NAMESPACE"], "The object's namespace (default default)";
    POD_NAME: Kind::Text("NAME"), ["pod-name"], ["POD_NAME"], "This pod, which with its DaemonSet owns the object";
    KUBECONFIG: Kind::Text("PATH"), ["kubeconfig"], ["KUBECONFIG"], "Credentials, outside a pod";
    KUBE_API_QPS: Kind::Fraction, ["kube-api-qps"], ["KUBE_API_QPS"], "The most API requests a second (default 5)";
    KUBE_API_BURST: Kind::Integer, ["kube-api-burst"], ["KUBE_API_BURST"], "The most at once (default 10)";
    DRIVER_ROOT: Kind::Text("PATH"), ["driver-root-ctr-path", "container-driver-root"],
        ["DRIVER_ROOT_CTR_PATH", "CONTAINER_DRIVER_ROOT"], "Accepted, and as in gpu-feature-discovery not used";
    HELP: Kind::Switch, ["help", "h"], [], "Print this";
    VERSION: Kind::Switch, ["version", "v"], [], "Print the version";
}

pub fn fraction(text: &str) -> Result<f64, String> {
    text.parse().map_err(|_| "it must be a number".to_owned())
}

/// A value, and the flag or variable that it came from.
#[derive(Clone)]
pub struct Setting {
    pub text: String,
    pub source: String,
}

impl Setting {
    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> anyhow::Result<T> {
        let shown: String = self.text.chars().take(80).collect();
        parse(&self.text).map_err(|advice| anyhow!("{} is {shown:?}, and {advice}", self.source))
    }

    /// A bad value is refused even where another overrides it.
    fn checked(self, kind: Kind) -> anyhow::Result<Self> {
        match kind {
            Kind::Switch => self.parse(go::boolean).map(drop),
            Kind::Interval => self.parse(go::interval).map(drop),
            Kind::Fraction => self.parse(fraction).map(drop),
            Kind::Integer => self.parse(go::integer).map(drop),
            Kind::Text(_) | Kind::Strategy => Ok(()),
        }
        .map(|()| self)
    }
}

/// What the command line and the environment say, by each flag's first name.
#[derive(Default)]
pub struct Given(BTreeMap<&'static str, Setting>);

impl Given {
    pub fn read(arguments: impl Iterator<Item = OsString>) -> anyhow::Result<Self> {
        let mut given = Self::from_command_line(arguments)?;
        for flag in ALL {
            if let Some(setting) = from_environment(flag)? {
                given.0.entry(flag.names[0]).or_insert(setting);
            }
        }
        Ok(given)
    }

    fn from_command_line(arguments: impl Iterator<Item = OsString>) -> anyhow::Result<Self> {
        let text =
            |word: OsString| word.into_string().map_err(|word| anyhow!("the argument {word:?} isn't UTF-8"));
        let (mut words, mut given) = (arguments.map(text), Self::default());
        while let Some(word) = words.next().transpose()? {
            let word = match word.as_str() {
                "--" => match words.next().transpose()? {
                    Some(word) => bail!(stray(&word)),
                    None => break,
                },
                "help" | "h" => "--help".to_owned(),
                _ => word,
            };
            let Some(rest) =
                word.strip_prefix("--").or(word.strip_prefix('-')).filter(|rest| !rest.is_empty())
            else {
                bail!(stray(&word));
            };
            let (name, value) =
                rest.split_once('=').map_or((rest, None), |(name, value)| (name, Some(value)));
            let Some(flag) = ALL.iter().find(|flag| flag.names.contains(&name)) else {
                bail!("there is no flag {}; --help lists them", word.split('=').next().unwrap_or_default());
            };
            let source = dashed(name);
            let text = match (value, flag.kind) {
                (Some(value), _) => value.to_owned(),
                (None, Kind::Switch) => "true".to_owned(),
                (None, _) => words.next().transpose()?.ok_or_else(|| anyhow!("{source} needs a value"))?,
            };
            if let Some(earlier) = given.get(flag).filter(|earlier| earlier.source != source) {
                bail!("{} and {source} are the same flag; give one", earlier.source);
            }
            if !(flag.kind == Kind::Strategy && text.is_empty()) {
                given.0.insert(flag.names[0], Setting { text, source }.checked(flag.kind)?);
            }
        }
        Ok(given)
    }

    pub fn get(&self, flag: &Flag) -> Option<&Setting> {
        self.0.get(flag.names[0])
    }

    pub fn text(&self, flag: &Flag) -> Option<String> {
        self.get(flag).map(|setting| setting.text.clone())
    }

    /// Every value that has a form was checked when it was read.
    pub fn value<T>(&self, flag: &Flag, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        parse(&self.get(flag)?.text).ok()
    }

    pub fn switch(&self, flag: &Flag) -> Option<bool> {
        self.value(flag, go::boolean)
    }
}

fn stray(word: &str) -> String {
    let hint = if go::boolean(word).is_ok() {
        "a switch takes its value after =, as in --oneshot=false"
    } else {
        "remove it, or see --help"
    };
    format!("{word:?} is neither a flag nor a flag's value; {hint}")
}

fn from_environment(flag: &Flag) -> anyhow::Result<Option<Setting>> {
    for variable in flag.variables {
        let Some(value) = std::env::var_os(variable) else { continue };
        let text = match (value.into_string().map_err(|_| anyhow!("{variable} isn't UTF-8"))?, flag.kind) {
            (text, Kind::Text(_)) => text,
            (text, _) if !text.is_empty() => text,
            (_, Kind::Switch) => "false".to_owned(),
            _ => continue,
        };
        return Setting { text, source: (*variable).to_owned() }.checked(flag.kind).map(Some);
    }
    Ok(None)
}

fn dashed(name: &str) -> String {
    format!("{}{name}", if name.len() == 1 { "-" } else { "--" })
}

pub fn help(program: &str) -> String {
    let mut text = format!("{}\n\nUsage: {program} [OPTIONS]\n\nOptions:\n", super::ABOUT);
    for flag in ALL {
        let value = match flag.kind {
            Kind::Switch => String::new(),
            Kind::Text(word) => format!(" {word}"),
            Kind::Strategy => " NAME".to_owned(),
            Kind::Interval => " TIME".to_owned(),
            Kind::Fraction | Kind::Integer => " N".to_owned(),
        };
        let names: Vec<_> = flag.names.iter().map(|name| dashed(name)).collect();
        let variables: String = flag.variables.iter().map(|variable| format!("  ${variable}")).collect();
        let about = wrapped(flag.about, 94).replace("\n  ", "\n      ");
        text += &format!("  {}{value}{variables}\n      {about}\n", names.join(", "));
    }
    text + &format!(
        "\nExamples:\n  {program} --oneshot --use-node-feature-api=false --output=\n\n\
         That prints this node's labels, and changes nothing.\n\
         A flag beats a variable, which beats the config file. Turn a switch off with =false."
    )
}
