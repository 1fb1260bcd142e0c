//! Loading the file, and following its changes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use gpuyard_core::text::read_text;
use gpuyard_core::units::Bytes;

use super::Config;
use crate::formats::home::Home;
use crate::sys::error::{Doing, Error, Result};

const LARGEST_FILE: Bytes = Bytes(64 << 10);

impl Config {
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
            read_text(&bytes).ok_or_else(|| problem("it isn't UTF-8 text; save it as UTF-8".to_owned()))?;
        // TOML refuses a lone carriage return, and the no-break spaces of a paste from a web page.
        let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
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
