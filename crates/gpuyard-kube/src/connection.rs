//! A blocking, rate-limited client, and what can go wrong with its requests.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tokio::runtime::Runtime;

const REQUEST_PATIENCE: Duration = Duration::from_secs(10);

/// How to reach the API server.
#[derive(Debug, Clone)]
pub struct Access {
    /// `None` is the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    /// Negative is no limit.
    pub requests_per_second: f64,
    /// How many may come at once before that limit applies.
    pub burst: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't use the kubeconfig {}: {cause}", path.display())]
    Kubeconfig { path: PathBuf, cause: String },
    #[error(
        "this isn't a pod with a service account ({0}); give --kubeconfig, or for `labels` write to a file with \
         --use-node-feature-api=false"
    )]
    NotInCluster(String),
    #[error("its namespace has no pod {0}")]
    NoPod(String),
    #[error("can't make a Kubernetes client: {0}")]
    Client(String),
    #[error(
        "the {what} {name:?} isn't valid in Kubernetes; it needs lower-case letters, digits, `-` and `.`, at most 63"
    )]
    Name { what: &'static str, name: String },
    #[error("can't {action}: the API server doesn't answer ({cause})")]
    Unreachable { action: String, cause: String },
    #[error(
        "can't {action}: {cause}; check the server's address, its certificate authority and the credentials"
    )]
    Misconfigured { action: String, cause: String },
    #[error("can't {action}: {message} (HTTP {code}){}", advice(action, *code))]
    Answered { action: String, code: u16, message: String, retry_after: Duration },
    #[error("can't listen on {address}: {cause}; give another, or stop what has this one")]
    Listen { address: String, cause: std::io::Error },
    #[error("can't use tls.crt and tls.key in {}: {cause}; the Helm chart makes them", folder.display())]
    Certificate { folder: PathBuf, cause: String },
}

fn advice(action: &str, code: u16) -> &'static str {
    match code {
        401 => "; check the credentials",
        404 if action.contains("ResourceSlice") => "; mode=dra needs Kubernetes 1.34 or later",
        403 if !action.contains("NodeFeature") => "; it needs the permissions that the Helm chart gives it",
        404 if !action.contains("NodeFeature") => "",
        403 => "; it needs get, create and update on nodefeatures, and get on pods",
        404 => "; check that the namespace exists and that Node Feature Discovery is installed",
        _ => "",
    }
}

/// With its causes, which is where these libraries put what happened.
pub(crate) fn described(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text += &format!(": {cause}");
        }
    }
    // A parser's excerpt of a kubeconfig could hold a token.
    text.lines().next().unwrap_or_default().chars().take(500).collect()
}

pub(crate) struct Connection {
    pub client: Client,
    runtime: Runtime,
    spacing: Duration,
    burst: u32,
    /// When the requests so far would have been done at the steady rate.
    paid_until: Instant,
}

impl Connection {
    pub fn open(access: &Access) -> Result<Self, Error> {
        let runtime = runtime()?;
        let client = runtime.block_on(client(access.kubeconfig.as_ref()))?;
        let spacing = Duration::try_from_secs_f64(1.0 / access.requests_per_second)
            .unwrap_or_default()
            .min(Duration::from_secs(3600));
        Ok(Self { client, runtime, spacing, burst: access.burst, paid_until: Instant::now() })
    }

    /// `action` completes "can't …".
    pub fn send<T>(
        &mut self,
        action: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Error> {
        let now = Instant::now();
        self.paid_until = self.paid_until.max(now) + self.spacing;
        let wait = (self.paid_until - now).saturating_sub(self.spacing.saturating_mul(self.burst));
        self.runtime.block_on(async {
            tokio::time::sleep(wait).await;
            answer(action, request).await
        })
    }
}

pub(crate) fn runtime() -> Result<Runtime, Error> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Error::Client(error.to_string()))
}

/// `None` is the pod's service account.
pub(crate) async fn client(kubeconfig: Option<&PathBuf>) -> Result<Client, Error> {
    let mut config = match kubeconfig {
        None => Config::incluster().map_err(|error| Error::NotInCluster(described(&error)))?,
        Some(path) => {
            let unusable = |error| Error::Kubeconfig { path: path.clone(), cause: described(&error) };
            let file = Kubeconfig::read_from(path).map_err(unusable)?;
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.map_err(unusable)?
        }
    };
    // Callers retry, so that they can report it and be stopped meanwhile.
    config.default_retry = false;
    Client::try_from(config).map_err(|error| Error::Client(described(&error)))
}

/// `action` completes "can't …".
pub(crate) async fn answer<T>(
    action: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    match tokio::time::timeout(REQUEST_PATIENCE, request).await {
        Ok(answer) => answer.map_err(|error| explained(action.to_owned(), error)),
        Err(_) => Err(Error::Unreachable {
            action: action.to_owned(),
            cause: format!("{}s passed", REQUEST_PATIENCE.as_secs()),
        }),
    }
}

fn explained(action: String, error: kube::Error) -> Error {
    let cause = described(&error);
    match error {
        kube::Error::Api(status) => Error::Answered {
            action,
            code: status.code,
            message: status.message.trim().chars().take(500).collect(),
            retry_after: Duration::from_secs(
                status.details.map_or(0, |details| details.retry_after_seconds.into()),
            ),
        },
        kube::Error::SerdeError(_) | kube::Error::Auth(_) => Error::Misconfigured { action, cause },
        // TLS errors arrive wrapped in several layers of I/O error, which keep only their text.
        _ if cause.contains("invalid peer certificate") => Error::Misconfigured { action, cause },
        _ => Error::Unreachable { action, cause },
    }
}
