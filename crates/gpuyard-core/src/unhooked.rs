//! Why a job's Python has no hook, and the warning that says so.

/// Every such warning begins with this, by which `report` finds it.
pub const WARNING_START: &str = "the hook can't load";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// Python was given this option.
    Isolated(char),
    OldPython,
    Environment,
    /// Another comes first on its path, and the preloaded library isn't there to change that.
    OtherSitecustomize,
    Container,
    NotInstalled,
}

impl Reason {
    pub fn warning(self, has_memory_limit: bool) -> String {
        let (cause, remedy) = match self {
            Self::Isolated(option) => {
                (format!("in a Python that is started with -{option}"), "leave that option out")
            }
            Self::OldPython => ("in a Python older than 3.9".to_owned(), "use a newer one"),
            Self::Environment => (
                "in a Python that has neither the job's PYTHONPATH nor its LD_PRELOAD, as after `env -i`"
                    .to_owned(),
                "pass either on",
            ),
            Self::OtherSitecustomize => (
                "behind another sitecustomize, in a Python that lacks the job's LD_PRELOAD".to_owned(),
                "add to LD_PRELOAD instead of replacing it",
            ),
            Self::Container => ("in a container".to_owned(), "run `gpuyard profile` inside it for a report"),
            Self::NotInstalled => (
                "from gpuyard's state folder".to_owned(),
                "see that the folder has space, and no colon in its path",
            ),
        };
        let limit = if has_memory_limit { " and PyTorch isn't kept to its --mem" } else { "" };
        format!("{WARNING_START} {cause}, so it has no phases{limit}; {remedy}")
    }
}

/// What follows `python` in the name of a Python's program, such as `3.11`. `None` for any other program.
pub fn python_version(program: &str) -> Option<&str> {
    let version = program.rsplit('/').next()?.strip_prefix("python")?;
    // A free-threaded build's name ends in `t`.
    let version = version.strip_suffix('t').unwrap_or(version);
    version.chars().all(|c| c.is_ascii_digit() || c == '.').then_some(version)
}

pub fn is_too_old(program: &str) -> bool {
    let mut numbers = python_version(program).unwrap_or_default().split('.').map(str::parse::<u32>);
    matches!((numbers.next(), numbers.next()), (Some(Ok(2)), _) | (Some(Ok(3)), Some(Ok(..9))))
}

/// The option in a Python's command line that keeps it from running our `sitecustomize`.
pub fn isolating_option(command: &[String]) -> Option<Reason> {
    let (program, arguments) = command.split_first()?;
    python_version(program)?;
    let mut words = arguments.iter();
    while let Some(word) = words.next() {
        let letters = word.strip_prefix('-').filter(|rest| !rest.is_empty() && !rest.starts_with('-'))?;
        let Some(place) = letters.find(['E', 'I', 'S', 'c', 'm', 'W', 'X']) else { continue };
        match letters.as_bytes()[place] {
            // The rest is the program's own.
            b'c' | b'm' => return None,
            b'W' | b'X' if place + 1 == letters.len() => _ = words.next(),
            b'W' | b'X' => {}
            option => return Some(Reason::Isolated(option.into())),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pythons_own_options_isolate_it() {
        for (command, expected) in [
            ("python -I t.py", Some('I')),
            ("/env/bin/python3.14t -uSc pass", Some('S')),
            ("python3 -W error -X dev -sE t.py", Some('E')),
            ("python -Wignore::ImportWarning -s t.py", None),
            ("python -X -I t.py", None),
            ("python t.py -I", None),
            ("python -mIPython -E", None),
            ("python -- -I", None),
            ("python-config -I", None),
            ("cc -I .", None),
        ] {
            let words: Vec<_> = command.split(' ').map(str::to_owned).collect();
            assert_eq!(isolating_option(&words), expected.map(Reason::Isolated), "{command}");
        }
    }

    #[test]
    fn a_pythons_age_is_known_only_from_a_name_that_gives_it() {
        let names =
            ["/bin/python2", "python2.7", "python3.8", "python3.9", "python3.10", "python3", "python"];
        assert_eq!(names.map(is_too_old), [true, true, true, false, false, false, false]);
    }
}
