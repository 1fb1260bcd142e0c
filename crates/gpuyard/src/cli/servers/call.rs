//! Finding in a command line which servers it is for: `--server`, and ids such as `gpu2:12`.

use std::ffi::OsString;

use gpuyard_agent::formats::config::ServerName;
use gpuyard_core::job::JobId;

const OPTION: &str = "--server";
const AFTER: &str = "--after";
/// What follows their options is a command, which is none of our business.
const TAKE_COMMANDS: [&str; 4] = ["run", "submit", "profile", "container"];
const TAKE_IDS: [&str; 13] = [
    "show", "logs", "wait", "cancel", "hold", "release", "priority", "rerun", "update", "move", "suspend",
    "resume", "report",
];

#[derive(Debug, Clone, PartialEq)]
pub enum Target {
    Named(ServerName),
    All,
    Any,
}

type Ids = Vec<(Option<ServerName>, JobId)>;

#[derive(Debug, PartialEq)]
enum Word {
    Plain(OsString),
    Ids(Ids),
}

#[derive(Debug, Default)]
pub struct Call {
    pub target: Option<Target>,
    /// From the verb on.
    words: Vec<Word>,
}

fn ids_in(text: &str) -> Option<Ids> {
    let id = |word: &str| match word.split_once(':') {
        Some((server, id)) => Some((Some(server.parse().ok()?), id.parse().ok()?)),
        None => Some((None, word.parse().ok()?)),
    };
    let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    words.map(id).collect::<Option<Ids>>().filter(|ids| !ids.is_empty())
}

impl Call {
    /// `words` are without the program's name. `describe` is called only if they may name a server.
    pub fn parse(
        words: Vec<OsString>,
        describe: impl Fn(&str) -> Option<clap::Command>,
    ) -> Result<Self, String> {
        let may_name_one = |word: &OsString| {
            let word = word.to_str().unwrap_or_default();
            word.starts_with(OPTION)
                || (word.contains(':') && word.ends_with(|c: char| c.is_ascii_digit() || c.is_whitespace()))
        };
        if !words.iter().take_while(|word| *word != "--").any(may_name_one) {
            return Ok(Self { target: None, words: words.into_iter().map(Word::Plain).collect() });
        }
        let mut call = Self::default();
        let mut verb: Option<clap::Command> = None;
        let mut is_after = false;
        let mut rest = words.into_iter();
        while let Some(word) = rest.next() {
            let text = word.to_str().unwrap_or_default();
            let (option, value) =
                text.split_once('=').map_or((text, None), |(option, value)| (option, Some(value)));
            if option == OPTION {
                let value = value.map(str::to_owned).or_else(|| rest.next()?.into_string().ok());
                call.set_target(&value.ok_or("--server needs a name, all or any")?)?;
                continue;
            }
            let Some(known) = &verb else {
                verb = describe(text);
                call.words.push(Word::Plain(word));
                if verb.is_some() { continue } else { break }
            };
            let name = known.get_name();
            if let Some(ids) = value.filter(|_| option == AFTER).and_then(ids_in) {
                call.words.extend([Word::Plain(AFTER.into()), Word::Ids(ids)]);
                is_after = true;
            } else if let Some(ids) = ids_in(text).filter(|_| is_after || TAKE_IDS.contains(&name)) {
                call.words.push(Word::Ids(ids));
            } else if text == "--" || (!text.starts_with('-') && TAKE_COMMANDS.contains(&name)) {
                call.words.push(Word::Plain(word));
                break;
            } else {
                is_after = text == AFTER;
                let value = if !is_after && takes_value(known, text) { rest.next() } else { None };
                call.words.extend([word].into_iter().chain(value).map(Word::Plain));
            }
        }
        call.words.extend(rest.map(Word::Plain));
        Ok(call)
    }

    fn set_target(&mut self, text: &str) -> Result<(), String> {
        let target = match text {
            "all" => Target::All,
            "any" => Target::Any,
            name => Target::Named(
                name.parse().map_err(|problem| format!("--server {name:?} is refused: {problem}"))?,
            ),
        };
        match self.target.replace(target) {
            Some(_) => Err("--server can be given once; `--server all` means those in the config".to_owned()),
            None => Ok(()),
        }
    }

    pub fn verb(&self) -> &str {
        match self.words.first() {
            Some(Word::Plain(word)) => word.to_str().unwrap_or_default(),
            _ => "",
        }
    }

    /// Whether it has this word before any command.
    pub fn has(&self, flag: &str) -> bool {
        self.words(|_| true).iter().take_while(|word| *word != "--").any(|word| word == flag)
    }

    /// Where an option and its value are among [`Self::words`].
    pub fn value(&self, option: &str) -> Option<std::ops::RangeInclusive<usize>> {
        let words = self.words(|_| true);
        let is_it = |word: &OsString| word.to_string_lossy().split('=').next() == Some(option);
        let at = words.iter().take_while(|word| *word != "--").position(is_it)?;
        Some(at..=(at + usize::from(words[at] == option)).min(words.len() - 1))
    }

    /// Those that its ids name, each once. `None` stands for ids without a name.
    pub fn servers(&self) -> Vec<Option<ServerName>> {
        let mut servers = Vec::new();
        for word in &self.words {
            let Word::Ids(ids) = word else { continue };
            for (server, _) in ids {
                if !servers.contains(server) {
                    servers.push(server.clone());
                }
            }
        }
        servers
    }

    pub fn is_local(&self) -> bool {
        self.target.is_none() && self.servers().iter().all(Option::is_none)
    }

    /// The line as a server takes it, with the bare ids of the servers that are `wanted`.
    pub fn words(&self, wanted: impl Fn(&Option<ServerName>) -> bool) -> Vec<OsString> {
        let plain = |word: &Word| match word {
            Word::Plain(word) => vec![word.clone()],
            Word::Ids(ids) => {
                ids.iter().filter(|(server, _)| wanted(server)).map(|(_, id)| id.to_string().into()).collect()
            }
        };
        self.words.iter().flat_map(plain).collect()
    }
}

fn takes_value(verb: &clap::Command, word: &str) -> bool {
    let names_it = |option: &&clap::Arg| {
        option.get_long().is_some_and(|long| Some(long) == word.strip_prefix("--"))
            || option.get_short().is_some_and(|short| word == format!("-{short}"))
    };
    verb.get_arguments().find(names_it).is_some_and(|option| option.get_action().takes_values())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Call {
        Call::parse(line.split(' ').map(OsString::from).collect(), crate::cli::describe).unwrap()
    }

    fn line_for(call: &Call, server: Option<&str>) -> String {
        call.words(|named| named.as_ref().map(ToString::to_string).as_deref() == server)
            .join(" ".as_ref())
            .into_string()
            .unwrap()
    }

    #[test]
    fn each_server_gets_its_own_ids() {
        let call = parse("update a:1,b:2 3 --begin 22:00 a:4\nb:5");
        assert_eq!(line_for(&call, Some("a")), "update 1 --begin 22:00 4");
        assert_eq!(line_for(&call, Some("b")), "update 2 --begin 22:00 5");
        assert_eq!(line_for(&call, None), "update 3 --begin 22:00");
        assert_eq!(line_for(&parse("logs -n 5 a:1"), Some("a")), "logs -n 5 1");
    }

    #[test]
    fn a_jobs_own_words_are_left_alone() {
        for line in [
            "run python serve.py --server a host:80",
            "submit --name a:1 -- x --server a",
            "cancel --group a:1",
        ] {
            let call = parse(line);
            assert!(call.is_local());
            assert_eq!(line_for(&call, None), line);
        }
        let call = parse("submit --after=a:1 a:2 --server any curl host:80");
        assert_eq!(
            (line_for(&call, Some("a")).as_str(), call.target),
            ("submit --after 1 2 curl host:80", Some(Target::Any))
        );
    }
}
