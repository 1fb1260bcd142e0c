//! The crate's modules import one way: down the layers, and never in a cycle among the modules of one folder.
//!
//! Any path that begins with `crate`, `super` or `self` counts as an import, of the module that defines the item.
//! A folder's `mod.rs` and its children may use each other. Unit tests are left out.
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Each layer may import those before it.
const LAYERS: &[&[&str]] = &[
    &["sys"],
    &["formats", "job", "flight"],
    &["client"],
    &["helpers"],
    &["foreground"],
    &["monitor"],
    &["daemon"],
    &["dispatch"],
];
/// Each of these folders counts as one module.
const UNCHECKED_INSIDE: &[&str] = &["daemon"];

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

fn is_word(token: Option<&TokenTree>, word: &str) -> bool {
    matches!(token, Some(TokenTree::Ident(ident)) if ident == word)
}

fn is_mark(token: Option<&TokenTree>, mark: char) -> bool {
    matches!(token, Some(TokenTree::Punct(punct)) if punct.as_char() == mark)
}

fn has_separator(tokens: &[TokenTree], at: usize) -> bool {
    is_mark(tokens.get(at), ':') && is_mark(tokens.get(at + 1), ':')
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
        self.scan(&module, text.parse().unwrap());
        self.modules.insert(module);
    }

    fn scan(&mut self, module: &Name, stream: TokenStream) {
        let tokens: Vec<_> = stream.into_iter().collect();
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            let begins_path = ["crate", "super", "self"].iter().any(|word| is_word(Some(token), word));
            if begins_path && has_separator(&tokens, at + 1) {
                let is_use = is_word(tokens[..at].last(), "use");
                at += self.read_path(module, module.clone(), &tokens[at..], is_use);
            } else if is_word(Some(token), "mod") && is_word(tokens.get(at + 1), "tests") {
                at += 3;
            } else {
                if let TokenTree::Group(group) = token {
                    self.scan(module, group.stream());
                }
                at += 1;
            }
        }
    }

    /// Reads a path that goes on from `path`, with any branches in braces. Returns how many tokens it took.
    fn read_path(&mut self, module: &Name, mut path: Name, tokens: &[TokenTree], is_use: bool) -> usize {
        let mut at = 0;
        loop {
            match tokens.get(at) {
                Some(TokenTree::Ident(word)) if word == "crate" => path.clear(),
                Some(TokenTree::Ident(word)) if word == "super" => _ = path.pop(),
                Some(TokenTree::Ident(word)) if word == "self" => {}
                Some(TokenTree::Ident(word)) => path.push(word.to_string()),
                Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
                    let inner: Vec<_> = group.stream().into_iter().collect();
                    for branch in inner.split(|token| is_mark(Some(token), ',')) {
                        if !branch.is_empty() {
                            self.read_path(module, path.clone(), branch, is_use);
                        }
                    }
                    return at + 1;
                }
                _ => break,
            }
            at += 1;
            if !has_separator(tokens, at) {
                break;
            }
            at += 2;
        }
        if is_use && let Some(last) = path.last() {
            let is_renamed = is_word(tokens.get(at), "as");
            let name = if is_renamed { tokens[at + 1].to_string() } else { last.clone() };
            self.aliases.insert(child(module, &name), path.clone());
        }
        self.imports.push((module.clone(), path));
        at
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
            if !(1..=depth).any(|end| UNCHECKED_INSIDE.contains(&from[..end].join("::").as_str())) {
                edges.entry(from[..=depth].join("::")).or_default().insert(to[..=depth].join("::"));
            }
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
