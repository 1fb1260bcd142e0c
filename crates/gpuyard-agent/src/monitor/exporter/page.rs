//! Prometheus's text format. `prometheus-client` doesn't escape label values, and these hold users' text.

use std::fmt::Write;

use gpuyard_core::text::printable;

const LONGEST_VALUE: usize = 256;

/// What goes between a series' braces.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(String);

impl Labels {
    pub fn with(self, name: &str, value: impl ToString) -> Self {
        self.with_any(name, Some(value))
    }

    pub fn with_any(mut self, name: &str, value: Option<impl ToString>) -> Self {
        let Some(value) = value else { return self };
        self.0.extend([if self.0.is_empty() { "" } else { "," }, name, "=\""]);
        for character in value.to_string().chars().take(LONGEST_VALUE) {
            match character {
                '\n' => self.0.push_str("\\n"),
                '"' | '\\' => self.0.extend(['\\', character]),
                ' '..='~' => self.0.push(character),
                _ => self.0.push_str(&printable(character.encode_utf8(&mut [0; 4])).replace('\\', "\\\\")),
            }
        }
        self.0.push('"');
        self
    }
}

/// A metric with one series for each `T` that has a value. It is a counter if its name ends in `_total`.
pub type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn into_text(self) -> String {
        self.0
    }

    pub fn table<T>(&mut self, metrics: &[Metric<T>], rows: &[(Labels, &T)]) {
        for (name, help, value) in metrics {
            self.family(name, help, rows.iter().filter_map(|(labels, row)| Some((labels, value(row)?))));
        }
    }

    pub fn family<L: std::borrow::Borrow<Labels>>(
        &mut self,
        name: &str,
        help: &str,
        series: impl Iterator<Item = (L, f64)>,
    ) {
        self.family_of_kind(if name.ends_with("_total") { "counter" } else { "gauge" }, name, help, series);
    }

    pub fn family_of_kind<L: std::borrow::Borrow<Labels>>(
        &mut self,
        kind: &str,
        name: &str,
        help: &str,
        series: impl Iterator<Item = (L, f64)>,
    ) {
        for (position, (labels, value)) in series.filter(|(_, value)| value.is_finite()).enumerate() {
            if position == 0 {
                self.0.extend(["# HELP ", name, " ", help, "\n# TYPE ", name, " ", kind, "\n"]);
            }
            match labels.borrow().0.as_str() {
                "" => self.0.extend([name, " "]),
                labels => self.0.extend([name, "{", labels, "} "]),
            }
            // Whole numbers print several times faster, and most readings were single precision to begin with.
            _ = match value.fract() == 0.0 && value.abs() < 1e18 {
                true => writeln!(self.0, "{}", value as i64),
                false => writeln!(self.0, "{}", (value * 1e4).round() / 1e4),
            };
        }
    }
}

pub fn ratio(percent: Option<impl Into<f64>>) -> Option<f64> {
    percent.map(|percent| percent.into() / 100.0)
}

pub fn from_megabytes(megabytes: Option<impl Into<f64>>) -> Option<f64> {
    megabytes.map(|megabytes| (megabytes.into() * 1_048_576.0).round())
}

pub fn flag(is_set: bool) -> f64 {
    f64::from(u8::from(is_set))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_inside_its_quotes() {
        let labels =
            Labels::default().with("name", "a\"} 1\n\\ \x1b[2Jü").with_any("none", None::<u8>).with("gpu", 0);
        assert_eq!(labels.0, r#"name="a\"} 1\n\\ \\u{1b}[2Jü",gpu="0""#);
    }
}
