//! Calling the kubelet, and finding what else is in its folder.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gpuyard_core::inventory::{Device, DeviceKey};
use hyper::Uri;
use tokio::net::UnixStream;

use crate::grpc::device_plugin::registration_client::RegistrationClient;
use crate::grpc::device_plugin::{Announcement, Options};
use crate::grpc::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use crate::grpc::pod_resources::{Everything, KubeletPod};
use crate::grpc::{Channel, connect};
use crate::model::ask::MIG_PREFIX;
use crate::model::objects::ObjectName;

const PATIENCE: Duration = Duration::from_secs(5);
const SLOT_PREFIX: &str = "gpuyard-";
const ORIGIN: &str = "http://localhost";

/// The kubelet asks which slots are best, and is told those of the pod's real GPUs.
pub const OPTIONS: Options = Options { has_preferences: true };

/// Its root folder.
#[derive(Clone)]
pub struct Kubelet(pub PathBuf);

/// The name of our socket for a resource. It must not look like NVIDIA's.
fn endpoint(resource: &str) -> String {
    resource
        .strip_prefix(MIG_PREFIX)
        .map_or_else(|| "gpuyard.sock".to_owned(), |profile| format!("gpuyard-mig-{profile}.sock"))
}

async fn call<T, F>(socket: &Path, request: impl FnOnce(Channel) -> F) -> Result<T, String>
where
    F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
{
    let exchange = async {
        let answer = request(connect(socket).await?).await;
        answer.map(tonic::Response::into_inner).map_err(|status| status.message().to_owned())
    };
    let answer = tokio::time::timeout(PATIENCE, exchange)
        .await
        .unwrap_or_else(|_| Err("it doesn't answer".to_owned()));
    answer.map_err(|cause| format!("can't ask the kubelet at {}: {cause}", socket.display()))
}

/// How the ids of our own device plugin's slots of a GPU begin.
pub fn slots_of(gpu: &DeviceKey) -> String {
    format!("{SLOT_PREFIX}{}-", gpu.0)
}

pub fn is_slot(id: &str) -> bool {
    id.starts_with(SLOT_PREFIX)
}

/// The pod and container that another plugin has given a GPU to. Its ids are UUIDs or indexes, with `::N` for a replica.
pub fn foreign_owner<'a>(
    gpu: &Device,
    kubelet_pods: &'a [KubeletPod],
) -> Option<(&'a KubeletPod, &'a String)> {
    let names_it = |resource: &str, id: &String| {
        let id = id.split("::").next().unwrap_or_default();
        !is_slot(id)
            && (gpu.uuid.as_deref() == Some(id)
                || (resource.starts_with("nvidia.com/") && id == gpu.label().to_string()))
    };
    let mut containers =
        kubelet_pods.iter().flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)));
    let found = containers.find(|(_, container)| {
        container.devices.iter().any(|devices| devices.ids.iter().any(|id| names_it(&devices.resource, id)))
    });
    found.map(|(pod, container)| (pod, &container.name))
}

impl Kubelet {
    /// The device plugin API fixes it, wherever the root folder is.
    fn plugins(&self) -> &Path {
        Path::new("/var/lib/kubelet/device-plugins")
    }

    /// Ours. A kubelet that starts deletes it.
    pub fn socket(&self, resource: &str) -> PathBuf {
        self.plugins().join(endpoint(resource))
    }

    pub async fn register(&self, resource: &str) -> Result<(), String> {
        let announcement = Announcement {
            version: "v1beta1".to_owned(),
            endpoint: endpoint(resource),
            resource: resource.to_owned(),
            options: Some(OPTIONS),
        };
        let register = |channel| async move {
            RegistrationClient::with_origin(channel, Uri::from_static(ORIGIN)).register(announcement).await
        };
        call(&self.plugins().join("kubelet.sock"), register).await.map(drop)
    }

    /// Its pods, with one that it is admitting now.
    pub async fn kubelet_pods(&self) -> Result<Vec<KubeletPod>, String> {
        let list = |channel| async move {
            PodResourcesListerClient::with_origin(channel, Uri::from_static(ORIGIN)).list(Everything {}).await
        };
        Ok(call(&self.0.join("pod-resources/kubelet.sock"), list).await?.pods)
    }

    /// Says so, if another plugin for NVIDIA's GPUs listens.
    pub async fn other_plugin(&self) -> Option<String> {
        let entries = std::fs::read_dir(self.plugins()).into_iter().flatten().flatten();
        for name in entries.filter_map(|entry| entry.file_name().into_string().ok()).collect::<Vec<_>>() {
            if name.to_lowercase().contains("nvidia")
                && UnixStream::connect(self.plugins().join(&name)).await.is_ok()
            {
                return Some(format!("another device plugin ({name}) offers its GPUs"));
            }
        }
        None
    }
}

impl KubeletPod {
    pub fn pod(&self) -> ObjectName {
        ObjectName { namespace: self.namespace.clone(), name: self.name.clone() }
    }
}
