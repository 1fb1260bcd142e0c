//! The guard around real processes: growth, refusal, what a job sees, and the self-test. `suites/test_guard.py` has
//! each kind of allocation.

use std::fs;

use serde_json::{Value, json};

use crate::rig::{Rig, assert_has, text, until};

pub const GIB: u64 = 1 << 30;
const ALWAYS: &str = "[jobs]\nguard = \"always\"";

pub fn guarded(gpus: u32) -> Rig {
    let rig = Rig::new(gpus);
    rig.configure(ALWAYS);
    rig
}

/// Returns once the job has made its first allocation.
pub fn holding(rig: &Rig, options: &str, flags: &str) -> u64 {
    let id = rig.submit(&format!("{options} -- testjob {flags} --until ./go"));
    until("it has allocated", || rig.log(id).contains("on "));
    id
}

pub fn number(job: &Value, field: &str) -> u64 {
    job.pointer(field).and_then(Value::as_u64).unwrap_or_else(|| panic!("no {field} in {job}"))
}

#[test]
fn a_job_grows_into_unbooked_memory_and_then_keeps_it() {
    let rig = guarded(1);
    rig.hold("--mem 30G");
    let id = holding(&rig, "--mem 10G", "--alloc 40G");
    let job = rig.job(id);
    assert_eq!((&job["guarded"], number(&job, "/booked_bytes")), (&json!(true), 40 * GIB + (768 << 20)));
    assert_eq!(number(&job, "/request/mem_bytes"), 10 * GIB);
    assert_has(rig.ok(&format!("show {id}")), "having grown from 10G");
    rig.waits_for(rig.hold("--mem 20G"), "GPU 0");
}

#[test]
fn a_job_within_its_booking_does_not_grow_for_its_context() {
    let rig = guarded(1);
    rig.hold("--mem 69G");
    let job = rig.job(holding(&rig, "--mem 10G", "--alloc 9500M"));
    assert_eq!((number(&job, "/booked_bytes"), &job["warnings"]), (10 * GIB, &json!([])));
}

#[test]
fn what_a_neighbour_or_a_colleague_has_booked_is_refused() {
    let rig = guarded(1);
    let colleague = rig.colleague();
    for (owner, name) in [(&rig, "job 1 (60G)"), (&colleague, "'s job 1 (60G)")] {
        let neighbour = owner.hold("--mem 60G");
        owner.reaches(neighbour, "running");
        let id = rig.submit("--mem 10G -- testjob --alloc 30G");
        let job = rig.ends(id);
        assert_has(rig.log(id), "CUDA_ERROR_OUT_OF_MEMORY");
        for part in ["refused 30.7G in all on GPU 0, having booked 10G", name] {
            assert_has(job["reason"].as_str().unwrap(), part);
        }
        owner.ok(&format!("cancel {neighbour}"));
    }
    assert_eq!(rig.json("metrics")["gpus"][0]["memory"]["allocation_failures"], 2);
}

#[test]
fn a_colleague_honours_a_booking_that_has_grown_before_it_is_used() {
    let rig = guarded(1);
    let colleague = rig.colleague();
    let id = rig.submit_script("--mem 10G", "testjob --alloc 60G; echo freed; sleep 600");
    until("it has freed that", || rig.log(id).contains("freed"));
    colleague.waits_for(colleague.hold("--mem 30G"), "job 1");
}

#[test]
fn a_jobs_processes_share_one_booking_and_a_dead_ones_part_is_free_again() {
    let rig = guarded(1);
    rig.hold("--mem 59G");
    let script = "testjob --alloc 15G --hold 1h > first & until [ -s first ]; do sleep 0.02; done
        testjob --alloc 15G && exit 9; kill -9 $!; wait; testjob --alloc 19G";
    assert_eq!(rig.ends(rig.submit_script("--mem 20G", script))["state"], "succeeded");
}

#[test]
fn room_that_is_kept_for_a_waiting_job_is_not_grown_into() {
    let rig = guarded(1);
    rig.hold("--mem 30G --time 1h");
    let id = rig.submit_script(
        "--mem 10G",
        "until [ -e go ]; do sleep 0.02; done; testjob --alloc 15G && testjob --alloc 25G",
    );
    rig.reaches(id, "running");
    let waiter = rig.hold("--mem 60G");
    rig.waits_for(waiter, "GPU 0");
    rig.write("go", "");
    let job = rig.ends(id);
    assert_has(job["reason"].as_str().unwrap(), &format!("kept for job {waiter}"));
    assert_eq!(number(&job, "/booked_bytes") / GIB, 15);
}

#[test]
fn without_a_daemon_only_what_is_within_the_booking_is_allowed() {
    let rig = guarded(1);
    let script = "until [ -e go ]; do sleep 0.02; done; testjob --alloc 5G; echo $? > codes; testjob --alloc 20G; echo $? >> codes";
    let id = rig.submit_script("--mem 10G", script);
    rig.reaches(id, "running");
    rig.ok("daemon stop");
    rig.write("go", "");
    assert_eq!(rig.pids("codes", 2), [0, 1]);
    assert_has(rig.ends(id)["warnings"].to_string(), "could not confirm");
}

#[test]
fn a_job_sees_its_size_and_its_fractions_are_of_that() {
    let rig = guarded(1);
    let id = rig.submit_script(
        "--mem 20G",
        "testjob --fill 1; echo $GPUYARD_MEM_FRACTION $XLA_PYTHON_CLIENT_MEM_FRACTION",
    );
    let job = rig.ends(id);
    assert_eq!(number(&job, "/booked_bytes"), 20 * GIB);
    assert_has(rig.log(id), &format!("filled {}\n", 20 * GIB - (700 << 20)));
    assert_has(rig.log(id), "1.0000 0.9500\n");
}

#[test]
fn a_peak_between_two_readings_counts() {
    let rig = guarded(1);
    let id = rig.submit_script("", "testjob --alloc 30G; exec testjob --alloc 1G --until ./go");
    until("its context is measured", || {
        rig.job(id)["totals"]["gpu_memory_peak_bytes"] == 30 * GIB + (700 << 20)
    });
    until("the GPU's peak has it", || {
        number(&rig.json("metrics"), "/gpus/0/memory/peak_memory_mb") >= 30 << 10
    });
    rig.write("go", "");
    assert_eq!(number(&rig.ends(id), "/suggested_mem_bytes"), 34 * GIB);
}

#[test]
fn a_scripts_own_mask_leads_to_the_jobs_gpus_and_a_clash_is_announced() {
    let rig = guarded(4);
    let run = |pins: &str, masks: &str| {
        let script = format!("for mask in {masks}; do CUDA_VISIBLE_DEVICES=$mask testjob; done");
        let id = rig.submit_script(&format!("--gpus 2 --pin {pins}"), script);
        (rig.ends(id)["warnings"].to_string(), rig.log(id))
    };
    assert_eq!(run("2,3", "0 1 3"), ("[]".to_owned(), [2, 3, 3].map(|gpu| rig.on(gpu)).concat()));
    let (warnings, log) = run("1,2", "0 1");
    assert_has(warnings, "both led to GPU 1");
    assert_has(log, "leads to the same GPU as another mask");
}

#[test]
fn a_gpu_that_is_lost_before_a_job_starts_cuda_leads_it_to_nobody_elses() {
    let rig = guarded(4);
    let start = |options: &str, flags: &str| {
        let script = format!("echo ready; until [ -e go ]; do sleep 0.02; done; testjob {flags}");
        let id = rig.submit_script(&format!("--mem 2G {options}"), script);
        until("it has started", || rig.log(id).contains("ready"));
        id
    };
    let [on_lost, on_next] = ["--pin 0", "--pin 1"].map(|pin| start(pin, ""));
    let unguarded = start("--pin 2 --env GPUYARD_MEM_LIMIT=0", "--hold 600s");
    rig.edit_node(|node| node["gpus"][0]["errors"] = json!({"handle": "GPU_IS_LOST"}));
    until("the loss is seen", || rig.json("gpus")[0]["healthy"] == false);
    rig.write("go", "");

    assert_eq!(rig.ends(on_next)["state"], "succeeded");
    assert_has(rig.log(on_next), &rig.on(1));
    assert_eq!(rig.ends(on_lost)["state"], "failed");
    assert_has(rig.log(on_lost), "cuInit failed with CUDA error 100");
    until("the unguarded job is told why it has strayed", || {
        let warnings = rig.job(unguarded)["warnings"].to_string();
        warnings.contains("GPU 3, which it was not given; CUDA's numbers shift when a GPU is lost")
    });
}

#[test]
fn a_job_that_a_guarded_one_submits_has_a_ledger_of_its_own_or_none() {
    let rig = guarded(1);
    let show = "sh -c 'echo ${GPUYARD_GUARD_LEDGER:-none} $LD_LIBRARY_PATH'";
    let script = format!("gpuyard run --mem 1G -- {show}; gpuyard run --gpus 0 -- {show}");
    let id = rig.submit_script("--mem 1G", script);
    rig.ends(id);
    let log = rig.log(id);
    let lines: Vec<_> = log.lines().filter(|line| !line.starts_with("gpuyard:")).collect();
    assert!(
        lines[0].starts_with("/dev/shm/gpuyard-guard-2-") && lines[0].matches("/guard/").count() == 1,
        "{log}"
    );
    assert!(lines[1].starts_with("none /") && !lines[1].contains("gpuyard-guard"), "{log}");
    let ledger = lines[0].split(' ').next().unwrap();
    until("its ledger is gone", || !fs::exists(ledger).unwrap());
}

#[test]
fn a_move_by_restart_takes_the_grown_booking_along_and_a_live_job_goes_without() {
    let rig = Rig::proven(2);
    rig.configure(ALWAYS);
    let id = rig.train("--mem 2G --move restart --signal USR1", "--alloc 10G");
    rig.ok(&format!("move {id}"));
    rig.progresses(id);
    let job = rig.job(id);
    assert_eq!((&job["guarded"], number(&job, "/booked_bytes") / GIB), (&json!(true), 10));
    let live = rig.job(rig.train("--mem 2G --move live", "--alloc 64M"));
    assert_has(live["unguarded_reason"].as_str().unwrap(), "--move live");
}

#[test]
fn by_default_it_waits_for_a_runtime_to_pass_the_test() {
    let rig = Rig::new(2);
    let is_guarded = || rig.ends(rig.submit("--pin 1 -- testjob"))["guarded"] == true;
    assert!(!is_guarded());
    assert_has(rig.ok("show 1"), "yet to be tested");
    assert_has(rig.ok("doctor"), "off until one of your jobs has loaded NVIDIA's runtime");

    rig.install(&["--gpus", "2", "--runtime"]);
    rig.ok("daemon stop");
    rig.write("node/runtime-bypasses", "");
    assert!(!is_guarded());
    assert_has(rig.ok("doctor"), "did not see its booking");
    fs::remove_file(rig.path("node/runtime-bypasses")).unwrap();
    assert!(!is_guarded());
    assert_has(rig.ok("doctor --retest"), "off until your next GPU job has tested it");
    assert!(is_guarded());
    assert_has(rig.ok("doctor"), "libcudart.so.13 allocated through it");

    // Another driver has to pass again.
    fs::rename(rig.path("node/libcudart.so.13"), rig.path("runtime")).unwrap();
    fs::File::options()
        .write(true)
        .open(rig.path("node/libcuda.so.1"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    assert!(!is_guarded());
}

#[test]
fn a_program_that_goes_around_it_is_shown_as_unguarded() {
    let rig = guarded(1);
    let script =
        format!("LD_LIBRARY_PATH={} exec testjob --alloc 1G --until ./go", rig.path("node").display());
    let id = rig.submit_script("--mem 4G", script);
    until("that is seen", || {
        rig.ok(&format!("show {id}")).contains("off, since the program loaded the driver by another path")
    });
    assert_eq!(rig.job(id)["guarded"], false);
}

#[test]
fn a_run_says_why_it_was_refused() {
    let rig = guarded(1);
    rig.hold("--mem 60G");
    let output = rig.output("run --mem 10G -- testjob --alloc 30G");
    assert_has(text(&output.stderr), "refused 30.7G in all");
}
