//! Every combination of `--each`'s values, filled into a command.

use super::axis::Axis;
use super::template::{Part, Template};
use super::{MOST_JOBS, SweepError, shell};

/// The last axis changes fastest.
pub struct Grid<'a> {
    axes: &'a [Axis],
    pub points: usize,
}

impl<'a> Grid<'a> {
    pub fn new(axes: &'a [Axis]) -> Result<Self, SweepError> {
        let mut points = 1_usize;
        for (at, axis) in axes.iter().enumerate() {
            if axes[..at].iter().any(|earlier| earlier.name == axis.name) {
                return Err(SweepError::Repeated(axis.name.clone()));
            }
            points = points.saturating_mul(axis.values.len());
        }
        if points > MOST_JOBS { Err(SweepError::TooLarge) } else { Ok(Self { axes, points }) }
    }

    pub fn template<'b>(&self, word: &'b [u8]) -> Result<Template<'b>, SweepError> {
        Template::new(word, self.axes)
    }

    /// The templates of a command, which must use every axis.
    pub fn command<'b>(&self, words: &[&'b [u8]]) -> Result<Vec<Template<'b>>, SweepError> {
        let templates = words.iter().map(|word| self.template(word)).collect::<Result<Vec<_>, _>>()?;
        if let Some(at) = shell::text_position(words) {
            templates[at].check_for_shell(self.axes)?;
            let text = String::from_utf8_lossy(words[at]);
            let command = String::from_utf8_lossy(&words[..=at].join(&b' ')).into_owned();
            for Axis { name, .. } in self.axes {
                if reads_variable(&text, name) && !sets_variable(&command, name) {
                    return Err(SweepError::Variable(name.clone()));
                }
            }
        }
        for (at, axis) in self.axes.iter().enumerate() {
            if !templates.iter().any(|template| template.uses(at)) {
                return Err(SweepError::Unused(axis.name.clone()));
            }
        }
        Ok(templates)
    }

    pub fn fill(&self, template: &Template, point: usize) -> Vec<u8> {
        let mut word = Vec::new();
        for part in &template.0 {
            match part {
                Part::Text(text) => word.extend_from_slice(text),
                Part::Value(axis) => word.extend_from_slice(self.value(*axis, point).as_bytes()),
            }
        }
        word
    }

    fn value(&self, axis: usize, point: usize) -> &str {
        let stride: usize = self.axes[axis + 1..].iter().map(|later| later.values.len()).product();
        let values = &self.axes[axis].values;
        &values[point / stride % values.len()]
    }
}

fn reads_variable(text: &str, name: &str) -> bool {
    let continues_name = |next: char| next.is_ascii_alphanumeric() || next == '_';
    text.split(&format!("${name}")).skip(1).any(|after| !after.starts_with(continues_name))
}

/// As in `lr={lr}; …`, `env lr={lr} …` or `for lr in …`.
fn sets_variable(command: &str, name: &str) -> bool {
    let mut previous = "";
    for word in command.split(|character: char| character.is_whitespace() || ";&|(".contains(character)) {
        match word.strip_prefix(name) {
            Some(rest) if rest.starts_with('=') => return true,
            Some("") if ["for", "read", "-r"].contains(&previous) => return true,
            _ => previous = word,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each job's last word.
    fn expand(each: &[&str], words: &[&str]) -> Result<Vec<String>, SweepError> {
        let axes: Vec<Axis> = each.iter().map(|text| text.parse().unwrap()).collect();
        let grid = Grid::new(&axes)?;
        let templates = grid.command(&words.iter().map(|word| word.as_bytes()).collect::<Vec<_>>())?;
        let last = templates.last().unwrap();
        Ok((0..grid.points).map(|point| String::from_utf8(grid.fill(last, point)).unwrap()).collect())
    }

    #[test]
    fn every_combination_is_filled_in_once_and_values_stay_text() {
        assert_eq!(
            expand(&["a=1, 2", "b={a},$(x)"], &["{a}/{b}"]).unwrap(),
            ["1/{a}", "1/$(x)", "2/{a}", "2/$(x)"]
        );
    }

    #[test]
    fn other_braces_are_left_alone_and_doubled_ones_are_halved() {
        for (word, expected) in [
            (r#"{"k":{a}} {a:{a}} {a: 2} {a:b,c:d}"#, r#"{"k":1} {a:1} {a: 2} {a:b,c:d}"#),
            (
                "${HOME} ${ab} ${a.b} ${b:-{a}} {} {1..3} {a,b} {a++} {",
                "${HOME} ${ab} ${a.b} ${b:-1} {} {1..3} {a,b} {a++} {",
            ),
            ("{{a}} {{b}} ${{a}} ${{a:-2}} {{a:.3f}} {{ b }}", "{a} {b} ${a} ${a:-2} {a:.3f} {{ b }}"),
        ] {
            assert_eq!(expand(&["a=1"], &["{a}", word]).unwrap(), [expected]);
        }
    }

    #[test]
    fn a_slip_is_refused() {
        assert_eq!(
            expand(&["lr=1"], &["{lr}{rl}"]).unwrap_err().to_string(),
            "--each has no {rl}, only {lr}; for the braces themselves, write {{rl}}"
        );
        assert_eq!(expand(&["lr=1", "seed=1"], &["{lr}"]), Err(SweepError::Unused("seed".into())));
        assert_eq!(expand(&["a=1", "a=2"], &["{a}"]), Err(SweepError::Repeated("a".into())));
        let many: Vec<_> = (0..70).map(|number| format!("a{number}=1,2")).collect();
        let many: Vec<_> = many.iter().map(String::as_str).collect();
        assert_eq!(expand(&many, &[""]), Err(SweepError::TooLarge));
    }

    #[test]
    fn another_tools_placeholder_is_refused() {
        assert_eq!(
            expand(&["lr=0.1"], &["${lr}"]).unwrap_err().to_string(),
            "--each doesn't fill ${lr}; write {lr} for its value, or ${{lr}} to pass that text on as it is"
        );
        for word in ["${lr:-1}", "${lr%.txt}", "${#lr}", "{lr:.3f}", "{lr:03d}", "{ lr }", "{lr!r}", "{lr*2}"]
        {
            let result = expand(&["lr=0.1"], &["{lr}", word]);
            assert!(matches!(result, Err(SweepError::NearMiss { .. })), "{word}: {result:?}");
        }
    }

    #[test]
    fn a_shell_gets_only_values_that_it_leaves_whole() {
        for (each, text, expected) in [
            ("a=1e-3", "t {a} > $HOME/{a}", "t 1e-3 > $HOME/1e-3"),
            ("a=it's [1,2]", "t \"{a}\"", "t \"it's [1,2]\""),
            ("a=\"$b\"", "# it's\nt '{a}'", "# it's\nt '\"$b\"'"),
            ("a=b | c", "{a}", "b | c"),
            ("a=1", "a={a}; t $a $ab", "a=1; t $a $ab"),
        ] {
            assert_eq!(expand(&[each], &["sh", "-c", text]).unwrap(), [expected]);
        }
        assert_eq!(expand(&["a=b c"], &["sh", "-c", "t \"$1\"", "sh", "{a}"]).unwrap(), ["b c"]);
        for (value, text) in [
            ("b c", "t {a}"),
            ("(1,2)", "t {a}"),
            ("$b", "t \"{a}\""),
            ("it's", "t '{a}'"),
            ("*", "\"$(t {a})\""),
        ] {
            let refusal = SweepError::ReadByShell { name: "a".into(), value: value.into() };
            assert_eq!(expand(&[&format!("a={value}")], &["bash", "-lc", text]), Err(refusal));
        }
        assert_eq!(expand(&["a=1"], &["sh", "-c", "t --a=$a > {a}"]), Err(SweepError::Variable("a".into())));
    }
}
