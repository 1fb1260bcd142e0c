//! Reading one `--each NAME=VALUE,…`.

use std::str::FromStr;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Axis {
    pub(super) name: String,
    pub(super) values: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AxisError {
    #[error("it is a name and its values, such as lr=1e-3,3e-4")]
    Form,
    #[error("one of its values is empty; write them with single commas between, and no spaces")]
    Empty,
    #[error("its {0} has no partner, so it is unclear which commas separate values; pair it, or use --from")]
    Unpaired(char),
    #[error("it is unclear whether the comma after {0} separates values; use --from for such values")]
    UnclearComma(char),
    #[error("{0:?} begins or ends with a space; remove that, or put it in the command")]
    Padded(String),
    #[error("write a range without braces, as in seed=1..5")]
    Range,
    #[error("a range counts upwards, and has at most {MOST_IN_RANGE} values")]
    BadRange,
}

impl Axis {
    pub fn of(name: &str, values: Vec<String>) -> Self {
        Self { name: name.to_owned(), values }
    }

    /// One that has the same value for every job.
    pub fn constant(name: &str, value: &str) -> Self {
        Self { name: name.to_owned(), values: vec![value.to_owned()] }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

pub fn is_name(text: &[u8]) -> bool {
    let is_inner = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
    text.first().is_some_and(|first| first.is_ascii_alphabetic() || *first == b'_')
        && text.iter().all(is_inner)
}

impl FromStr for Axis {
    type Err = AxisError;

    fn from_str(text: &str) -> Result<Self, AxisError> {
        let (name, list) = text.split_once('=').ok_or(AxisError::Form)?;
        if !is_name(name.trim().as_bytes()) {
            return Err(AxisError::Form);
        }
        if is_range(list) {
            return Err(AxisError::Range);
        }
        let mut values = Vec::new();
        for piece in split(list)? {
            // The space in `a, b` or `name = a` is punctuation. Elsewhere it may be meant, unless by a number.
            let is_punctuated = !values.is_empty() || name.ends_with(' ');
            let piece = if is_punctuated { piece.trim_start() } else { piece };
            let value = piece.trim();
            if value.is_empty() {
                return Err(AxisError::Empty);
            }
            if value != piece && value.parse::<f64>().is_err() {
                return Err(AxisError::Padded(piece.to_owned()));
            }
            match expand_range(value, MOST_IN_RANGE.saturating_sub(values.len() as u64))? {
                Some(numbers) => values.extend(numbers),
                None => values.push(value.to_owned()),
            }
        }
        Ok(Self { name: name.trim().to_owned(), values })
    }
}

/// No sweep has more jobs.
const MOST_IN_RANGE: u64 = 100_000;

/// `None` unless it is two whole numbers around `..`. Both ends count, and `08..10` keeps its width.
fn expand_range(value: &str, most: u64) -> Result<Option<Vec<String>>, AxisError> {
    let bounds = |(first, last): (&str, &str)| first.parse::<i64>().ok().zip(last.parse::<i64>().ok());
    let Some((first, last)) = value.split_once("..").and_then(bounds) else { return Ok(None) };
    if last < first || last.abs_diff(first) >= most {
        return Err(AxisError::BadRange);
    }
    let width = if value.starts_with('0') { value.find('.').unwrap_or(0) } else { 0 };
    Ok(Some((first..=last).map(|number| format!("{number:0width$}")).collect()))
}

/// Bash's `{1..5}`, which quotes kept it from expanding.
fn is_range(list: &str) -> bool {
    let Some(inside) = list.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) else {
        return false;
    };
    inside.contains("..") && inside.split("..").all(|bound| bound.parse::<i64>().is_ok())
}

/// Splits at the commas that are outside brackets and quotes.
fn split(list: &str) -> Result<Vec<&str>, AxisError> {
    let bytes = list.as_bytes();
    let mut pieces = Vec::new();
    let mut brackets: Vec<(usize, u8)> = Vec::new();
    let mut start = 0;
    let mut at = 0;
    while let Some(&byte) = bytes.get(at) {
        match byte {
            b'\\' if brackets.is_empty() && bytes.get(at + 1) == Some(&b',') => {
                return Err(AxisError::UnclearComma('\\'));
            }
            b'\\' => at += 1,
            b'\'' | b'"' => at = skip_quoted(bytes, at)?,
            b'(' => brackets.push((at, b')')),
            b'[' => brackets.push((at, b']')),
            b'{' => brackets.push((at, b'}')),
            b')' | b']' | b'}' if brackets.last().is_some_and(|open| open.1 == byte) => {
                brackets.pop();
            }
            // Its lost partner may have been before any earlier comma.
            b')' | b']' | b'}' if bytes[..at].contains(&b',') => {
                return Err(AxisError::Unpaired(byte.into()));
            }
            b',' if brackets.is_empty() => {
                pieces.push(&list[start..at]);
                start = at + 1;
            }
            _ => {}
        }
        at += 1;
    }
    if let Some(&(open, _)) = brackets.first()
        && bytes[open..].contains(&b',')
    {
        return Err(AxisError::Unpaired(bytes[open].into()));
    }
    pieces.push(&list[start..]);
    Ok(pieces)
}

/// Where the quotation that begins at `start` ends, or `start` itself for an apostrophe.
fn skip_quoted(bytes: &[u8], start: usize) -> Result<usize, AxisError> {
    let quote = bytes[start];
    let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || !byte.is_ascii();
    let is_in_word = bytes[..start].last().is_some_and(is_letter);
    let mut has_comma = false;
    let mut at = start + 1;
    while let Some(&byte) = bytes.get(at) {
        if byte == quote {
            let can_close = !bytes.get(at + 1).is_some_and(is_letter);
            match (is_in_word, can_close) {
                // `5",6"` is two values and `f"a,b"` is one, but `a's,'b'` is plain.
                (true, true) if has_comma && bytes[at - 1] != b',' => {
                    return Err(AxisError::UnclearComma(quote.into()));
                }
                (true, true) if !has_comma => return Ok(at),
                (true, _) => return Ok(start),
                (false, true) => return Ok(at),
                (false, false) => {}
            }
        }
        has_comma |= byte == b',';
        at += if byte == b'\\' { 2 } else { 1 };
    }
    if has_comma && !is_in_word { Err(AxisError::Unpaired(quote.into())) } else { Ok(start) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_of_whole_numbers_has_both_its_ends() {
        let values = |text: &str| text.parse::<Axis>().unwrap().values.join(" ");
        assert_eq!(values("a=1..3,7,-1..0"), "1 2 3 7 -1 0");
        assert_eq!(values("a=08..10,0..1"), "08 09 10 0 1");
        assert_eq!(values("a=../x,1.5..2,1...3"), "../x 1.5..2 1...3");
    }

    #[test]
    fn values_are_split_only_at_the_commas_between_them() {
        for (text, expected) in [
            ("a=[64,64],[128, 128]", &["[64,64]", "[128, 128]"][..]),
            ("a=(0.9,0.99),f(g(1,2),[3])", &["(0.9,0.99)", "f(g(1,2),[3])"]),
            (r#"a={"b":"},","c":[1,2]},{}"#, &[r#"{"b":"},","c":[1,2]}"#, "{}"]),
            (r#"a='b,c',"d\",e",f='g,h'"#, &["'b,c'", r#""d\",e""#, "f='g,h'"]),
            ("a=it's,that's,'it's, yes'", &["it's", "that's", "'it's, yes'"]),
            ("a=:),b,:(", &[":)", "b", ":("]),
            ("a=b,'tis", &["b", "'tis"]),
            (r"a=\(,\é,b=c", &[r"\(", r"\é", "b=c"]),
            ("a = b c, d", &["b c", "d"]),
            ("a= 1 , 1e-3\r", &["1", "1e-3"]),
            ("a={0..9}.tar", &["{0..9}.tar"]),
        ] {
            assert_eq!(text.parse::<Axis>().unwrap().values, expected, "{text}");
        }
    }

    #[test]
    fn a_list_that_could_be_misread_is_refused() {
        for (text, expected) in [
            ("lr", AxisError::Form),
            ("=1", AxisError::Form),
            ("1a=2", AxisError::Form),
            ("a=", AxisError::Empty),
            ("a=1,,2", AxisError::Empty),
            ("a=[1,2],[3,4", AxisError::Unpaired('[')),
            ("a=1,2]", AxisError::Unpaired(']')),
            ("a=[0,1),[1,2)", AxisError::Unpaired(')')),
            ("a=\"b,c", AxisError::Unpaired('"')),
            ("a=f'b,c'", AxisError::UnclearComma('\'')),
            (r"a=b\,c", AxisError::UnclearComma('\\')),
            ("a=Q: ,A: ", AxisError::Padded("Q: ".into())),
            ("a= the", AxisError::Padded(" the".into())),
            ("a={1..5}", AxisError::Range),
            ("a=5..1", AxisError::BadRange),
            ("a=0..100000", AxisError::BadRange),
        ] {
            assert_eq!(text.parse::<Axis>(), Err(expected), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn an_accepted_list_loses_nothing(list in r#"[aé,'"()\[\]{}\\]{0,16}"#) {
            if let Ok(axis) = format!("a={list}").parse::<Axis>() {
                proptest::prop_assert_eq!(axis.values.join(","), list);
            }
        }
    }
}
