//! The NodeFeature object, from which Node Feature Discovery labels a node.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuyard_core::labels::legal;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, PostParams};
use serde_json::{Value, json};

use crate::connection::Connection;
use crate::retry::Backoff;
use crate::{Access, Error};

const NODE_NAME_LABEL: &str = "nfd.node.kubernetes.io/node-name";

/// Whose object it is.
#[derive(Debug, Clone)]
pub struct Target {
    pub node: String,
    pub namespace: String,
    /// This process's pod. If a DaemonSet made it, the object goes when both have gone.
    pub pod: Option<String>,
}

#[derive(Debug)]
pub enum Outcome {
    Created,
    Updated,
    Unchanged,
    /// Publish again after this long.
    Retry(Duration, Error),
}

pub struct NodeFeature {
    connection: Connection,
    target: Target,
    /// `None` until the pod has been found.
    owners: Option<Vec<OwnerReference>>,
    backoff: Backoff,
}

fn resource(group: &str, version: &str, kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

impl NodeFeature {
    /// Sends nothing yet.
    pub fn new(access: &Access, target: Target) -> Result<Self, Error> {
        for (what, name) in [("node name", &target.node), ("namespace", &target.namespace)] {
            if !(legal::is_subdomain(name) && legal::is_value(name)) {
                return Err(Error::Name { what, name: name.clone() });
            }
        }
        Ok(Self { connection: Connection::open(access)?, target, owners: None, backoff: Backoff::default() })
    }

    fn name(&self) -> String {
        format!("nvidia-features-for-{}", self.target.node)
    }

    /// For messages.
    pub fn title(&self) -> String {
        format!("NodeFeature {}/{}", self.target.namespace, self.name())
    }

    fn api(&self, resource: &ApiResource) -> Api<DynamicObject> {
        Api::namespaced_with(self.connection.client.clone(), &self.target.namespace, resource)
    }

    /// One try at making the object hold these labels. An error is one that trying again won't cure.
    pub fn publish(
        &mut self,
        labels: &BTreeMap<String, String>,
        warn: impl FnOnce(String),
    ) -> Result<Outcome, Error> {
        match self.write(labels, warn) {
            Ok(outcome) => {
                self.backoff.succeeded();
                Ok(outcome)
            }
            Err(error) => match self.backoff.failed(&error, Instant::now()) {
                Some(pause) => Ok(Outcome::Retry(pause, error)),
                None => Err(error),
            },
        }
    }

    fn write(
        &mut self,
        labels: &BTreeMap<String, String>,
        warn: impl FnOnce(String),
    ) -> Result<Outcome, Error> {
        let kind = resource("nfd.k8s-sigs.io", "v1alpha1", "NodeFeature");
        let (api, name, title) = (self.api(&kind), self.name(), self.title());
        let stored = match self.connection.send(&format!("read {title}"), api.get(&name)) {
            Err(Error::Answered { code: 404, .. }) => None,
            other => Some(other?),
        };
        let owners = match self.owners.clone().map_or_else(|| self.find_owners(), Ok) {
            Ok(owners) => Some(self.owners.insert(owners).clone()),
            Err(error) => {
                warn(format!("the owners of {title} are unknown: {error}"));
                stored
                    .as_ref()
                    .filter(|_| error.is_transient())
                    .and_then(|stored| stored.metadata.owner_references.clone())
            }
        };

        let mut wanted = stored.clone().unwrap_or_else(|| DynamicObject::new(&name, &kind).data(json!({})));
        wanted.metadata.labels = Some([(NODE_NAME_LABEL.to_owned(), self.target.node.clone())].into());
        wanted.metadata.owner_references = owners.filter(|owners| !owners.is_empty());
        let spec = json!({"features": {"flags": {}, "attributes": {}, "instances": {}}, "labels": labels});
        wanted.data.as_object_mut().map(|fields| fields.insert("spec".to_owned(), spec));

        let options = PostParams::default();
        match stored {
            None => self
                .connection
                .send(&format!("create {title}"), api.create(&options, &wanted))
                .map(|_| Outcome::Created),
            Some(stored)
                if stored.metadata == wanted.metadata
                    && without_empty_maps(&stored.data) == without_empty_maps(&wanted.data) =>
            {
                Ok(Outcome::Unchanged)
            }
            Some(_) => self
                .connection
                .send(&format!("update {title}"), api.replace(&name, &options, &wanted))
                .map(|_| Outcome::Updated),
        }
    }

    fn find_owners(&mut self) -> Result<Vec<OwnerReference>, Error> {
        let Some(name) = self.target.pod.clone() else { return Ok(Vec::new()) };
        if !legal::is_subdomain(&name) {
            return Err(Error::Name { what: "pod name", name });
        }
        let pods = self.api(&resource("", "v1", "Pod"));
        let pod = match self.connection.send(&format!("read pod {name}"), pods.get(&name)) {
            Err(Error::Answered { code: 404, .. }) => return Err(Error::NoPod(name)),
            other => other?.metadata,
        };
        let Some(set) = pod.owner_references.into_iter().flatten().find(|owner| owner.kind == "DaemonSet")
        else {
            return Ok(Vec::new());
        };
        let (api_version, kind, uid) = ("v1".to_owned(), "Pod".to_owned(), pod.uid.unwrap_or_default());
        Ok(vec![
            // Blocking an owner's deletion would take a permission on the DaemonSet.
            OwnerReference { controller: Some(true), block_owner_deletion: None, ..set },
            OwnerReference { api_version, kind, name, uid, ..OwnerReference::default() },
        ])
    }
}

/// To the API an empty map and a missing one are the same.
fn without_empty_maps(value: &Value) -> Option<Value> {
    let Value::Object(fields) = value else { return Some(value.clone()).filter(|value| !value.is_null()) };
    let kept: serde_json::Map<_, _> =
        fields.iter().filter_map(|(key, value)| Some((key.clone(), without_empty_maps(value)?))).collect();
    (!kept.is_empty()).then(|| kept.into())
}
