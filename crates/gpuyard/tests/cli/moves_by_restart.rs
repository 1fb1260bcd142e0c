use std::process::Stdio;

use serde_json::json;

use crate::rig::{Process, Rig, assert_has, is_alive, signal, succeed, text, until};
use crate::trainees::RESTART;

/// Saves on USR1 once `go` exists, and starts using its GPU once `start` does.
const SLOW: &str = "trap 'touch asked; until [ -e go ]; do sleep 0.02; done; echo saved; exit' USR1
    echo attempt $GPUYARD_RESTART_COUNT; until [ -e start ]; do sleep 0.02; done; testjob --alloc 1G --hold 600s & wait";

fn slow_job(rig: &Rig) -> u64 {
    rig.write("start", "");
    let id = rig.submit_script(&format!("{RESTART} --mem 2G --grace 2m"), SLOW);
    until("it is on its GPU", || rig.log(id).contains("on "));
    std::fs::remove_file(rig.path("start")).unwrap();
    id
}

fn submit_bash(rig: &Rig, script: &str) -> u64 {
    succeed(rig.command(&format!("submit {RESTART} -- bash -c")).arg(script)).trim().parse().unwrap()
}

fn ask(rig: &Rig, words: &str) -> Process {
    let client = Process::start(rig.command(words).stdout(Stdio::null()).stderr(Stdio::null()));
    until("it has been signalled", || rig.path("asked").exists());
    client
}

#[test]
fn a_moved_job_keeps_its_id_log_work_and_retries_whatever_it_exits_with() {
    let rig = Rig::new(3);
    rig.ok("drain 1,2");
    let id = rig.train(&format!("{RESTART} --mem 2G --retries 1"), "");
    rig.ok("drain --undo 2");
    assert_has(rig.ok(&format!("move {id} --to 2")), "job 1 was moved from GPU 0 to GPU 2 in ");
    let job = rig.job(id);
    assert_eq!((&job["state"], &job["gpus"], &job["restarts"]), (&json!("running"), &json!([2]), &json!(1)));
    assert_eq!((&job["moves"][0]["outcome"], &job["warnings"]), (&json!("succeeded"), &json!([])));
    rig.progresses(id);
    assert_has(rig.log(id), &rig.on(2));
    rig.has_lost_no_work(id);
    rig.has_booked(&[&[], &[], &[id]]);
    assert_has(rig.ok(&format!("show {id}")), "moved from GPU 0 to GPU 2");
    assert_has(text(&rig.output(&format!("move {id} --to 2")).stderr), "on GPU 2 already");
    assert_eq!(rig.json("metrics")["moves"][0]["succeeded"], 1);

    signal(pid_of(&rig, id), "KILL");
    until("it is retried", || rig.job(id)["restarts"] == 2);
}

fn pid_of(rig: &Rig, id: u64) -> u64 {
    let mut pid = None;
    until("its process is known", || {
        pid = rig.job(id)["pids"][0].as_u64().filter(|pid| is_alive(*pid as u32));
        pid.is_some()
    });
    pid.unwrap()
}

#[test]
fn a_move_that_cannot_be_made_is_refused_with_the_reason_and_signals_nobody() {
    let rig = Rig::new(2);
    let (id, whole) = (rig.train(&format!("{RESTART} --mem 2G"), ""), rig.hold(""));
    let queued = rig.hold(&format!("{RESTART} --priority -1"));
    for (words, reason) in [
        (format!("move {whole} --to 0"), "not started with --move"),
        (format!("suspend {whole}"), "not started with --move"),
        (format!("move {id} --to 1"), "GPU 1 is held by job 2"),
        (format!("move {id}"), "GPU 1 is held by job 2"),
        (format!("move {id} --to 7"), "there is no GPU 7"),
        (format!("move {id} --to 0,1"), "must name as many"),
        (format!("move {queued} --to 1"), "it is queued"),
        (format!("resume {queued}"), "only a suspended job"),
        ("move 99 --to 1".to_owned(), "there is no job 99"),
        ("drain 2".to_owned(), "there is no GPU 2"),
    ] {
        assert_has(rig.fails(&words, 1), reason);
    }
    assert_has(rig.fails("submit --move sometimes -- true", 2), "never, restart, live");
    assert_eq!(rig.job(id)["restarts"], 0);
}

#[test]
fn pitfall_no_job_is_stopped_under_a_driver_that_could_not_start_it_again() {
    let rig = Rig::new(2);
    let id = rig.train(RESTART, "");
    rig.edit_node(|node| node["errors"] = json!({"init": "LIB_RM_VERSION_MISMATCH"}));
    rig.ok("daemon stop");
    for words in [format!("move {id} --to 1"), format!("suspend {id}"), "rebalance".to_owned()] {
        assert_has(rig.fails(&words, 1), "no job is moved while the NVIDIA library");
    }
    assert_eq!(rig.job(id)["restarts"], 0);
}

#[test]
fn both_places_stay_booked_until_it_is_seen_whenever_the_daemon_is_killed() {
    let rig = Rig::new(2);
    let id = slow_job(&rig);
    let mut client = ask(&rig, &format!("move {id} --to 1"));
    let is_held_across_a_kill = || {
        rig.kill_daemon();
        assert_eq!(rig.job(id)["state"], "moving");
        rig.has_booked(&[&[id], &[id]]);
    };
    is_held_across_a_kill();

    // It stops while no daemon runs.
    signal(client.0.id(), "STOP");
    let first = pid_of(&rig, id);
    rig.kill_daemon();
    rig.write("go", "");
    until("it has stopped", || !is_alive(first as u32));
    signal(client.0.id(), "CONT");
    until("it has started again", || rig.log(id).contains("attempt 1"));
    is_held_across_a_kill();
    assert!(client.0.try_wait().unwrap().is_none());

    rig.write("start", "");
    assert_eq!(client.exit_code(), Some(0));
    assert_eq!(rig.log(id), format!("attempt 0\n{}saved\nattempt 1\n{}", rig.on(0), rig.on(1)));
    rig.has_booked(&[&[], &[id]]);
}

#[test]
fn cancel_works_while_it_saves_and_while_it_starts() {
    for has_stopped in [false, true] {
        let rig = Rig::new(2);
        let id = slow_job(&rig);
        let mut client = ask(&rig, &format!("move {id} --to 1"));
        if has_stopped {
            rig.write("go", "");
            until("it has started again", || rig.log(id).contains("attempt 1"));
        }
        let mut cancel = Process::start(&mut rig.command(&format!("cancel {id}")));
        until("it is being cancelled", || {
            rig.job(id)["reason"]
                .as_str()
                .is_some_and(|reason| reason.contains("cancelled") || reason.contains("asked"))
        });
        rig.write("go", "");
        assert_eq!((cancel.exit_code(), client.exit_code()), (Some(0), Some(1)));
        assert_eq!(
            (&rig.job(id)["state"], &rig.job(id)["restarts"]),
            (&json!("cancelled"), &json!(u8::from(has_stopped)))
        );
        rig.has_booked(&[&[], &[]]);
    }
}

#[test]
fn a_job_goes_back_if_its_target_is_taken_or_it_fails_there() {
    let rig = Rig::new(2);
    let id = slow_job(&rig);
    let mut client = ask(&rig, &format!("move {id} --to 1"));
    let outsider = rig.outsider(1, "--alloc 78G");
    for name in &["start", "go"] {
        rig.write(name, "");
    }
    assert_eq!(client.exit_code(), Some(1));
    assert_has(rig.job(id)["moves"][0]["problem"].as_str().unwrap(), "its target was taken");
    rig.has_booked(&[&[id], &[]]);
    rig.ok(&format!("cancel {id}"));
    drop(outsider);

    let id = rig.train(RESTART, &format!("--dislike {}", rig.node()["gpus"][1]["uuid"].as_str().unwrap()));
    assert_has(
        rig.fails(&format!("move {id} --to 1"), 1),
        "it failed there (exited with status 1), so it was started again where it was",
    );
    rig.progresses(id);
    rig.has_booked(&[&[id], &[]]);
}

#[test]
fn one_that_had_finished_is_not_restarted_and_one_that_does_not_save_is_warned() {
    let rig = Rig::new(2);
    let id = rig.submit_script(&format!("{RESTART} --grace 1m"), "until [ -e go ]; do sleep 0.2; done &");
    until("only what it left is running", || rig.job(id)["reason"].to_string().contains("background"));
    let mut client = Process::start(rig.command(&format!("move {id} --to 1")).stderr(Stdio::null()));
    rig.reaches(id, "moving");
    rig.write("go", "");
    assert_eq!(client.exit_code(), Some(1));
    assert_eq!(rig.reaches(id, "succeeded")["restarts"], 0);

    for (script, warning) in [
        ("echo up; exec sleep 600", "didn't handle SIGUSR1"),
        ("trap : USR1; echo up; while :; do sleep 1; done", "a longer --grace"),
    ] {
        let id = rig.submit_script(&format!("{RESTART} --grace 200ms"), script);
        until("it is up", || rig.log(id) == "up\n");
        assert_has(text(&rig.output(&format!("move {id}")).stderr), warning);
        assert_has(rig.job(id)["warnings"][0].as_str().unwrap(), warning);
        rig.ok(&format!("cancel {id}"));
    }
}

#[test]
fn a_shell_neither_goes_on_nor_cleans_up_nor_breaks_a_pipe_before_the_save() {
    let rig = Rig::new(2);
    let id = submit_bash(
        &rig,
        "trap 'ls steps-1.saved > cleaned' EXIT; testjob --train steps-1 | while read line; do echo $line; done; touch finished",
    );
    rig.progresses(id);
    rig.ok(&format!("move {id} --to 1"));
    rig.progresses(id);
    assert!(!rig.path("finished").exists());
    assert_eq!(rig.read("cleaned"), "steps-1.saved\n");
    rig.has_lost_no_work(id);
}

#[test]
fn a_suspended_job_frees_its_gpu_outlasts_the_daemon_and_resumes_when_there_is_room() {
    let rig = Rig::new(1);
    let id = rig.train(RESTART, "");
    assert_has(rig.ok(&format!("suspend {id}")), "suspended from GPU 0");
    let other = rig.hold("");
    rig.reaches(other, "running");
    rig.kill_daemon();
    assert_has(rig.reaches(id, "suspended")["reason"].as_str().unwrap(), "gpuyard resume 1");
    assert_has(text(&rig.output(&format!("resume {id}")).stderr), "resumes once there is room");
    rig.ok(&format!("cancel {other}"));
    rig.progresses(id);
    rig.has_lost_no_work(id);
}

#[test]
fn the_time_limit_spans_restarts() {
    let rig = Rig::new(2);
    let id = rig.submit_script(&format!("{RESTART} --time 2s"), "trap exit USR1; sleep 600 & wait");
    until("its time is up", || !rig.output(&format!("move {id}")).status.success());
    assert_has(rig.reaches(id, "failed")["reason"].as_str().unwrap(), "time limit of 2s");
}

#[test]
fn a_foreground_job_is_moved_and_suspended_under_the_same_run() {
    let rig = Rig::new(2);
    let mut command = rig.command(&format!("run {RESTART} -- testjob --train steps-1"));
    let mut run = Process::start(
        command.stdout(Stdio::null()).stderr(std::fs::File::create(rig.path("said")).unwrap()),
    );
    rig.progresses(1);
    for words in ["move 1 --to 1", "suspend 1", "resume 1"] {
        rig.ok(words);
    }
    rig.progresses(1);
    assert_has(rig.read("said"), "job 1 was moved from GPU 0 to GPU 1");
    std::fs::remove_file(rig.path("steps-1")).unwrap();
    assert_eq!(run.exit_code(), Some(3));
    assert_eq!(rig.reaches(1, "failed")["restarts"], 2);
}

#[test]
fn a_foreground_job_that_is_interrupted_while_it_saves_has_not_succeeded() {
    let rig = Rig::new(2);
    rig.write("start", "");
    let script = format!("trap 'touch felt' TERM; {SLOW}; until [ -e asked ]; do sleep 0.02; done");
    let mut run = Process::start(
        rig.command(&format!("run {RESTART} --grace 2m -- sh -c"))
            .arg(script)
            .stdout(Stdio::null())
            .stderr(Stdio::null()),
    );
    rig.reaches(1, "running");
    until("it is on its GPU", || rig.job(1)["gpu_memory_used_bytes"].as_u64() > Some(0));
    signal(run.0.id(), "TERM");
    until("it has shrugged that off", || rig.path("felt").exists());
    std::fs::remove_file(rig.path("felt")).unwrap();
    let _client = ask(&rig, "move 1");
    signal(run.0.id(), "TERM");
    until("it has had the second", || rig.path("felt").exists());
    rig.write("go", "");
    run.exit_code();
    assert_eq!(rig.reaches(1, "cancelled")["restarts"], 0);
}

#[test]
fn a_job_whose_shim_is_killed_while_it_saves_is_ended_and_reported_lost() {
    let rig = Rig::new(2);
    rig.write("start", "");
    let id = rig.submit_script(&format!("{RESTART} --grace 1m"), format!("echo $PPID > shim; {SLOW}"));
    until("it is on its GPU", || rig.log(id).contains("on "));
    let mut client = ask(&rig, &format!("move {id}"));
    signal(rig.pids("shim", 1)[0], "KILL");
    rig.write("go", "");
    assert_eq!(client.exit_code(), Some(1));
    assert_has(rig.reaches(id, "lost")["reason"].as_str().unwrap(), "its shim was killed");
    rig.has_booked(&[&[], &[]]);
}
