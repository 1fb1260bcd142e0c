//! A mutating admission webhook. In the classic mode it sends GPU pods to our scheduler, and under DRA it steers them.
//!
//! It refuses nothing, and the chart has the API server go on without it when it doesn't answer.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::routing::{get, post};
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Error;
use crate::api::{Cluster, Mode, Server};
use crate::dra::steering::Steering;
use crate::http::{self, Answer};
use crate::metrics::{Metric, Metrics};
use crate::model::ask::Ask;
use crate::model::objects::Pod;

const DEFAULT_SCHEDULER: &str = "default-scheduler";
const PROBE_EVERY: Duration = Duration::from_secs(60);
const REVIEWS: Metric = ("gpuyard_webhook_reviews_total", "New pods and claims that it has been shown.");
const CHANGED: &str = r#"changed="true""#;
const UNCHANGED: &str = r#"changed="false""#;

pub struct Settings {
    pub mode: Mode,
    pub address: SocketAddr,
    pub metrics: Option<SocketAddr>,
    /// It has `tls.crt` and `tls.key`.
    pub certificate: PathBuf,
    pub scheduler_name: String,
}

struct Webhook {
    resource: String,
    scheduler_name: String,
    /// `None` in the classic mode.
    steering: Option<Steering>,
    may_change_claims: AtomicBool,
    metrics: Metrics,
}

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    #[serde(default)]
    namespace: String,
    object: serde_json::Map<String, Value>,
    #[serde(default)]
    dry_run: bool,
}

/// Returns only with an error.
pub fn run(cluster: Cluster, settings: Settings) -> Result<(), Error> {
    let tls = http::certificate(&settings.certificate)?;
    crate::connection::runtime()?.block_on(async {
        let resource = cluster.resource.clone();
        let steering = match settings.mode {
            Mode::Classic => None,
            Mode::Dra => Some(Steering::start(Server::connect(cluster).await?)),
        };
        let metrics = Metrics::served_at(settings.metrics).await?;
        for labels in [CHANGED, UNCHANGED] {
            metrics.add(REVIEWS, labels, 0.0);
        }
        let webhook = Arc::new(Webhook {
            resource,
            scheduler_name: settings.scheduler_name,
            steering,
            may_change_claims: false.into(),
            metrics,
        });
        tokio::spawn(webhook.clone().keep_probing());
        let routes =
            Router::new().route("/mutate", post(mutate)).route("/healthz", get(async || http::json("ok")));
        http::serve(http::listen(settings.address).await?, Some(tls), routes.with_state(webhook)).await;
        Ok(())
    })
}

async fn mutate(State(webhook): State<Arc<Webhook>>, body: Bytes) -> Answer {
    let Review { request } = http::read(&body)?;
    let before = Value::Object(request.object.clone());
    let mut after = before.clone();
    let is_changed = webhook.change(&mut after, &request).await.is_some();
    webhook.metrics.add(REVIEWS, if is_changed { CHANGED } else { UNCHANGED }, 1.0);
    let mut response = json!({"uid": request.uid, "allowed": true});
    if is_changed {
        response["patchType"] = "JSONPatch".into();
        response["patch"] =
            json!(ByteString(json!(json_patch::diff(&before, &after)).to_string().into_bytes()));
    }
    http::json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

impl Webhook {
    async fn keep_probing(self: Arc<Self>) {
        let Some(steering) = &self.steering else { return };
        while !steering.has_alternatives().await {
            tokio::time::sleep(PROBE_EVERY).await;
        }
        self.may_change_claims.store(true, Ordering::Relaxed);
    }

    /// `None` if it is to stay as it is.
    async fn change(&self, object: &mut Value, request: &Request) -> Option<()> {
        if object["kind"] == "ResourceClaim" {
            let steering =
                self.steering.as_ref().filter(|_| self.may_change_claims.load(Ordering::Relaxed))?;
            return steering.advise_claim(object, &request.namespace).await;
        }
        // A struct can also be read from a list, which could not be changed by name.
        let parts = ["/metadata", "/spec", "/spec/affinity", "/spec/affinity/nodeAffinity"];
        let is_sound = parts
            .iter()
            .all(|part| object.pointer(part).is_none_or(|part| part.is_object() || part.is_null()));
        let pod = Pod::deserialize(&*object).ok().filter(|pod| is_sound && pod.spec.node_name.is_none())?;
        match &self.steering {
            Some(_) if request.dry_run => None,
            Some(steering) => steering.advise_pod(object, &pod, &request.namespace).await,
            // One that is malformed goes too, since our scheduler says what is wrong with it.
            None if ["", DEFAULT_SCHEDULER].contains(&pod.spec.scheduler_name.as_str())
                && Ask::of(&pod, &self.resource) != Ok(None) =>
            {
                object["spec"]["schedulerName"] = self.scheduler_name.clone().into();
                Some(())
            }
            None => None,
        }
    }
}
