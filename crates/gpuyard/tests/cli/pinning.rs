use serde_json::json;

use crate::rig::{Rig, assert_has, until};

#[test]
fn a_job_runs_only_where_it_is_pinned_and_not_excluded() {
    let rig = Rig::new(4);
    assert_eq!(rig.ok("run --pin 2 -- testjob"), rig.on(2));
    assert_eq!(rig.ok("run --exclude 0,1,2 -- testjob"), rig.on(3));
    assert_eq!(rig.ok("run --pin 1,3 --gpus 2 -- testjob"), rig.on(1) + &rig.on(3));
    let uuid = rig.node()["gpus"][1]["uuid"].as_str().unwrap().to_owned();
    assert_eq!(rig.ok(&format!("run --pin {uuid} -- testjob")), rig.on(1));

    let first = rig.hold("--pin 2");
    rig.reaches(first, "running");
    let second = rig.hold("--pin 2");
    rig.waits_for(second, &format!("job {first}"));
    assert_eq!(rig.ok("run --pin 0 -- testjob"), rig.on(0), "one that waits for a GPU holds up no other");
    rig.kill_daemon();
    rig.ok(&format!("cancel {first}"));
    assert_eq!(rig.reaches(second, "running")["gpus"], json!([2]));

    for words in ["--pin 4", "--pin GPU-ffff", "--pin 1 --gpus 2", "--pin 1 --exclude 1", "--exclude 0,1,2,3"]
    {
        assert_has(rig.fails(&format!("submit {words} -- true"), 1), "--");
    }
    assert_has(rig.fails("submit --pin first -- true", 2), "UUID");
}

#[test]
fn the_config_keeps_a_gpu_out_of_the_pool_and_stops_nothing_on_it() {
    let rig = Rig::new(2);
    let early = rig.hold("--pin 0");
    rig.reaches(early, "running");
    rig.configure("exclude = [0, 7]");
    until("it is excluded", || rig.json("gpus")[0]["excluded"] == true);
    assert_has(rig.ok("daemon status"), "gpus.exclude");
    assert_eq!(rig.job(early)["state"], "running");
    rig.ok(&format!("cancel {early}"));
    for words in ["--pin 0", "--gpus 2"] {
        assert_has(rig.fails(&format!("submit {words} -- true"), 1), "gpus.exclude");
    }
    assert_eq!(rig.reaches(rig.hold(""), "running")["gpus"], json!([1]));
    let waiting = rig.hold("");
    rig.waits_for(waiting, "GPU");
    rig.configure("");
    assert_eq!(rig.reaches(waiting, "running")["gpus"], json!([0]));
}

#[test]
fn a_pin_follows_its_gpu_through_a_repartition() {
    let rig = Rig::new(2);
    rig.partition(1, &[40, 40]);
    let failed = rig.submit_script("--pin 1 --mem 5G", "[ -e again ] && testjob");
    rig.reaches(failed, "failed");
    let gate = rig.submit_script("--gpus 0", "until [ -e go ]; do sleep 0.02; done");
    let queued =
        ["--pin 1", "--exclude 0"].map(|words| rig.submit(&format!("{words} --after {gate} -- testjob")));
    let now = rig.partition(1, &[20]).remove(0);
    until("it is seen", || rig.json("gpus")[1]["mig_instances"].as_array().unwrap().len() == 1);
    for name in &["go", "again"] {
        rig.write(name, "");
    }
    rig.ok(&format!("rerun {failed}"));
    for job in [queued[0], queued[1], failed] {
        rig.reaches(job, "succeeded");
        assert!(rig.log(job).ends_with(&now), "{}", rig.log(job));
    }
}

#[test]
fn a_drain_follows_its_gpu_through_a_repartition() {
    let rig = Rig::new(1);
    rig.ok("drain 0");
    let job = rig.submit("--mem 5G -- testjob");
    rig.partition(0, &[40, 40]);
    rig.waits_for(job, "GPU 0:1 is out of use: drained");
    rig.ok("daemon stop");
    let now = rig.partition(0, &[20]).remove(0);
    rig.waits_for(job, "GPU 0:0 is out of use: drained");
    rig.ok("drain --undo 0");
    rig.reaches(job, "succeeded");
    assert_eq!(rig.log(job), now);
}
