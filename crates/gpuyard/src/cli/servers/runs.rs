//! A foreground job on another server. `ssh` carries no signal, so each is sent by a command of its own.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use gpuyard_agent::formats::home::Home;
use gpuyard_api::lines;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

use super::ask::Question;
use super::forward;
use super::parcel::Parcel;
use super::ssh::{HUNG_UP, LINK_FAILED, Server, Session};
use crate::cli::{run, variables};

const RELAYED: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A link that drops leaves its run's files behind.
const LEFT_FOR: Duration = Duration::from_secs(86_400);

/// What a server has noted of a run. Its process keeps the file locked.
#[derive(Serialize, Deserialize, PartialEq)]
pub enum Note {
    Running(i32),
    /// The job's own status is the one by which `ssh` says that it has failed.
    ExitedAsSshFails,
}

fn folder() -> anyhow::Result<PathBuf> {
    let home = Home::own()?;
    home.create()?;
    let folder = home.state.join("remote-runs");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

fn create(name: String) -> anyhow::Result<File> {
    Ok(File::options().write(true).create(true).truncate(true).mode(0o600).open(folder()?.join(name))?)
}

/// On the server: keeps the job until it is run, and gives its key.
pub fn stage(parcel: &Parcel) -> anyhow::Result<u64> {
    for entry in fs::read_dir(folder()?)?.flatten() {
        let is_old = |file: &File| Some(file.metadata().ok()?.modified().ok()?.elapsed().ok()? > LEFT_FOR);
        if File::open(entry.path()).is_ok_and(|file| is_old(&file) == Some(true) && file.try_lock().is_ok()) {
            _ = fs::remove_file(entry.path());
        }
    }
    let key = gpuyard_agent::random();
    create(format!("{key}.job"))?.write_all(&lines::encode(parcel))?;
    Ok(key)
}

/// On the server.
pub fn run_staged(key: u64) -> anyhow::Result<ExitCode> {
    let path = folder()?.join(format!("{key}.job"));
    let file = File::open(&path).context("that job has been run already")?;
    let parcel = Parcel::read(&mut BufReader::new(file))?;
    variables::adopt(&parcel.batch.context.variables)?;
    let note_path = path.with_extension("note");
    let mut note = create(format!("{key}.note"))?;
    note.lock()?;
    note.write_all(&lines::encode(&Note::Running(rustix::process::getpid().as_raw_nonzero().get())))?;
    fs::remove_file(path)?;
    let batch = parcel.unpack(false)?;
    if !io::stdout().is_terminal() {
        gpuyard_agent::exit_when_unread(HUNG_UP)?;
    }
    let status = run::attend(batch.request, batch.options, batch.command);
    _ = match status {
        Ok(status) if status == ExitCode::from(LINK_FAILED as u8) => {
            fs::write(note_path, lines::encode(&Note::ExitedAsSshFails))
        }
        _ => fs::remove_file(note_path),
    };
    status
}

/// On the server: passes a signal on to a run that is under way.
pub fn signal(key: u64, number: Option<i32>) -> anyhow::Result<Option<Note>> {
    let Ok(file) = File::open(folder()?.join(format!("{key}.note"))) else { return Ok(None) };
    let note = serde_json::from_reader(&file).ok();
    if let Some(Note::Running(pid)) = note
        && let Some((pid, signal)) = Pid::from_raw(pid).zip(number.and_then(Signal::from_named_raw))
        && file.try_lock().is_err()
    {
        kill_process(pid, signal)?;
    }
    Ok(note)
}

fn ask(server: &Server, key: u64, signal: Option<i32>) -> Option<Note> {
    let mut words = vec!["remote".to_owned(), "signal".to_owned(), "--json".to_owned(), key.to_string()];
    words.extend(signal.map(|number| number.to_string()));
    server.json(&words, Question::unattended(PATIENCE)).ok().flatten()
}

/// On the user's machine: runs a job that has been staged, with this terminal or these pipes.
pub fn attend(server: &Arc<Server>, key: u64) -> anyhow::Result<ExitCode> {
    let relayed: Vec<_> = RELAYED.into_iter().filter(|number| !gpuyard_agent::ignores(*number)).collect();
    let mut signals = signal_hook::iterator::Signals::new(&relayed)?;
    let far_end = server.clone();
    std::thread::Builder::new().spawn(move || {
        for number in &mut signals {
            let began = Instant::now();
            // The run may have yet to start there.
            while ask(&far_end, key, Some(number)).is_none() {
                if began.elapsed() > PATIENCE {
                    _ = signal_hook::low_level::emulate_default_handler(number);
                    break;
                }
                std::thread::sleep(RETRY_PAUSE);
            }
        }
    })?;
    let words = ["remote", "run", &key.to_string()].map(OsString::from);
    match forward::connect(server, &words, Session::default(), true, &relayed)? {
        LINK_FAILED if ask(server, key, None) == Some(Note::ExitedAsSshFails) => {
            Ok(ExitCode::from(LINK_FAILED as u8))
        }
        status => forward::pass_on(server, status),
    }
}
