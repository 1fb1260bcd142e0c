//! Taking the redraws of progress bars out of a log, and leaving every line that a terminal would still show.

/// How far past its text [`without_redraws`] needs to see. A longer redraw at the end of the text is kept.
pub const LOOKAHEAD: usize = 4096;
const CURSOR_UP: &[u8] = b"\x1b[A";

/// The first `length` bytes of `output` without their redraws. The rest of `output` only shows how those end.
///
/// A redraw is text that ends in a carriage return with no line end behind it. For a nested bar it is text that
/// ends by moving the cursor up, and then down again.
pub fn without_redraws(output: &[u8], length: usize) -> Vec<u8> {
    if memchr::memchr2(b'\r', CURSOR_UP[0], output).is_none() {
        return output[..length].to_vec();
    }
    let mut kept = Vec::new();
    let mut start = 0;
    while start < length {
        let (end, is_redraw) = next_stretch(output, start);
        if !is_redraw {
            kept.extend(&output[start..end.min(length)]);
        }
        start = end;
    }
    kept
}

/// Where the line or redraw that begins at `start` ends, and whether it is a redraw.
fn next_stretch(output: &[u8], start: usize) -> (usize, bool) {
    let Some(text_length) = memchr::memchr2(b'\r', b'\n', &output[start..]) else {
        return (output.len(), false);
    };
    let text_end = start + text_length;
    let after_returns = text_end + output[text_end..].iter().take_while(|byte| **byte == b'\r').count();
    match output.get(after_returns) {
        Some(b'\n') => (after_returns + 1, output[start..text_end].ends_with(CURSOR_UP)),
        Some(_) => (after_returns, true),
        // Nothing has been written over it yet.
        None => (after_returns, false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redraws_go_and_lines_stay_wherever_the_text_is_split() {
        let output = b"start\r\n\r10%\r20%\r100%\nloss 0.5\r\r\n\x1b[1mbold\n\r30%RESULT\nlast\r";
        for split in 0..=output.len() {
            let rest = &output[split..];
            let kept = [without_redraws(output, split), without_redraws(rest, rest.len())].concat();
            assert_eq!(kept, b"start\r\n100%\nloss 0.5\r\r\n\x1b[1mbold\n30%RESULT\nlast\r", "{split}");
        }
    }

    #[test]
    fn a_nested_bar_is_a_redraw() {
        let output = b"outer\n\rinner 1\x1b[A\n\rinner 2\x1b[A\n\rinner 3\x1b[ARESULT\n";
        assert_eq!(without_redraws(output, output.len()), b"outer\ninner 3\x1b[ARESULT\n");
    }
}
