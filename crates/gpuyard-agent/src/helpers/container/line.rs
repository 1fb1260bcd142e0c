//! Finding the parts of a command that starts a container.

use gpuyard_core::raw::Raw;

/// The options that take no value, of either engine, before its verb and after. Any other is followed by one.
const GLOBAL_SWITCHES: (&str, &str) =
    ("Drv", "debug help noout remote syslog tls tlsverify transient-store version");
const RUN_SWITCHES: (&str, &str) = (
    "diqtP",
    "detach disable-content-trust env-host help http-proxy init interactive no-healthcheck no-hostname no-hosts oom-kill-disable passwd \
     privileged publish-all quiet read-only read-only-tmpfs replace rm rmi rootfs sig-proxy tls-verify tty unsetenv-all use-api-socket",
);
const APPTAINER_SWITCHES: (&str, &str) = ("dqsvh", "debug help nocolor quiet silent verbose version");

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Engine {
    Docker,
    Podman,
    Apptainer,
}

/// An option, or a run of short ones, as it was typed.
pub struct Flag<'a> {
    pub words: &'a [Raw],
    /// Each letter of a short run, or one long name.
    names: Vec<String>,
    /// That of the last name.
    pub value: Option<String>,
}

impl Flag<'_> {
    pub fn is(&self, name: &str) -> bool {
        self.names.last().is_some_and(|last| last == name)
    }
}

pub struct Line<'a> {
    pub engine: Engine,
    /// With the program.
    pub before_verb: &'a [Raw],
    pub verb: &'a [Raw],
    /// Apptainer's aren't told from the rest.
    pub flags: Vec<Flag<'a>>,
    /// The image and its command.
    pub rest: &'a [Raw],
}

/// The options at the start of `words`, and what follows them.
fn flags<'a>(mut words: &'a [Raw], (letters, names): (&str, &str)) -> Option<(Vec<Flag<'a>>, &'a [Raw])> {
    let mut flags = Vec::new();
    while let Some(word) = words
        .first()
        .map(Raw::lossy)
        .filter(|word| word.starts_with('-') && !["-", "--"].contains(&word.as_str()))
    {
        let (names, attached, needs_value) = match word.strip_prefix("--") {
            Some(long) => {
                let (name, value) =
                    long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
                (vec![name.to_owned()], value, !names.split(' ').any(|switch| switch == name))
            }
            None => {
                let run = &word[1..];
                let last = run.char_indices().find(|(_, letter)| !letters.contains(*letter));
                let end = last.map_or(
                    run.len(),
                    |(at, letter)| if letter == '=' { at } else { at + letter.len_utf8() },
                );
                let value = Some(&run[end..])
                    .filter(|value| !value.is_empty())
                    .map(|value| value.strip_prefix('=').unwrap_or(value));
                (run[..end].chars().map(String::from).collect(), value, last.is_some())
            }
        };
        let (own, rest) = words.split_at_checked(if needs_value && attached.is_none() { 2 } else { 1 })?;
        flags.push(Flag {
            words: own,
            names,
            value: attached.map(str::to_owned).or(own.get(1).map(Raw::lossy)),
        });
        words = rest;
    }
    Some((flags, words))
}

impl<'a> Line<'a> {
    /// `None` for any other command, and for one that its engine would refuse for lack of an image.
    pub fn parse(argv: &'a [Raw]) -> Option<Self> {
        let (engine, switches) = match argv.first()?.as_path().file_name()?.to_str()? {
            "docker" => (Engine::Docker, GLOBAL_SWITCHES),
            "podman" => (Engine::Podman, GLOBAL_SWITCHES),
            "apptainer" | "singularity" => (Engine::Apptainer, APPTAINER_SWITCHES),
            _ => return None,
        };
        let (_, from_verb) = flags(&argv[1..], switches)?;
        let words: Vec<_> = from_verb.iter().take(2).map(Raw::lossy).collect();
        let length = match (engine, words.first()?.as_str(), words.get(1)?.as_str()) {
            (_, "run", _) | (Engine::Apptainer, "exec" | "shell", _) => 1,
            (Engine::Docker | Engine::Podman, "container", "run") => 2,
            _ => return None,
        };
        let (verb, after) = from_verb.split_at(length);
        let (flags, rest) =
            if engine == Engine::Apptainer { (Vec::new(), after) } else { flags(after, RUN_SWITCHES)? };
        (!rest.is_empty()).then_some(Self {
            engine,
            before_verb: &argv[..argv.len() - from_verb.len()],
            verb,
            flags,
            rest,
        })
    }

    pub fn has_switch(&self, letter: char, name: &str) -> bool {
        let is_it = |own: &String| own == name || *own == letter.to_string();
        let is_off = |flag: &Flag| {
            flag.names.last().is_some_and(is_it)
                && flag.value.as_deref().is_some_and(|value| ["false", "0"].contains(&value))
        };
        self.flags.iter().any(|flag| flag.names.iter().any(is_it) && !is_off(flag))
    }

    pub fn values(&self, name: &'a str) -> impl Iterator<Item = &str> {
        self.flags.iter().filter(move |flag| flag.is(name)).filter_map(|flag| flag.value.as_deref())
    }
}
