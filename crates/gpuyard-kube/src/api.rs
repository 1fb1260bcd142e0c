//! The requests that the components make of the API server.

use std::path::PathBuf;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{
    Api, ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::Error;
use crate::connection::{answer, client};
use crate::model::objects::{ObjectName, Pod};
use crate::model::records::{RECORD, Uid, now};

const WOKEN: &str = "gpuyard.io/woken-ms";

/// What every component is told of the cluster.
#[derive(Debug, Clone)]
pub struct Cluster {
    /// `None` is the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    /// Where the records are.
    pub namespace: String,
    /// The name under which pods ask for GPUs.
    pub resource: String,
}

/// How pods get their GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Classic,
    Dra,
}

impl std::str::FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "classic" => Ok(Self::Classic),
            "dra" => Ok(Self::Dra),
            _ => Err("it must be classic or dra"),
        }
    }
}

/// Each has the API's own name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Pod,
    Node,
    Event,
    ResourceQuota,
    Lease,
    Job,
    PodGroup,
    DeviceClass,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
}

impl Kind {
    pub fn resource(self) -> ApiResource {
        let (group, version) = match self {
            Self::Pod | Self::Node | Self::Event | Self::ResourceQuota => ("", "v1"),
            Self::Lease => ("coordination.k8s.io", "v1"),
            Self::Job => ("batch", "v1"),
            Self::PodGroup => ("scheduling.x-k8s.io", "v1alpha1"),
            Self::DeviceClass | Self::ResourceClaim | Self::ResourceClaimTemplate | Self::ResourceSlice => {
                ("resource.k8s.io", "v1")
            }
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &format!("{self:?}")))
    }

    pub fn is_kept_by_uid(self) -> bool {
        matches!(self, Self::Pod | Self::Job | Self::ResourceClaim)
    }
}

#[derive(Clone)]
pub struct Server {
    client: kube::Client,
    pub cluster: Cluster,
}

pub fn unless_missing<T>(answer: Result<T, Error>) -> Result<Option<T>, Error> {
    match answer {
        Err(Error::Answered { code: 404, .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// For what is to go when its node does.
pub fn owned_by_node(name: &str, uid: &str) -> OwnerReference {
    OwnerReference {
        api_version: "v1".into(),
        kind: "Node".into(),
        name: name.into(),
        uid: uid.into(),
        ..Default::default()
    }
}

/// Names go into paths, and some come from requests.
fn checked<'a>(what: &'static str, name: &'a str) -> Result<&'a str, Error> {
    Some(name)
        .filter(|name| gpuyard_core::labels::legal::is_subdomain(name))
        .ok_or_else(|| Error::Name { what, name: name.chars().take(80).collect() })
}

impl Server {
    pub async fn connect(cluster: Cluster) -> Result<Self, Error> {
        checked("namespace", &cluster.namespace)?;
        if !cluster.resource.contains('/') || !gpuyard_core::labels::legal::is_key(&cluster.resource) {
            return Err(Error::Client(format!(
                "{:?} is no name for a resource; write one like gpuyard.io/gpu",
                cluster.resource
            )));
        }
        Ok(Self { client: client(cluster.kubeconfig.as_ref()).await?, cluster })
    }

    /// Of Leases, only those in our own namespace.
    pub fn all(&self, kind: Kind) -> Api<DynamicObject> {
        match kind {
            Kind::Lease => {
                Api::namespaced_with(self.client.clone(), &self.cluster.namespace, &kind.resource())
            }
            _ => Api::all_with(self.client.clone(), &kind.resource()),
        }
    }

    pub fn in_namespace_of(&self, object: &ObjectName, kind: Kind) -> Result<Api<DynamicObject>, Error> {
        checked("name", &object.name)?;
        Ok(Api::namespaced_with(
            self.client.clone(),
            checked("namespace", &object.namespace)?,
            &kind.resource(),
        ))
    }

    pub async fn get(&self, kind: Kind, name: &ObjectName) -> Result<Option<DynamicObject>, Error> {
        let api = self.in_namespace_of(name, kind)?;
        unless_missing(answer(&format!("read {kind:?} {name}"), api.get(&name.name)).await)
    }

    pub async fn pod(&self, pod: &ObjectName) -> Result<Option<Pod>, Error> {
        Ok(self.get(Kind::Pod, pod).await?.map(Pod::of))
    }

    /// Has kube-scheduler try a pod again, which it does at any change. Its own rights reach only the status.
    pub async fn wake(&self, pod: &ObjectName) -> Result<(), Error> {
        let change = Patch::Merge(json!({"metadata": {"annotations": {WOKEN: now().0.to_string()}}}));
        let pods = self.in_namespace_of(pod, Kind::Pod)?;
        let parameters = PatchParams::default();
        unless_missing(
            answer(
                &format!("have pod {pod} tried again"),
                pods.patch_status(&pod.name, &parameters, &change),
            )
            .await,
        )
        .map(drop)
    }

    /// As they are now, whatever any cache says. Those that have ended are left out.
    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, Error> {
        let selector = format!("spec.nodeName={},{UNFINISHED}", checked("node name", node)?);
        let found = answer(
            &format!("list the pods of node {node}"),
            self.all(Kind::Pod).list(&ListParams::default().fields(&selector)),
        )
        .await?;
        Ok(found.items.into_iter().map(Pod::of).collect())
    }

    /// The 34 of 1.34. Some providers write `34+`.
    pub async fn minor_version(&self) -> Result<Option<u32>, Error> {
        let version = answer("read the API server's version", self.client.apiserver_version()).await?;
        Ok(version.minor.trim_end_matches('+').parse().ok())
    }

    pub async fn node_uid(&self, node: &str) -> Result<Uid, Error> {
        Ok(answer(&format!("read node {node}"), self.all(Kind::Node).get(checked("node name", node)?))
            .await?
            .metadata
            .uid
            .unwrap_or_default())
    }

    /// Those that it set before and leaves out now are removed.
    pub async fn label_node(&self, node: &str, uid: &str, labels: &impl Serialize) -> Result<(), Error> {
        // With the uid, a node that has been deleted isn't made again.
        let wanted = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node, "uid": uid, "labels": labels}});
        answer(
            &format!("label node {node}"),
            self.all(Kind::Node).patch(node, &PatchParams::apply("gpuyard").force(), &Patch::Apply(wanted)),
        )
        .await
        .map(drop)
    }

    pub async fn record(&self, name: &str) -> Result<Option<DynamicObject>, Error> {
        unless_missing(
            answer(&format!("read Lease {name}"), self.all(Kind::Lease).get(checked("record name", name)?))
                .await,
        )
    }

    /// Fails with a conflict unless the Lease is still as `before`. It goes when its node does.
    pub async fn swap_record(
        &self,
        name: &str,
        before: Option<DynamicObject>,
        owner: Option<(&str, &str)>,
        record: &impl Serialize,
        spec: Value,
    ) -> Result<DynamicObject, Error> {
        let (exists, action) = (before.is_some(), format!("write Lease {name}"));
        let mut lease = before
            .unwrap_or_else(|| DynamicObject::new(name, &Kind::Lease.resource()))
            .data(json!({"spec": spec}));
        lease.metadata.labels.get_or_insert_default().insert(RECORD.to_owned(), "1".to_owned());
        lease
            .metadata
            .annotations
            .get_or_insert_default()
            .insert(RECORD.to_owned(), serde_json::to_string(record).unwrap_or_default());
        // Changing an owner later would take the permission to delete.
        if let Some((node, uid)) = owner.filter(|_| !exists) {
            lease.metadata.owner_references = Some(vec![owned_by_node(node, uid)]);
        }
        match exists {
            true => {
                answer(&action, self.all(Kind::Lease).replace(name, &PostParams::default(), &lease)).await
            }
            false => answer(&action, self.all(Kind::Lease).create(&PostParams::default(), &lease)).await,
        }
    }

    /// The annotations go onto the pod in the same step.
    pub async fn bind(
        &self,
        pod: &ObjectName,
        uid: &str,
        node: &str,
        annotations: Value,
    ) -> Result<(), Error> {
        let metadata = json!({"name": pod.name, "uid": uid, "annotations": annotations});
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"kind": "Node", "name": node}});
        self.post(&format!("bind pod {pod}"), pod, "binding", binding).await
    }

    /// The API server refuses it with 429 where a disruption budget forbids it.
    pub async fn evict(&self, pod: &ObjectName, uid: &str, dry_run: bool) -> Result<(), Error> {
        let options =
            json!({"preconditions": {"uid": uid}, "dryRun": if dry_run { &["All"][..] } else { &[] }});
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": pod, "deleteOptions": options});
        unless_missing(self.post(&format!("evict pod {pod}"), pod, "eviction", eviction).await).map(drop)
    }

    async fn post(
        &self,
        action: &str,
        pod: &ObjectName,
        subresource: &str,
        body: Value,
    ) -> Result<(), Error> {
        let pods = self.in_namespace_of(pod, Kind::Pod)?;
        answer(
            action,
            pods.create_subresource::<_, Value>(subresource, &pod.name, &PostParams::default(), &body),
        )
        .await
        .map(drop)
    }

    /// Puts it in the pod's events, and in the log.
    pub async fn tell(&self, pod: &ObjectName, uid: &str, reason: &str, message: &str) {
        tracing::warn!("pod {pod}: {message}");
        let now = k8s_openapi::jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let mut event = DynamicObject::new("", &Kind::Event.resource()).data(json!({
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": uid},
            "type": "Warning", "reason": reason, "message": message, "source": {"component": "gpuyard"},
            "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        }));
        event.metadata.name = None;
        event.metadata.generate_name = Some("gpuyard-".to_owned());
        let Ok(events) = self.in_namespace_of(pod, Kind::Event) else { return };
        if let Err(error) = answer("record an event", events.create(&PostParams::default(), &event)).await {
            tracing::warn!("{error}");
        }
    }
}

pub const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";
