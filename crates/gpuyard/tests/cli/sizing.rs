//! `--mem auto` with real processes. The rules by which it learns are tested in the core.

use serde_json::json;

use crate::guard::{GIB, guarded, holding, number};
use crate::rig::{Process, Rig, assert_has, signal, text, until};

const SIZED: &str = "testjob --alloc $(cat size) --hold 1500ms";

/// Has the command remembered as needing a little over 4G.
fn learn(rig: &Rig) {
    rig.write("size", "4G");
    assert_eq!(rig.ends(rig.submit_script("", SIZED))["state"], "succeeded");
}

#[test]
fn a_command_gets_a_whole_gpu_until_it_has_run_and_says_so() {
    for rig in [guarded(1), Rig::new(1)] {
        let submit = || text(&rig.output("submit --mem auto -- testjob --alloc 10G --hold 2500ms").stderr);
        assert_has(submit(), "job 1 books a whole GPU, since no run like it has been measured yet");
        assert_eq!(rig.ends(1)["books_whole_gpus"], true);
        rig.ok("daemon stop");
        submit();
        let job = rig.reaches(2, "running");
        assert_eq!(number(&job, "/booked_bytes"), 12 * GIB + (512 << 20));
        assert_eq!(job["sizing"], "12.5G, since 1 run of this command (job 1) needed at most 10.7G");
        assert_has(text(&rig.output("submit --mem auto -- testjob --alloc 11G").stderr), "a whole GPU");
    }
}

#[test]
fn a_run_counts_before_its_end_is_on_disk() {
    let rig = guarded(1);
    rig.write("job.sh", "testjob --alloc 10G --hold 1ms; touch ready; until [ -e go ]; do sleep 0.05; done");
    let mut first = Process::start(&mut rig.command("run --mem auto -- sh job.sh"));
    until("it has allocated", || rig.path("ready").exists());

    // A busy daemon hears of the end and of the next submission together.
    let daemon = rig.daemon_pid();
    signal(daemon, "STOP");
    rig.write("go", "");
    assert_eq!(first.exit_code(), Some(0));
    let mut second = Process::start(&mut rig.command("submit --mem auto -- sh job.sh"));
    until("it waits for an answer", || second.is_asleep());
    signal(daemon, "CONT");
    assert_eq!(second.exit_code(), Some(0));
    assert_has(rig.job(2)["sizing"].as_str().unwrap(), "since 1 run of this command (job 1)");
}

#[test]
fn a_wrong_guess_grows_if_it_can() {
    let rig = guarded(1);
    learn(&rig);
    rig.write("size", "20G");
    let job = rig.ends(rig.submit_script("--mem auto", SIZED));
    assert_eq!(
        (&job["state"], &job["restarts"], &job["warnings"]),
        (&json!("succeeded"), &json!(0), &json!([]))
    );
    assert_has(job["sizing"].as_str().unwrap(), "20.8G, having grown from 5.5G");
}

#[test]
fn a_wrong_guess_waits_for_room_which_no_queued_job_takes_first() {
    let rig = guarded(1);
    learn(&rig);
    let neighbour = rig.hold("--mem 70G");
    rig.write("size", "20G");
    let id = rig.submit_script("--mem auto", SIZED);
    rig.hold("--mem 70G");
    until("it has taken what was free", || number(&rig.job(id), "/booked_bytes") > 6 * GIB);
    rig.ok(&format!("cancel {neighbour}"));
    let job = rig.ends(id);
    assert_eq!((&job["state"], &job["restarts"]), (&json!("succeeded"), &json!(0)));
}

#[test]
fn a_job_that_runs_out_on_a_guess_runs_again_on_a_whole_gpu() {
    let rig = guarded(1);
    learn(&rig);
    let neighbour = rig.hold("--mem 70G");
    rig.write("size", "20G");
    let id = rig.submit_script("--mem auto", SIZED);

    until("it has run out", || rig.job(id)["restarts"] == 1);
    rig.waits_for(id, "needs 1 whole GPU");
    rig.ok(&format!("cancel {neighbour}"));
    let job = rig.ends(id);
    assert_eq!((&job["state"], &job["restarts"]), (&json!("succeeded"), &json!(1)));
    assert_has(job["warnings"].to_string(), "guessed too low, so this uses no retry");
}

#[test]
fn a_run_is_never_repeated() {
    let rig = guarded(1);
    learn(&rig);
    rig.hold("--mem 70G");
    rig.write("size", "20G");
    assert_eq!(rig.command("run --mem auto -- sh -c").arg(SIZED).output().unwrap().status.code(), Some(1));
    let job = rig.ends(3);
    assert_eq!((&job["state"], &job["restarts"]), (&json!("failed"), &json!(0)));
    assert_has(
        text(&rig.command("submit --mem auto -- sh -c").arg(SIZED).output().unwrap().stderr),
        "needed at most 20.7G",
    );
}

#[test]
fn a_program_that_takes_part_of_what_it_sees_takes_as_much_beside_a_neighbour() {
    let rig = guarded(1);
    let fill = || {
        let id = rig.submit("--mem auto -- testjob --fill 0.25");
        assert_eq!(rig.ends(id)["state"], "succeeded");
        rig.log(id).lines().find(|line| line.starts_with("filled")).unwrap().to_owned()
    };
    let alone = fill();
    holding(&rig, "--mem 41G", "--alloc 40G");
    assert_eq!([fill(), fill()], [alone.clone(), alone]);
}

#[test]
fn a_sweeps_jobs_follow_its_scouts_onto_their_gpus_before_those_end() {
    let rig = guarded(2);
    rig.ok("submit --mem auto --group g --each seed=1,2,3,4,5,6,7,8 -- env SEED={seed} testjob --alloc 10G --busy 20 --until ./go");
    for id in 1..=8 {
        rig.reaches(id, "running");
    }
    assert_has(
        rig.job(8)["sizing"].as_str().unwrap(),
        "12.5G, since 2 runs like it in its group (jobs 1, 2)",
    );
    assert_eq!(number(&rig.job(1), "/booked_bytes"), 12 * GIB + (512 << 20));
    rig.write("go", "");
    rig.ok("wait --group g");
}

#[test]
fn jobs_that_each_fill_a_gpu_are_not_stacked() {
    let rig = guarded(1);
    let submit = || rig.submit("--mem auto -- testjob --alloc 1G --busy 100 --until ./go");
    let first = submit();
    until("it is seen to be busy", || {
        rig.job(first)["totals"]["gpu_utilization_mean_percent"].as_f64() > Some(90.0)
    });
    rig.write("go", "");
    rig.ends(first);
    std::fs::remove_file(rig.path("go")).unwrap();
    let id = submit();
    rig.waits_for(submit(), "GPU 0 is kept busy by its jobs");
    assert_eq!(rig.job(id)["state"], "running");
}

#[test]
fn the_config_can_make_it_the_default_and_a_size_still_stands() {
    let rig = Rig::new(1);
    rig.configure("[jobs]\ndefault_mem = \"auto\"");
    let requests =
        ["", "--mem 1G", "--gpus 0"].map(|options| rig.job(rig.hold(options))["request"]["mem_auto"].clone());
    assert_eq!(requests, [true, false, false].map(|is_auto| json!(is_auto)));
    assert_has(rig.fails("submit --gpus 0 --mem auto -- true", 1), "can't go with --gpus 0");
}

#[test]
fn a_sweep_on_whole_gpus_is_told_what_sharing_would_have_saved() {
    let rig = Rig::new(1);
    rig.ok("submit --group g --each seed=1,2,3,4,5 -- env SEED={seed} testjob --alloc 4G --busy 10 --hold 2500ms");
    assert_has(text(&rig.output("wait --group g").stderr), "with --mem auto they would have taken about");
}
