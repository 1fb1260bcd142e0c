//! CSV files as spreadsheets save them.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use csv::StringRecord;
use gpuyard_core::text::list;
use gpuyard_core::units::Bytes;

use super::number::{self, Decimal};

const LARGEST_FILE: Bytes = Bytes::mib(256);
const MOST_ROWS: usize = 2_000_000;
/// The header is looked for in this many rows, below any title.
const MOST_TITLE_ROWS: usize = 50;
const SEPARATORS: [u8; 4] = *b",;\t|";

pub struct Sheet {
    path: String,
    header: Vec<String>,
    header_line: u64,
    /// The trimmed cells of every row, as many to a row as the header has.
    cells: StringRecord,
    /// The line of each row.
    lines: Vec<u64>,
    separator: u8,
}

/// A column that may be missing, in which case every cell of it is empty.
#[derive(Clone, Copy)]
pub struct Column {
    name: &'static str,
    position: Option<usize>,
    /// The decimal mark, where the column or the file shows which it is.
    mark: Option<char>,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    sheet: &'a Sheet,
    number: usize,
}

/// `GPU milli` and `gpu-milli` are `gpu_milli`.
fn plain(title: &str) -> String {
    let words = title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_lowercase()
}

/// Calls `take` with each row that isn't blank, and its line, until that returns false.
fn scan(
    text: &str,
    separator: u8,
    mut take: impl FnMut(u64, &StringRecord) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let mut record = StringRecord::new();
    while reader.read_record(&mut record)? {
        // The reader counts a row from the blank lines above it.
        let (byte, line) = record.position().map_or((0, 0), |position| (position.byte(), position.line()));
        let blanks = text.as_bytes()[byte as usize..].iter().take_while(|byte| **byte == b'\n').count();
        if record.iter().any(|cell| !cell.trim().is_empty()) && !take(line + blanks as u64, &record)? {
            break;
        }
    }
    Ok(())
}

fn read(path: &Path) -> anyhow::Result<String> {
    let bytes = gpuyard_probe::read_up_to(path, LARGEST_FILE.0 as usize + 1)
        .with_context(|| format!("can't read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= LARGEST_FILE.0,
        "{} is larger than the limit of {LARGEST_FILE}",
        path.display()
    );
    // A malformed byte becomes U+FFFD, so that it does no harm in a column that isn't needed.
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!text.contains('\0'), "{} isn't text; save it as CSV, uncompressed", path.display());
    Ok(text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " "))
}

impl Sheet {
    pub fn open(path: &Path, required: &[&str]) -> anyhow::Result<Self> {
        let (text, path) = (read(path)?, path.display().to_string());
        let missing = |titles: &[String]| {
            required.iter().filter(|name| !titles.iter().any(|title| title == *name)).collect::<Vec<_>>()
        };
        let mut candidates: Vec<(u8, u64, Vec<String>)> = Vec::new();
        for separator in SEPARATORS {
            let most = candidates.len() + MOST_TITLE_ROWS;
            scan(&text, separator, |line, record| {
                candidates.push((separator, line, record.iter().map(plain).collect()));
                Ok(candidates.len() < most)
            })?;
        }
        let wanted = list(required, usize::MAX);
        let Some((separator, header_line, header)) =
            candidates.into_iter().min_by_key(|(_, _, titles)| missing(titles).len())
        else {
            bail!("{path} is empty; it needs a header with {wanted}");
        };
        if let Some(name) = missing(&header).first() {
            bail!("{path}:{header_line}: the column {name} is missing; the header needs {wanted}");
        }
        // Every file's second required column holds numbers, which settles most rows at a glance.
        let key = header.iter().position(|title| Some(&title.as_str()) == required.get(1)).unwrap_or(0);
        let (mut cells, mut lines) = (StringRecord::new(), Vec::new());
        scan(&text, separator, |line, record| {
            // Files that were joined end to end repeat their header.
            let repeats = || {
                record.get(key).is_some_and(|cell| !cell.starts_with(|c: char| c.is_ascii_digit()))
                    && record.iter().zip(&header).all(|(cell, title)| plain(cell) == *title)
            };
            if line > header_line && !repeats() {
                ensure!(lines.len() < MOST_ROWS, "{path} has more than the limit of {MOST_ROWS} rows");
                ensure!(
                    record.iter().skip(header.len()).all(|cell| cell.trim().is_empty()),
                    "{path}:{line}: it has more cells than the header; quote any that contain {:?}",
                    char::from(separator)
                );
                cells.extend(record.iter().map(str::trim).chain(std::iter::repeat("")).take(header.len()));
                lines.push(line);
            }
            Ok(true)
        })?;
        ensure!(!lines.is_empty(), "{path} has no rows below its header");
        Ok(Self { path, header, header_line, cells, lines, separator })
    }

    pub fn column(&self, name: &'static str) -> anyhow::Result<Column> {
        let position = self.header.iter().position(|title| title == name);
        ensure!(
            position == self.header.iter().rposition(|title| title == name),
            "{}:{}: there are two columns called {name}; remove one",
            self.path,
            self.header_line
        );
        Ok(Column { name, position, mark: None })
    }

    pub fn decimal_column(&self, name: &'static str) -> anyhow::Result<Column> {
        let column = self.column(name)?;
        let shown = self.rows().find_map(|row| number::decimal_mark(row.text(column)));
        Ok(Column { mark: shown.or((self.separator == b',').then_some('.')), ..column })
    }

    /// Columns of whole numbers. There `16.384` can only be thousands, which settles what `4.000` is beside it.
    pub fn whole_columns<const N: usize>(&self, names: [&'static str; N]) -> anyhow::Result<[Column; N]> {
        let mut columns = names.map(|name| Column { name, position: None, mark: None });
        for column in &mut columns {
            *column = self.column(column.name)?;
        }
        let mut marked = self
            .rows()
            .flat_map(|row| columns.map(|column| row.text(column)))
            .filter(|text| text.bytes().any(|byte| matches!(byte, b'.' | b',')));
        let mark = marked.find_map(|text| {
            // A program that puts commas between cells writes a point for decimals.
            let quoted = self.separator == b',' && text.contains(',');
            let grouped = number::as_grouped(text).is_some_and(|number| quoted || number % 1000 != 0);
            if grouped {
                Some(if text.contains(',') { '.' } else { ',' })
            } else {
                number::decimal_mark(text)
            }
        });
        Ok(columns.map(|column| Column { mark, ..column }))
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        (0..self.lines.len()).map(|number| Row { sheet: self, number })
    }

    /// A spreadsheet's sums would pass for one more row.
    pub fn refuse_totals(&self, name: &'static str) -> anyhow::Result<()> {
        let column = self.column(name)?;
        match self.rows().last() {
            Some(row) if ["total", "totals", "grand_total", "sum"].contains(&&*plain(row.text(column))) => {
                Err(row.invalid(column, "looks like a row of totals; delete it, or name it otherwise"))
            }
            _ => Ok(()),
        }
    }

    /// A column whose cells must all be there, and differ.
    pub fn names(&self, name: &'static str) -> anyhow::Result<Vec<String>> {
        let (column, mut lines) = (self.column(name)?, HashMap::with_capacity(self.lines.len()));
        let mut names = Vec::with_capacity(self.lines.len());
        for row in self.rows() {
            let text = row.text(column);
            if text.is_empty() {
                return Err(row.error(format!("{name} is empty; every row needs one of its own")));
            }
            if let Some(first) = lines.insert(text, self.lines[row.number]) {
                return Err(
                    row.invalid(column, format!("is on line {first} too; every row needs one of its own"))
                );
            }
            names.push(text.to_owned());
        }
        Ok(names)
    }
}

impl<'a> Row<'a> {
    pub fn text(&self, column: Column) -> &'a str {
        let first = self.number * self.sheet.header.len();
        column.position.and_then(|position| self.sheet.cells.get(first + position)).unwrap_or_default()
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}:{}: {problem}", self.sheet.path, self.sheet.lines[self.number])
    }

    pub fn invalid(&self, column: Column, problem: impl std::fmt::Display) -> anyhow::Error {
        self.error(format!(
            "{} `{}` {problem}",
            column.name,
            crate::cli::table::shortened(self.text(column), 60)
        ))
    }

    pub fn optional(&self, column: Column) -> anyhow::Result<Option<Decimal>> {
        let text = Some(self.text(column)).filter(|text| !text.is_empty());
        text.map(|text| Decimal::read(text, column.mark).map_err(|problem| self.invalid(column, problem)))
            .transpose()
    }

    pub fn decimal(&self, column: Column) -> anyhow::Result<Decimal> {
        self.optional(column)?
            .ok_or_else(|| self.error(format!("{} is empty; it needs a number", column.name)))
    }

    pub fn whole(&self, column: Column, most: u64) -> anyhow::Result<u64> {
        let grouped = || number::as_grouped(self.text(column)).filter(|number| number % 1000 != 0);
        match grouped().map_or_else(|| self.decimal(column).map(Decimal::whole), |number| Ok(Some(number)))? {
            Some(number) if number <= most => Ok(number),
            Some(_) => Err(self.invalid(column, format!("is above the limit of {most}"))),
            None => Err(self.invalid(column, "must be a whole number")),
        }
    }
}
