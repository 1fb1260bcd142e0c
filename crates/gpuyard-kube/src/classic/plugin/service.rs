//! The device plugin's side of gRPC, for one resource.
//!
//! The kubelet only counts devices, so each GPU is offered as several slots. Which GPUs a container gets is up to the ledger.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use gpuyard_core::inventory::{DeviceKey, mig_profile};
use tonic::{Request, Response, Status};

use super::Plugin;
use crate::grpc::Served;
use crate::grpc::device_plugin::device_plugin_server::{DevicePlugin, DevicePluginServer};
use crate::grpc::device_plugin::{
    Allocation, Allocations, CdiDevice, Choice, Choices, Nothing, Offer, Options, Selection, Selections, Slot,
};
use crate::model::ask::MIG_PREFIX;
use crate::model::records::Report;
use crate::node::kubelet::{OPTIONS, slots_of};

struct Service {
    plugin: Arc<Plugin>,
    resource: String,
}

/// By resource. A MIG instance is offered under its profile's name, and under `ours` for shares.
pub fn offers(report: &Report, ours: &str, shares: u32) -> BTreeMap<String, Offer> {
    let mut offers = BTreeMap::from([(ours.to_owned(), Offer::default())]);
    for gpu in &report.gpus {
        let is_usable = report.problem.is_none() && gpu.device.problem().is_none() && gpu.lent_to.is_none();
        let health = if is_usable { "Healthy" } else { "Unhealthy" };
        let slots = (0..shares).map(|number| Slot {
            id: format!("{}{number}", slots_of(&gpu.device.key())),
            health: health.to_owned(),
        });
        offers.entry(ours.to_owned()).or_default().slots.extend(slots.clone());
        if let Some(profile) =
            gpu.device.name.as_deref().and_then(mig_profile).filter(|_| gpu.device.is_mig_instance())
        {
            offers.entry(format!("{MIG_PREFIX}{profile}")).or_default().slots.extend(slots.take(1));
        }
    }
    offers
}

/// A slot of each of the GPUs, so that the kubelet blames a failed GPU on the right pods.
fn prefer(choice: &Choice, gpus: &[DeviceKey]) -> Selection {
    let mut ids = choice.required.clone();
    let lacking =
        gpus.iter().map(slots_of).filter(|prefix| !choice.required.iter().any(|id| id.starts_with(prefix)));
    ids.extend(
        lacking.filter_map(|prefix| choice.available.iter().find(|id| id.starts_with(&prefix)).cloned()),
    );
    ids.truncate(choice.size.max(0) as usize);
    Selection { ids }
}

/// Serves a resource, and tells the kubelet of it.
pub async fn start(plugin: &Arc<Plugin>, resource: &str) -> Result<Served, String> {
    let service = Service { plugin: plugin.clone(), resource: resource.to_owned() };
    let served = Served::start(plugin.kubelet.socket(resource), DevicePluginServer::new(service))?;
    plugin.kubelet.register(resource).await.map(|()| served)
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<Offer, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Nothing>) -> Result<Response<Options>, Status> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(
        &self,
        _: Request<Nothing>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let mut offers = self.plugin.offers.subscribe();
        offers.mark_changed();
        let changes = stream::unfold((offers, self.resource.clone()), |(mut offers, resource)| async {
            offers.changed().await.ok()?;
            let offer = offers.borrow_and_update().get(&resource).cloned().unwrap_or_default();
            Some((Ok(offer), (offers, resource)))
        });
        Ok(Response::new(changes.boxed()))
    }

    /// What is wrong is said when it comes to allocating.
    async fn get_preferred_allocation(
        &self,
        choices: Request<Choices>,
    ) -> Result<Response<Selections>, Status> {
        let mut containers = Vec::new();
        for choice in choices.into_inner().containers {
            let admitted = self.plugin.admit(&self.resource, choice.size.max(0) as usize, false).await;
            let gpus =
                admitted.iter().flat_map(|(_, grant)| &grant.gpus).map(|gpu| DeviceKey(gpu.uuid.clone()));
            containers.push(prefer(&choice, &Vec::from_iter(gpus)));
        }
        Ok(Response::new(Selections { containers }))
    }

    async fn allocate(&self, selections: Request<Selections>) -> Result<Response<Allocations>, Status> {
        let refused = |cause: String| {
            tracing::warn!("{cause}");
            Status::failed_precondition(format!("gpuyard: {cause}"))
        };
        let mut containers = Vec::new();
        for selection in selections.into_inner().containers {
            let admitted = self.plugin.admit(&self.resource, selection.ids.len(), true).await;
            let (position, grant) = admitted.map_err(|failure| refused(failure.to_string()))?;
            let given = self.plugin.shared.handover().give(&position.to_string(), grant).map_err(refused)?;
            let cdi_devices = given.cdi_devices.into_iter().map(|name| CdiDevice { name }).collect();
            containers.push(Allocation { variables: given.variables, cdi_devices });
        }
        Ok(Response::new(Allocations { containers }))
    }
}
