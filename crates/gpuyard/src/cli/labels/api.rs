//! The NodeFeature object as a destination.

use anyhow::{Context, ensure};
use gpuyard_core::labels::go;
use gpuyard_kube::{Access, NodeFeature, Target};

use super::flags::{self, Given};

pub fn open(given: &Given) -> anyhow::Result<NodeFeature> {
    let named = |flag| given.text(flag).filter(|name| !name.is_empty());
    let target = Target {
        node: named(&flags::NODE_NAME).context(
            "a NodeFeature object needs the node's name; set --node-name or NODE_NAME. For a file instead, add \
             --use-node-feature-api=false, and with that --output= prints the labels",
        )?,
        namespace: given.text(&flags::NAMESPACE).unwrap_or_else(|| "default".to_owned()),
        pod: named(&flags::POD_NAME),
    };
    let requests_per_second = given.value(&flags::KUBE_API_QPS, flags::fraction).unwrap_or(5.0);
    let burst = given.value(&flags::KUBE_API_BURST, go::integer).unwrap_or(10);
    ensure!(burst > 0 || requests_per_second <= 0.0, "--kube-api-burst is {burst}, and it must be 1 or more");
    let access = Access {
        kubeconfig: named(&flags::KUBECONFIG).map(Into::into),
        requests_per_second: if requests_per_second == 0.0 { 5.0 } else { requests_per_second },
        burst: burst.clamp(1, u32::MAX.into()) as u32,
    };
    Ok(NodeFeature::new(&access, target)?)
}
