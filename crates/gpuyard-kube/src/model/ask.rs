//! What a pod wants of GPUs.

use std::collections::BTreeSet;
use std::ops::Range;

use gpuyard_core::request::{Instances, Needs};
use gpuyard_core::units::Bytes;

use crate::model::objects::{Container, Pod, amount};

pub const MEMORY: &str = "gpuyard.io/gpu-memory";
/// With a profile such as `1g.10gb`, it is NVIDIA's name for those MIG instances.
pub const MIG_PREFIX: &str = "nvidia.com/mig-";
pub const MOST_GPUS: u32 = 256;
/// Less is a number of mebibytes that has lost its unit.
const LEAST_MEMORY: Bytes = Bytes::mib(1);

#[derive(Debug, Clone, PartialEq)]
pub struct Ask {
    /// The name under which it asks.
    pub resource: String,
    pub needs: Needs,
    /// Those that want GPUs, in the order in which the kubelet asks for them, each with its part of the pod's.
    pub containers: Vec<(String, Range<usize>)>,
}

fn of_container(container: &Container, resource: &str) -> Result<(usize, Option<Bytes>), String> {
    let read = |key: &str| {
        let bad = |value: &serde_json::Value| {
            format!(
                "{key} is {}, which isn't a quantity",
                value.to_string().chars().take(40).collect::<String>()
            )
        };
        container.wants(key).map(|value| amount(value).ok_or_else(|| bad(value))).transpose()
    };
    let (gpus, memory) =
        (read(resource)?.unwrap_or(0.0), read(MEMORY)?.map(|bytes| Bytes(bytes.ceil() as u64)));
    match memory {
        _ if gpus.fract() != 0.0 || gpus > MOST_GPUS.into() => {
            Err(format!("{resource} must be a whole number up to {MOST_GPUS}; {MEMORY} shares a GPU"))
        }
        Some(_) if gpus == 0.0 => {
            Err(format!("{MEMORY} is for each GPU, so it needs `{resource}: 1` beside it"))
        }
        Some(memory) if memory < LEAST_MEMORY => {
            Err(format!("{MEMORY} is {} bytes; give it a unit, as in 20Gi", memory.0))
        }
        _ => Ok((gpus as usize, memory)),
    }
}

/// The one that the pod asks for: ours, or a MIG profile's.
fn resource_of<'a>(pod: &'a Pod, ours: &'a str) -> Result<&'a str, String> {
    let containers = pod.spec.init_containers.iter().chain(&pod.spec.containers);
    let amounts = containers
        .flat_map(|container| container.resources.limits.iter().chain(&container.resources.requests));
    let names: BTreeSet<_> = amounts
        .filter(|(name, value)| (*name == ours || name.starts_with(MIG_PREFIX)) && amount(value) != Some(0.0))
        .map(|(name, _)| name.as_str())
        .collect();
    match Vec::from_iter(names)[..] {
        [] => Ok(ours),
        [only] => Ok(only),
        [one, other, ..] => {
            Err(format!("it asks for both {one} and {other}, and a pod can have only one kind"))
        }
    }
}

impl Ask {
    /// `None` if it wants no GPU.
    pub fn of(pod: &Pod, ours: &str) -> Result<Option<Self>, String> {
        let resource = resource_of(pod, ours)?;
        let inits = pod.spec.init_containers.iter().map(|container| (container, container.is_sidecar()));
        let (mut containers, mut memories, mut taken) = (Vec::new(), Vec::new(), 0);
        for (container, lasts) in inits.chain(pod.spec.containers.iter().map(|container| (container, true))) {
            let (gpus, memory) = of_container(container, resource)
                .map_err(|problem| format!("in container {}, {problem}", container.name))?;
            if gpus > 0 {
                containers.push((container.name.clone(), taken..taken + gpus));
                memories.push(memory);
                taken += if lasts { gpus } else { 0 };
            }
        }
        let Some(gpus) = containers.iter().map(|(_, part)| part.end).max() else { return Ok(None) };
        memories.dedup();
        let [mem] = memories[..] else {
            return Err(format!("its containers must all ask for the same {MEMORY}, or none of them"));
        };
        let (cpus, ram) = pod.cpus_and_ram();
        let instances = match (resource.strip_prefix(MIG_PREFIX), mem) {
            (Some(profile), _) => Instances::Only(profile.to_owned()),
            (None, Some(_)) => Instances::Allowed,
            (None, None) => Instances::Never,
        };
        // Spreading shares, as on one server, would leave a cluster no whole GPU.
        Ok(Some(Self {
            resource: resource.to_owned(),
            needs: Needs {
                gpus: gpus as u32,
                mem,
                instances,
                cpus,
                ram,
                books_compute: true,
                ..Needs::default()
            },
            containers,
        }))
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::*;

    fn ask(spec: Value) -> Result<Option<Ask>, String> {
        Ask::of(&Pod::deserialize(json!({"spec": spec})).unwrap(), "gpu")
    }

    fn wanting(name: &str, limits: Value) -> Value {
        json!({"name": name, "resources": {"limits": limits}})
    }

    #[test]
    fn containers_that_run_together_get_different_gpus() {
        let mut sidecar = wanting("side", json!({"gpu": "1"}));
        sidecar["restartPolicy"] = "Always".into();
        let inits = [sidecar, wanting("init", json!({"gpu": "3", "cpu": "4"}))];
        let mains =
            [wanting("plain", json!({"cpu": "1500m"})), wanting("main", json!({"gpu": 2, "cpu": "3"}))];
        let found = ask(json!({"initContainers": inits, "containers": mains})).unwrap().unwrap();
        assert_eq!(
            found.containers.iter().map(|(_, part)| part.clone()).collect::<Vec<_>>(),
            [0..1, 1..4, 1..3]
        );
        assert_eq!((found.needs.gpus, found.needs.cpus.0), (4, 4500));
        assert_eq!(ask(json!({"containers": [mains[0]]})), Ok(None));
    }

    #[test]
    fn what_the_pod_as_a_whole_requests_comes_first() {
        let main = wanting("main", json!({"gpu": "1", "cpu": "1", "memory": "1Gi"}));
        let spec =
            json!({"containers": [main], "resources": {"requests": {"cpu": "8"}}, "overhead": {"cpu": "1"}});
        let needs = ask(spec).unwrap().unwrap().needs;
        assert_eq!((needs.cpus.0, needs.ram), (9000, Bytes::gib(1)));
    }

    #[test]
    fn a_malformed_request_has_a_reason() {
        let cases = [
            (json!({"gpu": "500m"}), "whole number"),
            (json!({"gpu": "lots"}), "isn't a quantity"),
            (json!({MEMORY: "20Gi"}), "needs `gpu: 1`"),
            (json!({"gpu": "1", MEMORY: "20k"}), "give it a unit"),
            (json!({"gpu": "1", MEMORY: "20Gi"}), "the same"),
        ];
        for (limits, reason) in cases {
            let said = ask(json!({"containers": [wanting("a", limits), wanting("b", json!({"gpu": "1"}))]}))
                .unwrap_err();
            assert!(said.contains(reason), "{said}");
        }
    }
}
