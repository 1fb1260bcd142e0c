use serde_json::json;

use crate::rig::{GIB, Rig, assert_has, succeed, until};

#[test]
fn pitfall_two_launches_take_the_same_free_gpu() {
    let rig = Rig::without_gpus();
    rig.install(&["--gpus", "2", "--memory", "24G"]);
    let submit = || {
        rig.submit_script(
            "--mem 20G",
            "until [ -e go ]; do sleep 0.02; done; testjob --alloc 19G --hold 200ms",
        )
    };
    let jobs = std::thread::scope(|threads| {
        [(); 2].map(|()| threads.spawn(submit)).map(|thread| thread.join().unwrap())
    });
    let [first, second] = jobs.map(|job| rig.reaches(job, "running")["gpus"].clone());
    assert_ne!(first, second);
    rig.waits_for(submit(), "3.9G free beside job");
    rig.write("go", "");
    rig.ok("wait 1 2 3");
}

#[test]
fn pitfall_a_hand_started_process_is_not_counted() {
    let rig = Rig::new(1);
    rig.ok("gpus");
    let server = rig.outsider(0, "--alloc 50G");
    until("it is seen", || rig.json("gpus")[0]["owners"][0]["pid"] == server.0.id());
    let job = rig.submit("--mem 40G -- testjob --alloc 39G");
    rig.waits_for(job, &format!("testjob (pid {}, 50.7G)", server.0.id()));

    let greedy = rig.submit("--mem 1G -- testjob --alloc 39G");
    assert_has(rig.fails(&format!("wait {greedy}"), 1), "ran out of memory, having booked 1G, beside");
    drop(server);
    rig.ok(&format!("wait {job}"));
}

#[test]
fn pitfall_cuda_order_differs_from_nvml_order() {
    let rig = Rig::new(3);
    rig.edit_node(|node| {
        node["gpus"][0]["name"] = "Slow T4".into();
        node["gpus"][0]["compute_capability"] = json!([7, 5]);
        node["gpus"][2]["name"] = "Early A100".into();
        node["gpus"][2]["pci"]["bus_id"] = "00000000:01:00.0".into();
    });
    assert_ne!(succeed(rig.program("testjob").env("CUDA_VISIBLE_DEVICES", "0")), rig.on(0));
    for (model, gpu) in [("t4", 0), ("h100", 1), ("v100,a100", 2)] {
        assert_eq!(
            succeed(
                rig.command(&format!("run --model {model} -- testjob"))
                    .env("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
            ),
            rig.on(gpu)
        );
    }
}

#[test]
fn pitfall_uuids_break_frameworks() {
    let mut rig = Rig::new(3);
    assert_eq!(
        rig.ok("run --gpus 2 -- printenv CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER"),
        "0,1\nPCI_BUS_ID\n"
    );
    let uuid = rig.node()["gpus"][2]["uuid"].as_str().unwrap().to_owned();
    rig.variables.push(("CUDA_VISIBLE_DEVICES", uuid.clone()));
    assert_eq!(rig.ok("run -- printenv CUDA_VISIBLE_DEVICES"), "2\n");
    assert_eq!(rig.ok("run --uuids -- printenv CUDA_VISIBLE_DEVICES").trim(), uuid);
}

#[test]
fn pitfall_a_job_runs_on_a_gpu_it_was_not_given() {
    let rig = Rig::new(2);
    let stray = rig.submit_script("", "CUDA_VISIBLE_DEVICES=1 testjob --alloc 60G --hold 600s");
    until("it is flagged", || {
        rig.job(stray)["warnings"].to_string().contains("uses GPU 1, which it was not given")
    });
    rig.waits_for(rig.hold("--mem 30G"), "GPU 1 has 18.8G free beside job 1 (60.7G)");
}

#[test]
fn pitfall_discovery_counts_gpus_we_may_not_use() {
    let mut rig = Rig::new(4);
    rig.edit_node(|node| node["gpus"][0]["errors"] = json!({"handle": "NO_PERMISSION"}));
    rig.variables.push(("CUDA_VISIBLE_DEVICES", "1,2".into()));
    assert_eq!(rig.ok("run --gpus 2 -- testjob"), rig.on(2) + &rig.on(3));
    assert_eq!(rig.json("gpus").as_array().unwrap().len(), 2);
    assert_has(
        rig.fails("submit --gpus 3 -- true", 1),
        "CUDA_VISIBLE_DEVICES and device permissions leave 2 ×",
    );

    // The mask was the request's, not the daemon's.
    rig.variables.clear();
    assert_eq!(rig.ok("run --gpus 3 -- testjob"), rig.on(1) + &rig.on(2) + &rig.on(3));
    assert_has(rig.fails("submit --gpus 4 -- true", 1), "may not open");
}

#[test]
fn a_job_that_runs_jobs_is_not_limited_to_its_own_gpu() {
    let mut rig = Rig::new(3);
    rig.variables.push(("CUDA_VISIBLE_DEVICES", "1,2".into()));
    assert_eq!(rig.ok("run -- gpuyard run -- testjob"), rig.on(2));
}

#[test]
fn a_job_that_outgrows_its_booking_is_flagged() {
    let rig = Rig::new(1);
    let job = rig.submit("--mem 10G -- testjob --alloc 30G --hold 600s");
    until("it is flagged", || rig.job(job)["warnings"].to_string().contains("more than the 10G"));
}

#[test]
fn a_desktop_or_an_idle_notebook_does_not_block_a_gpu_but_a_busy_process_does() {
    let rig = Rig::new(4);
    rig.edit_node(|node| {
        node["gpus"][0]["processes"] = json!([{"pid": 1, "bytes": GIB, "graphics": true, "utilization": 30}])
    });
    let _others = (rig.outsider(1, "--alloc 1G"), rig.outsider(2, "--alloc 1G --busy 90"));
    let gpus = [(); 3].map(|()| rig.reaches(rig.hold(""), "running")["gpus"][0].clone());
    assert_eq!(gpus, [3, 0, 1]);
    rig.waits_for(rig.hold(""), "GPU 2 is held by");
}

#[test]
fn what_counts_as_small_is_configurable() {
    let rig = Rig::new(1);
    let _notebook = rig.outsider(0, "--alloc 5G");
    let job = rig.hold("");
    rig.waits_for(job, "is held by");
    rig.configure("idle_memory = \"6G\"");
    rig.reaches(job, "running");
}

#[test]
fn a_gpu_in_exclusive_mode_is_not_shared() {
    let rig = Rig::new(1);
    rig.edit_node(|node| node["gpus"][0]["compute_mode"] = "exclusive_process".into());
    let _jobs = [(); 3].map(|()| rig.submit("--mem 1G -- testjob --hold 200ms"));
    rig.ok("wait 1 2 3");
}

#[test]
fn colleagues_honour_each_others_bookings_with_or_without_a_daemon() {
    let rig = Rig::new(2);
    let colleague = rig.colleague();
    let first = rig.submit_script("--mem 50G", "echo $$ > pid; exec sleep 600");
    let pid = rig.pids("pid", 1)[0];
    rig.kill_daemon();
    assert_eq!(colleague.reaches(colleague.hold("--mem 50G"), "running")["gpus"], json!([1]));
    let third = colleague.hold("--mem 50G");
    colleague.waits_for(third, &format!("'s job {first} (50G)"));
    crate::rig::signal(pid, "TERM");
    colleague.reaches(third, "running");
}

#[test]
fn a_colleagues_job_is_not_charged_twice() {
    let rig = Rig::new(1);
    let colleague = rig.colleague();
    let job = rig.submit("--mem 40G -- testjob --alloc 35G --hold 600s");
    until("it has allocated", || !rig.log(job).is_empty());
    assert_eq!(colleague.json("gpus")[0]["memory"]["available_bytes"], 39 * GIB + GIB / 2);
}

#[test]
fn jobs_start_even_if_the_claims_folder_is_locked_for_good_or_unusable() {
    let rig = Rig::new(1);
    rig.ok("run -- true");
    let folder = std::fs::File::open(rig.path("claims")).unwrap();
    folder.lock().unwrap();
    rig.ok("run -- true");
    std::fs::remove_dir_all(rig.path("claims")).unwrap();
    rig.write("claims", "a file");
    rig.ok("run -- true");
    assert_has(rig.ok("daemon status"), "may pick the same GPUs");
}
