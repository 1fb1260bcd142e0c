//! `update`, `rerun` with changes, `--begin` and estimates, with real processes. Their rules are tested in the core.

use serde_json::json;

use crate::guard::{GIB, guarded, number};
use crate::rig::{Rig, assert_has, text};

#[test]
fn a_running_job_outlasts_its_old_limit_and_ends_at_a_new_one() {
    let rig = Rig::without_gpus();
    let id = rig.submit_script("--time 4s", "sleep 5");
    rig.reaches(id, "running");
    rig.ok(&format!("update {id} --time 1h"));
    rig.kill_daemon();
    assert_eq!(rig.ends(id)["state"], "succeeded");

    let id = rig.submit_script("", "sleep 1h");
    rig.reaches(id, "running");
    rig.ok(&format!("update {id} --time 3s"));
    assert_has(rig.ends(id)["reason"].to_string(), "time limit");
}

#[test]
fn a_smaller_booking_holds_the_job_and_lets_another_start() {
    let rig = guarded(1);
    let id = rig.submit_script("", "testjob --alloc 8G --until go && testjob --alloc 30G");
    crate::rig::until("it has allocated", || rig.job(id)["gpu_memory_used_bytes"].as_u64() > Some(8 * GIB));
    let waiter = rig.submit("--mem 65G -- sleep 1h");
    assert_has(rig.fails(&format!("update {id} --mem 5G"), 1), "it is using 8.7G of GPU 0");
    rig.ok(&format!("update {id} --mem 10G"));
    rig.reaches(waiter, "running");
    assert_eq!(number(&rig.job(id), "/booked_bytes"), 10 * GIB);
    rig.write("go", "");
    assert_has(rig.ends(id)["reason"].to_string(), "refused");
}

#[test]
fn a_rerun_changes_only_the_jobs_that_it_names() {
    let rig = Rig::new(1);
    let first = rig.submit_script("--mem 1G", "test $GPUYARD_MEM_BYTES -gt 2000000000");
    let second = rig.submit(&format!("--mem 1G --after {first} -- true"));
    assert_eq!(rig.ends(second)["state"], "cancelled");
    assert_has(rig.fails(&format!("rerun {first} --gpus 9"), 1), "can't be rerun");
    rig.ok(&format!("rerun {first} --mem 4G"));
    assert_eq!(rig.ends(second)["state"], "succeeded");
    assert_eq!([first, second].map(|id| number(&rig.job(id), "/request/mem_bytes")), [4 * GIB, GIB]);
}

#[test]
fn a_job_begins_when_it_was_told_to_and_that_can_change() {
    let rig = Rig::without_gpus();
    let id = rig.submit("--begin 2h -- true");
    let job = rig.job(id);
    assert_eq!((&job["state"], &job["estimated_start_ms"]), (&json!("queued"), &job["request"]["begin_ms"]));
    assert_has(rig.ok("ps"), "in 2h");
    assert_has(rig.fails(&format!("update {id}"), 1), "say what to change");
    rig.ok(&format!("update {id} --begin now"));
    assert_eq!(rig.ends(id)["state"], "succeeded");

    let job = rig.job(rig.submit("--begin 3:07 -- true"));
    assert!(number(&job, "/request/begin_ms") - number(&job, "/submitted_ms") <= 25 * 3_600_000);
    assert_has(rig.ok(&format!("show {}", job["id"])), " 03:07:00 ");
}

#[test]
fn an_estimate_learns_how_long_a_command_takes_and_says_when_it_is_unknown() {
    let rig = Rig::new(1);
    let holder = rig.hold("");
    let waiter = rig.submit("-- true");
    assert_eq!(rig.job(waiter)["estimated_start_ms"], json!(null));
    assert_has(rig.ok(&format!("show {waiter}")), "unknown");
    rig.ok(&format!("update {holder} --time 3h"));
    assert_has(rig.ok(&format!("show {waiter}")), "probably in 3h");
    rig.ok(&format!("cancel {holder}"));

    let earlier = rig.ends(rig.submit("-- sleep 1"));
    let length = number(&earlier, "/ended_ms") - number(&earlier, "/started_ms");
    rig.hold("--time 1h");
    let [first, second] = ["-- sleep 1", "-- true"].map(|words| rig.submit(words));
    let starts = rig
        .json("ps --state queued")
        .as_array()
        .unwrap()
        .iter()
        .map(|job| number(job, "/estimated_start_ms"))
        .collect::<Vec<_>>();
    assert_eq!(starts[1] - starts[0], length, "jobs {first} and {second}");
    let run = rig
        .program("timeout")
        .args(["3", "gpuyard", "run", "--priority", "1", "--", "true"])
        .output()
        .unwrap();
    assert_has(text(&run.stderr), "it will probably start in 1h");
}
