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
