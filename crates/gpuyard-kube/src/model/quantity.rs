//! Kubernetes's quantities: `500m`, `20Gi`, `20G`, `2e9`.

const LONGEST: usize = 64;
const SUFFIXES: [(&str, f64); 15] = [
    ("Ki", (1_u64 << 10) as f64),
    ("Mi", (1_u64 << 20) as f64),
    ("Gi", (1_u64 << 30) as f64),
    ("Ti", (1_u64 << 40) as f64),
    ("Pi", (1_u64 << 50) as f64),
    ("Ei", (1_u64 << 60) as f64),
    ("n", 1e-9),
    ("u", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
];

/// `None` unless it is one, and not negative.
pub fn parse(text: &str) -> Option<f64> {
    let suffixed = SUFFIXES.iter().find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, *scale)));
    let (number, scale) = suffixed.unwrap_or((text, 1.0));
    let is_plain = |byte: u8| {
        byte.is_ascii_digit() || b"+-.".contains(&byte) || (suffixed.is_none() && b"eE".contains(&byte))
    };
    let value = Some(number)
        .filter(|number| text.len() <= LONGEST && number.bytes().all(is_plain))?
        .parse::<f64>()
        .ok()?
        * scale;
    (value.is_finite() && value >= 0.0).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn every_form_is_read_and_nothing_else() {
        let good = [
            ("2", 2.0),
            ("500m", 0.5),
            ("1.5Gi", 1.5 * 1073741824.0),
            ("20G", 2e10),
            ("2e3", 2e3),
            ("1E", 1e18),
            ("+.5k", 500.0),
        ];
        for (text, value) in good {
            assert_eq!(parse(text), Some(value), "{text}");
        }
        for text in ["", "G", "-1", "1GB", "1 Gi", "inf", "NaN", "1e999", "1e3Gi", "0x10", "1gi"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
