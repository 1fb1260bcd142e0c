//! The extender's decisions, with the test in the place of kube-scheduler and the API server.

use fastrand::Rng;
use gpuyard_core::inventory::{Device, DeviceKind, Memory};
use gpuyard_core::units::Bytes;
use serde_json::{Value, json};

use super::filter::{Question, filter};
use super::queue::Queue;
use crate::model::objects::{Node, ObjectName};
use crate::model::records::{Gpu, Ledger, Report, now};
use crate::model::view::View;

const GPU: &str = "nvidia.com/gpu";
const MEMORY: &str = "gpuyard.io/gpu-memory";

struct Cluster {
    view: View,
    queue: Queue,
    nodes: Vec<String>,
}

fn card(node: &str, index: u32) -> Device {
    let memory = Some(Memory::own(Bytes::gib(80), None, Bytes::gib(80)));
    Device {
        index,
        uuid: Some(format!("GPU-{node}-{index}")),
        name: Some("H100".into()),
        memory,
        ..Device::default()
    }
}

fn pod(name: &str, limits: Value) -> Value {
    let spec = json!({"schedulerName": "gpuyard", "containers": [{"resources": {"limits": limits}}]});
    json!({"metadata": {"name": name, "namespace": "team", "uid": name}, "spec": spec})
}

fn ranked(mut pod: Value, priority: i32) -> Value {
    pod["spec"]["priority"] = priority.into();
    pod
}

fn gang(name: &str, size: usize, limits: &Value) -> Vec<Value> {
    let member = |number| {
        let mut member = pod(&format!("{name}-{number}"), limits.clone());
        member["metadata"]["labels"] = json!({
            "scheduling.x-k8s.io/pod-group": name,
            "pod-group.scheduling.sigs.k8s.io/min-available": size.to_string(),
        });
        member
    };
    (0..size).map(member).collect()
}

impl Cluster {
    fn with(sizes: &[u32]) -> Self {
        let mut cluster =
            Self { view: View::new(GPU), queue: Queue::new("gpuyard".into()), nodes: Vec::new() };
        for (number, size) in sizes.iter().enumerate() {
            let name = format!("n{number}");
            cluster.add_node(&name, (0..*size).map(|index| card(&name, index)).collect());
        }
        cluster
    }

    fn add_node(&mut self, name: &str, devices: Vec<Device>) {
        let gpus = devices.into_iter().map(|device| Gpu { device, ..Gpu::default() }).collect();
        let site = self.view.edit(name);
        site.node = Some(Node::default());
        site.report = Some(Ok(Report { time_ms: now(), gpus, ..Report::default() }));
        self.nodes.push(name.to_owned());
    }

    fn create(&mut self, pod: &Value) {
        self.view.set_pod(serde_json::from_value(pod.clone()).unwrap());
    }

    /// Gives the pod's GPUs once it is bound, or else the nodes' reasons.
    fn schedule(&mut self, pod: &Value) -> Result<Vec<String>, String> {
        self.create(pod);
        let question: Question =
            serde_json::from_value(json!({"Pod": pod, "NodeNames": self.nodes})).unwrap();
        let answer = filter(&mut self.view, &mut self.queue, &question);
        if answer.node_names.is_empty() {
            return Err(answer.failed_and_unresolvable_nodes.into_values().collect());
        }
        let uid = question.pod.uid();
        let (site, booking) =
            self.view.booked_for(uid).map(|(site, booking)| (site, booking.clone())).next().unwrap();
        let node = self.view.sites[site].name.clone();
        assert!(answer.node_names.contains(&node.as_str()));
        let ledger = self.view.edit(&node).ledger.get_or_insert(Ok(Ledger::default()));
        ledger.as_mut().unwrap().bookings.insert(uid.to_owned(), booking.clone());
        let mut bound = pod.clone();
        bound["spec"]["nodeName"] = node.into();
        self.create(&bound);
        Ok(booking.gpus.into_iter().map(|gpu| gpu.0).collect())
    }
}

#[test]
fn two_gangs_that_each_need_the_cluster_do_not_take_half_each() {
    let mut cluster = Cluster::with(&[8, 8]);
    let [red, blue] = ["red", "blue"].map(|name| gang(name, 2, &json!({GPU: 8})));
    assert!(cluster.schedule(&red[0]).unwrap_err().contains("needs 2 pods, and has 1"));
    assert!(cluster.schedule(&blue[0]).is_err());
    assert!(cluster.schedule(&red[1]).is_ok());
    assert!(cluster.schedule(&blue[1]).unwrap_err().contains("no room"));

    // A new extender holds the rest of the gang's room before it gives anything else out.
    cluster.view.assume("red-0", None);
    cluster.queue = Queue::new("gpuyard".into());
    assert!(cluster.schedule(&pod("single", json!({GPU: 1}))).is_err());
    assert!(cluster.schedule(&red[0]).is_ok());
}

#[test]
fn random_mixes_of_gangs_and_single_pods_all_run_to_their_end() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let mut cluster = Cluster::with(&[4, 4, 8]);
        let job = |number| {
            let (size, gpus) =
                rng.choice([(1, 1), (1, 2), (1, 8), (2, 4), (4, 4), (3, 2), (8, 1), (5, 3)]).unwrap();
            let limits =
                if gpus == 1 && rng.bool() { json!({GPU: 1, MEMORY: "30Gi"}) } else { json!({GPU: gpus}) };
            let priority = rng.i32(0..2);
            gang(&format!("job{number}"), size.min(if gpus == 3 { 4 } else { 8 }), &limits)
                .into_iter()
                .map(|pod| ranked(pod, priority))
                .collect()
        };
        let mut jobs: Vec<Vec<Value>> = (0..8).map(job).collect();
        let mut waiting: Vec<_> = jobs.concat();
        while !jobs.is_empty() {
            // kube-scheduler goes on until nothing more is bound. A gang's pods are all asked about once before any is placed.
            for _ in 0..jobs.len() + 2 {
                rng.shuffle(&mut waiting);
                waiting.retain(|pod| cluster.schedule(pod).is_err());
            }
            let runs = |job: &Vec<Value>| job.iter().filter(|pod| !waiting.contains(pod)).count();
            assert!(
                jobs.iter().all(|job| [0, job.len()].contains(&runs(job))),
                "seed {seed}: a gang runs in part"
            );
            let ended = jobs
                .iter()
                .position(|job| runs(job) > 0)
                .unwrap_or_else(|| panic!("seed {seed}: nothing runs"));
            for pod in jobs.remove(ended) {
                cluster.view.forget_pod(pod["metadata"]["uid"].as_str().unwrap());
            }
        }
        assert!(cluster.schedule(&pod("last", json!({GPU: 8}))).is_ok(), "seed {seed}: a hold is left");
    }
}

#[test]
fn room_is_kept_for_an_urgent_pod_from_lower_ones_alone() {
    let mut cluster = Cluster::with(&[2]);
    let low = |name| pod(name, json!({GPU: 1}));
    let urgent = ranked(pod("urgent", json!({GPU: 2})), 9);
    assert!(cluster.schedule(&low("a")).is_ok() && cluster.schedule(&low("b")).is_ok());
    assert!(cluster.schedule(&urgent).is_err());
    cluster.view.forget_pod("a");
    assert!(cluster.schedule(&low("c")).unwrap_err().contains("higher priority"));
    assert!(cluster.schedule(&ranked(low("equal"), 9)).is_ok());
    cluster.view.forget_pod("equal");
    cluster.view.forget_pod("b");
    assert!(cluster.schedule(&low("c")).is_err());
    assert!(cluster.schedule(&urgent).is_ok());
}

#[test]
fn no_room_is_kept_for_a_pod_that_could_never_run() {
    let mut cluster = Cluster::with(&[2]);
    assert!(cluster.schedule(&ranked(pod("huge", json!({GPU: 4})), 9)).is_err());
    assert!(cluster.schedule(&pod("low", json!({GPU: 2}))).is_ok());
}

#[test]
fn a_quota_counts_whole_gpus_and_every_share() {
    let mut cluster = Cluster::with(&[8]);
    let quota = json!({"metadata": {}, "spec": {"hard": {"requests.gpuyard.io/gpu-memory": "80Gi"}}});
    let name = ObjectName { namespace: "team".into(), name: "quota".into() };
    cluster.view.quotas.set(name, Some(&serde_json::from_value(quota).unwrap()));
    assert!(cluster.schedule(&pod("whole", json!({GPU: 4}))).unwrap_err().contains("320G"));
    assert!(cluster.schedule(&pod("wide", json!({GPU: 4, MEMORY: "75Gi"}))).is_err());
    for member in [0, 1, 0].map(|number| gang("pair", 2, &json!({GPU: 1})).remove(number)) {
        assert!(cluster.schedule(&member).is_err());
    }
    assert!(cluster.schedule(&pod("shares", json!({GPU: 3, MEMORY: "20Gi"}))).is_ok());
    assert!(
        cluster.schedule(&pod("more", json!({GPU: 1, MEMORY: "21Gi"}))).unwrap_err().contains("20G left")
    );
    cluster.view.forget_pod("shares");
    assert!(cluster.schedule(&pod("one", json!({GPU: 1}))).is_ok());
}

#[test]
fn a_whole_gpu_is_a_card_and_a_profile_is_a_slice() {
    let mut cluster = Cluster::with(&[1]);
    let slice = |(slot, profile): (u32, &str)| Device {
        kind: DeviceKind::MigInstance { slot, shares_memory: false },
        uuid: Some(format!("MIG-{slot}")),
        name: Some(format!("H100 MIG {profile}")),
        memory: Some(Memory::own(Bytes::gib(10), None, Bytes::gib(10))),
        ..Device::default()
    };
    cluster.add_node("mig", (0..).zip(["1g.10gb+me", "1g.10gb", "1g.10gb"]).map(slice).collect());
    assert_eq!(cluster.schedule(&pod("first", json!({GPU: 1}))).unwrap(), ["GPU-n0-0"]);
    assert!(cluster.schedule(&pod("second", json!({GPU: 1}))).is_err());
    assert_eq!(
        cluster.schedule(&pod("two", json!({"nvidia.com/mig-1g.10gb": 2}))).unwrap(),
        ["MIG-1", "MIG-2"]
    );
    assert!(
        cluster
            .schedule(&pod("third", json!({"nvidia.com/mig-1g.10gb": 1})))
            .unwrap_err()
            .contains("1g.10gb")
    );
    assert_eq!(cluster.schedule(&pod("media", json!({"nvidia.com/mig-1g.10gb.me": 1}))).unwrap(), ["MIG-0"]);
}

#[test]
fn a_node_of_nvidias_plugin_takes_as_many_whole_gpu_pods_as_it_has_gpus() {
    let mut cluster = Cluster::with(&[1]);
    cluster.view.edit("old").node = Some(Node { nvidias: [(GPU.to_owned(), 2)].into(), ..Node::default() });
    cluster.nodes.push("old".into());
    let placed = (0..5).filter(|number| cluster.schedule(&pod(&number.to_string(), json!({GPU: 1}))).is_ok());
    assert_eq!(placed.count(), 3);
    for uid in ["0", "1", "2"] {
        cluster.view.forget_pod(uid);
    }
    assert!(cluster.schedule(&pod("shares", json!({GPU: 2, MEMORY: "1Gi"}))).is_err());
}

#[test]
fn a_gangs_replaced_pod_gets_past_room_that_is_kept_for_one_who_waits_for_that_gang() {
    let mut cluster = Cluster::with(&[8, 8]);
    let low = gang("low", 2, &json!({GPU: 8}));
    let urgent: Vec<_> = gang("urgent", 2, &json!({GPU: 8})).into_iter().map(|pod| ranked(pod, 9)).collect();
    let bound = [&low[0], &low[1], &low[0], &urgent[0], &urgent[1]].map(|pod| cluster.schedule(pod).is_ok());
    assert_eq!(bound, [false, true, true, false, false]);
    cluster.view.forget_pod("low-0");
    assert!(cluster.schedule(&pod("single", json!({GPU: 1}))).unwrap_err().contains("higher priority"));
    assert!(cluster.schedule(&low[0]).is_ok());
}

#[test]
fn a_gang_keeps_to_its_preferred_node_and_parts_for_host_ports() {
    let nodes = |change: &dyn Fn(&mut Value)| {
        let mut cluster = Cluster::with(&[8, 8]);
        let mut members = gang("pair", 2, &json!({GPU: 1}));
        members.iter_mut().for_each(change);
        assert!(cluster.schedule(&members[0]).is_err());
        let mut nodes = [1, 0].map(|at| cluster.schedule(&members[at]).unwrap()[0][4..6].to_owned());
        nodes.sort();
        nodes
    };
    assert_eq!(nodes(&|pod| pod["spec"]["containers"][0]["ports"] = json!([{"hostPort": 80}])), ["n0", "n1"]);
    for node in ["n0", "n1"] {
        let wish = json!([{"preference": {"matchFields": [{"operator": "In", "values": [node]}]}}]);
        let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wish}});
        assert_eq!(nodes(&|pod| pod["spec"]["affinity"] = affinity.clone()), [node, node]);
    }
}
