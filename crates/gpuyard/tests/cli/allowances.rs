use serde_json::json;

use crate::rig::{GIB, Rig, assert_has, succeed, until};

const SHOW: &str = "echo $GPUYARD_MEM_BYTES,$GPUYARD_MEM_FRACTION,$XLA_PYTHON_CLIENT_MEM_FRACTION,$TF_FORCE_GPU_ALLOW_GROWTH";

#[test]
fn a_job_is_told_its_booking_and_the_users_settings_win() {
    let rig = Rig::new(2);
    rig.write("show", SHOW);
    let told = |options: &str, variables: &[(&str, &str)]| {
        succeed(rig.command(&format!("run {options} -- sh show")).envs(variables.iter().copied()))
            .trim()
            .to_owned()
    };
    let total = rig.json("gpus")[0]["memory"]["total_bytes"].as_f64().unwrap();
    let part = |gib: u64| format!("{:.4}", ((gib * GIB) as f64 / total * 1e4).floor() / 1e4);
    let booking = format!("{},{}", 20 * GIB, part(20));
    assert_eq!(told("--mem 20G", &[]), format!("{booking},{},true", part(19)));
    assert_eq!(told("", &[]), ",,,");
    assert!(told("--mem 80G", &[]).ends_with(",,"));
    let own = [("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5"), ("TF_FORCE_GPU_ALLOW_GROWTH", "false")];
    assert_eq!(told("--mem 20G", &own), format!("{booking},.5,false"));
    assert_eq!(told("--mem 20G", &[("XLA_CLIENT_MEM_FRACTION", ".5")]), format!("{booking},,true"));
    assert_eq!(told("--mem 20G", &[("GPUYARD_MEM_LIMIT", "0")]), format!("{booking},,"));
    assert_eq!(told("--mem 5G -- gpuyard run --mem 20G", &[]), told("--mem 20G", &[]));
}

#[test]
fn the_pool_leaves_room_for_a_real_context() {
    let rig = Rig::new(2);
    let pool = |options: &str| -> u64 {
        rig.ok(&format!("run {options} -- printenv GPUYARD_MEM_POOL_BYTES")).trim().parse().unwrap()
    };
    let pools = ["--mem 20G", "--mem 20G --gpus 2", "--mem 2G", "--mem 1G"].map(pool);
    assert_eq!(pools, [19 * GIB, 18 * GIB, GIB, GIB / 4]);

    let job = rig.submit(&format!("--mem 2G -- testjob --alloc {}M --hold 600s", pools[2] >> 20));
    until("it is measured", || rig.job(job)["gpu_memory_used_bytes"].as_u64() > Some(pools[2]));
    assert!(rig.job(job)["gpu_memory_used_bytes"].as_u64() <= Some(2 * GIB));
}

#[test]
fn a_python_that_is_told_to_ignore_the_hook_is_named_however_short_its_job() {
    let rig = Rig::new(1);
    std::os::unix::fs::symlink("/bin/true", rig.path("python3")).unwrap();
    let job = rig.submit("--mem 10G -- ./python3 -I train.py");
    assert_has(
        rig.ends(job)["warnings"][0].as_str().unwrap(),
        "with -I, so it has no phases and PyTorch isn't kept",
    );
    assert_has(rig.json(&format!("report {job}"))["notes"].to_string(), "with -I, so");

    succeed(rig.command("submit -- ./python3 -I train.py").env("GPUYARD_HOOK", "0"));
    assert_eq!(rig.ends(job + 1)["warnings"], json!([]));
}

#[test]
fn nccl_names_its_threads_unless_the_user_says_otherwise_or_it_would_print_that() {
    let rig = Rig::new(1);
    rig.write("show", "printf %s $NCCL_SET_THREAD_NAME''");
    let told = |name, value| succeed(rig.command("run -- sh show").env(name, value));
    let seen = [told("NCCL_DEBUG", "WARN"), told("NCCL_DEBUG", "info"), told("NCCL_SET_THREAD_NAME", "0")];
    assert_eq!(seen, ["1", "", "0"]);
}

#[test]
fn a_job_that_outgrows_its_booking_is_flagged() {
    let rig = Rig::new(1);
    let job = rig.submit("--mem 5G -- testjob --alloc 20G --hold 600s");
    until("it is flagged", || rig.job(job)["warnings"].to_string().contains("5G"));
}

#[test]
fn a_job_that_ran_out_of_memory_names_its_neighbours_and_is_retried_with_more() {
    let rig = Rig::new(1);
    let neighbour = rig.submit("--mem 60G --name big -- testjob --alloc 59G --hold 600s");
    until("it has allocated", || !rig.log(neighbour).is_empty());
    let job = rig.submit_script("--mem 16G --retries 1", "echo $GPUYARD_MEM_BYTES; testjob --alloc 22G");
    until("it has failed once", || rig.job(job)["warnings"] != json!([]));
    let warnings = rig.job(job)["warnings"].to_string();
    for part in ["ran out of memory", "booked 16G", &format!("job {neighbour}"), "the next books 24G"] {
        assert_has(&warnings, part);
    }
    rig.kill_daemon();
    rig.waits_for(job, "24G");
    rig.ok(&format!("cancel {neighbour}"));
    rig.ok(&format!("wait {job}"));
    assert_has(rig.log(job), &format!("{}\n{}", 24 * GIB, rig.on(0)));

    let other = rig.submit("--mem 16G --retries 1 -- false");
    assert_eq!(rig.reaches(other, "failed")["request"]["mem_bytes"], 16 * GIB);
}
