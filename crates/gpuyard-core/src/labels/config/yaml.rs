//! A YAML document, read by Go's rules for keys and types, with each value's place kept for errors.

use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::{ConfigError, LARGEST, Result};
use crate::text::{list, read_text};

pub fn parse(bytes: &[u8]) -> Result<Value> {
    if bytes.len() > LARGEST {
        return Err(ConfigError("it is larger than 1 MiB, which is the limit".to_owned()));
    }
    let text = read_text(bytes).ok_or(ConfigError("it isn't text; save it as UTF-8".to_owned()))?;
    // A paste from a web page indents with no-break spaces, which YAML would take for part of a key.
    let text = text.replace('\u{a0}', " ");
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_depth: 32, max_aliases: 1_000, max_nodes: 100_000, max_total_scalar_bytes: 4 * LARGEST, enforce_alias_anchor_ratio: false },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        legacy_octal_numbers: true,
        with_snippet: false,
    };
    let documents = serde_saphyr::from_multiple_with_options::<Value>(&text, options);
    let documents = documents.map_err(|error| explained(&error))?;
    Ok(documents.into_iter().next().unwrap_or_default())
}

fn explained(error: &serde_saphyr::Error) -> ConfigError {
    let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    ConfigError(match ["budget", "limit", "too large"].iter().any(|word| error.to_string().contains(word)) {
        true => format!(
            "it goes beyond 32 levels, 1,000 aliases, or 100,000 values with aliases expanded{}",
            error.location().map_or(String::new(), |place| format!(", at line {}", place.line()))
        ),
        false => format!("it isn't valid YAML: {cause}"),
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Case {
    Any,
    Exact,
}

#[derive(Clone)]
pub struct Item<'a> {
    pub value: &'a Value,
    /// Such as `sharing.mps.resources[0].name`.
    pub place: String,
}

impl<'a> Item<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, place: String::new() }
    }

    pub fn is_null(&self) -> bool {
        self.value.is_null()
    }

    pub fn refused(&self, advice: &str) -> ConfigError {
        let found = match self.value {
            Value::Null => "empty".to_owned(),
            Value::Array(_) => "a list".to_owned(),
            Value::Object(_) => "a set of keys".to_owned(),
            scalar => shortened(&scalar.to_string()),
        };
        let place = if self.place.is_empty() { "the whole file" } else { &self.place };
        ConfigError(format!("{place} is {found}, and {advice}"))
    }

    pub fn wrong(&self, wanted: &str) -> ConfigError {
        self.refused(&format!("it must be {wanted}"))
    }

    pub fn text(&self) -> Result<String> {
        self.value.as_str().map(str::to_owned).ok_or_else(|| self.wrong("text; put it in quotes"))
    }

    pub fn integer(&self) -> Result<i64> {
        let whole = || self.value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 9e18);
        self.value
            .as_i64()
            .or_else(|| Some(whole()? as i64))
            .ok_or_else(|| self.wrong("a whole number, without quotes"))
    }

    pub fn list(&self) -> Result<Vec<Self>> {
        let item = |(position, value)| Self { value, place: format!("{}[{position}]", self.place) };
        Ok(self.value.as_array().ok_or_else(|| self.wrong("a list"))?.iter().enumerate().map(item).collect())
    }

    pub fn table(&self, case: Case) -> Result<Table<'a>> {
        let unread = match self.value {
            Value::Null => Vec::new(),
            Value::Object(entries) => entries.iter().collect(),
            _ => return Err(self.wrong("a set of keys")),
        };
        Ok(Table { place: self.place.clone(), case, unread })
    }
}

fn shortened(text: &str) -> String {
    text.char_indices().nth(80).map_or(text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

pub struct Table<'a> {
    place: String,
    case: Case,
    unread: Vec<(&'a String, &'a Value)>,
}

impl<'a> Table<'a> {
    fn place_of(&self, key: &str) -> String {
        if self.place.is_empty() { key.to_owned() } else { format!("{}.{key}", self.place) }
    }

    /// Under every spelling of the key, empty or not.
    pub fn all(&mut self, key: &str) -> Vec<Item<'a>> {
        let case = self.case;
        let is_wanted = |name: &str| name == key || (case == Case::Any && name.eq_ignore_ascii_case(key));
        let found: Vec<_> = self.unread.extract_if(.., |(name, _)| is_wanted(name)).collect();
        found.into_iter().map(|(name, value)| Item { value, place: self.place_of(name) }).collect()
    }

    pub fn get(&mut self, key: &str) -> Option<Item<'a>> {
        self.all(key).pop().filter(|item| !item.is_null())
    }

    pub fn required(&mut self, key: &str) -> Result<Item<'a>> {
        self.all(key).pop().ok_or_else(|| ConfigError(format!("{} is missing; add it", self.place_of(key))))
    }

    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        self.get(key).map(|item| item.text()).transpose()
    }

    pub fn boolean(&mut self, key: &str) -> Result<Option<bool>> {
        let read =
            |item: Item| item.value.as_bool().ok_or_else(|| item.wrong("true or false, without quotes"));
        self.get(key).map(read).transpose()
    }

    pub fn list(&mut self, key: &str) -> Result<Vec<Item<'a>>> {
        self.get(key).map_or(Ok(Vec::new()), |item| item.list())
    }

    /// Empty if it is absent. Its spellings add up.
    pub fn table(&mut self, key: &str) -> Result<Self> {
        let mut table = Self { place: self.place_of(key), case: Case::Any, unread: Vec::new() };
        for item in self.all(key) {
            table.unread.extend(item.table(Case::Any)?.unread);
        }
        Ok(table)
    }

    /// Unknown keys are allowed, and are most often mistakes.
    pub fn finish(self, warnings: &mut Vec<String>) {
        const MOST_WARNINGS: usize = 16;
        if !self.unread.is_empty() && warnings.len() < MOST_WARNINGS {
            let keys = list(self.unread.iter().map(|(key, _)| self.place_of(&shortened(key))), 8);
            let hint = if self.case == Case::Exact { "; letter case matters there" } else { "" };
            warnings.push(format!("unknown keys are ignored: {keys}{hint}"));
        }
    }
}
