use std::process::Command;

use serde_json::json;

use crate::rig::{Rig, assert_has, signal, text, until};
use crate::trainees::LIVE;

fn with_job(gpus: u32) -> (Rig, u64) {
    let rig = Rig::proven(gpus);
    let id = rig.train(&format!("{LIVE} --mem 2G"), "--alloc 64M");
    (rig, id)
}

fn kill_movers(rig: &Rig) {
    let movers =
        Command::new("pgrep").args(["-P", &rig.daemon_pid().to_string(), "gpuyard-mover"]).output().unwrap();
    assert!(!movers.stdout.is_empty());
    for pid in text(&movers.stdout).lines() {
        signal(pid, "KILL");
    }
}

#[test]
fn a_job_that_checks_its_gpu_memory_survives_a_hundred_moves() {
    let (rig, id) = with_job(3);
    for number in 1..=100 {
        rig.ok(&format!("move {id} --to {}", number % 3));
    }
    rig.progresses(id);
    let job = rig.job(id);
    assert_eq!((&job["gpus"], &job["restarts"], &job["warnings"]), (&json!([1]), &json!(0), &json!([])));
    assert!(rig.json("gpus")[1]["owners"][0]["used_bytes"].as_u64() > Some(64 << 20));
    rig.has_booked(&[&[], &[id], &[]]);
    assert_eq!(std::fs::read_dir(rig.state_dir().join("attempts")).unwrap().count(), 2);
}

#[test]
fn it_is_offered_only_once_doctor_has_done_it_under_this_driver() {
    let rig = Rig::new(2);
    let label = || {
        text(&rig.output("labels --oneshot --use-node-feature-api=false --extra-labels --output=").stdout)
            .contains("gpuyard.io/live-moves=true")
    };
    let refusal = || rig.fails(&format!("submit {LIVE} -- true"), 1);
    assert_has(refusal(), "run `gpuyard doctor`");
    for fault in ["CORRUPT", "800"] {
        rig.inject("restore", fault);
        assert_has(rig.ok("doctor"), "could not be suspended");
    }
    for fault in ["STAY", "REFUSE_MAP"] {
        rig.inject("restore", fault);
        assert_has(rig.ok("doctor"), "suspended and resumed, but not moved");
    }
    assert!(!label());
    let id = rig.train(LIVE, "");
    assert_has(rig.fails(&format!("move {id} --to 1"), 1), "can only be suspended here");
    rig.ok(&format!("cancel {id}"));

    rig.inject("restore", "MASKED");
    assert_has(rig.ok("doctor"), "only while it saw every GPU");
    assert_eq!(rig.ok(&format!("run {LIVE} -- printenv CUDA_VISIBLE_DEVICES")), "0,1\n");
    rig.heal();
    rig.ok("doctor --retest");
    assert_eq!(rig.ok(&format!("run {LIVE} -- printenv CUDA_VISIBLE_DEVICES")), "0\n");
    assert!(label());
    assert_has(rig.fails(&format!("submit {LIVE} --gpus 2 -- true"), 1), "one GPU");

    rig.edit_node(|node| (node["driver_version"], node["cuda_version"]) = (json!("570.1"), json!(12080)));
    rig.ok("daemon stop");
    assert_has(refusal(), "run `gpuyard doctor`");
    assert!(!label());
    assert_has(rig.ok("doctor"), "needs driver 580");
    rig.edit_node(|node| (node["driver_version"], node["cuda_version"]) = (json!("550.1"), json!(12040)));
    rig.ok("daemon stop");
    assert_has(refusal(), "driver 570 or later");
}

#[test]
fn pitfall_an_ineligible_job_is_refused_before_any_call() {
    let rig = Rig::proven(3);
    rig.edit_node(|node| node["gpus"][2]["name"] = json!("Stand-in A100"));
    rig.write("node/calls.log", "");
    let refuses = |options: &str, script: &str, to: u32, reason: &str| {
        let id = rig.submit_script(&format!("{LIVE} --mem 79G {options}"), script);
        until("it is up", || rig.log(id).matches("on ").count() == script.matches("--hold").count());
        let own = rig.job(id)["gpus"][0].as_u64().unwrap() as u32;
        assert_has(rig.fails(&format!("move {id} --to {}", if to == 1 { 1 - own } else { to }), 1), reason);
        rig.ok(&format!("cancel {id}"));
    };
    let on_h100 = "--model h100";
    refuses(on_h100, "sleep 600", 1, "no process on a GPU");
    refuses(on_h100, "testjob --hold 1h & testjob --hold 1h", 1, "2 CUDA contexts");
    refuses(on_h100, "testjob --hold 1h", 2, "same model and size");
    refuses(on_h100, "ln -s $(which testjob) pt_nccl_watchdg; ./pt_nccl_watchdg --hold 1h", 1, "NCCL");
    refuses("--model h100 --ram 200M", "testjob --alloc 1G --hold 1h", 1, "must pass through RAM");
    rig.edit_node(|node| (0..2).for_each(|gpu| node["gpus"][gpu]["no_persistence"] = json!(true)));
    refuses(on_h100, "testjob --hold 1h", 1, "persistence mode");
    assert_eq!(rig.read("node/calls.log"), "");
}

#[test]
fn a_failure_that_can_be_undone_leaves_it_running_where_it_was() {
    let (rig, id) = with_job(2);
    for (call, fault, said) in [
        ("state", "304", "GetState gave CUDA error 304"),
        ("lock", "600", "did not finish in time"),
        ("lock", "401", "wrong state"),
        ("checkpoint", "801", "not supported), and it runs where it was"),
        ("restore", "REFUSE_MAP", "invalid value), and it runs where it was"),
        ("restore", "STAY", "reported success, and moved nothing"),
    ] {
        rig.inject(call, fault);
        assert_has(rig.fails(&format!("move {id} --to 1"), 1), said);
        rig.heal();
        rig.progresses(id);
        assert_eq!(rig.job(id)["state"], "running");
        rig.has_booked(&[&[id], &[]]);
    }
    rig.edit_node(|node| node["checkpoint"]["lag_ms"] = json!(500));
    rig.ok(&format!("move {id} --to 1"));
    assert_eq!(rig.json("gpus")[0]["owners"], json!([]));
}

#[test]
fn a_failure_that_loses_the_process_is_reported_as_that() {
    let rig = Rig::proven(2);
    for (call, fault, said) in [
        ("checkpoint", "FATAL", "cuCheckpointProcessCheckpoint gave"),
        ("checkpoint", "CRASH", "lost in a live move"),
        ("restore", "NO_ROOM", "out of memory"),
        ("restore", "1", "invalid value"),
        ("unlock", "999", "cuCheckpointProcessUnlock gave"),
    ] {
        let id = rig.train(LIVE, "");
        rig.inject(call, fault);
        rig.fails(&format!("move {id}"), 1);
        assert_has(rig.reaches(id, "lost")["reason"].as_str().unwrap(), said);
        rig.heal();
        rig.has_booked(&[&[], &[]]);
    }
    let id = rig.train(&format!("{LIVE} --retries 1"), "");
    rig.inject("checkpoint", "FATAL");
    rig.fails(&format!("move {id}"), 1);
    rig.progresses(id);
    assert_has(rig.job(id)["warnings"][0].as_str().unwrap(), "lost in a live move");
}

#[test]
fn no_restore_is_tried_where_it_may_not_fit() {
    let (rig, id) = with_job(2);
    let fill = |gpu: usize, bytes: u64| {
        rig.edit_node(|node| {
            node["gpus"][gpu]["processes"] = json!([{"pid": 4_000_000, "bytes": bytes, "graphics": true}])
        })
    };
    let mut client = rig.hang_in("checkpoint", &format!("move {id} --to 1"));
    for gpu in 0..2 {
        fill(gpu, 80 << 30);
    }
    rig.heal();
    assert_eq!(client.exit_code(), Some(1));
    assert_has(rig.reaches(id, "suspended")["reason"].as_str().unwrap(), "can't go back either");
    assert!(!rig.read("node/calls.log").contains("restore"));
    rig.has_booked(&[&[], &[]]);
    rig.edit_node(|node| node["gpus"][1]["processes"] = json!([]));
    rig.progresses(id);
    rig.has_booked(&[&[], &[id]]);
}

#[test]
fn a_call_that_hangs_is_reported_and_the_job_is_taken_up_when_it_returns() {
    let (rig, id) = with_job(2);
    rig.configure("[moves]\ndeadline = \"200ms\"");
    rig.inject("state", "HANG");
    assert_has(rig.fails(&format!("move {id} --to 1"), 1), "GetState gave no answer");
    rig.heal();
    for call in ["lock", "checkpoint", "restore", "unlock"] {
        rig.inject(call, "HANG");
        assert_has(rig.fails(&format!("move {id}"), 1), "how it stands is unknown");
        assert_eq!((&rig.job(id)["state"], rig.bookings()), (&json!("moving"), vec![vec![id]; 2]));
        rig.heal();
        let gpu = rig.reaches(id, "running")["gpus"][0].as_u64().unwrap() as usize;
        rig.progresses(id);
        assert!(
            rig.bookings()[1 - gpu].is_empty()
                && rig.json("gpus")[gpu]["owners"][0]["used_bytes"].as_u64() > Some(0)
        );
    }
}

#[test]
fn a_move_is_finished_after_the_daemon_or_its_mover_too_is_killed_in_any_call() {
    let (rig, id) = with_job(2);
    let mut place = 0;
    for kills_mover in [false, true] {
        for call in ["state", "lock", "checkpoint", "restore", "unlock"] {
            place = 1 - place;
            let mut client = rig.hang_in(call, &format!("move {id} --to {place}"));
            if kills_mover {
                kill_movers(&rig);
            }
            rig.kill_daemon();
            assert_eq!((&rig.job(id)["state"], rig.bookings()), (&json!("moving"), vec![vec![id]; 2]));
            rig.heal();
            assert_eq!(client.exit_code(), Some(0), "{call}: {}", rig.job(id));
            rig.progresses(id);
            rig.has_booked(&[&[id][..1 - place], &[id][..place]]);
        }
    }
    assert_eq!(rig.job(id)["moves"].as_array().unwrap().len(), 10);
}

#[test]
fn cancel_works_in_any_call_and_while_it_is_suspended() {
    let rig = Rig::proven(2);
    for call in ["lock", "checkpoint", "restore", "unlock", ""] {
        let id = rig.train(LIVE, "");
        let client = if call.is_empty() { None } else { Some(rig.hang_in(call, &format!("move {id}"))) };
        if client.is_none() {
            rig.ok(&format!("suspend {id}"));
        }
        rig.ok(&format!("cancel {id}"));
        assert_eq!(rig.job(id)["state"], "cancelled");
        if let Some(mut client) = client {
            assert_eq!(client.exit_code(), Some(1));
        }
        rig.heal();
        rig.has_booked(&[&[], &[]]);
    }
}

#[test]
fn a_suspended_process_frees_its_gpu_stops_its_clock_and_resumes_on_a_twin() {
    let rig = Rig::proven(2);
    let id = rig.train(&format!("{LIVE} --time 6s --grace 0"), "--alloc 64M");
    rig.ok(&format!("suspend {id}"));
    assert_eq!(rig.json("gpus")[0]["memory"]["used_bytes"], 0);
    let (steps, other) = (rig.steps(id), rig.hold("--time 6s"));
    assert_eq!(rig.reaches(other, "running")["gpus"], json!([0]));
    rig.kill_daemon();
    rig.has_booked(&[&[other], &[]]);
    rig.reaches(other, "failed");
    let other = rig.hold("");
    assert!(rig.steps(id) <= steps + 1 && rig.job(id)["state"] == "suspended");
    rig.kill_daemon();
    assert_has(rig.ok(&format!("resume {id}")), "resumed on GPU 1");
    rig.progresses(id);
    rig.has_booked(&[&[other], &[id]]);
    rig.ok("daemon stop");
    assert_eq!(rig.colleague().bookings(), [[other], [id]]);
    assert_eq!(rig.job(id)["restarts"], 0);
}

#[test]
fn a_job_whose_suspended_process_dies_is_booked_again() {
    let rig = Rig::proven(1);
    let id = rig.submit_script(LIVE, "testjob --train steps-1 & echo $! > pid; wait; sleep 600");
    rig.progresses(id);
    rig.ok(&format!("suspend {id}"));
    signal(rig.pids("pid", 1)[0], "KILL");
    rig.reaches(id, "running");
    rig.has_booked(&[&[id]]);
}

#[test]
fn a_suspension_and_a_resumption_are_finished_after_both_are_killed_in_any_call() {
    let (rig, id) = with_job(1);
    for (out, back) in [("lock", "restore"), ("checkpoint", "unlock")] {
        for (call, verb, state) in [(out, "suspend", "suspended"), (back, "resume", "running")] {
            let mut client = rig.hang_in(call, &format!("{verb} {id}"));
            kill_movers(&rig);
            rig.kill_daemon();
            rig.heal();
            assert_eq!(client.exit_code(), Some(0), "{call}: {}", rig.job(id));
            assert_eq!(rig.job(id)["state"], state);
            rig.has_booked(&[&[id][..usize::from(state == "running")]]);
        }
        rig.progresses(id);
    }
}

#[test]
fn a_job_that_is_rerun_before_the_first_reading_is_admitted() {
    let rig = Rig::proven(1);
    let id = rig.submit_script(LIVE, "[ -e ready ]");
    assert_eq!(rig.ends(id)["state"], "failed");
    rig.ok("daemon stop");
    rig.write("ready", "");
    rig.ok(&format!("rerun {id}"));
    assert_eq!(rig.ends(id)["state"], "succeeded");
}
