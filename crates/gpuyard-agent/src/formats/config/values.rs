//! Reading one setting's value, with advice when it is wrong.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use gpuyard_core::selector::{MOST_SELECTORS, Selector};
use gpuyard_core::units::{Bytes, Millis};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

pub fn quantity<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<T, D::Error> {
    // A bare number gets the unit's own advice, rather than "expected a string".
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        _ => String::new(),
    };
    text.parse().map_err(D::Error::custom)
}

pub fn some<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<Option<T>, D::Error> {
    quantity(from).map(Some)
}

pub fn selectors<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Selector>, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::Array(items) if items.len() <= MOST_SELECTORS => items
            .into_iter()
            .map(|item| quantity(item).map_err(|error: toml::de::Error| D::Error::custom(error.message())))
            .collect(),
        _ => Err(D::Error::custom(format!(
            "it must be a list of at most {MOST_SELECTORS} GPUs, such as [0, 3]"
        ))),
    }
}

pub fn within<T: PartialOrd + Display, E: serde::de::Error>(
    value: T,
    range: RangeInclusive<T>,
) -> Result<T, E> {
    if range.contains(&value) {
        Ok(value)
    } else {
        Err(E::custom(format!("it must be from {} to {}", range.start(), range.end())))
    }
}

pub fn number<'de, D: Deserializer<'de>, const LEAST: i64, const MOST: i64>(
    from: D,
) -> Result<usize, D::Error> {
    let value = toml::Value::deserialize(from)?
        .as_integer()
        .ok_or_else(|| D::Error::custom("it must be a whole number, without quotes"))?;
    within(value, LEAST..=MOST).map(|value| value as usize)
}

pub fn deadline<'de, D: Deserializer<'de>>(from: D) -> Result<Millis, D::Error> {
    within(quantity(from)?, Millis(100)..=Millis::seconds(600))
}

pub fn span<'de, D: Deserializer<'de>>(from: D) -> Result<Millis, D::Error> {
    within(quantity(from)?, Millis::seconds(1)..=Millis::seconds(3600))
}

pub fn log_limit<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Bytes>, D::Error> {
    log_size(from).map(Some)
}

pub fn log_size<'de, D: Deserializer<'de>>(from: D) -> Result<Bytes, D::Error> {
    within(quantity(from)?, Bytes(4 << 10)..=Bytes::gib(1 << 20))
}

pub fn absolute<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    Some(PathBuf::deserialize(from)?)
        .filter(|path| path.is_absolute())
        .ok_or_else(|| D::Error::custom("it must start with /"))
}
