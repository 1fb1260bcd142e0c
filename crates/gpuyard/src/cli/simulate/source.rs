//! A CSV file's text, and where in it the header is.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::path::Path;

use anyhow::{Context, ensure};
use csv::StringRecord;
use gpuyard_core::units::Bytes;

const LARGEST_FILE: Bytes = Bytes::mib(2048);
/// The header is looked for in this many rows, below any title.
const MOST_TITLE_ROWS: usize = 50;
const SEPARATORS: [u8; 4] = *b",;\t|";

pub struct Source {
    pub path: String,
    text: String,
}

pub struct Header {
    /// The titles in the form that `plain` gives.
    pub titles: Vec<String>,
    pub written: Vec<String>,
    /// The rows are those below this line.
    pub line: u64,
    pub separator: u8,
    /// Whether a quotation mark opens a quoted cell, or is only a character.
    pub quoting: bool,
}

/// A row that isn't blank.
pub struct Record<'a> {
    pub line: u64,
    pub cells: &'a StringRecord,
    pub raw: &'a str,
}

/// `GPU milli` and `gpu-milli` are `gpu_milli`.
pub fn plain(title: &str) -> String {
    let words = title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_lowercase()
}

impl Header {
    pub fn new<'a>(titles: impl IntoIterator<Item = &'a str>, line: u64, separator: u8) -> Self {
        let written: Vec<String> = titles.into_iter().map(|title| title.trim().to_owned()).collect();
        let titles = written.iter().map(|title| plain(title)).collect();
        Self { titles, written, line, separator, quoting: true }
    }

    pub fn has(&self, title: &str) -> bool {
        self.titles.iter().any(|own| own == title)
    }

    /// Files that were joined end to end repeat their header.
    pub fn is_repeated_by(&self, cells: &StringRecord) -> bool {
        cells.len() > 1 && cells.iter().zip(&self.titles).all(|(cell, title)| plain(cell) == *title)
    }
}

impl Source {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let shown = path.display().to_string();
        let bytes = gpuyard_probe::read_up_to(path, LARGEST_FILE.0 as usize + 1)
            .with_context(|| format!("can't read {shown}"))?;
        ensure!(
            bytes.len() as u64 <= LARGEST_FILE.0,
            "{shown} is larger than the limit of {LARGEST_FILE}; keep fewer columns, or a shorter period"
        );
        Self::new(shown, &bytes)
    }

    pub fn new(path: String, bytes: &[u8]) -> anyhow::Result<Self> {
        // A malformed byte becomes U+FFFD, so that it does no harm in a column that isn't needed.
        let (mut text, _, _) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!text.contains('\0'), "{path} isn't text; save it as CSV, uncompressed");
        for (from, to) in [("\r\n", "\n"), ("\r", "\n"), ("\u{a0}", " ")] {
            if text.contains(from) {
                text = Cow::Owned(text.replace(from, to));
            }
        }
        Ok(Self { path, text: text.into_owned() })
    }

    /// Calls `take` with each row, until that returns false.
    pub fn scan(
        &self,
        separator: u8,
        quoting: bool,
        mut take: impl FnMut(Record) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(separator)
            .quoting(quoting)
            .has_headers(false)
            .flexible(true)
            .from_reader(self.text.as_bytes());
        let mut cells = StringRecord::new();
        while reader.read_record(&mut cells)? {
            let (byte, line) = cells.position().map_or((0, 0), |position| (position.byte(), position.line()));
            let raw = self.text.get(byte as usize..reader.position().byte() as usize).unwrap_or_default();
            // The reader counts a row from the blank lines above it.
            let line = line + raw.bytes().take_while(|byte| *byte == b'\n').count() as u64;
            if cells.iter().any(|cell| !cell.trim().is_empty()) && !take(Record { line, cells: &cells, raw })?
            {
                break;
            }
        }
        Ok(())
    }

    /// The first rows under every separator, each taken for a header.
    pub fn candidates(&self) -> anyhow::Result<Vec<Header>> {
        let mut candidates = Vec::new();
        for separator in SEPARATORS {
            let most = candidates.len() + MOST_TITLE_ROWS;
            self.scan(separator, true, |record| {
                candidates.push(Header::new(record.cells, record.line, separator));
                Ok(candidates.len() < most)
            })?;
        }
        Ok(candidates)
    }

    /// The text of a line, counted from 1.
    pub fn line(&self, line: u64) -> &str {
        self.text.lines().nth((line as usize).saturating_sub(1)).unwrap_or_default()
    }
}

/// The first candidate that lacks nothing. Failing that, it is the one that a refusal had best describe.
pub fn likeliest(candidates: Vec<Header>, lacks: impl Fn(&Header) -> usize) -> Option<Header> {
    let is_word = |title: &&String| title.starts_with(char::is_alphabetic) && !title.contains('=');
    candidates.into_iter().min_by_key(|header| {
        let lacking = lacks(header);
        let words = if lacking == 0 { 0 } else { header.written.iter().filter(is_word).count() };
        (lacking, Reverse(words))
    })
}
