//! The commands in a file that `--from` names.

use super::quoting::Quoting;
use super::{MOST_JOBS, SweepError, script};
use crate::text::{printable, read_text};

const NO_BREAK_SPACE: char = '\u{a0}';

/// The shell commands in a file, without blank lines and comments.
pub fn commands(file: &[u8]) -> Result<Vec<String>, SweepError> {
    let text = read_text(file).filter(|text| !text.contains('\0')).ok_or(SweepError::NotText)?;
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if let Some(interpreter) = other_interpreter(&text) {
        return Err(SweepError::Program(printable(interpreter)));
    }
    let mut commands = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        // Files that were joined with `cat` have byte-order marks in the middle.
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (line, quoting) = with_plain_spaces(line);
        if quoting.is_escaped {
            return Err(SweepError::Continued(number));
        }
        script::check(&line).map_err(|sign| SweepError::Script(number, sign))?;
        if commands.len() == MOST_JOBS {
            return Err(SweepError::TooLarge);
        }
        commands.push(line);
    }
    if commands.is_empty() { Err(SweepError::Empty) } else { Ok(commands) }
}

/// The program that a `#!` line names, unless it is a shell.
fn other_interpreter(text: &str) -> Option<&str> {
    let mut words = text.strip_prefix("#!")?.lines().next()?.split_whitespace();
    let mut program = words.next().filter(|path| path.starts_with('/'))?;
    if program.ends_with("/env") {
        program = words.find(|word| !word.starts_with('-') && !word.contains('='))?;
    }
    if program.ends_with("sh") { None } else { Some(program) }
}

/// A paste from a web page has no-break spaces between its words, where a shell wouldn't split.
fn with_plain_spaces(line: &str) -> (String, Quoting) {
    let mut quoting = Quoting::default();
    let mut plain = String::with_capacity(line.len());
    for mut character in line.chars() {
        if character == NO_BREAK_SPACE && quoting.is_unquoted() {
            character = ' ';
        }
        quoting.read(character);
        plain.push(character);
    }
    (plain, quoting)
}

#[cfg(test)]
mod tests {
    use super::super::ScriptSign;
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "\u{feff}#!/bin/bash\r\n\r\n  a é # x\\\r\nb 2\r\u{feff}c";
        let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &big] {
            assert_eq!(commands(bytes).unwrap(), ["a é # x\\", "b 2", "c"]);
        }
    }

    #[test]
    fn a_no_break_space_is_kept_only_where_it_is_quoted() {
        let line = r#"~a~'b~c'~"d~$(e~f)"~g\~h~#~it's"#.replace('~', "\u{a0}");
        let expected = r#"a 'b~c' "d~$(e f)" g\~h #~it's"#.replace('~', "\u{a0}");
        assert_eq!(commands(line.as_bytes()).unwrap(), [expected]);
    }

    #[test]
    fn what_is_no_list_of_commands_is_refused() {
        assert_eq!(commands(b"a\r\n\r\nb \\\r\n c"), Err(SweepError::Continued(3)));
        assert_eq!(commands(b"# none\n"), Err(SweepError::Empty));
        assert_eq!(commands(b"a\0"), Err(SweepError::NotText));
        assert_eq!(commands("a\n".repeat(MOST_JOBS + 1).as_bytes()), Err(SweepError::TooLarge));
        assert_eq!(
            commands(b"#!/usr/bin/env python3\nimport os"),
            Err(SweepError::Program("python3".into()))
        );
        assert_eq!(
            commands("#!/usr/bin/env bash\ncd\u{a0}x\ntrain".as_bytes()),
            Err(SweepError::Script(2, ScriptSign::OnlyState("cd".into())))
        );
    }
}
