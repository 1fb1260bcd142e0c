//! What a script leaves running when it exits. Leftovers get ten seconds, so each test runs its cases side by side.

use serde_json::json;

use crate::rig::{Process, Rig, assert_has, is_alive, signal, text, until};

/// Work that takes no CPU from other tests.
const WORK: &str = "head -c 2M /dev/zero > data$GPUYARD_JOB_ID";

/// It leaves a worker that holds GPU memory.
const CRASH: &str = "import subprocess
subprocess.Popen('testjob --alloc 1G --hold 600s'.split(), stdout=subprocess.PIPE).stdout.readline()
exit(1)";

fn awaits_background(rig: &Rig, id: u64) {
    until("it waits for its background", || rig.job(id)["reason"].to_string().contains("in the background"));
}

#[test]
fn work_is_waited_for_and_what_was_only_forgotten_is_ended() {
    let rig = Rig::new(2);
    let submit = |script: &str| rig.submit_bash("--mem 2G", script);
    let holder = submit("nohup testjob --alloc 1G --until ./go > /dev/null 2>&1 &");
    let writer =
        submit("(until [ -e go ]; do head -c 200K /dev/zero > chunk; sleep 0.5; done; touch copied) &");
    let nested = submit("gpuyard run --gpus 0 -- sh -c 'until [ -e go ]; do sleep 0.2; done' &");
    for id in [holder, writer, nested] {
        awaits_background(&rig, id);
    }
    assert_has(rig.ok("ps"), "left in the background");

    let monitored = submit(&format!(
        "(while date >> dates; do sleep 0.5; done) & setsid sleep 600 & echo $! > pid; {WORK}"
    ));
    let on_gpu = submit("sleep 600 & testjob --alloc 1G --until ./seen");
    let failed = submit("sleep 600 & exit 3");
    let in_time = rig.submit_bash("--gpus 0 --time 5s", &format!("sleep 600 & {WORK}"));
    rig.write("crash.py", CRASH);
    let crashed = submit("sleep 600 & python3 crash.py");
    let never_began = submit("(sleep 600; touch trained) &");
    until("its use of the GPU is seen", || {
        rig.job(on_gpu)["totals"]["gpu_memory_peak_bytes"].as_u64() > Some(0)
    });
    rig.write("seen", "");
    for (id, state, code) in [
        (monitored, "succeeded", 0),
        (on_gpu, "succeeded", 0),
        (failed, "failed", 3),
        (in_time, "succeeded", 0),
        (crashed, "failed", 1),
    ] {
        let job = rig.ends(id);
        assert_eq!((&job["state"], &job["exit_code"]), (&json!(state), &json!(code)), "{job:#}");
        assert_has(job["warnings"].to_string(), "`sleep 600`");
    }
    assert!(!is_alive(rig.pids("pid", 1)[0]));
    assert_has(rig.fails(&format!("wait {never_began}"), 1), "it did no work");

    // By now these have gone on for longer than an idle one may.
    for id in [holder, writer, nested] {
        assert_eq!(rig.job(id)["state"], "running");
    }
    rig.write("go", "");
    rig.ok(&format!("wait {holder} {writer} {nested}"));
    assert!(rig.path("copied").exists() && rig.job(holder)["warnings"] == json!([]));
}

#[test]
fn a_failure_in_the_background_fails_the_job_unless_the_script_caused_it() {
    let rig = Rig::without_gpus();
    let up = "until [ -e up$GPUYARD_JOB_ID ]; do sleep 0.02; done";
    let server = |trap: &str| {
        format!(
            "bash -c 'trap \"{trap}\" TERM; touch up$GPUYARD_JOB_ID; while :; do sleep 0.2; done' & {up}; {WORK}; kill $!"
        )
    };
    let cases = [
        ("(sleep 0.5; exit 7) &".to_owned(), 7),
        ("(sleep 1; kill -9 $BASHPID) &".to_owned(), 137),
        ("(sleep 0.5; exit 7) & (sleep 1; touch other) &".to_owned(), 7),
        ("(sh -c 'sleep 0.1; exit 5' &); sleep 1".to_owned(), 5),
        ("(sleep 0.5; touch finished) & false".to_owned(), 1),
        ("sleep 600 & kill $!".to_owned(), 0),
        ("sleep 600 & kill -9 $!".to_owned(), 0),
        ("trap 'kill $(jobs -p)' EXIT; sleep 600 & sleep 600 &".to_owned(), 0),
        (server("sleep 1; exit 143"), 0),
        (server("exit 1"), 0),
    ];
    let ids = cases.each_ref().map(|(script, _)| rig.submit_bash("", script));
    for (id, (script, code)) in ids.into_iter().zip(cases) {
        let job = rig.ends(id);
        assert_eq!(
            (job["state"] == "succeeded", &job["exit_code"]),
            (code == 0, &json!(code)),
            "{script}: {job:#}"
        );
    }
    assert_has(rig.job(1)["reason"].to_string(), "which it left in the background, exited with status 7");
    assert!(rig.path("other").exists() && rig.path("finished").exists());
    let output = rig.command("run -- bash -c").arg("(sleep 0.5; exit 7) &").output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    assert_has(text(&output.stderr), "in the background");
}

#[test]
fn work_in_the_background_that_is_cut_short_has_not_succeeded() {
    let rig = Rig::new(3);
    let script = "testjob --alloc 1G --hold 600s & echo $! > pid$GPUYARD_JOB_ID";
    let (cancelled, late) = (rig.submit_bash("", script), rig.submit_bash("--time 2s", script));
    awaits_background(&rig, cancelled);
    rig.ok(&format!("cancel {cancelled}"));
    let mut client =
        Process::start(rig.command("run -- bash -c").arg(script).stdout(std::process::Stdio::null()));
    rig.pids("pid3", 1);
    awaits_background(&rig, 3);
    signal(client.0.id(), "TERM");
    assert_eq!(client.exit_code(), Some(143));
    for (id, state) in [(cancelled, "cancelled"), (late, "failed"), (3, "cancelled")] {
        let job = rig.ends(id);
        assert_eq!((&job["state"], &job["exit_code"]), (&json!(state), &json!(143)));
        assert!(!is_alive(rig.pids(&format!("pid{id}"), 1)[0]));
    }
}

#[test]
fn a_shell_and_a_crashed_trainer_take_their_workers_with_them() {
    let mut rig = Rig::new(2);
    let worker = "testjob --alloc 1G --hold 600s > up$GPUYARD_JOB_ID & echo $! > pid$GPUYARD_JOB_ID; until [ -s up$GPUYARD_JOB_ID ]; do sleep 0.02; done";
    let crashed = rig.submit_bash("", &format!("{worker}; kill -SEGV $$"));
    assert_eq!(rig.ends(crashed)["exit_code"], 139);
    rig.write("crash.py", CRASH);
    rig.variables.push(("SHELL", "/bin/sh".to_owned()));
    rig.write("typed", worker);
    let output =
        rig.command("shell").stdin(std::fs::File::open(rig.path("typed")).unwrap()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(!is_alive(rig.pids("pid1", 1)[0]) && !is_alive(rig.pids("pid2", 1)[0]));

    assert_eq!(rig.ends(rig.submit_bash("", "python3 crash.py &"))["exit_code"], 1);
    let mut script =
        Process::start(rig.program("sh").args(["-c", "gpuyard run -- python3 crash.py 2> said & wait $!"]));
    assert_eq!(script.exit_code(), Some(1));
}

#[test]
fn work_in_the_background_is_not_idle_while_it_is_suspended() {
    let rig = Rig::new(2);
    rig.output("doctor");
    let job = rig.submit_bash("--move live --mem 2G", "testjob --alloc 64M --until ./go &");
    until("it has allocated", || !rig.log(job).is_empty());
    rig.ok(&format!("suspend {job}"));
    // This one shows when an idle leftover would have been ended.
    rig.ends(rig.submit_bash("--gpus 0", "sleep 600 & sleep 2"));
    assert_eq!(rig.job(job)["state"], "suspended");
    rig.ok(&format!("resume {job}"));
    rig.write("go", "");
    rig.ok(&format!("wait {job}"));
}
