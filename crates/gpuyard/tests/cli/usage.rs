use serde_json::{Value, json};

use crate::rig::{GIB, Rig, assert_has, until};

const CONTEXT: u64 = 700 << 20;

/// With a cgroup where this user may make one, and without.
fn rigs(gpus: u32) -> [Rig; 2] {
    [true, false].map(|cgroups| {
        let rig = Rig::new(gpus);
        rig.configure(&format!("[jobs]\ncgroups = {cgroups}"));
        rig
    })
}

#[test]
fn a_jobs_peak_and_mean_outlast_it_and_its_daemon() {
    let rig = Rig::new(1);
    let job = rig.submit_script(
        "--mem 40G",
        "testjob --alloc 9G --busy 80 --until ./less; testjob --alloc 1G --until ./done",
    );
    until("it is measured", || rig.job(job)["totals"]["gpu_utilization_mean_percent"].as_f64() > Some(0.0));
    rig.ok("daemon stop");
    rig.write("less", "");
    until("it uses less", || rig.job(job)["gpu_memory_used_bytes"] == GIB + CONTEXT);
    rig.write("done", "");
    let ended = rig.reaches(job, "succeeded");
    assert_eq!(
        [&ended["totals"]["gpu_memory_peak_bytes"], &ended["suggested_mem_bytes"]],
        [9 * GIB + CONTEXT, 11 * GIB]
    );
    assert_eq!(ended["totals"]["energy_apportioned"], false);
    assert_has(rig.ok(&format!("show {job}")), "--mem 11G would be enough");
}

#[test]
fn each_job_and_outside_process_has_its_own_figures() {
    let rig = Rig::new(2);
    let colleague = rig.colleague();
    let outsider = rig.outsider(1, "--alloc 50G --busy 10");
    rig.submit("--mem 40G --name ours -- testjob --alloc 2G --busy 60 --hold 600s");
    colleague.submit("--mem 35G --name theirs -- testjob --alloc 3G --busy 20 --hold 600s");
    let figures = |who: &Value| {
        json!([
            who["name"],
            who["own"],
            who["gpu_memory_bytes"],
            who["gpu_utilization_percent"],
            who["totals"]["energy_apportioned"]
        ])
    };
    let mut metrics = Value::Null;
    until("both are seen", || {
        metrics = rig.json("metrics --interval 100ms");
        // One that started between the two readings has no rates.
        [0, 1].iter().all(|job| metrics["jobs"][job]["cpu_cores"].is_f64())
            && [0, 1].map(|job| figures(&metrics["jobs"][job]))
                == [
                    json!(["theirs", false, 3 * GIB + CONTEXT, 20.0, true]),
                    json!(["ours", true, 2 * GIB + CONTEXT, 60.0, true]),
                ]
    });
    let (jobs, process) = (&metrics["jobs"], &metrics["processes"][0]);
    assert_eq!(figures(process), json!(["testjob", false, 50 * GIB + CONTEXT, 10.0, false]));
    assert_eq!((&process["pid"], &process["user"]), (&json!(outsider.0.id()), &jobs[1]["user"]));
    assert_eq!(
        [&jobs[0]["gpu_power_watts"], &jobs[1]["gpu_power_watts"], &process["gpu_power_watts"]],
        [143.5, 430.5, 133.0]
    );
    assert!(
        [&jobs[0], &jobs[1], process]
            .iter()
            .all(|who| who["cpu_cores"].is_f64() && who["ram_bytes"].as_u64() > Some(0)),
        "{metrics:#}"
    );
}

#[test]
fn a_gpu_that_is_held_and_idle_is_flagged() {
    let rig = Rig::new(3);
    rig.configure("[metrics]\nidle_after = \"1s\"");
    let (idle, busy) = (rig.hold(""), rig.submit("-- testjob --busy 50 --hold 600s"));
    until("only one is flagged", || {
        rig.job(idle)["held_idle"] == true && rig.job(busy)["gpu_utilization_percent"] == 50.0
    });
    let gpus = rig.json("gpus");
    let flagged = gpus.as_array().unwrap().iter().filter(|gpu| gpu["held_idle"] == true);
    assert_eq!(flagged.map(|gpu| gpu["index"].clone()).collect::<Value>(), rig.job(idle)["gpus"]);
    assert_eq!(rig.ok("ps").matches("idle for").count(), 1);
}

#[test]
fn what_a_jobs_children_use_is_the_jobs() {
    for rig in rigs(0) {
        // `tail` keeps a line whole, however long. The busy child has ended by the time that the job is measured.
        let script = "sh -c 'while [ $(cut -d \" \" -f 14 /proc/$$/stat) -lt 30 ]; do i=0; while [ $i -lt 9999 ]; do i=$((i+1)); done; done'; \
                      (head -c 100M /dev/zero; sleep 600) | tail";
        let job = rig.submit_script("", script);
        until("it is measured", || {
            let job = rig.job(job);
            job["ram_bytes"].as_u64() > Some(100 << 20) && job["totals"]["cpu_ms"].as_u64() >= Some(300)
        });
        rig.ok(&format!("cancel {job}"));
        let peak = rig.job(job)["totals"]["ram_peak_bytes"].as_u64().unwrap();
        assert!((100 << 20..150 << 20).contains(&peak), "{peak}");
    }
}

#[test]
fn a_job_that_is_killed_for_memory_says_so_and_one_that_is_just_killed_does_not() {
    for rig in rigs(0) {
        let greedy = rig.submit_script("--ram 50M", "x=$(head -c 200M /dev/zero | tr '\\0' x); sleep 600");
        assert_has(rig.reaches(greedy, "failed")["reason"].as_str().unwrap(), "more than its --ram 50M");
        let wrapped = rig
            .submit_script("--ram 50M", "(x=$(head -c 200M /dev/zero | tr '\\0' x); sleep 600); sleep 600");
        assert_has(rig.reaches(wrapped, "failed")["reason"].as_str().unwrap(), "more than its --ram 50M");
        let killed = rig.submit_script("--ram 50M", "kill -9 $$");
        assert!(!rig.reaches(killed, "failed")["reason"].as_str().unwrap().contains("--ram"));
    }
}
