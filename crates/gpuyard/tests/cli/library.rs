//! The library on the stand-in driver. The loader reads `LD_LIBRARY_PATH` only at start, so the test runs itself again.

use std::path::PathBuf;

use gpuyard::*;
use serde_json::{Value, json};

use crate::rig::{GIB, Process, Rig, assert_has, is_inside, until};

#[test]
fn discovered_devices_are_all_found_measured_and_never_waited_for() {
    if is_inside() {
        return inside();
    }
    let mut rig = Rig::new(4);
    rig.variables.push(("CUDA_VISIBLE_DEVICES", "3,1,2".to_owned()));
    rig.run_inside();
}

fn inside() {
    let path = PathBuf::from(std::env::var_os("LD_LIBRARY_PATH").unwrap()).join("node.json");
    let mut node: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let devices = GpuDevice::discover().unwrap();
    let uuids: Vec<_> = devices.iter().map(|device| json!(device.uuid())).collect();
    assert_eq!(uuids, [3, 1, 2].map(|gpu| node["gpus"][gpu]["uuid"].clone()), "though they share a name");
    assert!((79 * GIB..=80 * GIB).contains(&devices[0].memory().unwrap()));

    let mut set = |gpu: usize, field: &str, value: Value| {
        node["gpus"][gpu][field] = value;
        std::fs::write("draft", node.to_string()).unwrap();
        std::fs::rename("draft", &path).unwrap();
    };
    let balancer = LoadBalancer::new(devices, SelectionStrategy::LeastLoaded);
    set(3, "processes", json!([{"pid": 1, "bytes": 70 * GIB, "utilization": 95}]));
    until("the outsider shows", || {
        balancer.identify_overloaded_devices().iter().map(|load| load.device_index).eq([0])
    });
    assert_eq!(balancer.suggest_device(20 * GIB).unwrap().index(), 1);

    set(1, "errors", json!({"memory": "GPU_IS_LOST"}));
    until("the lost GPU is avoided", || balancer.select_device().unwrap().index() == 2);

    set(2, "errors", json!({"memory": "HANG"}));
    until("its readings expire, and no other's", || {
        balancer.get_device_loads().iter().filter(|load| load.measured).map(|load| load.device_index).eq([0])
    });
    assert_ne!(balancer.select_device().unwrap().index(), 1);
}

#[test]
fn the_parts_of_a_nodes_labels_merge_into_the_whole() {
    if !is_inside() {
        let rig = Rig::new(2);
        rig.edit_node(|node| node["gpus"][1]["mig"] = crate::labels::partitioned());
        return rig.run_inside();
    }
    let yaml = "flags: {migStrategy: mixed, gfd: {noTimestamp: true}}\nsharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}";
    let config = LabelConfig::from_yaml(yaml).unwrap();
    let parts: Vec<Box<dyn Labeler>> = vec![
        Box::new(TimestampLabeler::new(false)),
        Box::new(NvmlLabeler::new(&config)),
        Box::new(VgpuLabeler::new()),
    ];
    let whole = NodeLabeler::new(&config).labels().unwrap();
    assert_eq!(merge(parts).labels().unwrap(), whole);
    assert_eq!(whole["nvidia.com/gpu.product"], "Stand-in-H100-SHARED");

    let (devices, sharing) = (discover().unwrap(), &config.sharing);
    let resources = ResourceLabeler::new(&devices, MigStrategy::Mixed, sharing);
    let counts = MigDeviceCounts::from([("1c.3g.40gb".to_owned(), 2), ("1g.10gb.me".to_owned(), 1)]);
    assert_eq!(resources.mig_device_counts().unwrap(), counts);
    let mig = |instance, count| {
        MigLabeler::new(&devices[1], &devices[instance], count, MigStrategy::Mixed, sharing)
    };
    let (unshared, shared) =
        (GpuLabeler::without_sharing(&devices[1], 2), GpuLabeler::new(&devices[0], 2, sharing));
    let strategy = Labels::from([("nvidia.com/mig.strategy", "mixed")]);
    let by_hand =
        merge([&unshared as &dyn Labeler, &shared, &mig(2, 2), &mig(4, 1), &strategy]).labels().unwrap();
    assert_eq!(by_hand, resources.labels().unwrap());
    assert!(by_hand.iter().all(|(key, value)| whole[key] == *value));
    assert_eq!(unshared.labels().unwrap()["nvidia.com/gpu.replicas"], "0");
    assert_has(merge([mig(2, 2), mig(0, 1)]).labels().unwrap_err().to_string(), "no profile");
}

#[test]
fn labels_are_written_sorted_and_only_if_all_are_legal() {
    let (mut labels, mut written) = (Labels::from([("example.com/b", ""), ("a", "1")]), Vec::new());
    assert_eq!((labels.write_to(&mut written).unwrap(), &written[..]), (19, &b"a=1\nexample.com/b=\n"[..]));
    assert_eq!(serde_json::from_value::<Labels>(json!({"a": "1", "example.com/b": ""})).unwrap(), labels);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("labels");
    labels.write_to_file(&path).unwrap();
    labels.insert("a", "1\nforged=2");
    assert!(matches!(labels.write_to_file(&path), Err(LabelError::Illegal { .. })));
    assert_eq!(std::fs::read(&path).unwrap(), written);
}

#[test]
fn a_detector_reads_its_own_processs_ring_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let start = || {
        Process::start(std::process::Command::new("sleep").arg("600").env("GPUYARD_PHASES", folder.path()))
    };
    let (trainer, neighbour) = (start(), start());
    let [detector, other] = [&trainer, &neighbour].map(|process| PhaseDetector::new(process.0.id()));
    let mut words = [0_u64; 192];
    words[0] = u64::from_le_bytes(*b"gyring01");
    words[1] = trainer.0.id().into();
    words[7] = 4;
    words[13] = u64::MAX;
    std::fs::write(folder.path().join("ring"), words.map(u64::to_le_bytes).concat()).unwrap();
    until("it is read", || detector.detect() == Some((WorkloadPhase::OptimizerStep, PhaseSource::Hook)));
    assert_eq!(other.detect(), Some((WorkloadPhase::Unknown, PhaseSource::Proc)));
    drop(trainer);
    assert_eq!((detector.detect(), detector.phase().to_string()), (None, "Unknown".to_owned()));
}
