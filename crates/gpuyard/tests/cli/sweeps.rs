use serde_json::{Value, json};

use crate::rig::{Rig, assert_has, succeed, text, until};

fn states(rig: &Rig, group: &str) -> Vec<String> {
    let jobs = rig.json(&format!("ps --all --group {group}"));
    jobs.as_array().unwrap().iter().map(|job| job["state"].as_str().unwrap().to_owned()).collect()
}

fn running(rig: &Rig) -> Vec<Value> {
    let jobs = rig.json("ps");
    jobs.as_array()
        .unwrap()
        .iter()
        .filter(|job| job["state"] == "running")
        .map(|job| job["id"].clone())
        .collect()
}

#[test]
fn a_file_is_queued_line_by_line_however_it_was_saved() {
    let rig = Rig::new(2);
    rig.write("sweep", "\u{feff}# two\r\n\r\nX=1 printenv X\r\n  echo b | tr b c\r\n");
    assert_eq!(rig.ok("submit --from sweep --group mine"), "1\n2\n");
    let output = rig
        .command("submit --from -")
        .stdin(std::fs::File::open(rig.path("sweep")).unwrap())
        .output()
        .unwrap();
    assert_has(text(&output.stderr), "queued 2 jobs as group sweep-3");
    rig.ok("wait --group mine");
    rig.ok("wait --group sweep-3");
    assert_eq!([1, 2, 4].map(|id| rig.log(id)), ["1\n", "c\n", "c\n"]);
    assert_eq!((&rig.job(1)["name"], &rig.job(1)["group"]), (&json!("printenv"), &json!("mine")));
}

#[test]
fn each_fills_arguments_and_names_with_no_shell() {
    let rig = Rig::new(2);
    let mut command = rig.command("submit --group g --name run-{seed} --each seed=1,2 --each");
    assert_eq!(
        succeed(command.args(["lr=a b,$(touch x)", "--", "printf", "%s|", "{lr}", "s{seed}"])),
        "1\n2\n3\n4\n"
    );
    rig.ok("wait --group g");
    assert_eq!([1, 4].map(|id| rig.log(id)), ["a b|s1|", "$(touch x)|s2|"]);
    assert_eq!(rig.job(3)["name"], "run-2");
}

#[test]
fn a_bad_sweep_queues_nothing() {
    let rig = Rig::new(1);
    rig.configure("[queue]\nmax_jobs = 3");
    rig.write("long", "true\ntrue \\\n");
    for (words, code, reason) in [
        ("--each a=1,2 -- echo {a} {b}", 1, "--each has no {b}"),
        ("--each a=1,2,3,4 -- echo {a}", 1, "room for 3 more"),
        ("--each a=1,2 --gpus 9 -- echo {a}", 1, "can never be met"),
        ("--each a -- echo {a}", 2, "such as lr="),
        ("--from absent", 1, "nothing was queued from absent"),
        ("--from /dev/zero", 1, "limited to 32M"),
        ("--from long", 1, "line 2 ends in a backslash"),
        ("--from long -- true", 2, "cannot be used with"),
        ("--max-running 2 -- true", 1, "name one with --group"),
        ("--group g --max-running 0 -- true", 2, "more than zero"),
    ] {
        assert_has(rig.fails(&format!("submit {words}"), code), reason);
    }
    assert_eq!(rig.json("ps --all"), json!([]));
    for verb in ["ps", "wait", "cancel", "hold", "rerun"] {
        assert_has(rig.fails(&format!("{verb} --group typo"), 1), "there is no group");
    }
}

#[test]
fn a_group_keeps_to_its_limit_across_daemons_and_is_steered_as_a_whole() {
    let rig = Rig::new(4);
    rig.ok("submit --group g --max-running 2 --each n=0,1,2,3,4,5,6,7,8,9 -- sleep 60{n}");
    until("two run", || running(&rig) == [1, 2]);
    rig.waits_for(3, "2 of its group may run at once");
    let other = rig.hold("");
    rig.reaches(other, "running");
    let listing = rig.ok("ps");
    assert_eq!(listing.lines().count(), 3, "{listing}");
    assert_has(listing, "2 running, 8 queued");
    assert_eq!(rig.ok("ps --group g").lines().count(), 11);

    rig.ok("priority --to 5 9");
    rig.ok("cancel 1");
    until("the raised one runs", || running(&rig) == [2, 9, other]);
    rig.kill_daemon();
    assert_has(rig.ok("hold --group g"), "7 jobs held");
    rig.ok("cancel 2");
    rig.kill_daemon();
    rig.waits_for(3, "gpuyard release 3");
    assert_has(rig.fails("hold 9", 1), "isn't queued");
    assert_eq!(running(&rig), [9, other]);
    rig.ok("release --group g");
    until("one more runs", || running(&rig) == [3, 9, other]);

    assert_eq!(text(&rig.output("cancel --group g").stderr), "");
    assert_eq!((states(&rig, "g"), running(&rig)), (vec!["cancelled".to_owned(); 10], vec![json!(other)]));
}

#[test]
fn the_failed_ones_are_rerun_under_their_ids() {
    let rig = Rig::new(2);
    rig.write("sweep", "true\necho $GPUYARD_RESTART_COUNT; test -e mended\ntrue\n");
    rig.ok("submit --from sweep --group g --retries 1");
    let dependent = rig.submit("--after 2 -- true");
    assert_has(rig.fails("wait --group g", 1), "gpuyard rerun --group g");
    assert_has(rig.fails(&format!("rerun {dependent}"), 1), "after job 2");
    assert_has(rig.fails("rerun 1 2", 1), "job 1 hasn't failed");
    rig.ok("daemon stop");
    assert_eq!(rig.ok("rerun --group g"), "1 job queued again: 2\n");
    rig.fails("wait --group g", 1);
    rig.write("mended", "");
    rig.ok(&format!("rerun 2 {dependent}"));
    rig.ok(&format!("wait {dependent}"));
    assert_eq!(
        (states(&rig, "g"), rig.log(2)),
        (vec!["succeeded".to_owned(); 3], "0\n1\n2\n3\n4\n".to_owned())
    );
}

#[test]
fn a_groups_limit_binds_those_that_join_it_until_one_gives_another() {
    let rig = Rig::new(4);
    let first = rig.hold("--group g --max-running 1");
    let [second, third] = [(); 2].map(|()| rig.hold("--group g"));
    rig.ok(&format!("cancel {first}"));
    rig.reaches(second, "running");
    rig.kill_daemon();
    rig.waits_for(third, "1 of its group");
    let fourth = rig.hold("--group g --max-running 2");
    rig.reaches(third, "running");
    rig.waits_for(fourth, "2 of its group");
}

#[test]
fn a_line_runs_in_bash_with_the_submitters_environment_and_no_start_up_file() {
    let mut rig = Rig::new(2);
    rig.write(".bashrc", "echo bashrc");
    rig.write("start-up", "echo start-up");
    rig.write("env.sh", "A=sourced");
    let lines = [
        "#!/bin/bash",
        "source\u{a0}env.sh && echo $A 'a\u{a0}b'",
        "ls absent &> listing; grep -c absent listing",
        "module load; [[ ! -o posix ]] && echo \"[$BASH_ENV]\"",
    ];
    rig.write("sweep", &lines.join("\r"));
    rig.variables.push(("HOME", rig.path("").display().to_string()));
    rig.variables.push(("SSH_CLIENT", "set".to_owned()));
    rig.variables.push(("BASH_FUNC_module%%", "() { echo $1; }".to_owned()));
    rig.ok("submit --from sweep --group g");
    rig.variables.push(("BASH_ENV", "./start-up".to_owned()));
    rig.ok("submit --from sweep --group g");
    rig.ok("wait --group g");
    assert_eq!([1, 2, 3].map(|id| rig.log(id)), ["sourced a\u{a0}b\n", "1\n", "load\n[]\n"]);
    assert_eq!([4, 5, 6].map(|id| rig.log(id)), ["sourced a\u{a0}b\n", "1\n", "load\n[./start-up]\n"]);
}

#[test]
fn a_line_runs_in_sh_where_there_is_no_bash() {
    let mut rig = Rig::new(1);
    std::fs::create_dir(rig.path("bin")).unwrap();
    std::os::unix::fs::symlink("/bin/sh", rig.path("bin/sh")).unwrap();
    rig.variables.push(("PATH", rig.path("bin").display().to_string()));
    rig.write("sweep", "echo $0");
    rig.ok(&format!("wait {}", rig.submit("--from sweep")));
    assert_eq!(rig.log(1), "sh\n");
}

#[test]
fn a_script_is_not_taken_for_a_list_of_jobs() {
    let rig = Rig::new(1);
    for (script, reason) in [
        ("#!/bin/bash\ncd runs\ntrue\n", "line 2 only changes its shell's state (`cd`)"),
        ("true &\ntrue &\nwait\n", "line 3 only changes its shell's state (`wait`)"),
        ("for i in 1 2; do\n  true\ndone\n", "line 1 leaves `for` unfinished"),
    ] {
        rig.write("script", script);
        let refusal = rig.fails("submit --from script", 1);
        assert_has(&refusal, reason);
        assert_has(&refusal, "gpuyard submit -- bash FILE");
    }
    assert_eq!(rig.json("ps --all"), json!([]));
}

#[test]
fn each_passes_a_value_whole_or_refuses_it() {
    let rig = Rig::new(2);
    for (words, code, reason) in [
        ("lr=0.1 -- echo ${lr}", 1, "write {lr} for its value"),
        ("lr=0.1 -- echo {lr} {lr:.3f}", 1, "doesn't fill {lr:.3f}"),
        ("a=[1,2],[3,4 -- echo {a}", 2, "its [ has no partner"),
        ("a=x;y -- sh -c echo<{a}", 1, "the shell would change the value `x;y`"),
        ("seed=1 seed=2 -- echo {seed}", 1, "if your shell expanded braces"),
        ("seed=1 2 3 -- echo {seed}", 1, "join --each's values with commas"),
    ] {
        assert_has(rig.fails(&format!("submit --each {words}"), code), reason);
    }
    assert_eq!(rig.ok("submit --group g --each a=[64,64],[128,128],it's echo -- {a} ${{a}}"), "1\n2\n3\n");
    let mut command = rig.command("submit --group g --each a=it's(1,2)* -- sh -c");
    succeed(command.args(["echo \"{a}\" \"$1\"", "sh", "{a}"]));
    rig.ok("wait --group g");
    assert_eq!(
        [1, 2, 3, 4].map(|id| rig.log(id)),
        ["-- [64,64] ${a}\n", "-- [128,128] ${a}\n", "-- it's ${a}\n", "it's(1,2)* it's(1,2)*\n"]
    );
}
