//! The log of a daemon or a Kubernetes component: `tracing`'s events, as lines of "timestamp LEVEL message".
//!
//! The subscriber is our own, since we use no spans, and every shim would pay for a larger one at its start.

use std::fmt::{self, Write as _};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write as _};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpuyard_core::text::printable;
use gpuyard_core::units::Bytes;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};

const LEVEL_VARIABLE: &str = "GPUYARD_LOG";
const LARGEST_FILE: Bytes = Bytes::mib(1);

/// The file that standard error leads to, if it is ours to rotate.
static FILE: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Sends this process's events to standard error, from the level in `GPUYARD_LOG`, or else from `info`.
pub fn init() {
    let setting = std::env::var(LEVEL_VARIABLE).unwrap_or_default();
    let level = parse_level(&setting);
    _ = tracing::subscriber::set_global_default(Logger { level: level.unwrap_or(LevelFilter::INFO) });
    if level.is_none() {
        tracing::warn!(
            "{LEVEL_VARIABLE}={setting} is ignored; it must be off, error, warn, info, debug or trace"
        );
    }
}

fn parse_level(setting: &str) -> Option<LevelFilter> {
    match setting.trim() {
        "" => Some(LevelFilter::INFO),
        name => name.parse().ok(),
    }
}

/// Points standard error at `path`, so that a panic's message is kept too. When it is large, it becomes `PATH.1`.
pub fn switch_to_file(path: &Path) {
    let mut current = lock();
    // Whoever started this process waits for the old standard error to close, even if there can be no log.
    if let Ok(file) = open(path).or_else(|_| File::create("/dev/null")) {
        _ = rustix::stdio::dup2_stderr(file);
    }
    *current = Some(path.to_owned());
}

/// Each event does this. A daemon also calls it now and then, since its children write to standard error too.
pub fn rotate_if_large() {
    rotate_stderr(lock().as_deref());
}

fn lock() -> MutexGuard<'static, Option<PathBuf>> {
    FILE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)
}

fn rotate_stderr(path: Option<&Path>) {
    if let Some(path) = path
        && let Some(file) = rotate(path, rustix::stdio::stderr())
    {
        _ = rustix::stdio::dup2_stderr(file);
    }
}

/// Gives the file to write to from now on, if `current` has grown too large.
fn rotate(path: &Path, current: impl AsFd) -> Option<File> {
    if (rustix::fs::fstat(&current).ok()?.st_size as u64) < LARGEST_FILE.0 {
        return None;
    }
    match fs::rename(path, path.with_added_extension("1")) {
        // A full disk may have no room for the new name, and the log must not grow without bound.
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            _ = rustix::fs::ftruncate(&current, 0);
            None
        }
        _ => open(path).ok(),
    }
}

struct Logger {
    level: LevelFilter,
}

impl Subscriber for Logger {
    /// Libraries' events are left out, since we report their failures in our own words.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.level && metadata.target().starts_with("gpuyard")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = Text::default();
        event.record(&mut text);
        let line = text.into_line(jiff::Timestamp::now(), *event.metadata().level());
        let file = lock();
        rotate_stderr(file.as_deref());
        // A full disk is no reason to stop.
        _ = io::stderr().write_all(line.as_bytes());
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

/// An event's message, and its other fields as ` name=value`.
#[derive(Default)]
struct Text {
    message: String,
    fields: String,
}

impl Text {
    /// Users choose some of the text, and must not be able to forge a line or drive a terminal.
    fn into_line(self, time: jiff::Timestamp, level: tracing::Level) -> String {
        format!("{time:.0} {level} {}\n", printable(&(self.message + &self.fields)))
    }
}

impl Visit for Text {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(file: &mut File, byte: u8) {
        file.write_all(&vec![byte; LARGEST_FILE.0 as usize]).unwrap();
    }

    #[test]
    fn a_large_log_replaces_the_one_before_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("daemon.log");
        let mut file = open(&path).unwrap();
        for byte in *b"ab" {
            assert!(rotate(&path, &file).is_none());
            fill(&mut file, byte);
            file = rotate(&path, &file).unwrap();
            let kept = fs::read(folder.path().join("daemon.log.1")).unwrap();
            assert_eq!((kept.len() as u64, kept[0]), (LARGEST_FILE.0, byte));
        }
        file.write_all(b"new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
    }

    #[test]
    fn a_log_that_cannot_be_renamed_is_emptied() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("daemon.log");
        fs::create_dir(folder.path().join("daemon.log.1")).unwrap();
        let mut file = open(&path).unwrap();
        fill(&mut file, b'a');
        assert!(rotate(&path, &file).is_none());
        assert_eq!(fs::read(&path).unwrap(), b"");
    }

    #[test]
    fn a_users_text_stays_on_its_line() {
        let text = Text { message: "a\nb\x1b[2J".to_owned(), fields: " job=1".to_owned() };
        let line = text.into_line(jiff::Timestamp::UNIX_EPOCH, tracing::Level::WARN);
        assert!(line.starts_with("1970-01-01T00:00:00Z WARN a") && line.ends_with(" job=1\n"), "{line:?}");
        assert!(!line.trim_end().contains(['\n', '\x1b']), "{line:?}");
    }

    #[test]
    fn the_level_is_info_unless_it_is_set() {
        let levels = ["", "DEBUG", "loud"].map(parse_level);
        assert_eq!(levels, [Some(LevelFilter::INFO), Some(LevelFilter::DEBUG), None]);
    }
}
