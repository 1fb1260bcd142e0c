//! How a submitted job's shim and first process come to be, and what happens when the spawner fails.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::rig::{Rig, assert_has, is_alive, signal, succeed, text, until};

const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.02; done";

/// The daemon's children of this name that haven't exited.
fn children(rig: &Rig, name: &str) -> Vec<u32> {
    let found =
        Command::new("pgrep").args(["-P", &rig.daemon_pid().to_string(), "-x", name]).output().unwrap();
    text(&found.stdout).lines().map(|pid| pid.parse().unwrap()).filter(|pid| is_alive(*pid)).collect()
}

/// Runs a job, so that there is one.
fn spawner(rig: &Rig) -> u32 {
    assert_eq!(rig.ends(rig.submit("true"))["state"], "succeeded");
    until("it has its name", || !children(rig, "gpuyard-spawner").is_empty());
    children(rig, "gpuyard-spawner")[0]
}

#[test]
fn a_forked_shim_is_the_daemons_child_under_its_own_name() {
    let rig = Rig::new(1);
    let spawner = spawner(&rig);
    let id = rig.submit_script("", format!("echo $PPID > shim; {UNTIL_GO}"));
    let shim = rig.pids("shim", 1)[0];
    assert!(children(&rig, "gpuyard-shim").contains(&shim));
    let command_line = fs::read_to_string(format!("/proc/{shim}/cmdline")).unwrap();
    assert_eq!(command_line.trim_end_matches('\0'), format!("gpuyard-shim\0job-{id}"));

    let socket = fs::read_link(format!("/proc/{spawner}/fd/0")).unwrap();
    for file in fs::read_dir(format!("/proc/{shim}/fd")).unwrap() {
        assert_ne!(fs::read_link(file.unwrap().path()).ok().as_ref(), Some(&socket));
    }
}

#[test]
fn a_killed_spawner_costs_no_job_and_is_replaced() {
    let rig = Rig::new(2);
    let first = spawner(&rig);
    let running = rig.submit_script("", format!("echo $PPID > shim; {UNTIL_GO}"));
    rig.pids("shim", 1);
    signal(first, "KILL");
    until("it is gone", || !is_alive(first));
    assert_ne!(spawner(&rig), first);
    rig.write("go", "");
    let job = rig.ends(running);
    assert_eq!(job["state"], "succeeded");
    assert!(!job["warnings"].to_string().contains("shim"));
}

#[test]
fn a_stopped_spawner_is_ended_and_each_job_runs_once() {
    let rig = Rig::new(2);
    let stopped = spawner(&rig);
    signal(stopped, "STOP");
    let ids = ["a", "b", "c"].map(|name| rig.submit_script("", format!("echo ran >> {name}")));
    for (id, name) in ids.into_iter().zip(["a", "b", "c"]) {
        assert_eq!(rig.ends(id)["state"], "succeeded");
        assert_eq!(rig.read(name), "ran\n");
    }
    until("it is gone", || !is_alive(stopped));
}

#[test]
fn the_spawner_ends_with_its_daemon_though_a_job_runs() {
    let rig = Rig::new(1);
    let spawner = spawner(&rig);
    let id = rig.submit_script("", format!("echo $PPID > shim; {UNTIL_GO}"));
    rig.pids("shim", 1);
    rig.ok("daemon stop");
    until("it is gone", || !is_alive(spawner));
    rig.write("go", "");
    assert_eq!(rig.ends(id)["state"], "succeeded");
}

#[test]
fn a_script_without_a_first_line_is_found_on_the_jobs_path_and_takes_many_arguments() {
    let rig = Rig::new(1);
    spawner(&rig);
    fs::create_dir(rig.path("tools")).unwrap();
    rig.write("tools/count", "echo $#");
    fs::set_permissions(rig.path("tools/count"), fs::Permissions::from_mode(0o755)).unwrap();
    let id = succeed(rig.command("submit count").args(vec!["x"; 20_000]).env("PATH", rig.path("tools")));
    let id = id.trim().parse().unwrap();
    rig.ends(id);
    assert_eq!(rig.log(id), "20000\n");
}

#[test]
fn a_ram_limit_too_small_to_load_the_program_fails_the_job() {
    let rig = Rig::new(1);
    for limit in ["1K", "16K"] {
        let id = rig.submit(&format!("--ram {limit} -- sleep 600"));
        assert_has(rig.reaches(id, "failed")["reason"].as_str().unwrap(), "more than its --ram");
    }
}
