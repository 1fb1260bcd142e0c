//! Groups' results, dependencies, and waiting for many jobs.

use serde_json::json;

use crate::rig::{Process, Rig, assert_has, succeed, text, until};

const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.02; done";

fn kept(rig: &Rig) -> Vec<u64> {
    rig.json("ps --all").as_array().unwrap().iter().map(|job| job["id"].as_u64().unwrap()).collect()
}

#[test]
fn a_group_counts_the_jobs_that_have_been_forgotten() {
    let rig = Rig::without_gpus();
    rig.configure("[queue]\nkeep_finished = 2");
    let mut submit = rig.command("submit --group g --max-running 1 --notify-on end --notify-group");
    submit
        .arg("echo $GPUYARD_SUCCEEDED $GPUYARD_FAILED > told")
        .args("--each i=1,2,3,4,5,6,7,8 -- sh -c".split(' '));
    succeed(submit.arg("[ {i} -gt 2 -o -e mended ]"));
    until("the successes are pruned", || kept(&rig) == [1, 2, 7, 8] && !rig.read("told").is_empty());
    assert_eq!(rig.read("told"), "6 2\n");
    assert_has(rig.fails("wait --group g", 1), "job 2");
    rig.write("mended", "");
    assert_eq!(rig.ok("rerun --group g"), "2 jobs queued again: 1, 2\n");
    rig.ok("wait --group g");

    let cancelled = rig.hold("--group h");
    rig.ok(&format!("cancel {cancelled}"));
    until("the cancelled one is pruned", || {
        rig.submit("--group h -- true");
        !kept(&rig).contains(&cancelled)
    });
    assert_has(rig.fails("wait --group h", 1), "forgotten");
    assert_eq!(rig.ends(rig.submit("--after-group h -- true"))["state"], "cancelled");
}

#[test]
fn a_name_starts_afresh_once_its_group_has_been_waited_for() {
    let rig = Rig::without_gpus();
    for command in ["false", "true", "true"] {
        rig.ends(rig.submit(&format!("--group g -- {command}")));
    }
    rig.ok("daemon stop");
    assert_has(rig.fails("wait --group g", 1), "job 1");

    rig.ok("daemon stop");
    rig.submit("--group g -- true");
    rig.ok("wait --group g");
    assert_eq!(rig.ok("rerun --group g"), "");
    assert_eq!(rig.json("ps --all --group g").as_array().unwrap().len(), 1);

    rig.hold("--group g");
    rig.ok("cancel --group g");
    rig.submit("--group g -- true");
    rig.ok("wait --group g");
}

#[test]
fn a_group_that_is_rerun_goes_on_as_the_same_group() {
    let rig = Rig::without_gpus();
    let failing = rig.submit("--group g -- false");
    rig.fails("wait --group g", 1);
    rig.ok("rerun --group g");
    until("it has failed again", || {
        rig.job(failing)["restarts"] == 1 && rig.job(failing)["state"] == "failed"
    });
    rig.submit("--group g -- true");
    assert_has(rig.fails("wait --group g", 1), "job 1");
}

#[test]
fn a_rerun_takes_up_what_the_failure_cancelled() {
    let rig = Rig::new(2);
    let [a, b] = ["a", "b"].map(|file| rig.submit(&format!("--group p -- test -e {file}")));
    let eval = rig.submit(&format!("--group p --after {a},{b} -- true"));
    let plot = rig.submit(&format!("--after {eval} -- true"));
    rig.fails("wait --group p", 1);
    rig.ok("daemon stop");
    rig.write("a", "");
    assert_eq!(rig.ok(&format!("rerun {a}")), "1 job queued again: 1\n");
    rig.ok(&format!("wait {a}"));
    assert_eq!(rig.job(eval)["state"], "cancelled");
    rig.write("b", "");
    let output = rig.output("rerun --group p");
    assert_eq!(text(&output.stdout), "2 jobs queued again: 2, 3\n");
    assert_has(text(&output.stderr), "1 job (4)");
    rig.ok(&format!("wait {eval} {plot}"));

    let held = rig.submit_script("", "[ $GPUYARD_RESTART_COUNT = 1 ] || sleep 600");
    let unwanted = rig.submit(&format!("--after {held} -- true"));
    rig.reaches(held, "running");
    rig.ok(&format!("cancel {held} {unwanted}"));
    rig.ok(&format!("rerun {held}"));
    assert_eq!(rig.job(unwanted)["state"], "cancelled");
}

#[test]
fn a_sweeps_ids_and_its_group_can_be_waited_for() {
    let rig = Rig::without_gpus();
    let sweep =
        format!("ids=$(gpuyard submit --group g --each i=1,2,3 -- sh -c '[ {{i}} != 3 ] || {UNTIL_GO}')");
    let script = format!(
        r#"{sweep}; gpuyard submit --after $ids -- echo 1; gpuyard submit --after "$ids" -- echo 2
        gpuyard submit --after=$ids --name n echo --after 1 2; gpuyard submit --after-group g -- echo 4"#
    );
    assert_eq!(succeed(rig.program("sh").args(["-c", &script])), "4\n5\n6\n7\n");
    rig.kill_daemon();
    for id in 4..=7 {
        rig.waits_for(id, "waits for job 3 to");
    }
    assert_eq!(
        (&rig.job(4)["request"]["after"], &rig.job(7)["request"]["after_groups"]),
        (&json!([1, 2, 3]), &json!(["g"]))
    );
    rig.write("go", "");
    succeed(rig.command("wait").arg("4\n5\n6\n7"));
    assert_eq!([4, 5, 6, 7].map(|id| rig.log(id)), ["1\n", "2\n", "--after 1 2\n", "4\n"]);
    assert_has(rig.fails("submit --after-group typo -- true", 1), "there is no group");
    assert_has(rig.fails("submit --after= -- true", 2), "no job id");
}

#[test]
fn waiting_for_all_counts_each_failure_once_and_jobs_that_come_meanwhile() {
    let rig = Rig::without_gpus();
    rig.ok("wait --all");
    rig.reaches(rig.submit("-- false"), "failed");
    assert_has(rig.fails("wait --all", 1), "job 1");
    rig.fails("run -- false", 1);
    rig.ok("wait --all");

    let inner = rig.submit_script("", "gpuyard submit -- touch made && gpuyard wait --all && test -e made");
    rig.ok(&format!("wait {inner}"));
    rig.submit_script("", format!("{UNTIL_GO}; gpuyard submit -- sh -c 'sleep 0.3; false'"));
    let mut waiter = Process::start(rig.command("wait --all").stderr(std::process::Stdio::null()));
    rig.write("go", "");
    assert_eq!(waiter.exit_code(), Some(1));
    rig.fails("wait --all 1", 2);

    let (cancelled, last) = (rig.hold(""), rig.submit_script("", "until [ -e last ]; do sleep 0.02; done"));
    let mut waiter = Process::start(rig.command("wait --all").stderr(std::process::Stdio::null()));
    let sockets = format!("ls -l /proc/{}/fd", waiter.0.id());
    until("it has connected", || {
        text(&rig.program("sh").args(["-c", &sockets]).output().unwrap().stdout).contains("socket")
    });
    rig.reaches(last, "running");
    rig.ok(&format!("cancel {cancelled}"));
    rig.kill_daemon();
    rig.write("last", "");
    assert_eq!(waiter.exit_code(), Some(1));
}

#[test]
fn a_jobs_uuid_lasts_through_retries_and_is_no_other_servers() {
    let servers = [Rig::without_gpus(), Rig::without_gpus()];
    let uuids = servers.each_ref().map(|rig| {
        let job = rig.ends(rig.submit_script("--retries 1", "echo $GPUYARD_JOB_UUID; false"));
        let uuid = job["uuid"].as_str().unwrap().to_owned();
        assert_eq!(rig.log(1), format!("{uuid}\n{uuid}\n"));
        uuid
    });
    assert!(uuids[0].len() == 36 && uuids[0] != uuids[1]);
}

#[test]
fn environments_and_dependencies_that_repeat_are_stored_once() {
    let rig = Rig::new(1);
    let database = || {
        rig.ok("daemon stop");
        std::fs::metadata(
            succeed(rig.program("sh").args(["-c", "printf %s home/hosts/*/jobs.db | xargs realpath -z"]))
                .trim_end_matches('\0'),
        )
        .unwrap()
        .len()
    };
    rig.hold("");
    for number in 0..30 {
        succeed(rig.command("submit -- true").env("LARGE", (number % 2).to_string().repeat(100_000)));
    }
    assert!(database() < 1 << 20);
    let values = |count: u32| (1..=count).map(|number| number.to_string()).collect::<Vec<_>>().join(",");
    let ids = rig.ok(&format!("submit --each i={} -- true {{i}}", values(1000))).trim().replace('\n', ",");
    let before = database();
    rig.ok(&format!("submit --after {ids} --each i={} -- true {{i}}", values(500)));
    assert!(database() - before < 1 << 20);
}
