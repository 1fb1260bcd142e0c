//! The latest snapshot, for Prometheus. A scrape reads nothing itself, so nothing can hold one up.

mod dcgm;
mod gpus;
mod host;
mod http;
mod jobs;
mod page;
mod pods;
mod training;

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::str::FromStr;
use std::thread::JoinHandle;
use std::time::Duration;

use self::http::Response;
use self::page::Page;
use crate::error::{Doing, Error, Result};
use crate::monitor::{Latest, Snapshot};
use crate::os;

/// A sample is due every second, so one this old means that sampling is stuck.
const STALE_AFTER: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(10);
const FIRST_SAMPLE_PAUSES: usize = 100;

/// Where to listen. A bare port means this machine alone, and `:PORT` every interface, as for other exporters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address(SocketAddr);

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let whole = match text.rsplit_once(':') {
            None => format!("127.0.0.1:{text}"),
            Some(("", port)) => format!("0.0.0.0:{port}"),
            Some((host, port)) if host.eq_ignore_ascii_case("localhost") => format!("127.0.0.1:{port}"),
            Some(_) => text.to_owned(),
        };
        whole.parse().map(Self).map_err(
            |_| "an address is written like 127.0.0.1:9400, [::1]:9400, or :9400 for every interface",
        )
    }
}

/// dcgm-exporter has called its label for the host's name both `Hostname` and `hostname`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HostLabel {
    is_lower_case: bool,
}

impl FromStr for HostLabel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let known = ["Hostname", "hostname"].contains(&text);
        known.then(|| Self { is_lower_case: text == "hostname" }).ok_or("it must be Hostname or hostname")
    }
}

impl fmt::Display for HostLabel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if self.is_lower_case { "hostname" } else { "Hostname" })
    }
}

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
        "/health" | "/healthz" => match ailment(snapshot) {
            Some(ailment) => Response::text(503, &ailment),
            None => Response::text(200, "ok"),
        },
        "/" => Response::text(200, "gpuyard's exporter: see /metrics and /health"),
        _ => Response::text(404, "not found; the metrics are at /metrics"),
    }
}

/// What a restart of the exporter or its container might cure. One failed GPU isn't that.
fn ailment(snapshot: Option<(&Snapshot, bool)>) -> Option<String> {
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
        dcgm.into_iter().for_each(|label| dcgm::write(&mut page, snapshot, label));
    }
    page.into_text()
}
