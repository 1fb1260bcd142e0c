//! Commands that hand a text to a shell: making one for a line of `--from`, and finding the text in one.

const SHELLS: [&[u8]; 5] = [b"sh", b"bash", b"dash", b"ksh", b"zsh"];
/// It has a line to itself, since bash parses a whole line before it runs any of it.
const LEAVE_POSIX: &str = "set +o posix\n";

/// What runs the lines of `--from`. None reads a start-up file.
#[derive(Debug, Clone, Copy)]
pub enum Shell {
    Sh,
    Bash,
    /// Bash, where `BASH_ENV` names a start-up file.
    BashWithEnvFile,
}

impl Shell {
    pub fn command(self, line: &str) -> Vec<String> {
        // Without `--norc`, bash reads ~/.bashrc when the environment is that of `ssh host command`.
        // `--posix` skips BASH_ENV. Unsetting that would change the job's environment, and `-p` would
        // drop exported functions such as `module`.
        let (words, start): (&[&str], _) = match self {
            Self::Sh => (&["sh", "-c"], ""),
            Self::Bash => (&["bash", "--norc", "-c"], ""),
            Self::BashWithEnvFile => (&["bash", "--norc", "--posix", "-c"], LEAVE_POSIX),
        };
        let mut command: Vec<_> = words.iter().map(|word| (*word).to_owned()).collect();
        command.push(format!("{start}{line}"));
        command
    }
}

/// Where the user's own commands begin in a shell's text.
pub fn commands_start(text: &str) -> usize {
    if text.starts_with(LEAVE_POSIX) { LEAVE_POSIX.len() } else { 0 }
}

/// Which word is the text of a `sh -c`, also behind `env`, `docker run` and the like.
pub fn text_position(words: &[&[u8]]) -> Option<usize> {
    let mut in_options = false;
    let mut takes_text = false;
    let mut is_value = false;
    for (at, word) in words.iter().enumerate() {
        if is_value {
            is_value = false;
        } else if in_options && (word.starts_with(b"-") || word.starts_with(b"+")) {
            if !word.starts_with(b"--") {
                takes_text |= word.contains(&b'c');
                is_value = word.ends_with(b"o") || word.ends_with(b"O");
            }
        } else if takes_text {
            return Some(at);
        } else {
            in_options = word.rsplit(|byte| *byte == b'/').next().is_some_and(|name| SHELLS.contains(&name));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shells_text_is_found_behind_options_and_launchers() {
        for (command, expected) in [
            ("sh -c text name", Some(2)),
            ("env A=1 /bin/bash --norc -euo pipefail -lc text", Some(7)),
            ("bash train.sh -c config", None),
            ("python -c text", None),
            ("sh -c", None),
        ] {
            let words: Vec<_> = command.split(' ').map(str::as_bytes).collect();
            assert_eq!(text_position(&words), expected, "{command}");
        }
    }
}
