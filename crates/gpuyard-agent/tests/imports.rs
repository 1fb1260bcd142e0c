//! The crate's modules import one way: down the layers, and never in a cycle among the modules of one folder.
//!
//! Any path that begins with `crate`, `super` or `self` counts as an import, of the module that defines the item.
//! A folder's `mod.rs` and its children may use each other. Unit tests are left out.
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Each layer may import those before it.
const LAYERS: &[&[&str]] = &[
    &["sys"],
    &["formats"],
    &["client"],
    &["helpers"],
    &["foreground"],
    &["monitor"],
    &["daemon"],
    &["dispatch"],
];

/// A path from the crate's root.
type Name = Vec<String>;

#[derive(Default)]
struct Sources {
    modules: BTreeSet<Name>,
    /// Each module, with a path that it mentions.
    imports: Vec<(Name, Name)>,
    /// What each name that a `use` brings in stands for.
    aliases: BTreeMap<Name, Name>,
}

fn child(parent: &[String], name: &str) -> Name {
    [parent, &[name.to_owned()]].concat()
}

/// Splits code into words, `::` and single marks, leaving out comments, strings and characters.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        if let Some(length) = comment_or_literal(text) {
            text = &text[length..];
            continue;
        }
        let length = match text.find(|letter: char| !letter.is_alphanumeric() && letter != '_') {
            Some(0) if text.starts_with("::") => 2,
            Some(0) => first.len_utf8(),
            end => end.unwrap_or(text.len()),
        };
        if !first.is_whitespace() {
            tokens.push(&text[..length]);
        }
        text = &text[length..];
    }
    tokens
}

/// The length of the one that `text` begins with, if any.
fn comment_or_literal(text: &str) -> Option<usize> {
    for (start, end) in [("//", "\n"), ("/*", "*/"), ("r\"", "\""), ("r#\"", "\"#"), ("br#\"", "\"#")] {
        if let Some(rest) = text.strip_prefix(start) {
            return Some(start.len() + rest.find(end)? + end.len());
        }
    }
    // A lifetime has no closing quote.
    let is_character =
        text.starts_with("'\\") || (text.starts_with('\'') && text.chars().nth(2) == Some('\''));
    if !is_character && !text.starts_with('"') {
        return None;
    }
    let bytes = text.as_bytes();
    let mut at = 1;
    while bytes[at] != bytes[0] {
        at += if bytes[at] == b'\\' { 2 } else { 1 };
    }
    Some(at + 1)
}

impl Sources {
    fn read_folder(&mut self, folder: &Path, module: &[String]) {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let stem = path.file_stem().unwrap().to_str().unwrap();
            let name = if ["lib", "mod"].contains(&stem) { module.to_vec() } else { child(module, stem) };
            if stem == "tests" {
                continue;
            } else if path.is_dir() {
                self.read_folder(&path, &name);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                self.add(name, &fs::read_to_string(&path).unwrap());
            }
        }
    }

    fn add(&mut self, module: Name, text: &str) {
        let tokens = tokens(text);
        let mut rest = &tokens[..];
        loop {
            rest = match rest {
                // Clippy keeps a file's unit tests at its end.
                [] | ["mod", "tests", "{", ..] => break,
                ["use", "crate" | "super" | "self", ..] => {
                    self.read_path(&module, module.clone(), &rest[1..], true)
                }
                ["crate" | "super" | "self", "::", ..] => {
                    self.read_path(&module, module.clone(), rest, false)
                }
                _ => &rest[1..],
            };
        }
        self.modules.insert(module);
    }

    /// Reads a path that goes on from `path`, with any branches in braces. Returns the tokens after it.
    fn read_path<'a>(
        &mut self,
        module: &Name,
        mut path: Name,
        tokens: &'a [&'a str],
        is_use: bool,
    ) -> &'a [&'a str] {
        let mut rest = &tokens[1..];
        match tokens[0] {
            "{" => {
                while rest[0] != "}" {
                    rest = self.read_path(module, path.clone(), rest, is_use);
                    rest = rest.strip_prefix(&[","]).unwrap_or(rest);
                }
                return &rest[1..];
            }
            "crate" => path.clear(),
            "super" => _ = path.pop(),
            "self" => {}
            word => path.push(word.to_owned()),
        }
        match rest {
            ["::", more @ ..] => return self.read_path(module, path, more, is_use),
            ["as", name, more @ ..] if is_use => {
                self.aliases.insert(child(module, name), path.clone());
                rest = more;
            }
            _ if is_use && let Some(name) = path.last() => {
                self.aliases.insert(child(module, name), path.clone());
            }
            _ => {}
        }
        self.imports.push((module.clone(), path));
        rest
    }

    /// The module that defines what `path` names.
    fn resolve(&self, path: &[String]) -> Name {
        let depth = (1..=path.len()).take_while(|end| self.modules.contains(&path[..*end])).count();
        match path.get(..=depth).and_then(|item| Some((item, self.aliases.get(item)?))) {
            Some((item, target)) if target != item => self.resolve(&[target, &path[depth + 1..]].concat()),
            _ => path[..depth].to_vec(),
        }
    }

    fn problems(&self) -> BTreeSet<String> {
        let layer = |name: &str| LAYERS.iter().position(|layer| layer.contains(&name));
        let mut problems = BTreeSet::new();
        for module in &self.modules {
            if module.len() == 1 && layer(&module[0]).is_none() {
                problems.insert(format!("{} is in no layer", module[0]));
            }
        }
        let mut edges: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for (from, path) in &self.imports {
            let to = self.resolve(path);
            // Where the two paths part, there are two modules of one folder.
            let Some(depth) = from.iter().zip(&to).position(|(one, other)| one != other) else { continue };
            if depth == 0 && layer(&from[0]) < layer(&to[0]) {
                problems.insert(format!("{} imports {}, from a later layer", from.join("::"), to.join("::")));
            }
            edges.entry(from[..=depth].join("::")).or_default().insert(to[..=depth].join("::"));
        }
        let mut visited = BTreeSet::new();
        for module in edges.keys() {
            find_cycles(&edges, module, &mut Vec::new(), &mut visited, &mut problems);
        }
        problems
    }
}

fn find_cycles<'a>(
    edges: &'a BTreeMap<String, BTreeSet<String>>,
    module: &'a str,
    trail: &mut Vec<&'a str>,
    visited: &mut BTreeSet<&'a str>,
    problems: &mut BTreeSet<String>,
) {
    if let Some(start) = trail.iter().position(|earlier| *earlier == module) {
        problems.insert(format!("a cycle: {} -> {module}", trail[start..].join(" -> ")));
    } else if visited.insert(module) {
        trail.push(module);
        for next in edges.get(module).into_iter().flatten() {
            find_cycles(edges, next, trail, visited, problems);
        }
        trail.pop();
    }
}

fn own_sources() -> Sources {
    let mut sources = Sources::default();
    sources.read_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
    sources
}

#[test]
fn imports_go_one_way() {
    let problems = own_sources().problems();
    assert!(problems.is_empty(), "{problems:#?}");
}

#[test]
fn a_planted_import_is_caught() {
    for (module, text, expected) in [
        ("sys::os", "use crate::{Result, formats::home::Home};", "sys::os imports formats::home"),
        ("sys::os", "fn f() { println!(\"{:?}\", crate::run_helper()) }", "sys::os imports dispatch"),
        ("sys::os", "use super::signal;", "sys::os -> sys::signal"),
        ("formats::logs::archive", "use super::Reader;", "formats::logs::archive -> formats::logs::reader"),
        ("stray", "", "stray is in no layer"),
    ] {
        let mut sources = own_sources();
        sources.add(module.split("::").map(str::to_owned).collect(), text);
        let problems = sources.problems();
        assert!(problems.iter().any(|problem| problem.contains(expected)), "{text}: {problems:#?}");
    }
}
