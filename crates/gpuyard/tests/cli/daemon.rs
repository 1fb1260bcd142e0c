use std::os::unix::fs::{FileTypeExt, PermissionsExt};

use crate::rig::{Process, Rig, assert_has, is_alive, signal, succeed, text, until};

#[test]
fn status_and_stop_never_start_one() {
    let rig = Rig::without_gpus();
    rig.ok("daemon stop");
    rig.ok("doctor");
    let status = rig.output("daemon status --json");
    assert_eq!(status.status.code(), Some(1));
    assert_has(text(&status.stdout), "\"pid\": null");
}

#[test]
fn stopping_leaves_jobs_running() {
    let rig = Rig::without_gpus();
    let mut daemon = Process::start(&mut rig.command("daemon run"));
    until("it listens", || rig.output("daemon status").status.success());
    assert_eq!(rig.daemon_pid(), daemon.0.id());
    assert_has(rig.fails("daemon run", 1), "already runs");
    let job = rig.submit_script("", "echo $$ > pid; exec sleep 600");
    let pid = rig.pids("pid", 1)[0];
    rig.ok("daemon stop");
    assert!(daemon.exit_code() == Some(0) && is_alive(pid) && !rig.path("home/gpuyard.sock").exists());
    assert_eq!(rig.job(job)["state"], "running");
}

#[test]
fn a_large_log_is_kept_beside_a_new_one() {
    let rig = Rig::without_gpus();
    rig.ok("ps");
    let (log, older) = (rig.state_dir().join("daemon.log"), rig.state_dir().join("daemon.log.1"));
    rig.ok("daemon stop");
    let evidence = "x".repeat(1 << 20);
    std::fs::write(&log, &evidence).unwrap();
    rig.ok("ps");
    assert!(std::fs::read_to_string(older).unwrap() == evidence);
    assert_has(std::fs::read_to_string(log).unwrap(), " INFO gpuyard ");
}

#[test]
fn many_first_clients_get_one_daemon() {
    let rig = Rig::new(1);
    let submit = || rig.submit("--mem 1G -- true");
    let mut ids = std::thread::scope(|threads| {
        [(); 24].map(|()| threads.spawn(submit)).map(|thread| thread.join().unwrap())
    });
    ids.sort();
    assert!(ids.into_iter().eq(1..=24));
}

#[test]
fn everything_is_its_owners_alone() {
    let rig = Rig::without_gpus();
    succeed(rig.program("sh").args(["-c", "umask 0; gpuyard wait $(gpuyard submit -- echo secret)"]));
    assert!(rig.path("home/gpuyard.sock").metadata().unwrap().file_type().is_socket());
    let found = succeed(rig.program("find").args(["home/hosts", "home/gpuyard.sock"]));
    assert_has(&found, "jobs.db");
    for path in found.lines() {
        assert_eq!(
            rig.path(path).metadata().map_or(0, |file| file.permissions().mode() & 0o077),
            0,
            "{path}"
        );
    }
}

#[test]
fn two_hosts_share_a_home_whose_path_is_long() {
    let mut rig = Rig::without_gpus();
    let home = rig.path(&"long".repeat(40));
    rig.variables = vec![
        ("GPUYARD_HOME", String::new()),
        ("HOME", home.display().to_string()),
        ("GPUYARD_HOST", "a".into()),
    ];
    let on_a = rig.hold("");
    rig.reaches(on_a, "running");
    rig.variables[2].1 = "b".into();
    assert_eq!(rig.ok("ps --all --json").trim(), "[]");
    assert_eq!(rig.submit("-- true"), on_a);
    assert!(rig.state_dir().starts_with(home.join(".local/state/gpuyard")));
    rig.stop_everything();
    rig.variables[2].1 = "a".into();
    assert_eq!(rig.job(on_a)["state"], "running");
}

#[test]
fn a_daemon_that_a_job_starts_outlives_that_job() {
    let rig = Rig::without_gpus();
    succeed(
        rig.command("run -- sh -c")
            .arg("gpuyard daemon stop; gpuyard submit -- sleep 600; gpuyard daemon status --json > status"),
    );
    assert_has(rig.read("status"), &format!("\"pid\": {},", rig.daemon_pid()));
    assert_eq!((&rig.job(1)["state"], &rig.job(2)["state"]), (&"succeeded".into(), &"running".into()));
}

#[test]
fn a_deleted_socket_comes_back_and_a_deleted_home_ends_the_daemon() {
    let rig = Rig::without_gpus();
    rig.ok("ps");
    let pid = rig.daemon_pid();
    std::fs::remove_file(rig.state_dir().join("gpuyard.sock")).unwrap();
    assert_eq!(rig.daemon_pid(), pid);
    std::fs::remove_dir_all(rig.path("home")).unwrap();
    until("it has stopped", || !is_alive(pid));
}

#[test]
fn old_jobs_are_forgotten_and_their_ids_never_reused() {
    let rig = Rig::without_gpus();
    rig.configure("[queue]\nkeep_finished = 2");
    let old_but_running = rig.hold("");
    for _ in 0..6 {
        drop(rig.ok("run -- true"));
    }
    until("they are pruned", || rig.json("ps --all").as_array().unwrap().len() <= 4);
    rig.kill_daemon();
    assert_eq!(rig.job(old_but_running)["state"], "running");
    assert_eq!(rig.ok(&format!("logs -f {}", rig.submit("-- printenv GPUYARD_JOB_ID"))), "8\n");
}

#[test]
fn a_submission_whose_client_has_given_up_is_dropped() {
    let rig = Rig::without_gpus();
    rig.ok("ps");
    let pid = rig.daemon_pid();
    signal(pid, "STOP");
    let client = Process::start(&mut rig.command("submit -- true"));
    until("it waits for an answer", || client.is_asleep());
    drop(client);
    signal(pid, "CONT");
    assert_eq!(rig.submit("-- true"), 1);
}

#[test]
fn a_list_longer_than_a_page_is_whole() {
    let rig = Rig::new(1);
    succeed(rig.program("sh").args(["-c", "for i in $(seq 300); do gpuyard submit -- sleep 600; done"]));
    for words in ["ps", "ps --all"] {
        assert!(
            rig.json(words).as_array().unwrap().iter().map(|job| job["id"].as_u64().unwrap()).eq(1..=300)
        );
    }
}
