use serde_json::{Value, json};

use crate::rig::{GIB, Process, Rig, assert_has, is_alive, signal, until};

fn adopt(rig: &Rig, pid: u32, options: &str) -> u64 {
    rig.ok(&format!("adopt {pid} {options}")).trim().parse().unwrap()
}

fn owners(rig: &Rig, gpu: usize) -> Vec<Value> {
    rig.json("gpus")[gpu]["owners"].as_array().unwrap().iter().map(|owner| owner["kind"].clone()).collect()
}

#[test]
fn an_adopted_process_is_booked_once_for_everyone_and_ends_like_a_job() {
    let (rig, process);
    rig = Rig::new(2);
    process = rig.outsider(1, "--alloc 5G");
    let job = adopt(&rig, process.0.id(), "--mem 60G --name notebook");
    let seen = rig.job(job);
    assert_eq!(
        (&seen["state"], &seen["gpus"], &seen["name"]),
        (&json!("running"), &json!([1]), &json!("notebook"))
    );
    let colleague = rig.colleague();
    rig.kill_daemon();
    for (viewer, kind) in [(&rig, "job"), (&colleague, "claim")] {
        until("it is charged once", || owners(viewer, 1) == [kind]);
        let available = viewer.json("gpus")[1]["memory"]["available_bytes"].as_u64().unwrap();
        assert!((18 * GIB..20 * GIB).contains(&available), "{available}");
    }
    let next = rig.submit("--pin 1 --mem 30G -- true");
    rig.waits_for(next, &format!("job {job}"));
    signal(process.0.id(), "TERM");
    assert_eq!(rig.reaches(job, "failed")["exit_code"], 143);
    rig.reaches(next, "succeeded");
    assert_has(rig.fails(&format!("rerun {job}"), 1), "adopted");
    assert_has(rig.fails(&format!("logs {job}"), 1), "adopted");
}

#[test]
fn a_cancel_ends_an_adopted_process_with_its_children() {
    let rig = Rig::new(2);
    let script = "CUDA_VISIBLE_DEVICES=0 testjob --hold 600s > ready & echo $! > pids; wait";
    let mut shell = Process::start(rig.program("sh").args(["-c", script]));
    until("it is on the GPU", || !rig.read("ready").is_empty());
    let (job, child) = (adopt(&rig, shell.0.id(), ""), rig.pids("pids", 1)[0]);
    assert_eq!(rig.job(job)["gpus"], json!([0]));
    assert_has(rig.fails(&format!("adopt {child}"), 1), &format!("part of job {job}"));
    rig.ok(&format!("cancel {job}"));
    assert!(!is_alive(child));
    assert_eq!((shell.exit_code(), &rig.job(job)["state"]), (None, &json!("cancelled")));
}

#[test]
fn what_cannot_be_booked_is_refused_and_left_running() {
    let rig = Rig::new(2);
    let (large, idle) = (rig.outsider(0, "--alloc 30G"), Process::start(rig.program("sleep").arg("600")));
    rig.reaches(rig.hold("--pin 0 --mem 40G"), "running");
    let (large, idle) = (large.0.id(), idle.0.id());
    for (words, reason) in [
        (format!("{large} --mem 10G"), "give a larger --mem"),
        (format!("{large} --mem 50G"), "give a --mem up to that"),
        (format!("{large}"), "job 1"),
        (format!("{idle}"), "say which with --pin"),
        (format!("{}", rig.daemon_pid()), "end the daemon"),
        ("4194303".to_owned(), "4194303"),
    ] {
        assert_has(rig.fails(&format!("adopt {words}"), 1), reason);
    }
    assert!(is_alive(large) && is_alive(idle));
    assert_eq!(rig.job(adopt(&rig, idle, "--pin 1"))["gpus"], json!([1]));
}
