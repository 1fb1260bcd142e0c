//! Following a shell's quotes, substitutions and comments through a text, a character at a time.

/// Something that has begun and has yet to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Open {
    Single,
    /// Bash's `$'…'`, in which a backslash escapes.
    DollarSingle,
    Double,
    Backtick,
    /// `$(…)`, `<(…)`, an array, a pattern or arithmetic, but not a subshell.
    Parenthesis,
    /// `${…}`.
    Variable,
    Comment,
}

#[derive(Default)]
pub struct Quoting {
    open: Vec<Open>,
    pub is_escaped: bool,
    previous: Option<char>,
}

impl Quoting {
    pub fn innermost(&self) -> Option<Open> {
        self.open.last().copied()
    }

    pub fn outermost(&self) -> Option<Open> {
        self.open.first().copied()
    }

    /// Whether a space would separate words here.
    pub fn is_unquoted(&self) -> bool {
        !self.is_escaped && matches!(self.innermost(), None | Some(Open::Parenthesis | Open::Backtick))
    }

    /// Returns whether the character is outside everything, where it can be an operator or end a word.
    pub fn read(&mut self, character: char) -> bool {
        if self.is_escaped {
            self.is_escaped = false;
            // An escaped character is as plain as a letter to the next one.
            self.previous = Some('a');
            return false;
        }
        let was_outside = self.open.is_empty();
        match (self.innermost(), character) {
            (Some(Open::Single | Open::DollarSingle), '\'')
            | (Some(Open::Double), '"')
            | (Some(Open::Backtick), '`')
            | (Some(Open::Parenthesis), ')')
            | (Some(Open::Variable), '}')
            | (Some(Open::Comment), '\n') => {
                self.open.pop();
            }
            (Some(Open::Single | Open::Comment), _) => {}
            (_, '\\') => self.is_escaped = true,
            (Some(Open::DollarSingle), _) => {}
            _ => {
                if let Some(open) = self.opened_by(character) {
                    self.open.push(open);
                }
            }
        }
        self.previous = Some(character);
        was_outside && self.open.is_empty() && !self.is_escaped
    }

    fn opened_by(&self, character: char) -> Option<Open> {
        let follows = |characters: &str| self.previous.is_some_and(|previous| characters.contains(previous));
        let innermost = self.innermost();
        match character {
            '`' => Some(Open::Backtick),
            '(' if follows("$") => Some(Open::Parenthesis),
            '{' if follows("$") => Some(Open::Variable),
            _ if innermost == Some(Open::Double) => None,
            '\'' if follows("$") => Some(Open::DollarSingle),
            '\'' => Some(Open::Single),
            '"' => Some(Open::Double),
            _ if matches!(innermost, Some(Open::Variable | Open::Backtick)) => None,
            '(' if follows("(<>=@!+*?") || innermost == Some(Open::Parenthesis) => Some(Open::Parenthesis),
            '#' if self.previous.is_none() || follows(" \t\n;&|") => Some(Open::Comment),
            _ => None,
        }
    }
}
