use crate::rig::{Rig, assert_has, is_alive, succeed, until};

const RECORD: &str =
    "echo $GPUYARD_EVENT,$GPUYARD_JOB_ID,$GPUYARD_STATE,$GPUYARD_EXIT_CODE,$GPUYARD_GPUS >> heard";

fn submit(rig: &Rig, option: &str, line: &str, words: &str) -> u64 {
    let ids = succeed(rig.command("submit").args([option, line]).args(words.split(' ')));
    ids.lines().next().unwrap().parse().unwrap()
}

fn hears(rig: &Rig, expected: &str) {
    until("it is told", || rig.read("heard").lines().count() >= expected.lines().count());
    assert_eq!(rig.read("heard"), expected);
}

#[test]
fn a_job_tells_of_its_start_and_end_in_variables_alone() {
    let rig = Rig::new(2);
    submit(&rig, "--notify", RECORD, "--pin 1 -- testjob --exit 3");
    hears(&rig, "start,1,running,,1\nend,1,failed,3,1\n");

    let name = "$(touch a)`touch b`'\";touch c";
    let line = "printf '%s\\n' \"$GPUYARD_JOB_NAME\" \"$MINE\" > heard";
    rig.write("heard", "");
    succeed(
        rig.command("run --notify-on end")
            .env("MINE", "kept")
            .args(["--name", name, "--notify", line, "--", "true"]),
    );
    hears(&rig, &format!("{name}\nkept\n"));
    assert!(["a", "b", "c"].iter().all(|file| !rig.path(file).exists()));
}

#[test]
fn a_job_that_ends_while_no_daemon_runs_is_told_of_by_the_next() {
    let rig = Rig::new(1);
    let job = submit(&rig, "--notify", RECORD, "-- testjob --until ./release");
    hears(&rig, "start,1,running,,0\n");
    rig.kill_daemon();
    rig.write("release", "");
    rig.ok(&format!("wait {job}"));
    hears(&rig, "start,1,running,,0\nend,1,succeeded,0,0\n");
}

#[test]
fn a_group_tells_of_its_first_start_and_its_last_end() {
    let rig = Rig::new(2);
    let line = "echo $GPUYARD_EVENT,$GPUYARD_GROUP,$GPUYARD_SUCCEEDED,$GPUYARD_FAILED >> heard";
    submit(&rig, "--notify-group", line, "--group g --each code=0,0,1,0,0 -- testjob --exit {code}");
    hears(&rig, "start,g,,\nend,g,4,1\n");
    rig.ok("rerun --group g");
    hears(&rig, &"start,g,,\nend,g,4,1\n".repeat(2));
}

#[test]
fn a_job_that_does_nothing_on_its_gpu_is_told_of() {
    let rig = Rig::new(2);
    rig.configure("[metrics]\nidle_after = \"1s\"");
    submit(&rig, "--notify", RECORD, "--notify-on idle --pin 0 -- testjob --busy 90 --hold 600s");
    submit(&rig, "--notify", RECORD, "--notify-on idle --pin 1 -- testjob --hold 600s");
    hears(&rig, "idle,2,running,,1\n");
}

#[test]
fn a_failing_or_hanging_notification_costs_the_job_only_a_warning() {
    let rig = Rig::new(1);
    rig.configure("[notify]\ndeadline = \"2s\"");
    let hanging = submit(&rig, "--notify", "sleep 600 & echo $! > pids; yes", "--notify-on start -- true");
    let failing = submit(&rig, "--notify", "echo no route >&2; exit 6", "--notify-on end -- true");
    rig.ok(&format!("wait {hanging} {failing}"));
    for (job, warning) in
        [(hanging, "start notification was killed after 2s"), (failing, "status 6: no route")]
    {
        until(warning, || rig.job(job)["warnings"].to_string().contains(warning));
        assert_eq!(rig.job(job)["state"], "succeeded");
    }
    until("what it started is gone", || !is_alive(rig.pids("pids", 1)[0]));
    assert_has(rig.fails("submit --notify-group true -- true", 1), "name one with --group");
    assert_has(rig.fails("submit --notify true --notify-on lunch -- true", 2), "stall");
}
