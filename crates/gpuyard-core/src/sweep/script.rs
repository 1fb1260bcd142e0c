//! Telling a line that is a whole job from one that only makes sense in a script.
//!
//! This is no parser of bash. A line that shows none of these signs is left for the shell to judge.

use super::quoting::{Open, Quoting};
use crate::text::printable;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ScriptSign {
    #[error("only changes its shell's state (`{0}`)")]
    OnlyState(String),
    #[error("leaves `{0}` unfinished")]
    Unfinished(String),
    #[error("continues an earlier line (`{0}`)")]
    Continuation(String),
}

const STATE_COMMANDS: &[&str] = &[
    ".",
    "alias",
    "cd",
    "deactivate",
    "declare",
    "disown",
    "export",
    "local",
    "popd",
    "pushd",
    "readonly",
    "set",
    "shift",
    "shopt",
    "source",
    "trap",
    "typeset",
    "ulimit",
    "umask",
    "unalias",
    "unset",
    "wait",
    "workon",
];
const ENVIRONMENT_TOOLS: &[&str] = &["conda", "mamba", "micromamba", "ml", "module", "pyenv", "spack"];
const ENVIRONMENT_VERBS: &[&str] = &[
    "activate",
    "add",
    "deactivate",
    "load",
    "purge",
    "reset",
    "restore",
    "swap",
    "switch",
    "unload",
    "use",
];
/// Each comes before those that it begins with.
const OPERATORS: &[&str] =
    &["<<<", "<<", "&>", ">&", "<&", ">|", "&&", "||", "|&", ";;", "<", ">", "&", "|", ";", "(", ")"];

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Word(&'a str),
    Operator(&'a str),
}

pub fn check(line: &str) -> Result<(), ScriptSign> {
    let tokens = tokens(line)?;
    if tokens.contains(&Token::Operator("<<")) {
        return Err(ScriptSign::Unfinished("<<".to_owned()));
    }
    if let Some(Token::Operator(last @ ("&&" | "||" | "|" | "|&"))) = tokens.last() {
        return Err(ScriptSign::Unfinished((*last).to_owned()));
    }
    match tokens.first() {
        Some(Token::Operator(first @ ("&&" | "||" | "|" | "|&"))) => return Err(continuation(first)),
        Some(Token::Word(first)) if first.starts_with('-') => return Err(continuation(first)),
        _ => {}
    }
    // The patterns of a `case` have unpaired parentheses, so a whole one is taken on trust.
    if line.contains("case") && line.contains("esac") {
        return Ok(());
    }
    Reader::default().read(&tokens)
}

fn continuation(word: &str) -> ScriptSign {
    ScriptSign::Continuation(shown(word))
}

fn shown(word: &str) -> String {
    printable(&word.chars().take(40).collect::<String>())
}

fn tokens(line: &str) -> Result<Vec<Token<'_>>, ScriptSign> {
    let mut quoting = Quoting::default();
    let mut tokens = Vec::new();
    let mut word_start = 0;
    let mut end = line.len();
    for (at, character) in line.char_indices() {
        let is_outside = quoting.read(character);
        if quoting.outermost() == Some(Open::Comment) {
            end = at;
            break;
        }
        if at < word_start || !is_outside || !" \t<>&|;()".contains(character) {
            continue;
        }
        let word = &line[word_start..at];
        let is_descriptor = "<>".contains(character) && word.bytes().all(|byte| byte.is_ascii_digit());
        if !word.is_empty() && !is_descriptor {
            tokens.push(Token::Word(word));
        }
        word_start = at + 1;
        if let Some(operator) = OPERATORS.iter().find(|operator| line[at..].starts_with(**operator)) {
            tokens.push(Token::Operator(operator));
            word_start = at + operator.len();
        }
    }
    if word_start < end {
        tokens.push(Token::Word(&line[word_start..end]));
    }
    let opening = match quoting.outermost() {
        None | Some(Open::Comment) => return Ok(tokens),
        Some(Open::Single | Open::DollarSingle) => "'",
        Some(Open::Double) => "\"",
        Some(Open::Backtick) => "`",
        Some(Open::Parenthesis) => "(",
        Some(Open::Variable) => "${",
    };
    Err(ScriptSign::Unfinished(opening.to_owned()))
}

/// What a line's commands have done so far.
#[derive(Default)]
struct Reader<'a> {
    /// The word that began each open block, and the one that will end it.
    blocks: Vec<(&'a str, &'a str)>,
    /// How many blocks are around the function that is being defined, whose body doesn't run yet.
    function_depth: Option<usize>,
    first_change: Option<&'a str>,
    has_work: bool,
    /// `mkdir x && cd x` is a script's line, but `cd x && mkdir y` is a job.
    ends_in_chore: bool,
    follows_or: bool,
}

impl<'a> Reader<'a> {
    fn read(mut self, mut tokens: &[Token<'a>]) -> Result<(), ScriptSign> {
        use Token::{Operator, Word};
        let mut words = Vec::new();
        while let [token, rest @ ..] = tokens {
            tokens = rest;
            match (*token, rest) {
                (Word("function"), [Word(name), Operator("("), Operator(")"), body @ ..])
                | (Word("function"), [Word(name), body @ ..])
                    if words.is_empty() =>
                {
                    self.define(name);
                    tokens = body;
                }
                (Word(name), [Operator("("), Operator(")"), body @ ..]) if words.is_empty() => {
                    self.define(name);
                    tokens = body;
                }
                (Word(word), _) => {
                    if !words.is_empty() || !self.keyword(word)? {
                        words.push(word);
                    }
                }
                // A redirection's file is none of the command's words.
                (Operator(operator), _) if operator.contains(['<', '>']) => {
                    if let [Word(_), after @ ..] = rest {
                        tokens = after;
                    }
                }
                (Operator(operator), _) => {
                    self.command(&words);
                    words.clear();
                    self.operator(operator)?;
                }
            }
        }
        self.command(&words);
        if let Some((opening, _)) = self.blocks.first() {
            return Err(ScriptSign::Unfinished((*opening).to_owned()));
        }
        match self.first_change {
            Some(change) if !self.has_work && !self.ends_in_chore => {
                Err(ScriptSign::OnlyState(shown(change)))
            }
            _ => Ok(()),
        }
    }

    fn define(&mut self, name: &'a str) {
        self.change(name);
        self.function_depth.get_or_insert(self.blocks.len());
    }

    fn change(&mut self, word: &'a str) {
        self.first_change.get_or_insert(word);
        self.ends_in_chore = false;
    }

    fn operator(&mut self, operator: &'a str) -> Result<(), ScriptSign> {
        match operator {
            "(" => self.blocks.push(("(", ")")),
            ")" => self.close(")")?,
            "||" => self.follows_or = true,
            ";;" => return Err(continuation(operator)),
            _ => {}
        }
        Ok(())
    }

    /// Reads a command's first word, and returns whether the command itself is yet to come.
    fn keyword(&mut self, word: &'a str) -> Result<bool, ScriptSign> {
        let awaited = self.blocks.last().map(|block| block.1);
        match word {
            "{" => self.blocks.push((word, "}")),
            "if" => self.blocks.push((word, "fi")),
            "case" => return Err(ScriptSign::Unfinished(word.to_owned())),
            "while" | "until" => self.blocks.push((word, "done")),
            "for" | "select" => {
                self.blocks.push((word, "done"));
                return Ok(false);
            }
            "}" | "fi" | "done" | "esac" => self.close(word)?,
            "then" | "elif" | "else" if awaited != Some("fi") => return Err(continuation(word)),
            "do" if awaited != Some("done") => return Err(continuation(word)),
            "then" | "elif" | "else" | "do" | "!" | "time" => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn close(&mut self, word: &str) -> Result<(), ScriptSign> {
        if self.blocks.pop().is_none_or(|(_, awaited)| awaited != word) {
            return Err(continuation(word));
        }
        if self.function_depth == Some(self.blocks.len()) {
            self.function_depth = None;
        }
        Ok(())
    }

    fn command(&mut self, words: &[&'a str]) {
        if words.is_empty() || self.function_depth.is_some() {
            return;
        }
        let assignments = words.iter().take_while(|word| is_assignment(word)).count();
        match words[assignments..] {
            [] | ["exec"] => self.change(words[0]),
            [program, ..] if STATE_COMMANDS.contains(&program) => self.change(program),
            [tool, verb, ..] if ENVIRONMENT_TOOLS.contains(&tool) && ENVIRONMENT_VERBS.contains(&verb) => {
                self.change(tool);
            }
            // As in `eval "$(conda shell.bash hook)"`.
            ["eval", text] if ENVIRONMENT_TOOLS.iter().any(|tool| text.contains(&format!("$({tool} "))) => {
                self.change("eval");
            }
            ["for" | "select", ..] => {}
            // As in `cd x || echo failed`.
            ["echo" | "printf" | "exit" | "return" | "true" | ":", ..] if self.follows_or => {}
            ["mkdir" | "test" | "[" | "[[", ..] => self.ends_in_chore = true,
            _ => self.has_work = true,
        }
    }
}

fn is_assignment(word: &str) -> bool {
    let Some((target, _)) = word.split_once('=') else {
        return false;
    };
    let name = target.split(['[', '+']).next().unwrap_or_default();
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_job_passes() {
        for line in [
            "cd x && python a.py",
            "A=1 python a.py",
            "source env.sh; train",
            "cd x || exit 1; train",
            "cd x && mkdir y",
            "cd x && true",
            "A=1; echo $A",
            "train; cd ..",
            "nohup train > log 2>&1 &",
            "a & b & wait",
            "train &> log # it's done",
            "exec train",
            "exit 3",
            "true",
            "conda run -n x train",
            "module list",
            "for i in 1 do done; do train $i; done",
            "for ((i = 1; i < 1 << 3; i++)) do train; done",
            "while read a; do train $a; done < list",
            "if [[ $a =~ ^(b|c)$ ]]; then { a; } else (b); fi",
            "case $a in b) c;; *) d;; esac",
            "echo $(case $a in b) c;; esac)",
            "f() { train $1; }; f 1",
            "function f { train; }; f",
            "time { train; }",
            "diff <(a) <(b) | tee >(c) <<< d",
            r#"echo "it's" 'a "b' $'c\'d' "$(e "f)")" `g "h"` ${#i} ${j:-(} $((1 << 2)) k#l \" \\"#,
            "a=(1 2); train ${a[0]} {b,c} done '<<' \\&\\&",
            r"find . -exec train {} \;",
            "./a=b",
            "é ü",
        ] {
            assert_eq!(check(line), Ok(()), "{line}");
        }
    }

    #[test]
    fn a_line_that_only_changes_its_shell_is_named() {
        for (line, word) in [
            ("cd x", "cd"),
            ("export A=1 B='c; d' # train", "export"),
            ("A=$(train | tail -1)", "A=$(train | tail -1)"),
            ("a+=(1 2)", "a+=(1 2)"),
            (". env.sh 2>/dev/null", "."),
            ("conda activate x", "conda"),
            ("module load cuda && source env.sh; set -e", "module"),
            ("eval \"$(conda shell.bash hook)\"", "eval"),
            ("cd x || { echo no >&2; exit 1; }", "cd"),
            ("mkdir -p x && cd x", "cd"),
            ("if [ -f x ]; then source x; fi", "source"),
            ("exec >> log 2>&1", "exec"),
            ("f() { train; }", "f"),
            ("ulimit -n 4096", "ulimit"),
            ("wait", "wait"),
        ] {
            assert_eq!(check(line), Err(ScriptSign::OnlyState(word.to_owned())), "{line}");
        }
    }

    #[test]
    fn a_piece_of_something_longer_is_named() {
        for (line, word) in [
            ("for i in 1 2", "for"),
            ("for i in 1 2; do", "for"),
            ("if a; then b", "if"),
            ("case $a in", "case"),
            ("f() {", "{"),
            ("function f {", "{"),
            ("(", "("),
            ("a=(", "("),
            ("python -c \"", "\""),
            ("echo it's", "'"),
            ("python - <<'EOF'", "<<"),
            ("a && # next", "&&"),
            ("a |", "|"),
        ] {
            assert_eq!(check(line), Err(ScriptSign::Unfinished(word.to_owned())), "{line}");
        }
        for (line, word) in [
            ("do a", "do"),
            ("a; done", "done"),
            ("else", "else"),
            ("fi", "fi"),
            ("}", "}"),
            ("a) b;;", ")"),
            ("&& a", "&&"),
            ("--lr 1", "--lr"),
        ] {
            assert_eq!(check(line), Err(ScriptSign::Continuation(word.to_owned())), "{line}");
        }
    }

    proptest::proptest! {
        #[test]
        fn a_line_in_single_quotes_is_one_word_whatever_it_holds(text in r#"[a é"`$(){}<>&|;#=\\]{0,24}"#) {
            // It may be refused as it stands, but must not panic.
            let _ = check(&text);
            proptest::prop_assert_eq!(check(&format!("echo '{text}'")), Ok(()));
        }
    }
}
