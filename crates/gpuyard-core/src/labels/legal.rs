//! What Kubernetes accepts as a name, a label's key and a label's value.

use crate::text::digest;

const LONGEST: usize = 63;

fn is_allowed(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '_' | '.')
}

fn trimmed(text: &str) -> &str {
    text.trim_matches(|character: char| !character.is_ascii_alphanumeric())
}

pub fn is_value(text: &str) -> bool {
    text.len() <= LONGEST && text.chars().all(is_allowed) && trimmed(text) == text
}

pub fn is_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_subdomain) && !name.is_empty() && is_value(name)
}

/// The form of most objects' names.
pub fn is_subdomain(text: &str) -> bool {
    let is_part = |part: &str| {
        !part.is_empty()
            && trimmed(part) == part
            && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    text.len() <= 253 && text.split('.').all(is_part)
}

/// Drops what no label may hold, and puts `-` between words.
pub(super) fn sanitised(text: &str) -> String {
    let kept: String = text.chars().filter(|character| is_allowed(*character) || *character == ' ').collect();
    kept.split_whitespace().collect::<Vec<_>>().join("-")
}

/// The three parts as one legal value. A stem that must be cut gets a hash, so that two names stay two.
pub(super) fn fit(beginning: &str, stem: &str, ending: &str) -> String {
    let whole = format!("{beginning}{stem}{ending}");
    if is_value(&whole) {
        return whole;
    }
    let (stem, ending) = (sanitised(stem), sanitised(ending));
    let whole = format!("{beginning}{stem}{ending}");
    if is_value(trimmed(&whole)) {
        return trimmed(&whole).to_owned();
    }
    let tail = format!("-{:06x}{ending}", digest(&[&stem]) >> 8);
    let head: String =
        beginning.chars().chain(stem.chars()).take(LONGEST.saturating_sub(tail.len())).collect();
    let cut: String = trimmed(&head).chars().chain(tail.chars()).take(LONGEST).collect();
    trimmed(&cut).to_owned()
}
