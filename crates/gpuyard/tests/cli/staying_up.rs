//! The queue goes on, whoever started the daemon and whatever happens to it.

use std::fs;
use std::process::Stdio;

use crate::rig::{GIB, Process, Rig, assert_has, is_alive, signal, succeed, until};

const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.02; done";

/// The rig's processes of this name.
fn helpers(rig: &Rig, name: &str) -> Vec<u32> {
    let home = format!("GPUYARD_HOME={}\0", rig.path("home").display());
    let is_one = |pid: &u32| {
        let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        read("comm").trim() == name && read("environ").contains(&home)
    };
    fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(is_one)
        .collect()
}

#[test]
fn after_a_kill_the_queue_goes_on_and_after_a_stop_it_waits() {
    let rig = Rig::new(1);
    for name in ["KILL", "TERM"] {
        let outsider = rig.outsider(0, "--alloc 70G");
        rig.submit(&format!("--mem 20G -- touch {name}"));
        let daemon = rig.daemon_pid();
        signal(daemon, name);
        until("the daemon is gone", || !is_alive(daemon));
        drop(outsider);
        until("the job has run", || rig.path(name).exists());
    }
    rig.hold("");
    rig.kill_daemon();
    rig.ok("daemon stop");
    until("nothing is left to start one", || helpers(&rig, "gpuyard-watch").is_empty());
    rig.fails("daemon status", 1);
}

#[test]
fn the_driver_is_found_though_the_first_client_could_not() {
    let rig = Rig::new(2);
    let from_cron = |words: &str| succeed(rig.command(words).env_remove("LD_LIBRARY_PATH"));
    assert_eq!(from_cron("gpus --json").trim(), "[]");
    let first = rig.hold("--mem 60G");
    assert_eq!(rig.reaches(first, "running")["request"]["gpus"], 1);
    rig.ok("daemon stop");
    let second = from_cron("submit --mem 60G -- sleep 600").trim().parse().unwrap();
    assert_eq!(rig.reaches(second, "running")["gpus"].as_array().unwrap().len(), 1);
    assert_ne!(rig.job(first)["gpus"], rig.job(second)["gpus"]);
}

#[test]
fn a_job_has_its_submitters_limits_though_the_first_client_had_lower_ones() {
    let rig = Rig::without_gpus();
    let facts = "ulimit -Hn; ulimit -Ht; nice";
    succeed(rig.program("sh").args(["-c", "ulimit -n 100; ulimit -t 500; nice gpuyard submit -- sleep 600"]));
    let first = rig.daemon_pid();
    let job = rig.submit_script("", facts);
    assert_eq!(rig.ok(&format!("logs -f {job}")), succeed(rig.program("sh").args(["-c", facts])));
    assert!(rig.daemon_pid() != first && rig.job(1)["state"] == "running");
}

#[test]
fn clients_and_jobs_beyond_the_limit_on_open_files_wait() {
    let rig = Rig::new(1);
    let script = format!(
        "ulimit -n 90; gpuyard submit -- sh -c '{UNTIL_GO}'
        for i in $(seq 100); do gpuyard run --mem 500M -- sh -c 'echo >> ran' 2>> said & done; wait"
    );
    let mut shell = Process::start(rig.program("sh").args(["-c", &script]).stdout(Stdio::null()));
    until("some have been turned away", || rig.read("said").contains("as many clients"));
    assert_has(rig.ok("ps"), "queued");
    rig.write("go", "");
    assert_eq!((shell.exit_code(), rig.read("ran").len()), (Some(0), 100));
}

#[test]
fn a_claim_that_is_deleted_comes_back_whole() {
    let rig = Rig::new(1);
    let colleague = rig.colleague();
    let job = rig.submit("--mem 30G -- testjob --alloc 25G --hold 600s");
    until("it has allocated", || !rig.log(job).is_empty());
    let room = || colleague.json("gpus")[0]["memory"]["available_bytes"].as_u64().unwrap() / GIB;
    let claims = || fs::read_dir(rig.path("claims")).into_iter().flatten().count();
    assert_eq!(room(), 49);
    for has_daemon in [true, false] {
        if !has_daemon {
            rig.ok("daemon stop");
        }
        fs::rename(rig.path("claims"), rig.path("cleaned")).unwrap();
        fs::remove_dir_all(rig.path("cleaned")).unwrap();
        assert_eq!(room(), 49);
        until("it is back", || claims() == 1);
        colleague.ok("daemon stop");
        assert_eq!(room(), 49);
    }
}

#[test]
fn notifications_that_wait_are_sent_after_a_stop_or_a_kill() {
    for is_killed in [false, true] {
        let rig = Rig::without_gpus();
        let mut submit = rig.command("submit --group g --each i=1,2,3,4,5,6,7,8,9 --notify-on end --notify");
        succeed(submit.arg(format!("{UNTIL_GO}; echo $GPUYARD_JOB_ID >> told")).args(["--", "true", "{i}"]));
        rig.ok("wait --group g");
        if is_killed {
            rig.kill_daemon();
        } else {
            rig.ok("daemon stop");
        }
        rig.write("go", "");
        let mut told = rig.pids("told", 9);
        told.sort();
        assert!(told.into_iter().eq(1..=9));
    }
}

#[test]
fn the_space_of_forgotten_jobs_is_given_back() {
    let rig = Rig::new(1);
    rig.hold("");
    let values = (1..=100).map(|number| number.to_string()).collect::<Vec<_>>().join(",");
    rig.ok(&format!("submit --group g --each a={values} --each b={values} -- true {{a}} {{b}}"));
    rig.ok("cancel --group g");
    rig.configure("[queue]\nkeep_finished = 10");
    let size = || {
        ["jobs.db", "jobs.db-wal"]
            .map(|name| rig.state_dir().join(name).metadata().map_or(0, |file| file.len()))
    };
    until("the database has shrunk", || size().iter().sum::<u64>() < 1 << 20);
    assert_has(rig.fails("wait --group g", 1), "9990 jobs did not succeed");
}

#[test]
fn a_job_whose_shim_is_killed_runs_to_its_end_and_keeps_its_output() {
    let rig = Rig::without_gpus();
    let job = rig.submit_script(
        "--output copy",
        format!("echo before; echo $PPID > shim; {UNTIL_GO}; touch going; seq 100000; touch finished"),
    );
    let shim = rig.pids("shim", 1)[0];
    until("it has printed", || rig.log(job) == "before\n");
    rig.ok("daemon stop");
    signal(shim, "KILL");
    until("the shim is gone", || !is_alive(shim));
    rig.write("go", "");
    until("it prints with nobody to read", || rig.path("going").exists());
    assert_eq!(rig.ends(job)["state"], "lost");
    assert!(rig.path("finished").exists());
    assert_eq!((rig.log(job).lines().count(), rig.read("copy").lines().count()), (100_001, 100_001));
}
