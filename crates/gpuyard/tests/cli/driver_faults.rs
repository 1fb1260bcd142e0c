use serde_json::json;

use crate::rig::{Rig, assert_has, text, until};

#[test]
fn pitfall_one_gpu_falls_off_the_bus() {
    let rig = Rig::new(4);
    let victim = crate::rig::succeed(rig.command("submit -- sleep 600").env("CUDA_VISIBLE_DEVICES", "2"))
        .trim()
        .parse()
        .unwrap();
    rig.reaches(victim, "running");
    rig.edit_node(|node| node["gpus"][2]["errors"] = json!({"handle": "GPU_IS_LOST"}));
    until("its owner is told", || rig.job(victim)["warnings"].to_string().contains("its GPU 2 failed"));
    let gpus = rig.json("gpus");
    assert_eq!([0, 1, 2, 3].map(|gpu| gpus[gpu]["healthy"] == true), [true, true, false, true]);
    assert_eq!(gpus[2]["uuid"], rig.node()["gpus"][2]["uuid"]);

    rig.ok(&format!("cancel {victim}"));
    assert_eq!(rig.ok("run --gpus 3 -- testjob"), rig.on(0) + &rig.on(1) + &rig.on(3));
    let all = rig.submit("--gpus 4 -- testjob");
    rig.waits_for(all, "GPU 2 is out of use: lost");
    assert_has(text(&rig.output("doctor").stdout), "nvidia-smi -r -i 2");
    rig.edit_node(|node| node["gpus"][2]["errors"] = json!({}));
    rig.ok(&format!("wait {all}"));
}

#[test]
fn when_a_gpu_drops_off_the_list_a_number_means_one_gpu_and_the_change_is_said() {
    let rig = Rig::new(4);
    rig.configure("exclude = [3]");
    let running = rig.hold("--pin 1");
    rig.reaches(running, "running");
    rig.edit_node(|node| node["gpus"][0]["unlisted"] = true.into());
    until("it is seen", || rig.json("gpus")[3]["healthy"] == false);
    assert_eq!(rig.job(running)["gpus"], json!([0]));

    let pinned = rig.output("run --pin 1 -- testjob");
    let masked = rig.command("run -- testjob").env("CUDA_VISIBLE_DEVICES", "1").output().unwrap();
    for output in [pinned, masked] {
        assert_eq!(text(&output.stdout), rig.on(2));
        assert_has(
            text(&output.stderr),
            "no longer lists what was GPU 0, so the others are renumbered: 1 is now 0",
        );
    }
    assert_eq!(text(&rig.output("run -- true").stderr), "");
    assert_has(rig.ok("daemon status"), "renumbered");
    let gpus = rig.json("gpus");
    assert_eq!([0, 1, 2, 3].map(|gpu| gpus[gpu]["excluded"] == true), [false, false, true, false]);

    rig.edit_node(|node| node["gpus"][2]["xids"] = json!([48]));
    until("the Xid is its own GPU's", || rig.json("gpus")[1]["healthy"] == false);
    assert_eq!(rig.json("gpus")[2]["healthy"], true);
    rig.edit_node(|node| node["gpus"][0]["unlisted"] = false.into());
    until("it is back", || rig.job(running)["gpus"] == json!([1]));
    assert!(!rig.ok("gpus").contains("renumbered"));
}

#[test]
fn impossible_readings_are_absent_and_in_no_sum() {
    let rig = Rig::new(2);
    rig.edit_node(|node| {
        let gpu = &mut node["gpus"][0];
        gpu["celsius"] = 644_245_923.into();
        gpu["memory_celsius"] = 511.into();
        gpu["milliwatts"] = u32::MAX.into();
        gpu["limit_milliwatts"] = u32::MAX.into();
        gpu["clocks_mhz"] = json!([u32::MAX, 65_535]);
        gpu["ecc_errors"] = json!([u64::MAX, u64::MAX]);
        gpu["throttle_reasons"] = u64::MAX.into();
        gpu["recovery_action"] = u32::MAX.into();
        gpu["processes"] = json!([{"pid": 5_000_000, "bytes": 1, "utilization": 50}]);
        gpu["lies"] = json!({
            "utilization": 4000, "free_bytes": 1u64 << 60, "millijoules": u64::MAX,
            "process_bytes": u64::MAX - 4095, "process_utilization": 4000,
        });
    });
    let metrics = rig.json("metrics --interval 100ms");
    let absent = "temperature_celsius memory_temperature_celsius power_watts power_limit_watts energy_joules \
        core_clock_mhz memory_clock_mhz ecc_corrected ecc_uncorrected throttling needs_recovery utilization_percent \
        memory_busy_percent memory memory_bytes problem";
    for field in absent.split(' ') {
        assert_eq!(metrics["gpus"][0].get(field), Some(&json!(null)), "{field}");
    }
    for field in ["gpu_memory_bytes", "gpu_utilization_percent", "gpu_power_watts"] {
        assert_eq!(metrics["processes"][0].get(field), Some(&json!(null)), "{field}");
    }
    let system = |field: &str| metrics["system"][field].as_f64().unwrap();
    assert!(system("temperature_celsius") < 127.0 && system("power_watts") < 10_000.0, "{metrics:#}");
    assert_eq!([system("gpu_utilization"), system("gpu_memory_mb")], [0.0, 0.0]);
    assert_eq!(rig.ok("run --mem 70G -- testjob"), rig.on(1));
}

#[test]
fn a_gpu_with_bad_memory_gets_no_jobs() {
    let rig = Rig::new(3);
    rig.edit_node(|node| {
        node["gpus"][0]["row_remapping_failed"] = true.into();
        node["gpus"][1]["errors"] = json!({"memory": "RESET_REQUIRED"});
    });
    assert_eq!(rig.ok("run -- testjob"), rig.on(2));
}

#[test]
fn pitfall_a_driver_call_never_returns() {
    let rig = Rig::new(2);
    rig.configure("driver_deadline = \"500ms\"");
    let running = rig.hold("");
    rig.reaches(running, "running");
    rig.edit_node(|node| node["errors"] = json!({"count": "HANG"}));
    assert_eq!(rig.json("gpus")[0]["stale"], true);
    let held = rig.submit("-- true");
    rig.waits_for(held, "no answer within");
    assert_eq!(rig.json("ps").as_array().unwrap().len(), 2);
    rig.ok("run --gpus 0 -- true");
    rig.ok(&format!("cancel {running}"));

    rig.edit_node(|node| node["errors"] = json!({}));
    rig.ok(&format!("wait {held}"));
    until("the figures are fresh", || rig.json("gpus")[0]["stale"] == false);
}

#[test]
fn one_gpu_that_hangs_holds_up_no_other() {
    for from_the_start in [false, true] {
        let rig = Rig::new(3);
        if !from_the_start {
            rig.ok("gpus");
        }
        rig.edit_node(|node| node["gpus"][0]["errors"] = json!({"all": "HANG"}));
        assert_eq!(rig.ok("run --gpus 2 -- testjob"), rig.on(1) + &rig.on(2));
        let gpus = rig.json("gpus");
        assert_eq!([0, 1, 2].map(|gpu| gpus[gpu]["stale"] == true), [true, false, false]);
        let all = rig.submit("--gpus 3 -- testjob");
        rig.waits_for(all, "GPU 0 is out of use: not answering");
        rig.edit_node(|node| node["gpus"][0]["errors"] = json!({}));
        rig.ok(&format!("wait {all}"));
    }
}

#[test]
fn a_driver_that_hangs_from_the_start_is_not_a_machine_without_gpus() {
    let rig = Rig::new(1);
    rig.edit_node(|node| node["errors"] = json!({"init": "HANG"}));
    let (possible, impossible) = (rig.submit("-- testjob"), rig.submit("--gpus 2 -- testjob"));
    rig.waits_for(possible, "driver");
    rig.edit_node(|node| node["errors"] = json!({}));
    assert_has(rig.fails(&format!("wait {possible} {impossible}"), 1), "can never be met");
    assert_eq!(rig.log(possible), rig.on(0));
}

#[test]
fn pitfall_driver_and_library_mismatch() {
    let rig = Rig::new(2);
    let survivor = rig.submit("-- testjob --until ./done");
    until("it has started", || !rig.log(survivor).is_empty());

    // As in an upgrade: the file is replaced, what has it loaded works on, and nothing new can start.
    let mut upgraded = rig.node();
    upgraded["errors"] = json!({"init": "LIB_RM_VERSION_MISMATCH"});
    upgraded["library_version"] = "580.65.06".into();
    rig.write("upgraded.json", &upgraded.to_string());
    rig.install(&["--node", rig.path("upgraded.json").to_str().unwrap()]);
    until("it is noticed", || rig.json("gpus")[0]["stale"] == true);

    let held = rig.submit("-- testjob");
    rig.waits_for(held, "library (580.65.06) does not match the kernel's driver (");
    assert!(!rig.job(held)["reason"].to_string().contains("unknown"));
    assert_eq!(rig.output("doctor").status.code(), Some(1));
    rig.write("done", "");
    rig.ok(&format!("wait {survivor}"));

    rig.kill_daemon();
    rig.waits_for(rig.submit("-- testjob"), "does not match");
    rig.edit_node(|node| node["errors"] = json!({}));
    rig.ok("wait 2 3");
}

#[test]
fn a_damaged_library_is_a_broken_driver() {
    let rig = Rig::new(1);
    std::fs::write(rig.path("node/libnvidia-ml.so.1"), "cut short").unwrap();
    rig.waits_for(rig.submit("-- true"), "GPU jobs are held");
    assert_has(rig.fails("gpus", 1), "libnvidia-ml.so.1");
}
