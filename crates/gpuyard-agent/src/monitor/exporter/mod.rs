//! The latest snapshot, for Prometheus. A scrape reads nothing itself, so nothing can hold one up.

mod dcgm;
mod gpus;
mod host;
mod http;
mod jobs;
mod page;
mod pods;
mod training;

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;
use std::time::Duration;

use gpuyard_api::metrics::Snapshot;

use self::http::Response;
use self::page::Page;
use crate::formats::config::{Address, HostLabel};
use crate::monitor::Latest;
use crate::sys::error::{Doing, Error, Result};
use crate::sys::os;

/// A sample is due every second, so one this old means that sampling is stuck.
const STALE_AFTER: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(10);
const FIRST_SAMPLE_PAUSES: usize = 100;

/// Serves from a thread of its own, until it is dropped.
pub struct Server {
    pub address: SocketAddr,
    running: Option<(UnixStream, JoinHandle<()>)>,
}

impl Server {
    /// With `dcgm`, it serves dcgm-exporter's names too.
    pub fn start(Address(address): &Address, dcgm: Option<HostLabel>, latest: Latest) -> Result<Self> {
        let listener =
            TcpListener::bind(address).map_err(|cause| Error::Listen { address: *address, cause })?;
        let start = || {
            listener.set_nonblocking(true)?;
            let (address, (leash, stop)) = (listener.local_addr()?, UnixStream::pair()?);
            let serve = move || {
                // A scrape that comes at once waits in the backlog, rather than be told that there are no GPUs.
                let mut pauses = 0..FIRST_SAMPLE_PAUSES;
                while latest.get().is_none()
                    && pauses.next().is_some()
                    && os::readable([Some(stop.as_fd())], Some(PAUSE)) == [false]
                {}
                http::serve(&listener, &stop, |path| route(path, dcgm.as_ref(), &latest));
            };
            let thread = std::thread::Builder::new().name("gpuyard-http".to_owned()).spawn(serve)?;
            std::io::Result::Ok(Self { address, running: Some((leash, thread)) })
        };
        start().doing("start the exporter")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((leash, thread)) = self.running.take() {
            _ = leash.shutdown(std::net::Shutdown::Both);
            _ = thread.join();
        }
    }
}

fn route(path: &str, dcgm: Option<&HostLabel>, latest: &Latest) -> Response {
    let taken = latest.get();
    let snapshot = taken.as_ref().map(|(when, snapshot)| (&**snapshot, when.elapsed() < STALE_AFTER));
    match path {
        "/metrics" => Response::metrics(render(snapshot, dcgm)),
        "/health" | "/healthz" => match restartable_problem(snapshot) {
            Some(restartable_problem) => Response::text(503, &restartable_problem),
            None => Response::text(200, "ok"),
        },
        "/" => Response::text(200, "gpuyard's exporter: see /metrics and /health"),
        _ => Response::text(404, "not found; the metrics are at /metrics"),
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
