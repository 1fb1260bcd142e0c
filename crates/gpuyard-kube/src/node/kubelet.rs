//! Calling the kubelet, and finding what else is in its folder.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper::http::uri::{PathAndQuery, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tonic_prost::ProstCodec;

use super::messages::{KubeletPod, KubeletPods, Nothing, Options, Registration};
use crate::connection::described;
use crate::objects::PodName;

const PATIENCE: Duration = Duration::from_secs(5);
const ENDPOINT: &str = "gpuyard.sock";
/// The kubelet asks which slots are best, and is told those of the pod's real GPUs.
pub const OPTIONS: Options = Options { has_preferences: true };

/// Its root folder.
#[derive(Clone)]
pub struct Kubelet(pub PathBuf);

async fn call<Q, A>(socket: &Path, method: &'static str, question: Q) -> Result<A, String>
where
    Q: prost::Message + Send + Sync + 'static,
    A: prost::Message + Default + Send + Sync + 'static,
{
    let exchange = async {
        let stream = TokioIo::new(UnixStream::connect(socket).await.map_err(|error| error.to_string())?);
        let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream)
            .await
            .map_err(|error| described(&error))?;
        tokio::spawn(connection);
        let service = tower::service_fn(move |request| sender.send_request(request));
        let mut client = tonic::client::Grpc::with_origin(service, Uri::from_static("http://localhost"));
        let answer = client
            .unary(tonic::Request::new(question), PathAndQuery::from_static(method), ProstCodec::default())
            .await;
        answer.map(tonic::Response::into_inner).map_err(|status| status.message().to_owned())
    };
    let answer = tokio::time::timeout(PATIENCE, exchange)
        .await
        .unwrap_or_else(|_| Err("it doesn't answer".to_owned()));
    answer.map_err(|cause| format!("can't ask the kubelet at {}: {cause}", socket.display()))
}

impl Kubelet {
    /// The device plugin API fixes it, wherever the root folder is.
    fn plugins(&self) -> &Path {
        Path::new("/var/lib/kubelet/device-plugins")
    }

    /// Ours. A kubelet that starts deletes it.
    pub fn socket(&self) -> PathBuf {
        self.plugins().join(ENDPOINT)
    }

    pub async fn register(&self, resource: &str) -> Result<(), String> {
        let registration = Registration {
            version: "v1beta1".to_owned(),
            endpoint: ENDPOINT.to_owned(),
            resource: resource.to_owned(),
            options: Some(OPTIONS),
        };
        call(&self.plugins().join("kubelet.sock"), "/v1beta1.Registration/Register", registration)
            .await
            .map(|Nothing {}| ())
    }

    /// Its pods, with one that it is admitting now.
    pub async fn kubelet_pods(&self) -> Result<Vec<KubeletPod>, String> {
        call(&self.0.join("pod-resources/kubelet.sock"), "/v1.PodResourcesLister/List", Nothing {})
            .await
            .map(|all: KubeletPods| all.pods)
    }

    /// The socket of another plugin for NVIDIA's GPUs, if one listens.
    pub async fn other_plugin(&self) -> Option<String> {
        let entries = std::fs::read_dir(self.plugins()).into_iter().flatten().flatten();
        for name in entries.filter_map(|entry| entry.file_name().into_string().ok()).collect::<Vec<_>>() {
            if name.to_lowercase().contains("nvidia")
                && UnixStream::connect(self.plugins().join(&name)).await.is_ok()
            {
                return Some(name);
            }
        }
        None
    }
}

impl KubeletPod {
    pub fn pod(&self) -> PodName {
        PodName { namespace: self.namespace.clone(), name: self.name.clone() }
    }
}
