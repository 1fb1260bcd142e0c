//! A kube-scheduler extender. `filter` chooses a node and its GPUs, `prioritize` steers the pod there, and `bind` books them.
//!
//! It authenticates nobody, which is why it serves only loopback.

mod bind;
pub(crate) mod filter;
pub(crate) mod queue;
#[cfg(test)]
mod tests;

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use futures_util::future::join_all;
use gpuyard_core::units::Millis;
use serde_json::json;

use self::bind::Binder;
use self::filter::STARTING;
use self::queue::Queue;
use crate::Error;
use crate::api::{Cluster, Server};
use crate::http::{self, Answer};
use crate::metrics::{Metric, Metrics};
use crate::watch::Watched;

const TEND_EVERY: Duration = Duration::from_millis(250);

const REQUESTS: Metric = ("gpuyard_scheduler_requests_total", "Questions and bindings from kube-scheduler.");
const SECONDS: Metric = ("gpuyard_scheduler_request_seconds_total", "The time taken to answer them.");
const FAILURES: Metric =
    ("gpuyard_scheduler_bind_failures_total", "Bindings that have failed, whose pods are tried again.");
const WAITING: Metric =
    ("gpuyard_scheduler_waiting_pods", "Pods that want GPUs, and for which no node was found.");
const LONGEST_WAIT: Metric = ("gpuyard_scheduler_wait_seconds", "The age of the oldest of those.");
const CLOSED: Metric =
    ("gpuyard_scheduler_closed_nodes", "Nodes that have had a node agent, and take no GPU pod.");
const READY: Metric = ("gpuyard_scheduler_ready", "1 once it has read the cluster.");
const FILTER: &str = r#"verb="filter""#;
const PRIORITIZE: &str = r#"verb="prioritize""#;
const BIND: &str = r#"verb="bind""#;

pub struct Settings {
    pub address: SocketAddr,
    pub metrics: Option<SocketAddr>,
    /// What its kube-scheduler's pods give as their `schedulerName`.
    pub scheduler_name: String,
    pub lock_time: Millis,
}

struct Extender {
    server: Server,
    view: Watched,
    /// It is locked after the view.
    queue: Mutex<Queue>,
    binder: Binder,
    metrics: Metrics,
}

/// Returns only with an error.
pub fn run(cluster: Cluster, settings: Settings) -> Result<(), Error> {
    if !settings.address.ip().is_loopback() {
        let cause =
            std::io::Error::other("whoever reaches the extender can bind pods, so it serves only loopback");
        return Err(Error::Listen { address: settings.address.to_string(), cause });
    }
    crate::connection::runtime()?.block_on(async {
        let server = Server::connect(cluster).await?;
        let view = Watched::classic(&server);
        let extender = Arc::new(Extender {
            binder: Binder::new(server.clone(), view.clone(), settings.lock_time),
            queue: Mutex::new(Queue::new(settings.scheduler_name)),
            metrics: Metrics::served_at(settings.metrics).await?,
            server,
            view,
        });
        let routes = Router::new()
            .route("/filter", post(filter))
            .route("/prioritize", post(prioritize))
            .route("/bind", post(bind))
            .route("/healthz", get(async || http::json("ok")))
            .route("/readyz", get(readiness))
            .with_state(extender.clone())
            .merge(extender.metrics.routes())
            .fallback(async || {
                (
                    StatusCode::NOT_FOUND,
                    "POST to /filter, /prioritize or /bind, or GET /healthz, /readyz or /metrics\n",
                )
            });
        let listener = http::listen(settings.address).await?;
        tokio::spawn(extender.tend());
        http::serve(listener, None, routes).await;
        Ok(())
    })
}

async fn filter(State(extender): State<Arc<Extender>>, body: Bytes) -> Answer {
    let (began, question) = (Instant::now(), http::read(&body)?);
    let answer = http::json(filter::filter(&mut extender.view.lock(), &mut extender.queue(), &question));
    extender.count(FILTER, began);
    answer
}

async fn prioritize(State(extender): State<Arc<Extender>>, body: Bytes) -> Answer {
    let (began, question) = (Instant::now(), http::read(&body)?);
    let answer = http::json(filter::prioritize(&extender.view.lock(), &question));
    extender.count(PRIORITIZE, began);
    answer
}

async fn bind(State(extender): State<Arc<Extender>>, body: Bytes) -> Answer {
    let began = Instant::now();
    let error = extender.binder.bind(http::read(&body)?).await;
    if error.is_some() {
        extender.queue().may_have_split_gangs = true;
        extender.metrics.add(FAILURES, "", 1.0);
    }
    extender.count(BIND, began);
    http::json(json!({"Error": error.unwrap_or_default()}))
}

async fn readiness(State(extender): State<Arc<Extender>>) -> Answer {
    if extender.view.is_ready() {
        http::json("ok")
    } else {
        Err((StatusCode::SERVICE_UNAVAILABLE, STARTING.to_owned()))
    }
}

impl Extender {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn count(&self, verb: &'static str, began: Instant) {
        self.metrics.add(REQUESTS, verb, 1.0);
        self.metrics.add(SECONDS, verb, began.elapsed().as_secs_f64());
    }

    async fn tend(self: Arc<Self>) {
        for verb in [FILTER, PRIORITIZE, BIND] {
            self.metrics.add(REQUESTS, verb, 0.0);
            self.metrics.add(SECONDS, verb, 0.0);
        }
        self.metrics.add(FAILURES, "", 0.0);
        loop {
            let is_ready = self.view.is_ready();
            self.metrics.set(READY, "", f64::from(u8::from(is_ready)));
            if is_ready {
                self.measure();
                let due = {
                    let mut view = self.view.lock();
                    self.queue().due_to_wake(&mut view)
                };
                let results = join_all(due.iter().map(|pod| self.server.wake(pod))).await;
                if let Some(error) = results.into_iter().find_map(Result::err) {
                    tracing::warn!("{error}");
                }
            }
            tokio::time::sleep(TEND_EVERY).await;
        }
    }

    fn measure(&self) {
        let view = self.view.lock();
        let (waiting, longest) = self.queue().length(&view);
        let closed = view.sites.iter().filter(|site| site.report.is_some() && site.objection.is_some());
        self.metrics.set(WAITING, "", waiting as f64);
        self.metrics.set(LONGEST_WAIT, "", longest.as_duration().as_secs_f64());
        self.metrics.set(CLOSED, "", closed.count() as f64);
    }
}

/// Whether the extender at `address` answers `path` well. The kubelet's own HTTP probes can't reach a pod's loopback.
pub fn probe(address: SocketAddr, path: &str) -> std::io::Result<bool> {
    let (mut stream, mut status) = (std::net::TcpStream::connect(address)?, [0; 12]);
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.read_exact(&mut status).map(|()| status.ends_with(b"200"))
}
