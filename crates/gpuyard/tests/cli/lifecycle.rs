use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::rig::{Rig, assert_has, is_alive, signal, succeed, until};

/// A shell, a child, and workers: one in its own session that ignores TERM and holds GPU memory, one orphaned.
const TREE: &str = r#"
    echo $$ >> pids
    sh -c 'echo $$ >> pids
        sleep 600 & echo $! >> pids
        (env -i sleep 600 & echo $! >> pids)
        (trap "" TERM; setsid testjob --alloc 70G --hold 600s & echo $! >> pids)
        wait'
"#;

#[test]
fn pitfall_workers_outlive_the_job() {
    let rig = Rig::new(1);
    let job = rig.submit_script("--mem 1G --grace 500ms", TREE);
    let pids = rig.pids("pids", 5);
    until("the worker has allocated", || !rig.log(job).is_empty());
    rig.ok("gpus");
    let next = rig.submit("--mem 75G -- testjob --alloc 74G");
    rig.ok(&format!("cancel {job}"));
    assert!(!pids.into_iter().any(is_alive));
    assert_eq!(rig.reaches(job, "cancelled")["exit_code"], 143);
    rig.ok(&format!("wait {next}"));
}

#[test]
fn pitfall_a_daemon_restart_loses_jobs() {
    let rig = Rig::new(2);
    let job = |name: &str, code: u8| {
        rig.submit_script("", format!("echo $$ >> {name}; testjob --until ./{name}.done --exit {code}"))
    };
    let (survivor, leaver) = (job("survivor", 0), job("leaver", 42));
    let queued = ["a", "b", "c"].map(|name| job(name, 0));
    let pid = rig.pids("leaver", 1)[0];
    rig.pids("survivor", 1);
    rig.kill_daemon();
    rig.write("leaver.done", "");
    until("one job has exited", || !is_alive(pid));

    assert_eq!(rig.reaches(leaver, "failed")["exit_code"], 42);
    assert_eq!(rig.reaches(queued[0], "running")["gpus"], rig.job(leaver)["gpus"]);
    rig.waits_for(queued[1], &format!("held by job {survivor}"));
    for name in ["survivor", "a", "b", "c"] {
        rig.write(&format!("{name}.done"), "");
    }
    rig.ok("wait 1 3 4 5");
    assert_eq!(["survivor", "leaver", "a", "b", "c"].map(|name| rig.read(name).lines().count()), [1; 5]);
}

#[test]
fn a_job_whose_shim_is_killed_keeps_its_gpu_until_it_is_gone() {
    let rig = Rig::new(2);
    let script = "printf '%s\\n' $PPID $$ > pids$GPUYARD_JOB_ID; exec sleep 600";
    let [ends, cancelled] = [(); 2].map(|()| rig.submit_script("", script));
    let [first, second] = ["pids1", "pids2"].map(|name| rig.pids(name, 2));
    signal(first[0], "KILL");
    signal(second[0], "KILL");
    until("it is noticed", || rig.job(ends)["warnings"].to_string().contains("shim was killed"));
    rig.waits_for(rig.hold(""), "held by job 1");
    signal(first[1], "TERM");
    assert!(rig.reaches(ends, "lost")["exit_code"].is_null());
    rig.ok(&format!("cancel {cancelled}"));
    assert!(!is_alive(second[1]));
}

#[test]
fn a_time_limit_holds_without_a_shim_and_is_not_retried() {
    let rig = Rig::without_gpus();
    let job = rig.submit_script("--time 3s --retries 1", "echo $$ >> ran; kill -9 $PPID; exec sleep 600");
    assert_has(rig.reaches(job, "failed")["reason"].to_string(), "time limit");
    assert!(!is_alive(rig.pids("ran", 1)[0]));
}

#[test]
fn a_shim_outlasts_stray_signals() {
    let rig = Rig::without_gpus();
    let job = rig.submit_script("", "kill -TERM $PPID; kill -HUP $PPID; trap '' TERM; kill 0; echo fine");
    rig.ok(&format!("wait {job}"));
    assert_eq!(rig.log(job), "fine\n");
}

#[test]
fn pitfall_arguments_are_split_again() {
    let rig = Rig::without_gpus();
    let arguments =
        [b"a b".as_slice(), b"it's", b"$HOME", b"", b"--", b"--mem", b"\xff\n*"].map(OsStr::from_bytes);
    let expected = b"[a b][it's][$HOME][][--][--mem][\xff\n*]";
    assert_eq!(rig.command("run -- printf [%s]").args(arguments).output().unwrap().stdout, expected);
    succeed(rig.command("submit -- printf [%s]").args(arguments));
    assert_eq!(rig.output("logs -f 2").stdout, expected);
}

#[test]
fn pitfall_wrong_environment_or_directory() {
    let rig = Rig::without_gpus();
    succeed(rig.program("sh").args(["-c", "umask 0; trap '' INT HUP; exec 7> held; SECRET=1 gpuyard ps"]));
    let folder = rig.path("").join(OsStr::from_bytes(b"my \xfe folder"));
    std::fs::create_dir(&folder).unwrap();
    let facts = "pwd -P; umask; ulimit -n; nice; ls /proc/self/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status; env | grep -av -e ^GPUYARD_ -e ^PYTHONPATH= -e ^LD_PRELOAD= -e ^NCCL_SET_THREAD_NAME= -e ^PYTHONUNBUFFERED= -e MASTER_PORT= -e ^_= | sort";
    let from_shell = |words: &str| {
        let mut shell = rig.program("sh");
        shell.args(["-c", &format!("umask 027; ulimit -Sn 200; exec nice {words} sh -c \"$0\""), facts]);
        shell.current_dir(&folder).env("ODD", OsStr::from_bytes(b"\xff=\n ")).output().unwrap().stdout
    };
    from_shell("gpuyard submit --");
    let (through_daemon, direct) = (rig.output("logs -f 1").stdout, from_shell(""));
    // The test runner may itself have been started with signals ignored or files open, which a job rightly lacks.
    let shown = |facts: &[u8]| facts.escape_ascii().to_string();
    let (through_daemon, direct) = (shown(&through_daemon), shown(&direct));
    assert_has(&through_daemon, r"\n0\n1\n2\n3\nSigBlk:\t0000000000000000\nSigIgn:\t");
    let ignored = u64::from_str_radix(&through_daemon.split_once(r"SigIgn:\t").unwrap().1[..16], 16).unwrap();
    assert_eq!(ignored & 0x7fff_ffff, 0, "the C library's own two signals aside");
    let ends = |facts: &str| {
        (
            facts.split(r"\n").take(4).collect::<String>(),
            facts.split_once("SigIgn").unwrap().1[19..].to_owned(),
        )
    };
    assert_eq!(ends(&through_daemon), ends(&direct));
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_missing_command_or_folder_fails_that_job_with_the_reason() {
    let rig = Rig::new(1);
    let blocker = rig.hold("");
    std::fs::create_dir(rig.path("doomed")).unwrap();
    rig.write("plain", "");
    succeed(rig.command("submit -- true").current_dir(rig.path("doomed")));
    rig.submit("--retries 3 -- no-such-program");
    rig.submit("-- ./plain");
    std::fs::remove_dir(rig.path("doomed")).unwrap();
    rig.ok(&format!("cancel {blocker}"));
    for (job, code, reason) in
        [(2, 125, "can't enter its folder"), (3, 127, "command not found"), (4, 126, "Permission denied")]
    {
        let ended = rig.reaches(job, "failed");
        assert_eq!((&ended["exit_code"], &ended["restarts"]), (&code.into(), &0.into()));
        assert_has(ended["reason"].to_string(), reason);
        assert_has(rig.log(job), reason);
    }
    assert_has(rig.fails("run -- no-such-program", 127), "no-such-program");
    rig.fails("run -- ./plain", 126);
}
