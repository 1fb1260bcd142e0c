//! The few figures that the scheduler, the rebalancer and the webhook give to Prometheus.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use axum::Router;
use axum::routing::get;

use crate::{Error, http};

/// A name and its help. A counter's name ends in `_total`.
pub type Metric = (&'static str, &'static str);

/// Labels are written out, as in `verb="bind"`, and never hold anything of a user's.
#[derive(Clone, Default)]
pub struct Metrics(Arc<Mutex<BTreeMap<Metric, Series>>>);

type Series = BTreeMap<&'static str, f64>;

impl Metrics {
    fn change(&self, metric: Metric, labels: &'static str, change: impl FnOnce(&mut f64)) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        change(all.entry(metric).or_default().entry(labels).or_default());
    }

    pub fn add(&self, metric: Metric, labels: &'static str, amount: f64) {
        self.change(metric, labels, |value| *value += amount);
    }

    pub fn set(&self, metric: Metric, labels: &'static str, amount: f64) {
        self.change(metric, labels, |value| *value = amount);
    }

    fn page(&self) -> String {
        let mut page = String::new();
        for ((name, help), series) in &*self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            page += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
            for (labels, value) in series {
                page += &if labels.is_empty() {
                    format!("{name} {value}\n")
                } else {
                    format!("{name}{{{labels}}} {value}\n")
                };
            }
        }
        page
    }

    pub fn routes(&self) -> Router {
        let metrics = self.clone();
        Router::new().route("/metrics", get(async move || metrics.page()))
    }

    pub async fn served_at(address: Option<SocketAddr>) -> Result<Self, Error> {
        let metrics = Self::default();
        if let Some(address) = address {
            tokio::spawn(http::serve(http::listen(address).await?, None, metrics.routes()));
        }
        Ok(metrics)
    }
}
