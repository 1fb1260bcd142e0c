//! The device plugin's side of gRPC.
//!
//! The kubelet only counts devices, so each GPU is offered as several slots. Which GPUs a container gets is up to the ledger.

use std::convert::Infallible;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use futures_util::stream;
use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::units::Bytes;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixListener;
use tokio::task::{JoinHandle, JoinSet};
use tonic::server::Grpc;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::kubelet::OPTIONS;
use super::messages::{
    Allocation, Allocations, CdiDevice, Choice, Choices, Nothing, Offer, Selection, Selections, Slot,
};
use super::{Agent, Handover};
use crate::records::Report;

const SLOT_PREFIX: &str = "gpuyard-";

/// It stops serving, and hangs up on the kubelet, when it is dropped.
pub struct Plugin {
    server: JoinHandle<()>,
    inode: u64,
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.server.abort();
    }
}

pub fn slots_of(gpu: &DeviceKey) -> String {
    format!("{SLOT_PREFIX}{}-", gpu.0)
}

pub fn is_slot(id: &str) -> bool {
    id.starts_with(SLOT_PREFIX)
}

pub fn offer(report: &Report, shares: u32) -> Offer {
    let slots = report.gpus.iter().flat_map(|gpu| {
        let is_usable = report.problem.is_none() && gpu.device.problem().is_none() && gpu.lent_to.is_none();
        let health = if is_usable { "Healthy" } else { "Unhealthy" };
        (0..shares).map(move |number| Slot {
            id: format!("{}{number}", slots_of(&gpu.device.key())),
            health: health.to_owned(),
        })
    });
    Offer { slots: slots.collect() }
}

/// `total` is the memory of the largest of `gpus`.
fn hand_over(
    handover: &Handover,
    gpus: &[DeviceKey],
    memory: Option<Bytes>,
    total: Option<Bytes>,
) -> Allocation {
    let (uuids, mut allocation) =
        (gpus.iter().map(|gpu| gpu.0.as_str()).collect::<Vec<_>>().join(","), Allocation::default());
    let visible = match handover {
        Handover::Variable => uuids.clone(),
        Handover::Cdi(kind) => {
            allocation.cdi_devices =
                gpus.iter().map(|gpu| CdiDevice { name: format!("{kind}={}", gpu.0) }).collect();
            // CUDA's images set it to `all`, and the toolkit would honour that too.
            "void".to_owned()
        }
    };
    let fraction =
        memory.zip(total).map(|(memory, total)| format!("{:.4}", memory.0 as f64 / total.0.max(1) as f64));
    let variables = [
        ("NVIDIA_VISIBLE_DEVICES", Some(visible)),
        ("GPUYARD_GPU_UUIDS", Some(uuids)),
        ("GPUYARD_MEM_BYTES", memory.map(|memory| memory.0.to_string())),
        ("GPUYARD_MEM_FRACTION", fraction),
    ];
    allocation.variables =
        variables.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
    allocation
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

impl Plugin {
    pub async fn start(agent: &Arc<Agent>) -> Result<Self, String> {
        let path = agent.kubelet.socket();
        _ = std::fs::remove_file(&path);
        let listen = || Ok((UnixListener::bind(&path)?, std::fs::metadata(&path)?.ino()));
        let (listener, inode) = listen()
            .map_err(|error: std::io::Error| format!("can't listen on {}: {error}", path.display()))?;
        let plugin = Self { server: tokio::spawn(serve(listener, agent.clone())), inode };
        agent.kubelet.register(&agent.server.cluster.resource).await.map(|()| plugin)
    }

    /// False once the kubelet has restarted.
    pub fn is_reachable(&self, agent: &Agent) -> bool {
        !self.server.is_finished()
            && std::fs::metadata(agent.kubelet.socket()).is_ok_and(|socket| socket.ino() == self.inode)
    }
}

async fn serve(listener: UnixListener, agent: Arc<Agent>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let agent = agent.clone();
        let service = hyper::service::service_fn(move |request| route(agent.clone(), request));
        connections.spawn(
            hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service),
        );
    }
}

async fn route(
    agent: Arc<Agent>,
    request: hyper::Request<Incoming>,
) -> Result<hyper::Response<tonic::body::Body>, Infallible> {
    let agent = &*agent;
    Ok(match request.uri().path().strip_prefix("/v1beta1.DevicePlugin/").unwrap_or_default() {
        "GetDevicePluginOptions" => {
            Grpc::new(ProstCodec::default())
                .unary(service_fn(|_: Request<Nothing>| async { Ok(Response::new(OPTIONS)) }), request)
                .await
        }
        "ListAndWatch" => {
            let watch = |_: Request<Nothing>| async {
                let mut offers = agent.offer.subscribe();
                offers.mark_changed();
                Ok(Response::new(stream::unfold(offers, |mut offers| async {
                    offers.changed().await.ok()?;
                    let offer = offers.borrow_and_update().clone();
                    Some((Ok(offer), offers))
                })))
            };
            Grpc::new(ProstCodec::default()).server_streaming(service_fn(watch), request).await
        }
        "GetPreferredAllocation" => {
            Grpc::new(ProstCodec::default()).unary(service_fn(|asked| choose(agent, asked)), request).await
        }
        "Allocate" => {
            Grpc::new(ProstCodec::default()).unary(service_fn(|asked| allocate(agent, asked)), request).await
        }
        _ => Status::unimplemented("gpuyard's device plugin has no such method").into_http(),
    })
}

/// What is wrong is said when it comes to allocating.
async fn choose(agent: &Agent, choices: Request<Choices>) -> Result<Response<Selections>, Status> {
    let mut containers = Vec::new();
    for choice in choices.into_inner().containers {
        let gpus =
            agent.admit(choice.size.max(0) as usize, false).await.map(|(gpus, _)| gpus).unwrap_or_default();
        containers.push(prefer(&choice, &gpus));
    }
    Ok(Response::new(Selections { containers }))
}

async fn allocate(agent: &Agent, selections: Request<Selections>) -> Result<Response<Allocations>, Status> {
    let mut containers = Vec::new();
    for selection in selections.into_inner().containers {
        let refused = |failure| Status::failed_precondition(format!("gpuyard: {failure}"));
        let (gpus, memory) = agent
            .admit(selection.ids.len(), true)
            .await
            .map_err(refused)
            .inspect_err(|status| tracing::warn!("{}", status.message()))?;
        let state = agent.state();
        let sizes = state
            .report
            .gpus
            .iter()
            .filter(|gpu| gpus.contains(&gpu.device.key()))
            .filter_map(|gpu| Some(gpu.device.memory?.total));
        containers.push(hand_over(&agent.settings.handover, &gpus, memory, sizes.max()));
    }
    Ok(Response::new(Allocations { containers }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_cdi_only_the_named_devices_reach_a_container() {
        let gpus = ["GPU-a", "GPU-b"].map(|uuid| DeviceKey(uuid.to_owned()));
        let given = hand_over(
            &Handover::Cdi("nvidia.com/gpu".to_owned()),
            &gpus,
            Some(Bytes::gib(20)),
            Some(Bytes::gib(80)),
        );
        assert_eq!(
            given.cdi_devices.iter().map(|device| &device.name).collect::<Vec<_>>(),
            ["nvidia.com/gpu=GPU-a", "nvidia.com/gpu=GPU-b"]
        );
        assert_eq!(
            [&given.variables["NVIDIA_VISIBLE_DEVICES"], &given.variables["GPUYARD_MEM_FRACTION"]],
            ["void", "0.2500"]
        );
    }
}
