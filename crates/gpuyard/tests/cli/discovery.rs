use serde_json::{Value, json};

use crate::rig::{GIB, Rig, assert_has, text, until};

#[test]
fn without_a_gpu_a_job_runs_on_the_cpu_with_one_line_of_notice() {
    let rig = Rig::without_gpus();
    for fault in [json!({}), json!({"init": "DRIVER_NOT_LOADED"})] {
        // With a real card on the bus, a driver that isn't loaded is a broken one.
        if fault != json!({}) && gpuyard_probe::nvidia::has_nvidia_hardware() {
            continue;
        }
        rig.edit_node(|node| node["errors"] = fault);
        let output = rig.output("run --mem 20G -- echo hello");
        assert_eq!(text(&output.stdout), "hello\n");
        assert_eq!(text(&output.stderr), "gpuyard: no GPU found, so the job runs on the CPU\n");
        assert_eq!(rig.json("gpus"), json!([]));
        assert_has(rig.fails("run --gpus 1 -- true", 125), "this machine has no GPU");
        rig.ok("daemon stop");
    }
}

#[test]
fn a_missing_library_is_a_machine_without_gpus() {
    let rig = Rig::new(1);
    std::fs::remove_file(rig.path("node/libnvidia-ml.so.1")).unwrap();
    // What is left is this machine's own driver, if it has one.
    let own = gpuyard::discover().map(|devices| devices.is_empty());
    assert_eq!(text(&rig.output("gpus --json").stdout) == "[]\n", own == Ok(true));
    assert!(own.is_ok() || gpuyard_probe::nvidia::has_nvidia_hardware(), "{own:?}");
}

#[test]
fn gpus_reports_memory_and_topology() {
    let rig = Rig::new(4);
    rig.edit_node(|node| {
        node["gpus"][0]["nvlinks"] = json!([1, 1]);
        node["gpus"][1]["nvlinks"] = json!([0, 0]);
        node["gpus"][3]["cpus"] = json!([3, 64, 130]);
    });
    let gpus = rig.json("gpus");
    assert_eq!(gpus[3]["uuid"], rig.node()["gpus"][3]["uuid"]);
    assert_eq!((&gpus[3]["numa_node"], &gpus[3]["cpus"]), (&json!(1), &json!([3, 64, 130])));
    assert_eq!(gpus[0]["memory"]["total_bytes"], 80 * GIB);
    assert_eq!(gpus[0]["memory"]["reserved_bytes"], GIB / 2);
    assert_eq!(gpus[0]["links"][0], json!({"peer": 1, "pcie": "switch", "nvlinks": 2}));
    assert_eq!(gpus[0]["links"][1], json!({"peer": 2, "pcie": "system", "nvlinks": 0}));
    assert_eq!(gpus[2]["links"][2], json!({"peer": 3, "pcie": "switch", "nvlinks": 18}));
}

#[test]
fn memory_and_process_lists_are_enough_in_any_version() {
    for calls in [
        "nvmlDeviceGetMemoryInfo,nvmlDeviceGetComputeRunningProcesses",
        "nvmlDeviceGetMemoryInfo_v2,nvmlDeviceGetComputeRunningProcesses_v2",
    ] {
        let rig = Rig::without_gpus();
        rig.install(&[
            "--gpus",
            "2",
            "--only",
            &format!("nvmlInit_v2,nvmlDeviceGetCount_v2,nvmlDeviceGetHandleByIndex_v2,{calls}"),
        ]);
        let others = [rig.outsider(0, "--alloc 30G"), rig.outsider(0, "--alloc 40G")];
        assert_eq!(rig.ok("run --mem 20G -- testjob --alloc 19G"), rig.on(1));
        assert_eq!(rig.ok("run -- testjob"), rig.on(1));
        let gpu = &rig.json("gpus")[0];
        assert_eq!([&gpu["uuid"], &gpu["name"], &gpu["utilization_percent"]], [&Value::Null; 3]);
        assert!(
            others.iter().all(|other| gpu["owners"]
                .as_array()
                .unwrap()
                .iter()
                .any(|owner| owner["pid"] == other.0.id()))
        );
    }
}

#[test]
fn a_long_process_list_is_read_whole() {
    let rig = Rig::new(1);
    let processes: Value =
        (0..300).map(|number| json!({"pid": 5_000_000 + number, "bytes": 1 << 20})).collect();
    rig.edit_node(|node| node["gpus"][0]["processes"] = processes);
    assert_eq!(rig.json("gpus")[0]["owners"].as_array().unwrap().len(), 300);
}

#[test]
fn mig_instances_are_scheduled_and_their_parent_is_not() {
    let rig = Rig::new(2);
    let uuid = |slot: u32| format!("MIG-{:08x}-0000-0000-0000-{:012x}", fastrand::u32(..), slot);
    let uuids = [uuid(0), uuid(2), uuid(3)];
    let instance = |position: usize, slot: u32, gi: u32, gib: u64| json!({"index": slot, "uuid": uuids[position], "gi_id": gi, "ci_id": slot, "attributes": {"memory_mib": gib << 10, "gi_slices": gib / 10}});
    let devices = [instance(0, 0, 1, 40), instance(1, 2, 2, 10), instance(2, 3, 2, 10)];
    rig.edit_node(|node| {
        node["gpus"][0]["mig"] =
            json!({"enabled": true, "pending": true, "restricted": true, "max_devices": 7, "devices": devices})
    });

    assert_eq!(rig.ok("run --mem 8G -- testjob --alloc 7G").trim(), uuids[1].replace("MIG-", "on "));
    assert_eq!(rig.ok("run -- testjob"), rig.on(1));
    assert_has(rig.fails("run --gpus 2 -- true", 125), "only one MIG instance");
    let placed = [(); 3].map(|()| rig.reaches(rig.hold(""), "running")["mig_slot"].clone());
    assert_eq!(placed, [Value::Null, json!(0), json!(2)]);
    rig.waits_for(rig.hold(""), "GPU 0:0 is held");
    let parent = &rig.json("gpus")[0];
    assert_eq!(
        (&parent["healthy"], &parent["mig_instances"][0]["utilization_percent"]),
        (&json!(true), &Value::Null)
    );
}

#[test]
fn a_gpu_in_mig_mode_with_no_instances_has_no_room() {
    let rig = Rig::new(1);
    rig.partition(0, &[]);
    let gpu = &rig.json("gpus")[0];
    assert_eq!((&gpu["memory"]["available_bytes"], &gpu["healthy"]), (&json!(0), &json!(true)));
    let table = rig.ok("gpus");
    assert!(table.contains("no instances") && !table.contains("79.5G"), "{table}");
}

#[test]
fn gpus_that_report_one_uuid_get_a_job_each() {
    let rig = Rig::new(3);
    rig.edit_node(|node| node["gpus"][1]["uuid"] = node["gpus"][0]["uuid"].clone());
    let jobs =
        ["", "--uuids", ""].map(|words| rig.submit(&format!("{words} -- testjob --alloc 70G --hold 600s")));
    until("each has a GPU's memory", || jobs.iter().all(|job| rig.log(*job).starts_with("on ")));
    let gpus = rig.json("gpus");
    for gpu in gpus.as_array().unwrap() {
        let [owner] = &gpu["owners"].as_array().unwrap()[..] else { panic!("{gpus:#}") };
        assert!(owner["whole"] == true && owner["used_bytes"].as_u64() > Some(70 * GIB), "{gpus:#}");
    }
    assert_has(text(&rig.output("doctor").stdout), "GPU 1 has the same UUID as another");
}

#[test]
fn mig_instances_that_report_one_uuid_get_no_jobs() {
    let rig = Rig::new(1);
    let lines = rig.partition(0, &[20, 20, 10]);
    rig.edit_node(|node| {
        let instances = &mut node["gpus"][0]["mig"]["devices"];
        instances[1]["uuid"] = instances[0]["uuid"].clone();
    });
    assert_eq!(rig.ok("run -- testjob"), lines[2]);
    assert_eq!(rig.ok("gpus").matches("same UUID").count(), 2);
}

#[test]
fn memory_that_the_system_retains_is_free_only_on_a_gpu_that_is_a_numa_node() {
    let rig = Rig::new(2);
    rig.edit_node(|node| {
        for gpu in &[0, 1] {
            node["gpus"][gpu]["retained_bytes"] = (30 * GIB).into();
        }
        node["gpus"][1]["own_numa_node"] = 2.into();
    });
    let gpus = rig.json("gpus");
    let figures =
        |gpu: usize| ["used_bytes", "available_bytes"].map(|name| gpus[gpu]["memory"][name].clone());
    assert_eq!([figures(0), figures(1)], [[30 * GIB, 99 * GIB / 2], [30 * GIB, 159 * GIB / 2]]);
    let findings = text(&rig.output("doctor").stdout);
    assert_has(&findings, "GPU 0 has 30G in use by no process");
    assert_has(&findings, "GPU 1 is a NUMA node, and the 30G");
    assert_eq!(rig.ok("run -- testjob"), rig.on(1));
    assert_eq!(rig.ok("run --mem 70G -- testjob --alloc 69G"), rig.on(1));

    let _outsider = rig.outsider(1, "--alloc 20G");
    until("it is seen", || rig.json("gpus")[1]["owners"][0]["kind"] == "process");
    rig.waits_for(rig.hold("--mem 70G"), "GPU 1 has 58.8G free");
}

#[test]
fn heat_and_throttling_are_read_with_only_the_newer_calls_or_only_the_deprecated_ones() {
    let least = "nvmlInit_v2,nvmlDeviceGetCount_v2,nvmlDeviceGetHandleByIndex_v2,nvmlDeviceGetMemoryInfo";
    let (older, newer) = (
        "nvmlDeviceGetTemperature,nvmlDeviceGetCurrentClocksThrottleReasons",
        "nvmlDeviceGetTemperatureV,nvmlDeviceGetCurrentClocksEventReasons",
    );
    let (both, retired) = (format!("{older},{newer}"), json!({"deprecated": "DEPRECATED"}));
    for (calls, errors) in [(older, json!({})), (newer, json!({})), (&both, retired)] {
        let rig = Rig::without_gpus();
        rig.install(&["--gpus", "1", "--only", &format!("{least},{calls}")]);
        rig.edit_node(|node| (node["gpus"][0]["throttle_reasons"], node["errors"]) = (0x40.into(), errors));
        let gpu = &rig.json("metrics --interval 100ms")["gpus"][0];
        assert_eq!(
            json!([gpu["temperature_celsius"], gpu["throttling"]]),
            json!([34.0, ["thermal"]]),
            "{calls}"
        );
    }
}

#[test]
fn pitfall_per_process_memory_is_unavailable() {
    let rig = Rig::new(1);
    rig.edit_node(|node| node["hide_process_memory"] = true.into());
    let _other = rig.outsider(0, "--alloc 20G");
    let job = rig.submit("--mem 30G -- testjob --alloc 29G --hold 600s");
    until("it has allocated", || !rig.log(job).is_empty());
    let owners = rig.json("gpus")[0]["owners"].clone();
    assert_eq!(
        [&owners[0]["used_bytes"], &owners[1]["used_bytes"], &rig.job(job)["gpu_memory_used_bytes"]],
        [&Value::Null; 3]
    );
    rig.ok("run --mem 28G -- testjob --alloc 27G");
    rig.waits_for(rig.hold("--mem 30G"), "28.8G free");
}

#[test]
fn pitfall_no_framebuffer_figures() {
    let rig = Rig::new(3);
    rig.edit_node(|node| {
        for (gpu, name) in ["NVIDIA GB10", "NVIDIA GB10", "Unheard-of"].into_iter().enumerate() {
            node["gpus"][gpu]["name"] = name.into();
            node["gpus"][gpu]["memory_bytes"] = Value::Null;
        }
        node["gpus"][0]["errors"] = json!({"memory": "GPU_IS_LOST"});
    });
    assert_eq!(rig.ok("run --mem 64M -- testjob"), rig.on(1));
    assert_eq!(rig.ok("run --model gb10 -- testjob"), rig.on(1));
    let gpus = rig.json("gpus");
    assert_eq!(
        (&gpus[0]["memory"], &gpus[1]["memory"]["unified"], &gpus[2]["memory"]),
        (&Value::Null, &json!(true), &Value::Null)
    );
    assert_has(rig.fails("run --model unheard --mem 1G -- true", 125), "leave out --mem");
    assert_eq!(rig.ok("run --model unheard -- testjob"), rig.on(2));
}

#[test]
fn pitfall_a_listed_pid_is_not_ours() {
    let rig = Rig::new(1);
    let bystander = crate::rig::Process::start(rig.program("sleep").arg("600"));
    let listed = json!([{"pid": 5_000_000, "bytes": 30 * GIB}, {"pid": bystander.0.id(), "bytes": 10 * GIB}]);
    rig.edit_node(|node| node["gpus"][0]["processes"] = listed);
    let (fits, too_big) = (rig.hold("--mem 30G"), rig.hold("--mem 40G"));
    rig.reaches(fits, "running");
    rig.waits_for(too_big, "pid 5000000 (owner unknown, 30G)");
    rig.ok("cancel 1 2");
    assert!(crate::rig::is_alive(bystander.0.id()));
}
