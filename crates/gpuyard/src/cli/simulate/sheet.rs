//! The cells of a CSV file, as spreadsheets save them.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{anyhow, bail, ensure};
use csv::StringRecord;
use gpuyard_core::text::list;

use super::number::{self, Decimal};
use super::source::{self, Header, Source, plain};
use crate::cli::output;

const MOST_ROWS: usize = 20_000_000;

pub struct Sheet {
    path: String,
    /// Only the columns that were asked for are kept, since a trace can have a hundred.
    header: Header,
    /// The position in the file of each column that is kept.
    positions: Vec<usize>,
    /// The trimmed cells of every row, as many to a row as the header has.
    cells: StringRecord,
    /// The line of each row.
    lines: Vec<u64>,
}

/// A column that may be missing, in which case every cell of it is empty.
#[derive(Clone, Copy, Default)]
pub struct Column {
    position: Option<usize>,
    /// The decimal mark, where the column or the file shows which it is.
    mark: Option<char>,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    sheet: &'a Sheet,
    number: usize,
}

impl Column {
    pub fn exists(self) -> bool {
        self.position.is_some()
    }
}

impl Sheet {
    pub fn open(path: &Path, required: &[&str], optional: &[&str]) -> anyhow::Result<Self> {
        let source = Source::read(path)?;
        let path = &source.path;
        let wanted = list(required, usize::MAX);
        let lacks = |header: &Header| required.iter().filter(|name| !header.has(name)).count();
        let Some(header) = source::likeliest(source.candidates()?, lacks) else {
            bail!("{path} is empty; it needs a header with {wanted}");
        };
        if let Some(name) = required.iter().find(|name| !header.has(name)) {
            bail!("{path}:{}: the column {name} is missing; the header needs {wanted}", header.line);
        }
        Self::load(&source, &header, &[required, optional].concat())
    }

    /// A sheet with no rows yet, for those columns of `header` that are `wanted`.
    pub fn empty(path: &str, header: &Header, wanted: &[&str]) -> Self {
        let positions: Vec<usize> =
            (0..header.titles.len()).filter(|at| wanted.contains(&header.titles[*at].as_str())).collect();
        let kept = positions.iter().map(|at| header.written[*at].as_str());
        let header = Header::new(kept, header.line, header.separator);
        Self { path: path.to_owned(), header, positions, cells: StringRecord::new(), lines: Vec::new() }
    }

    pub fn load(source: &Source, header: &Header, wanted: &[&str]) -> anyhow::Result<Self> {
        let path = &source.path;
        let mut sheet = Self::empty(path, header, wanted);
        source.scan(header.separator, true, |record| {
            let line = record.line;
            if line <= header.line || header.is_repeated_by(record.cells) {
                return Ok(true);
            }
            // The rows below would vanish into the open cell.
            ensure!(
                !record.raw.trim().contains('\n') || record.raw.matches('"').count().is_multiple_of(2),
                "{path}:{line}: a quotation mark is never closed; close it, or remove it"
            );
            ensure!(
                record.cells.iter().skip(header.titles.len()).all(|cell| cell.trim().is_empty()),
                "{path}:{line}: it has more cells than the header; quote any that contain {:?}",
                char::from(header.separator)
            );
            sheet.push(line, |position| record.cells.get(position).unwrap_or_default())?;
            Ok(true)
        })?;
        ensure!(!sheet.lines.is_empty(), "{path} has no rows below its header");
        Ok(sheet)
    }

    /// Adds a row. `cell` gives the text at a position in the file's header.
    pub fn push<'a>(&mut self, line: u64, cell: impl Fn(usize) -> &'a str) -> anyhow::Result<()> {
        ensure!(
            self.lines.len() < MOST_ROWS,
            "{} has more than the limit of {MOST_ROWS} rows; keep a shorter period",
            self.path
        );
        for position in &self.positions {
            self.cells.push_field(cell(*position).trim());
        }
        self.lines.push(line);
        Ok(())
    }

    pub fn column(&self, name: &str) -> anyhow::Result<Column> {
        let position = self.header.titles.iter().position(|title| title == name);
        ensure!(
            position == self.header.titles.iter().rposition(|title| title == name),
            "{}:{}: there are two columns called {name}; remove one",
            self.path,
            self.header.line
        );
        Ok(Column { position, mark: None })
    }

    /// The column's title as the file has it.
    pub fn title(&self, column: Column) -> &str {
        column.position.map_or("", |position| &self.header.written[position])
    }

    pub fn decimal_column(&self, name: &str) -> anyhow::Result<Column> {
        let column = self.column(name)?;
        let shown = self.rows().find_map(|row| number::decimal_mark(row.text(column)));
        Ok(Column { mark: shown.or((self.header.separator == b',').then_some('.')), ..column })
    }

    /// Columns of whole numbers. There `16.384` can only be thousands, which settles what `4.000` is beside it.
    pub fn whole_columns<const N: usize>(&self, names: [&str; N]) -> anyhow::Result<[Column; N]> {
        let mut columns = [Column::default(); N];
        for (column, name) in columns.iter_mut().zip(names) {
            *column = self.column(name)?;
        }
        let mut marked = self
            .rows()
            .flat_map(|row| columns.map(|column| row.text(column)))
            .filter(|text| text.bytes().any(|byte| matches!(byte, b'.' | b',')));
        let mark = marked.find_map(|text| {
            // A program that puts commas between cells writes a point for decimals.
            let quoted = self.header.separator == b',' && text.contains(',');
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
    pub fn refuse_totals(&self, column: Column) -> anyhow::Result<()> {
        match self.rows().last() {
            Some(row) if ["total", "totals", "grand_total", "sum"].contains(&&*plain(row.text(column))) => {
                Err(row.invalid(column, "looks like a row of totals; delete it, or name it otherwise"))
            }
            _ => Ok(()),
        }
    }

    /// A column whose cells must all be there, and differ.
    pub fn names(&self, column: Column) -> anyhow::Result<Vec<String>> {
        let name = self.title(column);
        let mut lines = HashMap::with_capacity(self.lines.len());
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

    /// Says so if names will be written otherwise than the file has them.
    pub fn mention_garbled(&self, column: Column) {
        if let Some(row) = self.rows().find(|row| row.is_garbled(column)) {
            output::notice(&row.invalid(column, "is written so in the results").to_string());
        }
    }
}

impl<'a> Row<'a> {
    pub fn text(&self, column: Column) -> &'a str {
        let first = self.number * self.sheet.positions.len();
        column.position.and_then(|position| self.sheet.cells.get(first + position)).unwrap_or_default()
    }

    pub fn line(&self) -> u64 {
        self.sheet.lines[self.number]
    }

    fn is_garbled(&self, column: Column) -> bool {
        self.text(column).contains(char::REPLACEMENT_CHARACTER)
    }

    /// Text that is compared with other text. Malformed bytes all read alike, so two values could pass for one.
    pub fn exact_text(&self, column: Column) -> anyhow::Result<&'a str> {
        if self.is_garbled(column) {
            return Err(self.invalid(column, "can't be told from others"));
        }
        Ok(self.text(column))
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}:{}: {problem}", self.sheet.path, self.line())
    }

    pub fn invalid(&self, column: Column, problem: impl std::fmt::Display) -> anyhow::Error {
        let title = self.sheet.title(column);
        let text = crate::cli::table::shortened(self.text(column), 60);
        let advice = if self.is_garbled(column) { " (it isn't UTF-8; save the file as UTF-8)" } else { "" };
        self.error(format!("{title} `{text}` {problem}{advice}"))
    }

    pub fn optional(&self, column: Column) -> anyhow::Result<Option<Decimal>> {
        let text = Some(self.text(column)).filter(|text| !text.is_empty());
        text.map(|text| Decimal::read(text, column.mark).map_err(|problem| self.invalid(column, problem)))
            .transpose()
    }

    pub fn decimal(&self, column: Column) -> anyhow::Result<Decimal> {
        self.optional(column)?
            .ok_or_else(|| self.error(format!("{} is empty; it needs a number", self.sheet.title(column))))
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
