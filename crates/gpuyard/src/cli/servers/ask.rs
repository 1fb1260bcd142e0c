//! Taking what a command prints on a server, within a deadline, and on several at once.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek};
use std::process::Stdio;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::units::{Bytes, Millis};
use serde::de::DeserializeOwned;

use super::ssh::{LINK_FAILED, MARK, Server, Session};
use crate::cli::output;

/// No server holds the others up for longer than this.
pub const PATIENCE: Duration = Duration::from_millis(1800);
const LARGEST_ANSWER: Bytes = Bytes::mib(512);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
const USAGE_ERROR: i32 = 2;
const NOT_FOUND: i32 = 127;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It may or may not have run.
    #[error("{0}")]
    Link(String),
    #[error("its gpuyard is of an older release, which can't do that ({0})")]
    Older(String),
    #[error("{0}")]
    Refused(Rejection),
}

pub struct Printed {
    pub status: i32,
    pub output: Vec<u8>,
    pub remarks: String,
}

#[derive(Default)]
pub struct Question {
    pub session: Session,
    pub input: Option<File>,
    pub deadline: Option<Instant>,
}

impl Question {
    pub fn unattended(patience: Duration) -> Self {
        let session = Session { is_unattended: true, ..Session::default() };
        Self { session, input: None, deadline: Some(Instant::now() + patience) }
    }
}

impl Failure {
    pub fn on(self, server: &Server) -> anyhow::Error {
        let code = match &self {
            Self::Link(_) => ErrorCode::Unavailable,
            Self::Older(_) => ErrorCode::UnsupportedVersion,
            Self::Refused(rejection) => rejection.code,
        };
        gpuyard_agent::Error::Refused(Rejection::new(code, format!("{}: {self}", server.label()))).into()
    }

    pub fn own(error: impl std::fmt::Display) -> Self {
        Self::Refused(Rejection::new(ErrorCode::Unavailable, format!("{error:#}")))
    }
}

/// The last of what `ssh` or gpuyard has said, which is its reason.
pub fn last_remark(remarks: &str) -> String {
    let line = remarks.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("it gave no reason");
    line.trim().trim_start_matches("gpuyard: ").to_owned()
}

/// For a command that has ended without the answer that was wanted.
pub fn failure(status: i32, remarks: &str) -> Failure {
    match status {
        LINK_FAILED => Failure::Link(format!("it can't be reached: {}", last_remark(remarks))),
        NOT_FOUND => Failure::own("it has no gpuyard on a login's PATH; install it there"),
        USAGE_ERROR if let Some(line) = remarks.lines().find_map(|line| line.strip_prefix("error: un")) => {
            Failure::Older(format!("un{line}"))
        }
        _ => Failure::Refused(Rejection::new(ErrorCode::Unknown, last_remark(remarks))),
    }
}

impl Printed {
    pub fn relay_remarks(&self, server: &Server) {
        for line in self.remarks.lines().filter(|line| !line.trim().is_empty()) {
            output::notice(&format!("{}: {}", server.label(), line.trim_start_matches("gpuyard: ")));
        }
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        #[derive(serde::Deserialize)]
        struct Refusal {
            error: Rejection,
        }
        match failure(self.status, &self.remarks) {
            _ if self.status == 0 => serde_json::from_slice(&self.output)
                .map_err(|error| Failure::own(format!("its answer can't be read: {error}"))),
            Failure::Refused(_) if let Ok(Refusal { error }) = serde_json::from_slice(&self.output) => {
                Err(Failure::Refused(error))
            }
            failure => Err(failure),
        }
    }
}

pub fn contents(mut file: File) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(LARGEST_ANSWER.0).read_to_end(&mut bytes).map(|_| bytes)
}

impl Server {
    /// Its output goes to files, since a shared connection that it opens can keep a pipe open long after.
    pub fn ask(&self, words: &[impl AsRef<OsStr>], question: Question) -> Result<Printed, Failure> {
        let began = Instant::now();
        let session = Session { is_marked: true, ..question.session };
        let mut command = self.command(words, &session).map_err(Failure::own)?;
        if question.deadline.is_none() {
            gpuyard_agent::end_with_this_thread(&mut command, &[]);
        }
        let program = command.get_program().display().to_string();
        let run = || {
            let (output, remarks) = (tempfile::tempfile()?, tempfile::tempfile()?);
            let input = question.input.map_or(Stdio::null(), Stdio::from);
            let mut child =
                command.stdin(input).stdout(output.try_clone()?).stderr(remarks.try_clone()?).spawn()?;
            let status = loop {
                match (child.try_wait()?, question.deadline) {
                    (Some(status), _) => break status,
                    (None, None) => break child.wait()?,
                    (None, Some(deadline)) if Instant::now() < deadline => {
                        std::thread::sleep(POLL_INTERVAL.max(began.elapsed() / 100))
                    }
                    (None, Some(_)) => {
                        // A first connection is left to finish, so that the next question finds it open.
                        if session.is_separate || !session.is_unattended || !self.has_yet_to_connect() {
                            _ = child.kill();
                        }
                        std::thread::Builder::new().spawn(move || child.wait())?;
                        return Ok(None);
                    }
                }
            };
            std::io::Result::Ok(Some((
                status.code().unwrap_or(LINK_FAILED),
                contents(output)?,
                contents(remarks)?,
            )))
        };
        let ended = run().map_err(|error| Failure::own(format!("can't run {program}: {error}")))?;
        let (status, mut output, remarks) = ended.ok_or_else(|| late(began.elapsed()))?;
        if !self.is_here() {
            let mark = output.windows(MARK.len()).position(|part| part == MARK.as_bytes());
            if mark.is_none() && status == 0 {
                return Err(Failure::own(
                    "its login shell ended before gpuyard had started; look for an `exec` or an `exit` in the profile there",
                ));
            }
            output.drain(..mark.map_or(output.len(), |at| at + MARK.len()));
        }
        Ok(Printed { status, output, remarks: String::from_utf8_lossy(&remarks).into_owned() })
    }

    pub fn json<T: DeserializeOwned>(
        &self,
        words: &[impl AsRef<OsStr>],
        question: Question,
    ) -> Result<T, Failure> {
        self.ask(words, question)?.json()
    }
}

pub fn late(time: Duration) -> Failure {
    Failure::Link(format!("it has not answered in {}", Millis::seconds(time.as_secs_f64().round() as u64)))
}

/// Does `work` for each server at once. Past [`PATIENCE`], it waits only while `wants_more` than it has.
pub fn on_each<T: Send + 'static>(
    servers: &[Arc<Server>],
    work: impl Fn(&Server) -> Result<T, Failure> + Send + Sync + 'static,
    wants_more: impl Fn(&[Option<Result<T, Failure>>]) -> bool,
) -> Vec<Result<T, Failure>> {
    let began = Instant::now();
    let work = Arc::new(work);
    let (sender, answers) = mpsc::channel();
    let mut results: Vec<_> = servers.iter().map(|_| None).collect();
    for (position, server) in servers.iter().cloned().enumerate() {
        let (work, sender) = (work.clone(), sender.clone());
        if let Err(error) =
            std::thread::Builder::new().spawn(move || sender.send((position, work(&server))).is_ok())
        {
            results[position] = Some(Err(Failure::own(error)));
        }
    }
    drop(sender);
    // The work gives up by itself at about this time, and then ends its `ssh`.
    let deadline = began + PATIENCE + Duration::from_millis(100);
    loop {
        let patience = if wants_more(&results) {
            Duration::MAX
        } else {
            deadline.saturating_duration_since(Instant::now())
        };
        let Ok((position, result)) = answers.recv_timeout(patience) else { break };
        results[position] = Some(result);
    }
    results.into_iter().map(|result| result.unwrap_or_else(|| Err(late(began.elapsed())))).collect()
}
