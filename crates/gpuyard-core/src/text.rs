//! Small pieces of the sentences that gpuyard writes.

use std::borrow::Cow;
use std::fmt::Display;

/// "1 GPU", "2 GPUs".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first `most` items with commas between them, then how many are left out.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(most).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Every item with only a comma between them, so that they make one word.
pub fn packed<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

/// The choice that `text` names, whatever its case and with `_` for `-`.
pub fn one_of<T: Display + Copy>(text: &str, choices: &[T]) -> Result<T, String> {
    let name = text.trim().to_ascii_lowercase().replace('_', "-");
    let found = choices.iter().find(|choice| choice.to_string() == name);
    found.copied().ok_or_else(|| format!("it must be one of {}", list(choices, usize::MAX)))
}

/// A file's text, from UTF-8 or from UTF-16 with a byte-order mark. It is `None` if the bytes are malformed.
pub fn read_text(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed { None } else { Some(text) }
}

/// Escapes whatever a terminal would act on rather than show.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders_text = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders_text {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// FNV-1a over the parts end to end. Folder names and labels hold the result, so it must never change.
pub const fn digest(mut parts: &[&str]) -> u32 {
    let mut hash = 0x811c_9dc5_u32;
    while let [part, later @ ..] = parts {
        let mut bytes = part.as_bytes();
        while let [byte, rest @ ..] = bytes {
            hash = (hash ^ *byte as u32).wrapping_mul(0x0100_0193);
            bytes = rest;
        }
        parts = later;
    }
    hash
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_are_cut() {
        assert_eq!(list(1..=2, 2), "1, 2");
        assert_eq!(list(1..=5, 2), "1, 2 and 3 more");
    }

    #[test]
    fn text_is_read_by_its_byte_order_mark_and_not_cleaned() {
        for bytes in
            [&b"\xc2\xa0\r"[..], b"\xef\xbb\xbf\xc2\xa0\r", b"\xff\xfe\xa0\0\r\0", b"\xfe\xff\0\xa0\0\r"]
        {
            assert_eq!(read_text(bytes).as_deref(), Some("\u{a0}\r"), "{bytes:?}");
        }
        assert_eq!(read_text(b"caf\xe9"), None);
        assert_eq!(read_text(b"\xff\xfea"), None);
    }

    #[test]
    fn control_characters_become_text() {
        assert_eq!(printable("a\x1b[2J\nü\u{202e}"), "a\\u{1b}[2J\\nü\\u{202e}");
    }
}
