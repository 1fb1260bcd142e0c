//! Preparing claims for the kubelet, which finds the driver by its socket.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuyard_core::units::Bytes;
use hyper::body::Incoming;
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use tower::Service;

use super::slices::device_name;
use super::{DRIVER, claim};
use crate::api::Kind;
use crate::grpc::Served;
use crate::grpc::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use crate::grpc::dra::{ClaimName, Claims, Preparation, Preparations, PreparedDevice, Release, Releases};
use crate::grpc::registration::registration_server::{Registration, RegistrationServer};
use crate::grpc::registration::{Identity, Nothing, Verdict};
use crate::model::objects::ObjectName;
use crate::model::records::{Gpu, Report};
use crate::node::grants::{self, Grant, Portion};
use crate::node::{Complaint, Shared};
use crate::retry::{Failure, persist};

/// The kubelet sends the socket's path, with `%2F` for each slash, as the host's name. That is valid only before an `@`.
const SOCKET: &str = "plugins_registry/gpu@gpuyard.io.sock";

/// The kubelet waits for 45 seconds, and after a failure doesn't ask again for a minute.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone)]
struct Driver {
    shared: Arc<Shared>,
    reports: watch::Receiver<Report>,
}

/// It never returns. It begins with the first sample, since nothing can be prepared before.
pub async fn serve(shared: Arc<Shared>, mut reports: watch::Receiver<Report>) {
    let path = shared.settings.kubelet_dir.join(SOCKET);
    let driver = Driver { shared, reports: reports.clone() };
    let route = tower::service_fn(move |request: hyper::Request<Incoming>| {
        match request.uri().path().starts_with("/pluginregistration.") {
            true => RegistrationServer::new(driver.clone()).call(request),
            false => DraPluginServer::new(driver.clone()).call(request),
        }
    });
    let (mut served, mut complaint) = (None::<Served>, Complaint::default());
    while reports.changed().await.is_ok() {
        if !served.as_ref().is_some_and(Served::is_reachable) {
            let started = Served::start(path.clone(), route.clone());
            complaint.set(started.as_ref().err().cloned());
            served = started.ok();
        }
    }
}

#[tonic::async_trait]
impl Registration for Driver {
    async fn get_info(&self, _: Request<Nothing>) -> Result<Response<Identity>, Status> {
        Ok(Response::new(Identity {
            kind: "DRAPlugin".to_owned(),
            name: DRIVER.to_owned(),
            versions: vec!["v1.DRAPlugin".to_owned()],
        }))
    }

    async fn notify_registration_status(
        &self,
        verdict: Request<Verdict>,
    ) -> Result<Response<Nothing>, Status> {
        match verdict.into_inner() {
            Verdict { is_registered: true, .. } => tracing::info!("the kubelet has registered {DRIVER}"),
            Verdict { error, .. } => tracing::warn!("the kubelet refuses {DRIVER}: {error}"),
        }
        Ok(Response::new(Nothing {}))
    }
}

#[tonic::async_trait]
impl DraPlugin for Driver {
    async fn node_prepare_resources(
        &self,
        claims: Request<Claims>,
    ) -> Result<Response<Preparations>, Status> {
        let mut by_uid = BTreeMap::new();
        let began = Instant::now();
        for claim in claims.into_inner().claims {
            let patience = PATIENCE.saturating_sub(began.elapsed());
            let preparation = match persist(patience, || self.prepare(&claim)).await {
                Ok(devices) => Preparation { devices, error: String::new() },
                Err(cause) => {
                    tracing::warn!("can't prepare claim {}/{}: {cause}", claim.namespace, claim.name);
                    Preparation { devices: Vec::new(), error: format!("gpuyard: {cause}") }
                }
            };
            by_uid.insert(claim.uid, preparation);
        }
        Ok(Response::new(Preparations { by_uid }))
    }

    async fn node_unprepare_resources(&self, claims: Request<Claims>) -> Result<Response<Releases>, Status> {
        let by_uid: BTreeMap<_, _> =
            claims.into_inner().claims.into_iter().map(|claim| (claim.uid, Release::default())).collect();
        self.shared.handover().take_back(|grant| by_uid.contains_key(&grant.owner));
        Ok(Response::new(Releases { by_uid }))
    }
}

impl Driver {
    async fn prepare(
        &self,
        ClaimName { namespace, name, uid }: &ClaimName,
    ) -> Result<Vec<PreparedDevice>, Failure> {
        let name = ObjectName { namespace: namespace.clone(), name: name.clone() };
        let found = self.shared.server.get(Kind::ResourceClaim, &name).await?;
        let found = found
            .filter(|claim| claim.metadata.uid.as_ref() == Some(uid))
            .ok_or(Failure::Refused("it has been deleted".to_owned()))?;
        let report = self.reports.borrow().clone();
        let node = &self.shared.settings.node;
        let mut handover = self.shared.handover();

        // A kubelet that has restarted asks again for claims whose pods run, whatever has become of their GPUs.
        let (own, others): (Vec<_>, Vec<_>) =
            handover.grants().map(|(_, grant)| grant).partition(|grant| grant.owner == *uid);
        let pods = claim::pods_of(&found);
        let mut grants = BTreeMap::<String, Grant>::new();
        for result in claim::allocated(&found) {
            let request = grants::Request {
                claim: name.clone(),
                name: result.request().to_owned(),
                is_admins: result.admin_access,
            };
            let is_same = |grant: &&&Grant| {
                grant.claim.as_ref() == Some(&request)
                    && grant.gpus.iter().any(|it| device_name(&it.uuid) == result.device)
            };
            if let Some(earlier) = own.iter().find(is_same) {
                grants.insert(request.name, Grant { pods: pods.clone(), ..(*earlier).clone() });
                continue;
            }
            let gpu = usable_gpu(&report, &result).map_err(Failure::Refused)?;
            let portion = Portion {
                uuid: gpu.device.key().0,
                memory: claim::share_of(&found, &result),
                total: gpu.device.memory.map(|memory| memory.total),
                consumed: result.consumed(),
                share: result.share.clone(),
            };
            if !result.admin_access {
                check_room(gpu, &portion, others.iter().copied().chain(grants.values()))
                    .map_err(Failure::Busy)?;
            }
            let new =
                || Grant { owner: uid.clone(), pods: pods.clone(), gpus: Vec::new(), claim: Some(request) };
            let portions = &mut grants.entry(result.request().to_owned()).or_insert_with(new).gpus;
            // A request for several shares can be given them on one GPU.
            match portions.iter_mut().find(|other| other.uuid == portion.uuid) {
                Some(other) => other.memory = other.memory.zip(portion.memory).map(|(one, more)| one + more),
                None => portions.push(portion),
            }
        }

        let mut devices = Vec::new();
        for (request, grant) in grants {
            let mut names = handover.give(&request, grant.clone()).map_err(Failure::Refused)?.cdi_devices;
            let mut own = names.pop();
            for (portion, cdi_device) in grant.gpus.into_iter().zip(names) {
                let name = device_name(&portion.uuid);
                devices.push(PreparedDevice {
                    requests: vec![request.clone()],
                    pool: node.clone(),
                    name,
                    cdi_devices: [cdi_device].into_iter().chain(own.take()).collect(),
                    share: portion.share,
                });
            }
        }
        Ok(devices)
    }
}

fn usable_gpu<'a>(report: &'a Report, result: &claim::Allocated) -> Result<&'a Gpu, String> {
    let gpu = report.gpus.iter().find(|gpu| device_name(&gpu.device.key().0) == result.device);
    let gpu = gpu.ok_or_else(|| format!("this node has no device {}; delete the pod", result.device))?;
    match (&report.problem, gpu.device.problem().filter(|_| !result.admin_access)) {
        (Some(problem), _) => Err(format!("no GPU is offered, since {problem}")),
        (None, Some(problem)) => {
            Err(format!("its GPU {} can't be used: {problem}; delete the pod", gpu.device.label()))
        }
        (None, None) => Ok(gpu),
    }
}

/// The scheduler forgets a claim that is deleted by force, though its pod  may still run.
fn check_room<'a>(gpu: &Gpu, new: &Portion, others: impl Iterator<Item = &'a Grant>) -> Result<(), String> {
    if let Some(pod) = &gpu.lent_to {
        return Err(format!("a device plugin has given GPU {} to pod {pod}", gpu.device.label()));
    }
    let key = gpu.device.key();
    let mut shares: Vec<_> = others
        .filter(|grant| grant.books())
        .filter_map(|grant| Some(grant.portion_of(&key)?.memory))
        .collect();
    shares.push(new.memory);
    let sum = shares.iter().copied().sum::<Option<Bytes>>();
    match sum.zip(gpu.device.memory).is_some_and(|(sum, memory)| sum <= memory.capacity())
        || shares.len() == 1
    {
        true => Ok(()),
        false => Err(format!("GPU {} is still held by the pod of another claim", gpu.device.label())),
    }
}
