//! Writing to a terminal, a pipe or a file, without a panic when it has closed or filled.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::text::printable;

/// Whoever read our output has had enough, as `head` does.
#[derive(Debug)]
pub struct ReaderLeft;

impl fmt::Display for ReaderLeft {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("standard output has closed")
    }
}

impl std::error::Error for ReaderLeft {}

pub fn bytes(bytes: &[u8]) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        written => written.context("can't write to standard output"),
    }
}

pub fn line(text: impl fmt::Display) -> anyhow::Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

pub fn json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// What a command prints with `--json` when it fails.
pub fn json_error(code: ErrorCode, message: &str) {
    _ = json(&serde_json::json!({ "error": Rejection::new(code, message) }));
}

/// The width of the terminal that `file` is, if it is one.
pub fn width(file: impl AsFd) -> Option<u16> {
    let columns = || std::env::var("COLUMNS").ok()?.parse().ok();
    let size = rustix::termios::tcgetwinsize(file).ok()?;
    Some(size.ws_col).filter(|width| *width > 0).or_else(columns).or(Some(80))
}

pub fn is_capable_terminal(file: impl IsTerminal) -> bool {
    file.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

pub fn wants_colour() -> bool {
    is_capable_terminal(io::stdout()) && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

static STATUS_SHOWN: AtomicBool = AtomicBool::new(false);

/// Shows a message that the next one replaces. Only for a capable terminal.
pub fn status(text: &str) {
    clear_status();
    // With wrapping off, the terminal cuts it at the edge, and it stays one line to erase.
    _ = write!(io::stderr(), "\x1b[?7lgpuyard: {}\x1b[?7h", printable(text));
    STATUS_SHOWN.store(true, Ordering::Relaxed);
}

pub fn clear_status() {
    if STATUS_SHOWN.swap(false, Ordering::Relaxed) {
        _ = io::stderr().write_all(b"\r\x1b[K");
    }
}

pub fn notice(text: &str) {
    clear_status();
    let text = format!("gpuyard: {}", printable(text));
    let text = width(io::stderr()).map_or_else(|| text.clone(), |width| wrapped(&text, width.into()));
    _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Breaks lines between words, so that the terminal doesn't break them inside a number.
pub fn wrapped(text: &str, width: usize) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < width => *line += &format!(" {word}"),
            Some(_) => lines.push(format!("  {word}")),
            None => lines.push(word.to_owned()),
        }
    }
    lines.join("\n")
}
