//! Recording the code that a job is submitted with, and describing that.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use comfy_table::{Cell, Color};
use gpuyard_agent::formats::config::Config;
use gpuyard_agent::formats::home::Home;
use gpuyard_agent::helpers::code::{Checkout, CodeStore};
use gpuyard_agent::helpers::container;
use gpuyard_api::invocation::Command;
use gpuyard_api::view::CodeView;
use gpuyard_core::job::Code;

use super::table::cell;

const COMMIT_DIGITS: usize = 10;

/// `None` outside a checkout, or where git can't read it.
pub fn record(command: &Command) -> Option<Box<Code>> {
    let checkout = Checkout::around(command.cwd.as_path())?;
    Some(Box::new(Code {
        revision: Some(checkout.revision().ok()?),
        root: checkout.root.into(),
        snapshot: None,
        has_travelled: false,
    }))
}

pub fn snapshot(command: &Command, travels: bool) -> anyhow::Result<Box<Code>> {
    let checkout = Checkout::around(command.cwd.as_path())
        .context("--snapshot needs a git checkout, to tell code from data; run `git init`, and have git ignore the data")?;
    ensure!(
        !container::starts_one(&command.argv),
        "--snapshot can't reach into a container, which mounts the real folder; put the code in its image"
    );
    let has_hook = Config::load(&Home::locate()?.config)?.jobs.hook
        && std::env::var_os("GPUYARD_HOOK").is_none_or(|value| value != "0");
    ensure!(
        has_hook || travels,
        "--snapshot needs the hook, which is turned off (GPUYARD_HOOK=0, or jobs.hook)"
    );
    let revision = checkout
        .revision()
        .map_err(|problem| anyhow::anyhow!("no snapshot can be taken, since {problem}"))?;
    let archive = tidy_store()?.add_snapshot(&checkout, travels)?;
    Ok(Box::new(Code {
        root: checkout.root.into(),
        revision: Some(revision),
        snapshot: Some(archive.into()),
        has_travelled: travels,
    }))
}

pub fn tidy_store() -> anyhow::Result<CodeStore> {
    let store = CodeStore::own()?;
    store.tidy(|| {
        let jobs = super::client().ok()?.list(false, None).ok()?;
        let paths = jobs
            .into_iter()
            .flat_map(|job| job.command.into_iter().chain(job.code.and_then(|code| code.snapshot)));
        Some(paths.map(PathBuf::from).collect())
    });
    Ok(store)
}

pub fn describe(code: &CodeView) -> Cell {
    let short = |commit: &str| commit.chars().take(COMMIT_DIGITS).collect::<String>();
    let Some(is_dirty) = code.dirty else { return cell("whatever is there when it starts") };
    let mut text = code
        .commit
        .as_deref()
        .map_or("no commit yet".to_owned(), |commit| format!("commit {}", short(commit)));
    if is_dirty {
        text += ", with uncommitted edits";
    }
    if code.snapshot.is_some() {
        text += ", as a snapshot";
    }
    if code.changed != Some(true) {
        return cell(text);
    }
    let other = code.started_commit.as_deref().filter(|started| code.commit.as_deref() != Some(started));
    let other = other.map(|commit| format!(", on commit {}", short(commit))).unwrap_or_default();
    cell(format!("{text}; it had changed by the time that the job started{other}")).fg(Color::DarkYellow)
}
