//! The latest snapshot, for Prometheus. A scrape reads nothing itself, so nothing can hold one up.

mod dcgm;
mod gpus;
mod host;

mod jobs;
mod page;
mod pods;
mod training;

use std::net::{SocketAddr, TcpListener};

use std::thread::JoinHandle;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use gpuyard_api::metrics::Snapshot;
use gpuyard_core::text::printable;
use tokio::sync::oneshot;

use self::page::Page;
use crate::formats::config::{Address, HostLabel};
use crate::monitor::Latest;
use crate::sys::error::{Doing, Error, Result};
use crate::sys::http::{self, Limits};

/// A sample is due every second, so one this old means that sampling is stuck.
const STALE_AFTER: Duration = Duration::from_secs(5);
const LIMITS: Limits = Limits { clients: 64, head: 8 << 10, exchange: http::TIME_LIMIT };
const PAUSE: Duration = Duration::from_millis(10);
const FIRST_SAMPLE_PAUSES: usize = 100;

/// Serves from a thread of its own, until it is dropped.
pub struct Server {
    pub address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    /// With `dcgm`, it serves dcgm-exporter's names too.
    pub fn start(Address(address): &Address, dcgm: Option<HostLabel>, latest: Latest) -> Result<Self> {
        let listener =
            TcpListener::bind(address).map_err(|cause| Error::Listen { address: *address, cause })?;
        let start = || {
            listener.set_nonblocking(true)?;
            let address = listener.local_addr()?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
            runtime.spawn(serve(listener, dcgm, latest));
            let (leash, stop) = oneshot::channel();
            let serve = move || _ = runtime.block_on(stop);
            let thread = std::thread::Builder::new().name("gpuyard-http".to_owned()).spawn(serve)?;
            std::io::Result::Ok(Self { address, running: Some((leash, thread)) })
        };
        start().doing("start the exporter")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((leash, thread)) = self.running.take() {
            drop(leash);
            _ = thread.join();
        }
    }
}

async fn serve(listener: tokio::net::TcpListener, dcgm: Option<HostLabel>, latest: Latest) {
    // A scrape that comes at once waits in the backlog, rather than be told that there are no GPUs.
    let mut pauses = 0..FIRST_SAMPLE_PAUSES;
    while latest.get().is_none() && pauses.next().is_some() {
        tokio::time::sleep(PAUSE).await;
    }
    let answer = move |uri: Uri| std::future::ready(route(uri.path(), dcgm.as_ref(), &latest));
    http::serve(listener, Router::new().fallback_service(get(answer)), LIMITS).await;
}

fn text(status: StatusCode, line: &str) -> Response {
    (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], format!("{}\n", printable(line))).into_response()
}

fn route(path: &str, dcgm: Option<&HostLabel>, latest: &Latest) -> Response {
    let taken = latest.get();
    let snapshot = taken.as_ref().map(|(when, snapshot)| (&**snapshot, when.elapsed() < STALE_AFTER));
    match path {
        "/metrics" => {
            ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], render(snapshot, dcgm))
                .into_response()
        }
        "/health" | "/healthz" => match restartable_problem(snapshot) {
            Some(restartable_problem) => text(StatusCode::SERVICE_UNAVAILABLE, &restartable_problem),
            None => text(StatusCode::OK, "ok"),
        },
        "/" => text(StatusCode::OK, "gpuyard's exporter: see /metrics and /health"),
        _ => text(StatusCode::NOT_FOUND, "not found; the metrics are at /metrics"),
    }
}

/// What a restart of the exporter or its container might cure. One failed GPU isn't that.
fn restartable_problem(snapshot: Option<(&Snapshot, bool)>) -> Option<String> {
    match snapshot {
        None => Some("no sample has been taken yet".to_owned()),
        Some((_, false)) => Some("sampling is stuck".to_owned()),
        Some((snapshot, true)) => snapshot.metrics.driver_problem.clone(),
    }
}

/// An old figure is left out rather than passed off as new; only the marks that say so remain.
fn render(snapshot: Option<(&Snapshot, bool)>, dcgm: Option<&HostLabel>) -> String {
    let mut page = Page::default();
    host::write_status(&mut page, snapshot);
    let Some((snapshot, is_fresh)) = snapshot else { return page.into_text() };
    gpus::write(&mut page, snapshot, is_fresh);
    if is_fresh {
        host::write(&mut page, snapshot);
        jobs::write(&mut page, snapshot);
        pods::write(&mut page, snapshot);
        if let Some(label) = dcgm {
            dcgm::write(&mut page, snapshot, label);
        }
    }
    page.into_text()
}
