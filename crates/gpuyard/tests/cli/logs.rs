use std::os::unix::fs::PermissionsExt;

use crate::rig::{Process, Rig, assert_has, succeed, text, until};

const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.02; done";

fn log_space(rig: &Rig) -> u64 {
    let sizes = rig
        .program("find")
        .arg(rig.state_dir().join("logs"))
        .args(["-type", "f", "-printf", "%s\n"])
        .output()
        .unwrap();
    text(&sizes.stdout).lines().map(|size| size.parse::<u64>().unwrap()).sum()
}

#[test]
fn pitfall_logs_fill_the_disk() {
    let rig = Rig::without_gpus();
    rig.configure("[logs]\nper_job = \"64K\"\ntotal = \"150K\"");
    let noisy = || rig.submit_script("", "echo first; yes | head -c 20000000; echo last >&2");
    let long = rig.submit_script("", "seq 1000; until [ -e go ]; do sleep 0.02; done");
    let job = noisy();
    rig.ok(&format!("wait {job}"));
    let log = rig.log(job);
    assert!(log.starts_with("first\n") && log.ends_with("y\nlast\n") && log_space(&rig) < 70 << 10);
    assert_has(rig.job(job)["warnings"].to_string(), "dropped from the middle");
    assert_has(log, "[gpuyard: 19M of output dropped here");

    for _ in 0..4 {
        rig.ok(&format!("wait {}", rig.submit_script("", "head -c 60000 /dev/urandom; echo last")));
    }
    until("the oldest logs are gone", || log_space(&rig) <= 150 << 10);
    assert_has(
        rig.fails(&format!("logs {job}"), 1),
        "has been deleted, because finished logs were over logs.total",
    );
    assert!(rig.log(6).ends_with("last\n"));
    rig.write("go", "");
    assert!(
        rig.ok(&format!("logs -f {long}")).ends_with("1000\n"),
        "the first to start is not the first to go"
    );
}

#[test]
fn following_goes_from_the_queue_to_the_end_across_a_restart() {
    let rig = Rig::new(1);
    let blocker = rig.hold("");
    let job = rig.submit_script("", "echo one; until [ -e go ]; do sleep 0.02; done; printf two");
    let into = std::fs::File::create(rig.path("followed")).unwrap();
    let mut follower = Process::start(rig.command(&format!("logs -f {job}")).stdout(into));
    rig.ok(&format!("cancel {blocker}"));
    until("the first line shows", || rig.read("followed") == "one\n");
    rig.kill_daemon();
    rig.write("go", "");
    assert_eq!((follower.exit_code(), rig.read("followed")), (Some(0), "one\ntwo".into()));
}

#[test]
fn a_reader_that_leaves_early_is_no_error() {
    let rig = Rig::without_gpus();
    rig.submit("-- seq 200000");
    assert_eq!(
        succeed(rig.program("sh").args(["-c", "(gpuyard logs -f 1 2> said; echo $? >> said) | head -1"])),
        "1\n"
    );
    assert_eq!(rig.read("said"), "0\n");
}

#[test]
fn what_python_prints_is_in_the_log_at_once() {
    let rig = Rig::without_gpus();
    rig.write("train.py", "import time\nprint('epoch 1')\ntime.sleep(600)");
    let job = rig.submit("-- python3 train.py");
    until("it has printed", || rig.log(job) == "epoch 1\n");
}

#[test]
fn a_large_log_is_kept_whole_and_compressed_and_a_rerun_adds_to_it() {
    let rig = Rig::without_gpus();
    let job = rig.submit_script(
        "",
        "[ -e mended ] && echo again || { yes 'step 1 loss 0.5' | head -c 48000000; false; }",
    );
    rig.ends(job);
    until("it is compressed", || log_space(&rig) < 1 << 20);
    rig.write("mended", "");
    rig.ok(&format!("rerun {job}"));
    rig.ok(&format!("wait {job}"));
    assert!(rig.log(job) == "step 1 loss 0.5\n".repeat(3_000_000) + "again\n");
    assert_eq!(rig.ok(&format!("logs -n 2 {job}")), "step 1 loss 0.5\nagain\n");
}

#[test]
fn a_progress_bar_costs_no_line_at_the_cap() {
    let rig = Rig::without_gpus();
    rig.configure("[logs]\nper_job = \"64K\"");
    let job = rig
        .submit_script("", "for hour in $(seq 72); do seq 10000 | tr '\\n' '\\r'; echo RESULT $hour; done");
    assert_has(rig.ends(job)["warnings"].to_string(), "redraws");
    let log = rig.log(job);
    assert!(log.matches("RESULT").count() == 72 && log_space(&rig) <= 64 << 10);
    assert_has(log, "[gpuyard: redraws");
}

#[test]
fn one_large_log_costs_no_other() {
    let rig = Rig::without_gpus();
    rig.configure("[logs]\ntotal = \"1M\"");
    let small = rig.submit("-- echo result");
    rig.ends(small);
    let large = rig.submit_script("", "echo first; head -c 3000000 /dev/urandom | base64; echo last");
    rig.ends(large);
    until("it has been cut", || rig.job(large)["warnings"].to_string().contains("lost its middle"));
    let log = rig.log(large);
    assert!(log.starts_with("first\n") && log.ends_with("\nlast\n") && log_space(&rig) <= 1 << 20);
    assert_has(log, "of output dropped here");
    assert_eq!(rig.log(small), "result\n");
}

#[test]
fn output_is_kept_though_the_folders_are_cleared_out() {
    let rig = Rig::without_gpus();
    let running = rig.submit_script("", format!("echo before; {UNTIL_GO}; echo after"));
    until("it has printed", || !rig.log(running).is_empty());
    std::fs::remove_dir_all(rig.state_dir().join("logs")).unwrap();
    rig.write("go", "");
    rig.ends(running);
    assert_eq!(rig.log(running), "before\nafter\n");
    until("its files are gone", || std::fs::remove_dir(rig.state_dir().join("attempts")).is_ok());
    std::fs::remove_dir_all(rig.state_dir().join("logs")).unwrap();
    assert_eq!(rig.ok(&format!("logs -f {}", rig.submit("-- echo result"))), "result\n");
    assert_has(rig.fails(&format!("logs {running}"), 1), "has been deleted");
}

#[test]
fn the_last_lines_are_as_a_terminal_would_leave_them() {
    let rig = Rig::without_gpus();
    let job = rig
        .submit_bash("", r"seq 100000; printf '\r10%%\r100%%\n\033[31mError\033[0m\033]0;x\a: no'; exit 1");
    rig.ends(job);
    assert_eq!(rig.ok(&format!("logs -n 3 {job}")), "100000\n100%\nError: no\n");
    assert_eq!(rig.ok(&format!("logs -n 50002 {job}")).lines().next(), Some("50001"));
    assert_eq!(rig.ok(&format!("logs -n 0 {job}")), "");
    assert!(rig.ok(&format!("show {job}")).ends_with("  100000\n  100%\n  Error: no\n"));

    let running = rig.submit_script("", format!("seq 5; printf six; {UNTIL_GO}; echo ty"));
    until("it has printed", || rig.log(running).ends_with("six"));
    let into = std::fs::File::create(rig.path("followed")).unwrap();
    let mut follower = Process::start(rig.command(&format!("logs -f -n 2 {running}")).stdout(into));
    until("the last lines show", || rig.read("followed") == "5\nsix");
    rig.write("go", "");
    assert_eq!((follower.exit_code(), rig.read("followed")), (Some(0), "5\nsixty\n".into()));
}

#[test]
fn a_group_is_followed_line_by_line_to_its_end() {
    let rig = Rig::new(1);
    succeed(
        rig.command("submit --group g --each i=1,2 -- sh -c")
            .arg(format!("echo up {{i}}; printf 'a\\rb'; {UNTIL_GO}; printf c")),
    );
    let into = std::fs::File::create(rig.path("followed")).unwrap();
    let mut follower = Process::start(rig.command("logs -f --group g").stdout(into));
    until("the first line shows", || rig.read("followed") == "1| up 1\n");
    rig.submit("--group g -- echo late");
    rig.write("go", "");
    assert_eq!(follower.exit_code(), Some(0));
    assert_eq!(rig.read("followed"), "1| up 1\n1| bc\n2| up 2\n2| bc\n3| late\n");
    assert_eq!(rig.ok("logs -n 1 --group g"), "1| bc\n2| bc\n3| late\n");
}

#[test]
fn the_output_file_has_everything_whatever_the_log_keeps() {
    let rig = Rig::without_gpus();
    rig.configure("[logs]\nper_job = \"4K\"");
    let script = "umask 027; gpuyard submit --group g --each lr=1,2 --name a/{lr} --output 'out/{lr}/{name}-{id}.txt' -- seq {lr} 100000";
    succeed(rig.program("sh").args(["-c", script]));
    rig.ok("wait --group g");
    assert_eq!(
        ["out/1/a_1-1.txt", "out/2/a_2-2.txt"].map(|path| rig.read(path).lines().count()),
        [100_000, 99_999]
    );
    assert_eq!(rig.path("out/1/a_1-1.txt").metadata().unwrap().permissions().mode() & 0o777, 0o640);

    rig.ends(rig.submit_script("--retries 1 --output retried", "echo $GPUYARD_RESTART_COUNT; false"));
    assert_eq!(rig.read("retried"), "0\n1\n");
    assert_has(
        rig.ends(rig.submit("--output retried/below -- touch ran"))["reason"].to_string(),
        "can't write its --output",
    );
    assert!(!rig.path("ran").exists());
    assert_has(
        rig.ends(rig.submit("--output /dev/full -- echo lost"))["warnings"].to_string(),
        "--output file lacks 5B",
    );
    assert_has(rig.fails("submit --each i=1,2 --output same -- echo {i}", 1), "several jobs would write");
    assert_has(rig.fails("submit --output {di}.log -- true", 1), "{di}");
}
