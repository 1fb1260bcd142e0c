use serde_json::json;

use crate::rig::{Rig, assert_has, text, until};
use crate::trainees::{LIVE, RESTART};

/// Starts the jobs on GPU 0, with the others drained meanwhile.
fn skewed(rig: &Rig, others: &str, jobs: &[(&str, u32)]) -> Vec<u64> {
    rig.ok(&format!("drain {others}"));
    let ids = jobs
        .iter()
        .map(|(options, busy)| rig.train(&format!("--mem 2G {options}"), &format!("--busy {busy}")))
        .collect();
    rig.ok(&format!("drain --undo {others}"));
    ids
}

#[test]
fn a_four_gpu_job_starts_once_scattered_small_ones_are_moved_and_none_loses_work() {
    let rig = Rig::proven(5);
    let small: Vec<_> = [RESTART, LIVE, RESTART, LIVE, RESTART]
        .iter()
        .map(|means| rig.train(&format!("{means} --mem 10G"), ""))
        .collect();
    assert!(rig.bookings().iter().all(|jobs| jobs.len() == 1));
    let big = rig.hold("--gpus 4");
    let later = rig.hold("");
    assert_eq!(rig.reaches(big, "running")["gpus"].as_array().unwrap().len(), 4);
    assert_eq!(rig.job(later)["state"], "queued");
    for id in &small {
        rig.progresses(*id);
        rig.has_lost_no_work(*id);
    }
    assert_eq!(small.iter().filter(|id| rig.job(**id)["moves"][0]["purpose"] == "room").count(), 4);
}

#[test]
fn lasting_overload_moves_the_least_important_and_then_nothing_more() {
    let rig = Rig::new(2);
    rig.configure("[moves]\npatience = \"2s\"\ncooldown = \"0\"");
    let ids = skewed(&rig, "1", &[(&format!("{RESTART} --priority 5"), 90), (RESTART, 90)]);
    until("the load is even", || rig.bookings() == [[ids[0]], [ids[1]]]);
    assert_eq!(rig.job(ids[1])["moves"][0]["purpose"], "overload");
    assert_eq!(rig.json("rebalance --dry-run"), json!([]));
}

#[test]
fn a_dry_run_prints_what_rebalance_then_does() {
    let rig = Rig::new(3);
    rig.configure("[moves]\nautomatic = false\nmax_in_flight = 1");
    let ids = skewed(&rig, "1,2", &[("", 100), (RESTART, 100), (RESTART, 100)]);
    until("both moves are planned", || rig.json("rebalance --dry-run").as_array().unwrap().len() == 2);
    let plan = rig.json("rebalance --dry-run");
    assert!(plan[1]["gain_seconds"].as_f64() > plan[1]["steps"][0]["cost_seconds"].as_f64());
    assert_has(rig.ok("rebalance --dry-run"), "GPU 0 is asked for about");
    assert_eq!(rig.bookings()[0], ids);
    let moves = rig.json("rebalance");
    let end = moves[0]["began_ms"].as_u64().unwrap() + moves[0]["took_ms"].as_u64().unwrap();
    assert!(moves[1]["began_ms"].as_u64().unwrap() >= end);
    assert!(rig.bookings().iter().all(|jobs| jobs.len() == 1) && rig.bookings()[0] == [ids[0]]);
    assert_has(text(&rig.output("rebalance").stderr), "no move is worth making");
}

#[test]
fn a_neighbour_is_moved_before_a_growing_job_fills_the_gpu() {
    let rig = Rig::new(2);
    rig.configure("[moves]\npatience = \"2s\"");
    let victim = skewed(&rig, "1", &[(RESTART, 10)])[0];
    let _growing = rig.outsider(0, "--train steps-outside --leak 2G");
    until("it has moved", || rig.job(victim)["moves"][0]["outcome"] == "succeeded");
    assert_has(rig.job(victim)["moves"][0]["reason"].as_str().unwrap(), "GPU 0 would run out of memory");
}

#[test]
fn drain_moves_what_it_can_outlasts_the_daemon_and_is_undone() {
    let rig = Rig::new(2);
    let ids = skewed(&rig, "1", &[(RESTART, 10), ("", 10)]);
    let output = rig.output("drain 0");
    assert_has(text(&output.stdout), "job 1 was moved from GPU 0 to GPU 1");
    assert_has(text(&output.stderr), "job 2 runs on there");
    rig.ok(&format!("cancel {}", ids[1]));
    rig.kill_daemon();
    let whole = rig.hold("");
    rig.waits_for(whole, "GPU 0 is out of use: drained");
    assert_eq!(
        (&rig.json("gpus")[0]["drained"], &rig.json("gpus")[0]["healthy"]),
        (&json!(true), &json!(true))
    );
    rig.ok("drain --undo 0");
    assert_eq!(rig.reaches(whole, "running")["gpus"], json!([0]));
}

#[test]
fn jobs_leave_a_failing_gpu_and_a_wide_one_changes_only_that() {
    let rig = Rig::new(3);
    let id = rig.submit_script(
        &format!("{RESTART} --gpus 2"),
        "trap exit USR1; echo $CUDA_VISIBLE_DEVICES; sleep 600 & wait",
    );
    until("it is up", || !rig.log(id).is_empty());
    let bad = rig.job(id)["gpus"][0].as_u64().unwrap();
    rig.edit_node(|node| node["gpus"][bad as usize]["row_remapping_failed"] = json!(true));
    until("it has moved", || rig.job(id)["moves"][0]["outcome"] == "succeeded");
    let job = rig.job(id);
    assert!(
        job["moves"][0]["purpose"] == "failure" && !job["gpus"].as_array().unwrap().contains(&json!(bad))
    );
}

#[test]
fn only_a_lower_priority_that_opted_in_is_preempted_and_it_comes_back() {
    let rig = Rig::proven(3);
    let (fixed, saving, live) =
        (rig.hold("--priority -9"), rig.train(&format!("{RESTART} --priority -1"), ""), rig.train(LIVE, ""));
    let first = rig.hold("--priority 1");
    rig.reaches(first, "running");
    assert_has(rig.reaches(saving, "suspended")["reason"].as_str().unwrap(), "job 4, of a higher priority");
    let equal = rig.hold("");
    assert_eq!(rig.json("rebalance"), json!([]));
    rig.ok(&format!("cancel {equal}"));
    let second = rig.hold("--priority 1");
    rig.reaches(second, "running");
    assert_eq!([live, fixed].map(|id| rig.job(id)["state"].clone()), ["suspended", "running"]);
    rig.ok(&format!("cancel {first} {second}"));
    for id in [saving, live] {
        rig.progresses(id);
    }
    rig.has_lost_no_work(saving);
}

#[test]
fn a_job_that_lacks_cpus_gains_nothing_by_a_move_and_so_preempts_or_waits() {
    let rig = Rig::new(2);
    let cpus = format!("--cpus {}", std::thread::available_parallelism().unwrap());
    let running = rig.train(&format!("{RESTART} {cpus}"), "");
    rig.hold(&cpus);
    assert_eq!(rig.json("rebalance"), json!([]));
    rig.reaches(rig.hold(&format!("{cpus} --priority 1")), "running");
    let job = rig.job(running);
    assert_eq!((&job["state"], &job["restarts"]), (&json!("suspended"), &json!(1)));
}
