use serde_json::{Value, json};

use crate::rig::{Rig, assert_has, until};

#[test]
fn pitfall_a_programs_xid_takes_no_gpu_out_of_use() {
    let rig = Rig::new(1);
    let job = rig.hold("--mem 1G");
    rig.reaches(job, "running");
    rig.edit_node(|node| node["gpus"][0]["xids"] = json!([31, 13, 31]));
    until("it is seen", || rig.json("gpus")[0]["concerns"].to_string().contains("Xid 31"));
    assert_eq!(rig.ok("run --mem 1G -- testjob"), rig.on(0));
    assert_eq!((&rig.json("gpus")[0]["healthy"], &rig.job(job)["warnings"]), (&json!(true), &json!([])));
}

#[test]
fn a_hardware_xid_shows_on_the_job_that_it_killed_and_lasts_until_a_reset() {
    let rig = Rig::new(2);
    rig.edit_node(|node| node["gpus"][0]["loaded_ms"] = 0.into());
    let victim = rig.submit("-- testjob --until ./done --exit 1");
    until("it has started", || !rig.log(victim).is_empty());
    rig.edit_node(|node| node["gpus"][0]["xids"] = json!([48]));
    rig.write("done", "");
    rig.reaches(victim, "failed");
    until("its owner is told", || rig.job(victim)["warnings"].to_string().contains("Xid 48"));
    assert_eq!(rig.ok("run -- testjob"), rig.on(1));

    // Neither a new reader nor a new daemon forgets it.
    rig.edit_node(|node| node["errors"] = json!({"count": "UNINITIALIZED"}));
    until("the driver has failed", || rig.json("gpus")[1]["stale"] == true);
    rig.edit_node(|node| node["errors"] = json!({}));
    rig.kill_daemon();
    let both = rig.submit("--gpus 2 -- testjob");
    rig.waits_for(both, "GPU 0 is out of use: faulty (Xid 48");
    let now = rig.job(both)["submitted_ms"].clone();
    rig.edit_node(|node| node["gpus"][0]["loaded_ms"] = now);
    rig.ok(&format!("wait {both}"));
}

#[test]
fn a_fault_outlasts_a_gpu_that_comes_and_goes_but_not_its_owners_word() {
    let rig = Rig::new(1);
    rig.ok("gpus");
    rig.edit_node(|node| {
        node["gpus"][0]["xids"] = json!([119]);
        node["gpus"][0]["errors"] = json!({"handle": "TIMEOUT"});
    });
    assert_has(rig.ok("gpus"), "lost");
    rig.edit_node(|node| node["gpus"][0]["errors"] = json!({}));
    assert_has(rig.ok("gpus"), "Xid 119");
    assert_has(rig.ok("metrics --interval 100ms"), "faulty (Xid 119");
    rig.ok("daemon stop --forget-faults");
    assert_eq!(rig.ok("run -- testjob"), rig.on(0));
}

#[test]
fn an_xid_that_needs_a_reset_is_a_fault_and_the_driver_judges_nvlink_errors() {
    let rig = Rig::new(4);
    rig.edit_node(|node| [0, 2, 3].iter().for_each(|gpu| node["gpus"][gpu]["recovery_action"] = 0.into()));
    rig.ok("gpus");
    rig.edit_node(|node| {
        for (gpu, code) in [140, 145, 145, 149].into_iter().enumerate() {
            node["gpus"][gpu]["xids"] = json!([code]);
        }
        node["gpus"][3]["recovery_action"] = 4.into();
    });
    until("all are seen", || rig.json("gpus")[3]["problem"].to_string().contains("asks for a reset"));
    let gpus = rig.json("gpus");
    assert_eq!([0, 1, 2, 3].map(|gpu| gpus[gpu]["healthy"] == true), [false, false, true, false]);
    assert_has(gpus[2]["concerns"].to_string(), "Xid 145");
}

#[test]
fn an_imex_domain_that_needs_recovery_is_only_a_concern() {
    let rig = Rig::new(1);
    rig.edit_node(|node| node["gpus"][0]["recovery_action"] = 5.into());
    let gpu = &rig.json("gpus")[0];
    assert_eq!(gpu["healthy"], true);
    assert_has(gpu["concerns"].to_string(), "IMEX");
}

#[test]
fn a_fault_that_the_disk_refused_is_written_later() {
    let rig = Rig::new(1);
    rig.ok("gpus");
    // No file can be renamed over a folder, not even by root.
    let file = rig.state_dir().join("faults.json");
    std::fs::create_dir(&file).unwrap();
    rig.edit_node(|node| node["gpus"][0]["xids"] = json!([48]));
    until("it is seen", || rig.ok("gpus").contains("Xid 48"));
    assert_has(rig.ok("daemon status"), "faults.json");
    std::fs::remove_dir(&file).unwrap();
    until("it is written", || file.exists());
    rig.kill_daemon();
    assert_has(rig.ok("gpus"), "Xid 48");
}

#[test]
fn a_fault_outlasts_a_daemon_that_never_saw_its_gpu_and_an_impossible_energy_count() {
    let rig = Rig::new(2);
    rig.edit_node(|node| node["gpus"][0]["loaded_ms"] = (gpuyard_agent::now().0 - 1000).into());
    rig.ok("gpus");
    rig.edit_node(|node| {
        node["gpus"][0]["xids"] = json!([48]);
        node["gpus"][0]["lies"] = json!({"millijoules": u64::MAX});
    });
    until("it is seen", || rig.ok("gpus").contains("Xid 48"));
    rig.ok("daemon stop");
    rig.edit_node(|node| node["gpus"][0]["errors"] = json!({"handle": "GPU_IS_LOST"}));
    assert_has(rig.ok("gpus"), "lost");
    rig.ok("daemon stop");
    rig.edit_node(|node| (node["gpus"][0]["errors"], node["gpus"][0]["lies"]) = (json!({}), json!({})));
    assert_has(rig.ok("gpus"), "Xid 48");
}

#[test]
fn errors_and_throttling_are_faults_or_only_concerns() {
    let rig = Rig::new(5);
    rig.edit_node(|node| {
        let gpus = &mut node["gpus"];
        gpus[0]["ecc_errors"] = json!([0, 1]);
        gpus[1]["recovery_action"] = 1.into();
        gpus[2]["throttle_reasons"] = 0x44.into();
        gpus[3]["row_remapping_pending"] = true.into();
        gpus[3]["remapped_rows"] = json!([0, 1]);
        gpus[4]["ecc_errors"] = json!([900, 0]);
        gpus[4]["throttle_reasons"] = 0x5.into();
    });
    let gpus = rig.json("gpus");
    let verdict = |gpu: &Value| (gpu["healthy"] == true, gpu["concerns"].as_array().unwrap().len());
    assert_eq!(
        [0, 1, 2, 3, 4].map(|gpu| verdict(&gpus[gpu])),
        [(false, 0), (false, 0), (true, 1), (true, 1), (true, 0)]
    );
    assert_has(rig.ok("gpus"), "slowed by heat");
    assert_eq!(
        rig.json("metrics --interval 100ms")["gpus"][2]["throttling"],
        json!(["power_cap", "thermal"])
    );
}

#[test]
fn a_share_avoids_a_gpu_under_pressure_while_it_can() {
    let rig = Rig::new(2);
    rig.configure("[placement]\npolicy = \"best-fit\"");
    let _others = [rig.outsider(0, "--alloc 72G"), rig.outsider(1, "--alloc 40G")];
    assert_eq!(rig.ok("run --mem 2G -- testjob"), rig.on(1));
    rig.reaches(rig.hold("--mem 38G"), "running");
    assert_eq!(rig.ok("run --mem 2G -- testjob"), rig.on(0));
}
