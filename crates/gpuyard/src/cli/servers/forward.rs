//! Passing a command on to one server or several, and its answers back.

use std::ffi::OsString;
use std::io::{IsTerminal, stderr, stdin, stdout};
use std::process::{ExitCode, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use gpuyard_agent::formats::config::ServerName;
use gpuyard_core::rejection::ErrorCode;
use gpuyard_core::text::printable;
use gpuyard_core::units::Millis;
use serde_json::Value;

use super::ask::{self, Failure, PATIENCE, Printed, Question};
use super::ssh::{Folder, HUNG_UP, LINK_FAILED, Server, Session, WATCHED_FOR};
use super::{Call, Lab};
use crate::cli::output;

/// The others would swallow the input of a loop that they are in.
const READ_INPUT: [&str; 7] = ["run", "shell", "submit", "profile", "mcp", "simulate", "top"];
const INTERRUPTED: i32 = 130;
/// A wait outlasts a link that is down for this long.
const LONGEST_OUTAGE: Duration = Duration::from_secs(600);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

type Forwarded = (Arc<Server>, Vec<OsString>);

pub fn here() -> Session {
    Session { folder: std::env::current_dir().ok().map(|folder| Folder::of(&folder)), ..Session::default() }
}

/// The release gave no codes.
pub fn lacks_group(failure: &Failure) -> bool {
    matches!(failure, Failure::Refused(rejection) if rejection.code == ErrorCode::NotFound || rejection.message.contains("no group"))
}

/// On a server, for a command that only watches. It gives how long its caller has been watching.
pub fn follow_link() -> std::io::Result<Millis> {
    let Some(time) = std::env::var(WATCHED_FOR).ok().and_then(|text| text.parse().ok()) else {
        return Ok(Millis::ZERO);
    };
    gpuyard_agent::exit_when_unread(HUNG_UP).map(|()| Millis(time))
}

/// Gives the command this terminal, or these pipes, and returns `ssh`'s status. `ssh` is kept from the `shielded` signals.
pub fn connect(
    server: &Server,
    words: &[OsString],
    mut session: Session,
    reads_input: bool,
    shielded: &[i32],
) -> anyhow::Result<i32> {
    session.has_terminal =
        (stdin().is_terminal() || !reads_input) && stdout().is_terminal() && stderr().is_terminal();
    if session.has_terminal && !reads_input {
        session.columns = Some(output::width(stdout()).unwrap_or(0));
    }
    let mut command = server.command(words, &session)?;
    if !reads_input {
        command.stdin(Stdio::null());
    }
    gpuyard_agent::end_with_this_thread(&mut command, shielded);
    let status =
        command.status().with_context(|| format!("can't run {}", command.get_program().display()))?;
    Ok(status.code().unwrap_or(LINK_FAILED))
}

/// Ends as the command has ended there.
pub fn pass_on(server: &Server, status: i32) -> anyhow::Result<ExitCode> {
    if status == LINK_FAILED {
        return Err(Failure::Link("ssh has failed, or the link has dropped".to_owned()).on(server));
    }
    // A shell abandons a loop on Ctrl-C only if its child dies of the signal.
    if status == INTERRUPTED && gpuyard_agent::is_a_shells_foreground() {
        _ = signal_hook::low_level::emulate_default_handler(signal_hook::consts::SIGINT);
    }
    Ok(ExitCode::from(status as u8))
}

pub fn attach(
    server: &Server,
    words: &[OsString],
    session: Session,
    reads_input: bool,
) -> anyhow::Result<ExitCode> {
    pass_on(server, connect(server, words, session, reads_input, &[])?)
}

/// Ids without a name are those of `default`, or of this machine.
pub fn by_ids(call: &Call, lab: &Lab, default: Option<&ServerName>) -> anyhow::Result<ExitCode> {
    let resolve = |name: &Option<ServerName>| name.clone().or(default.cloned());
    let mut names: Vec<_> = call.servers().iter().map(resolve).collect();
    if names.is_empty() {
        names.push(default.cloned());
    }
    names.sort();
    names.dedup();
    let command_for = |name: &Option<ServerName>| {
        let server = name.as_ref().map_or_else(|| Arc::new(Server::here()), |name| lab.server(name));
        (server, call.words(|other| resolve(other) == *name))
    };
    match &names.iter().map(command_for).collect::<Vec<_>>()[..] {
        [(server, words)] if call.verb() != "wait" && !call.has("--json") => {
            let watched_for = (call.verb() == "logs").then_some(Duration::ZERO);
            attach(server, words, Session { watched_for, ..here() }, READ_INPUT.contains(&call.verb()))
        }
        [_, _, ..] if ["show", "logs", "report", "move", "suspend", "resume"].contains(&call.verb()) => {
            bail!("`{}` takes one job", call.verb())
        }
        commands => collect(call, commands),
    }
}

/// With a group, those that don't have it are passed over. One that is unknown makes it fail, once the rest are done.
pub fn to_all(call: &Call, servers: &[Arc<Server>]) -> anyhow::Result<ExitCode> {
    let words = call.words(|_| true);
    let mut query: Vec<OsString> = vec!["ps".into(), "--json".into()];
    if let Some(group) = call.value("--group") {
        query.extend_from_slice(&words[group]);
    }
    let probe = move |server: &Server| match server
        .json::<Vec<serde::de::IgnoredAny>>(&query, Question::unattended(PATIENCE))
    {
        Err(failure) if lacks_group(&failure) => Ok(None),
        answer => answer.map(|jobs| Some(jobs.len())),
    };
    let known = super::known(servers, ask::on_each(servers, probe, |_| false))?;
    let is_complete = known.len() == servers.len();
    let is_concerned = |live: &Option<usize>| live.is_some_and(|live| live > 0 || !call.has("--any"));
    let commands: Vec<_> = known
        .into_iter()
        .filter(|(_, live)| is_concerned(live))
        .map(|(server, _)| (server, words.clone()))
        .collect();
    anyhow::ensure!(!commands.is_empty(), "no server that has answered has such jobs");
    let status = collect(call, &commands)?;
    Ok(if is_complete || call.has("--any") { status } else { ExitCode::FAILURE })
}

fn collect(call: &Call, commands: &[Forwarded]) -> anyhow::Result<ExitCode> {
    let (is_wait, wants_json) = (call.verb() == "wait", call.has("--json"));
    let (sender, answers) = mpsc::channel();
    for (server, words) in commands.iter().cloned() {
        let sender = sender.clone();
        std::thread::Builder::new().spawn(move || {
            let answer = if is_wait {
                wait(&server, words)
            } else {
                server.ask(&words, Question { session: here(), ..Question::default() })
            };
            _ = sender.send((server, answer));
        })?;
    }
    drop(sender);
    let mut worst = 0;
    let mut values = Vec::new();
    for (server, answer) in answers {
        let printed = match answer.and_then(reached) {
            Err(failure) if commands.len() == 1 || wants_json => return Err(failure.on(&server)),
            Err(failure) => {
                output::notice(&failure.on(&server).to_string());
                worst = worst.max(1);
                continue;
            }
            Ok(printed) => printed,
        };
        printed.relay_remarks(&server);
        worst = worst.max(printed.status);
        if wants_json {
            values.extend(serde_json::from_slice(&printed.output).map(|value| stamped(value, &server)));
        } else {
            let separator = if is_wait { ":" } else { ": " };
            let name = server.name.as_ref().map(|name| format!("{name}{separator}")).unwrap_or_default();
            for line in String::from_utf8_lossy(&printed.output).lines() {
                output::line(format!("{name}{}", printable(line)))?;
            }
        }
        if is_wait && call.has("--any") {
            break;
        }
    }
    if let Some(value) = values.into_iter().reduce(joined) {
        output::json(&value)?;
    }
    Ok(ExitCode::from(worst as u8))
}

fn reached(printed: Printed) -> Result<Printed, Failure> {
    match ask::failure(printed.status, &printed.remarks) {
        failure @ (Failure::Link(_) | Failure::Older(_)) => Err(failure),
        _ => Ok(printed),
    }
}

/// An error stands for the whole.
fn joined(one: Value, other: Value) -> Value {
    match (one, other) {
        (Value::Array(ones), Value::Array(others)) => Value::Array([ones, others].concat()),
        (Value::Array(_), error) | (error, _) => error,
    }
}

pub fn stamped(mut value: Value, server: &Server) -> Value {
    let objects = match &mut value {
        Value::Array(items) => items.iter_mut().filter_map(Value::as_object_mut).collect(),
        Value::Object(object) if !object.contains_key("error") => vec![object],
        _ => Vec::new(),
    };
    for object in objects {
        object.insert("server".to_owned(), server.name.as_ref().map(ToString::to_string).into());
    }
    value
}

/// Once the server has been reached, a link that drops is opened again.
fn wait(server: &Server, mut words: Vec<OsString>) -> Result<Printed, Failure> {
    let began = Instant::now();
    let timeout = take_timeout(&mut words);
    let probe = || server.ask(&["--version"], Question::default()).and_then(reached);
    probe()?;
    loop {
        let left = timeout
            .map(|timeout| format!("--timeout={}ms", timeout.saturating_sub(began.elapsed()).as_millis()));
        let words: Vec<_> = words.iter().cloned().chain(left.map(OsString::from)).collect();
        let session = Session { watched_for: Some(began.elapsed()), ..Session::default() };
        let cause = match server.ask(&words, Question { session, ..Question::default() }).and_then(reached) {
            Err(Failure::Link(cause)) => cause,
            answer => return answer,
        };
        output::notice(&format!("{}: {cause}; its jobs go on, and it is tried again", server.label()));
        let lost = Instant::now();
        std::thread::sleep(RETRY_PAUSE);
        while let Err(failure) = probe() {
            if lost.elapsed() > LONGEST_OUTAGE || timeout.is_some_and(|timeout| began.elapsed() > timeout) {
                return Err(failure);
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }
}

/// It counts from the first try. One that can't be read is left for the server to refuse.
fn take_timeout(words: &mut Vec<OsString>) -> Option<Duration> {
    let at = words.iter().position(|word| word.to_string_lossy().split('=').next() == Some("--timeout"))?;
    let (value, last) = match words[at].to_str()?.split_once('=') {
        Some((_, value)) => (value, at),
        None => (words.get(at + 1)?.to_str()?, at + 1),
    };
    let timeout = value.parse::<Millis>().ok()?;
    words.drain(at..=last);
    Some(timeout.as_duration())
}
