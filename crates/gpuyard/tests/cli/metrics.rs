use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::rig::{GIB, Process, Rig, assert_has, until};

#[test]
fn gpus_add_up_and_what_one_cannot_report_is_null() {
    let rig = Rig::new(3);
    rig.edit_node(|node| {
        let gpus = &mut node["gpus"];
        gpus[0]["processes"] = json!([{"pid": 1, "bytes": 10 * GIB, "utilization": 80}]);
        gpus[0]["celsius"] = json!(126);
        gpus[0]["milliwatts"] = json!(250_500);
        gpus[0]["limit_milliwatts"] = Value::Null;
        gpus[1]["milliwatts"] = Value::Null;
        gpus[2]["errors"] = json!({"all": "GPU_IS_LOST"});
    });
    let metrics = rig.json("metrics --interval 100ms");
    let (system, gpus) = (&metrics["system"], &metrics["gpus"]);
    assert_eq!([&system["gpu_utilization"], &system["gpu_memory_mb"]], [&json!(40.0), &json!(10240)]);
    assert_eq!(
        [&gpus[0]["power_watts"], &gpus[1]["power_watts"], &gpus[2]["memory"]],
        [&json!(250.5), &Value::Null, &Value::Null]
    );
    assert_eq!(gpus[0]["temperature_celsius"], 126.0);
    assert_has(rig.ok("metrics --interval 100ms"), "lost");
    rig.fails("daemon status", 1);
    serde_json::from_value::<gpuyard::Metrics>(metrics).unwrap();
}

#[test]
fn a_watch_keeps_the_peak_and_goes_on_while_the_driver_hangs() {
    let rig = Rig::new(1);
    let mut watch = Process::start(rig.command("metrics --watch --interval 100ms").stdout(Stdio::piped()));
    let mut lines = BufReader::new(watch.0.stdout.take().unwrap()).lines();
    let mut shows = |what: &str, holds: fn(&Value) -> bool| {
        until(what, || holds(&serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap()));
    };
    let outsider = rig.outsider(0, "--alloc 4G");
    shows("it has allocated", |line| line["gpus"][0]["memory"]["allocated_memory_mb"] == 4796);
    drop(outsider);
    shows("only the peak is left", |line| {
        let memory = &line["gpus"][0]["memory"];
        memory["allocated_memory_mb"] == 0 && memory["peak_memory_mb"] == 4796
    });
    rig.edit_node(|node| node["gpus"][0]["errors"] = json!({"memory": "HANG"}));
    for _ in 0..3 {
        shows("the host goes on", |line| {
            line["gpus"][0]["stale"] == true
                && line["system"]["gpu_memory_mb"].is_null()
                && line["system"]["memory_usage_mb"].is_u64()
        });
    }
    rig.edit_node(|node| node["gpus"][0]["errors"] = json!({}));
    shows("the GPU is back", |line| {
        line["gpus"][0]["stale"] == false && line["gpus"][0]["memory"]["peak_memory_mb"] == 4796
    });
}

#[test]
fn free_memory_is_fragmented_when_it_is_too_small_for_the_processes_around() {
    let rig = Rig::new(3);
    rig.edit_node(|node| {
        node["gpus"][0]["processes"] = json!([{"pid": 1, "bytes": 70 * GIB}, {"pid": 2, "bytes": 2 * GIB}]);
        node["gpus"][1]["processes"] = json!([{"pid": 3, "bytes": 20 * GIB}, {"pid": 4, "bytes": 5 * GIB}]);
    });
    let figures = |field: &str| {
        let metrics = rig.json("metrics --interval 100ms");
        [0, 1, 2].map(|gpu| metrics["gpus"][gpu]["memory"][field].as_f64())
    };
    assert_eq!(figures("fragmentation"), [Some(0.5), Some(0.25), Some(0.0)]);
    assert_eq!(figures("allocation_failures"), [None; 3]);
    let greedy = rig.submit("-- testjob --alloc 90G");
    assert!(rig.reaches(greedy, "failed")["suggested_mem_bytes"].is_null());
    assert_eq!(figures("allocation_failures"), [Some(0.0), Some(0.0), Some(1.0)]);
}

#[test]
fn history_outlasts_the_daemon() {
    let rig = Rig::new(2);
    assert_eq!(rig.json("metrics --since 1h"), json!([]));
    rig.submit("-- testjob --alloc 4G --busy 60 --hold 600s");
    let has_it = |point: &Value| {
        point["gpus"][0]["memory_peak_mb"] == 4796 && point["gpus"][0]["utilization_percent"] == 60.0
    };
    until("it is recorded", || rig.json("metrics --since 1h").as_array().unwrap().iter().any(has_it));
    rig.stop_everything();
    let table = rig.ok("metrics --since 1h");
    assert_has(table.lines().find(|line| line.starts_with("GPU 0 memory")).unwrap(), "4.7G");
    rig.fails("daemon status", 1);
}
