//! What the page asks for. Each server is followed once for all browsers, and only while one looks.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::process::Stdio;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::stream::{self, StreamExt};
use gpuyard_api::lines;
use gpuyard_api::view::JobView;
use gpuyard_core::job::JobId;
use gpuyard_core::units::Millis;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::sync::watch;

use super::board::{Board, Job};
use crate::cli::servers::ask::{self, Failure, Question};
use crate::cli::servers::feed;
use crate::cli::servers::ssh::{MARK, Server, Session};
use crate::cli::show;
use crate::cli::usage::report::{By, Report};

const PATIENCE: Duration = Duration::from_secs(20);
/// A cancel waits out its job's grace.
const ACTION_PATIENCE: Duration = Duration::from_secs(900);
const LOG_LINES: &str = "1000";
const DAYS: [u64; 4] = [1, 7, 30, 365];

pub struct Site {
    sources: Vec<Source>,
    is_read_only: bool,
    /// What anybody may ask for is kept a while, so that no crowd of browsers is felt by a daemon.
    answers: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<Option<Kept>>>>>,
}

type Kept = (Instant, Result<Bytes, Problem>);

struct Source {
    server: Arc<Server>,
    /// It has only the latest, so a slow browser just misses some.
    board: watch::Sender<Bytes>,
    wake: mpsc::SyncSender<()>,
    /// Its daemon, and whether that has any GPU or job.
    seen: Arc<Mutex<(Option<u32>, bool)>>,
}

#[derive(Clone)]
struct Problem(StatusCode, String);

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        Self(
            if let Failure::Link(_) = failure { StatusCode::BAD_GATEWAY } else { StatusCode::CONFLICT },
            failure.to_string(),
        )
    }
}

impl Site {
    pub fn start(servers: Vec<Arc<Server>>, is_read_only: bool) -> std::io::Result<Arc<Self>> {
        let mut sources = Vec::new();
        for (position, server) in servers.into_iter().enumerate() {
            let (wake, wakes) = mpsc::sync_channel(1);
            let source = Source {
                server: server.clone(),
                board: watch::Sender::default(),
                wake,
                seen: Arc::default(),
            };
            let (board, seen) = (source.board.clone(), source.seen.clone());
            std::thread::Builder::new().spawn(move || {
                for () in wakes {
                    feed::follow(&server, |feed| {
                        if let (Ok(feed), Ok(mut seen)) = (&feed, seen.lock()) {
                            let has_gpus = feed
                                .top
                                .snapshot
                                .as_ref()
                                .is_some_and(|snapshot| !snapshot.metrics.gpus.is_empty());
                            *seen = (feed.daemon, has_gpus);
                        }
                        board.send(lines::encode(&Board::of(position, feed, is_read_only)).into()).is_ok()
                    });
                    board.send_replace(Bytes::new());
                }
            })?;
            sources.push(source);
        }
        Ok(Arc::new(Self { sources, is_read_only, answers: Mutex::default() }))
    }

    fn server(&self, position: usize) -> Result<Arc<Server>, Problem> {
        let source = self
            .sources
            .get(position)
            .ok_or(Problem(StatusCode::NOT_FOUND, "there is no such server".to_owned()))?;
        Ok(source.server.clone())
    }

    /// This machine is left out if it is also among the named, or has no GPU while there are others.
    fn distinct_servers(&self) -> Vec<Arc<Server>> {
        let seen = |source: &Source| source.seen.lock().map(|seen| *seen).unwrap_or_default();
        let is_distinct = |source: &&Source| {
            let (daemon, has_gpus) = seen(source);
            let is_named_too =
                self.sources.iter().any(|other| other.server.name.is_some() && seen(other).0 == daemon);
            source.server.name.is_some() || self.sources.len() == 1 || (has_gpus && !is_named_too)
        };
        self.sources.iter().filter(is_distinct).map(|source| source.server.clone()).collect()
    }

    async fn kept(
        &self,
        key: String,
        seconds: u64,
        make: impl FnOnce() -> Result<Value, Failure> + Send + 'static,
    ) -> Result<Response, Problem> {
        let slot = self
            .answers
            .lock()
            .map(|mut answers| answers.entry(key).or_default().clone())
            .unwrap_or_default();
        let is_read_only = self.is_read_only;
        // It is a task of its own, so that a browser that leaves and comes back starts no second.
        let fill = tokio::spawn(async move {
            let mut slot = slot.lock().await;
            if let Some((_, answer)) = slot.as_ref().filter(|(made, _)| made.elapsed().as_secs() < seconds) {
                return answer.clone();
            }
            let mut answer = blocking(make).await;
            if is_read_only && let Err(Problem(_, text)) = &mut answer {
                *text = "the server does not answer that".to_owned();
            }
            slot.insert((Instant::now(), answer)).1.clone()
        });
        fill.await.map_err(Failure::own)?.map(as_json)
    }
}

async fn blocking(make: impl FnOnce() -> Result<Value, Failure> + Send + 'static) -> Result<Bytes, Problem> {
    Ok(tokio::task::spawn_blocking(make).await.map_err(Failure::own)??.to_string().into())
}

fn as_json(body: Bytes) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

pub fn routes(site: Arc<Site>) -> Router {
    let mut router = Router::new()
        .route("/api/board", get(board))
        .route("/api/usage", get(usage))
        .route("/api/{server}/ended", get(ended))
        .route("/api/{server}/history", get(history));
    if !site.is_read_only {
        router = router
            .route("/api/{server}/jobs/{id}", get(job))
            .route("/api/{server}/jobs/{id}/log", get(log))
            .route("/api/{server}/jobs/{id}/{action}", post(act));
    }
    router.with_state(site)
}

/// A line that names the servers, and then one for each change of any.
async fn board(State(site): State<Arc<Site>>) -> Response {
    let names: Vec<_> = site
        .sources
        .iter()
        .map(|source| json!({ "name": source.server.label(), "is_named": source.server.name.is_some() }))
        .collect();
    let greeting = lines::encode(&json!({ "servers": names, "is_read_only": site.is_read_only }));
    let changes = site.sources.iter().map(|source| {
        let mut board = source.board.subscribe();
        board.mark_changed();
        _ = source.wake.try_send(());
        let next = async |mut board: watch::Receiver<Bytes>| {
            board.changed().await.ok()?;
            let line = board.borrow_and_update().clone();
            Some((line, board))
        };
        stream::unfold(board, next).boxed()
    });
    let all = stream::iter([Bytes::from(greeting)]).chain(stream::select_all(changes));
    ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(all.map(Ok::<_, Infallible>)))
        .into_response()
}

#[derive(Deserialize)]
struct UsageQuery {
    by: By,
    days: u64,
}

async fn usage(
    State(site): State<Arc<Site>>,
    Query(UsageQuery { by, days }): Query<UsageQuery>,
) -> Result<Response, Problem> {
    if !DAYS.contains(&days) {
        return Err(Problem(StatusCode::BAD_REQUEST, format!("days must be one of {DAYS:?}")));
    }
    let (servers, is_read_only) = (site.distinct_servers(), site.is_read_only);
    let make = move || {
        let now = gpuyard_agent::now();
        let mut report = Report::gather(&servers, by, now - Millis::days(days)..now).map_err(Failure::own)?;
        for text in report.unknown.iter_mut().filter(|_| is_read_only) {
            text.truncate(text.find(':').unwrap_or(0));
        }
        Ok(json!({ "rows": report.totals, "unknown": report.unknown }))
    };
    site.kept(format!("usage {by:?} {days}"), 10, make).await
}

async fn ended(State(site): State<Arc<Site>>, Path(position): Path<usize>) -> Result<Response, Problem> {
    let (server, is_public) = (site.server(position)?, site.is_read_only);
    let make = move || {
        let jobs: Vec<JobView> =
            server.json(&["remote", "ended", "--json"], Question::unattended(PATIENCE))?;
        Ok(json!(jobs.into_iter().map(|job| Job::of(job, None, is_public)).collect::<Vec<_>>()))
    };
    site.kept(format!("ended {position}"), u64::from(is_public), make).await
}

async fn history(State(site): State<Arc<Site>>, Path(position): Path<usize>) -> Result<Response, Problem> {
    let server = site.server(position)?;
    site.kept(format!("history {position}"), 60, move || {
        server.json(&["remote", "history", "--json"], Question::unattended(PATIENCE))
    })
    .await
}

async fn job(
    State(site): State<Arc<Site>>,
    Path((position, id)): Path<(usize, JobId)>,
) -> Result<Response, Problem> {
    let server = site.server(position)?;
    let make = move || {
        let id = id.to_string();
        let job: JobView = server.json(&["show", "--json", &id], Question::unattended(PATIENCE))?;
        let has_report = !job.redacted && (job.training.is_some() || job.state.is_final());
        let report = has_report
            .then(|| server.json::<Value>(&["report", "--json", &id], Question::unattended(PATIENCE)).ok());
        let fields: Vec<_> = show::fields(&job).map(|(name, value)| (name, value.content())).collect();
        let has_log = !job.redacted && !job.foreground && !job.adopted;
        Ok(
            json!({ "fields": fields, "report": report, "has_log": has_log, "job": Job::of(job, None, false) }),
        )
    };
    blocking(make).await.map(as_json)
}

/// The browser's pace holds the reader back, and its leaving ends that.
async fn log(
    State(site): State<Arc<Site>>,
    Path((position, id)): Path<(usize, JobId)>,
) -> Result<Response, Problem> {
    let server = site.server(position)?;
    let session = Session {
        is_unattended: true,
        is_marked: true,
        watched_for: Some(Duration::ZERO),
        ..Session::default()
    };
    let id = id.to_string();
    let mut words = vec!["logs", "-f", &id];
    // The first release, whose feed names no daemon, can only give the whole log.
    if server.is_here() || site.sources[position].seen.lock().is_ok_and(|seen| seen.0.is_some() || !seen.1) {
        words.extend(["-n", LOG_LINES]);
    }
    let command = server.command(&words, &session).map_err(Failure::own)?;
    let remarks = tempfile::tempfile().map_err(Failure::own)?;
    let mut command = tokio::process::Command::from(command);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(remarks.try_clone().map_err(Failure::own)?)
        .kill_on_drop(true);
    let mut child = command.spawn().map_err(Failure::own)?;
    let mut output = BufReader::new(child.stdout.take().ok_or_else(|| Failure::own("it has no output"))?);
    let mut line = Vec::new();
    while !server.is_here()
        && !line.ends_with(MARK.as_bytes())
        && output.read_until(b'\n', &mut line).await.is_ok_and(|size| size > 0)
    {}

    let pieces = stream::unfold(Some((child, output, remarks)), async |reading| {
        let (mut child, mut output, remarks) = reading?;
        let mut piece = Vec::with_capacity(64 << 10);
        if output.read_buf(&mut piece).await.is_ok_and(|size| size > 0) {
            return Some((piece, Some((child, output, remarks))));
        }
        let status = child.wait().await.ok()?.code().filter(|status| *status != 0)?;
        let failure = ask::failure(status, &String::from_utf8_lossy(&ask::contents(remarks).ok()?));
        Some((format!("\n[gpuyard: {failure}]\n").into_bytes(), None))
    });
    Ok((
        [(header::CONTENT_TYPE, "text/plain; charset=utf-8")],
        Body::from_stream(pieces.map(Ok::<_, Infallible>)),
    )
        .into_response())
}

async fn act(
    State(site): State<Arc<Site>>,
    Path((position, id, action)): Path<(usize, JobId, String)>,
) -> Result<Response, Problem> {
    if !["cancel", "hold", "release", "rerun"].contains(&action.as_str()) {
        return Err(Problem(StatusCode::NOT_FOUND, "there is no such action".to_owned()));
    }
    let server = site.server(position)?;
    let make = move || {
        let printed = server.ask(&[action, id.to_string()], Question::unattended(ACTION_PATIENCE))?;
        if printed.status == 0 {
            Ok(Value::Null)
        } else {
            Err(ask::failure(printed.status, &printed.remarks))
        }
    };
    blocking(make).await.map(as_json)
}
