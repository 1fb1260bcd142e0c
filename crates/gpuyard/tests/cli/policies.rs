use serde_json::json;

use crate::rig::{Rig, assert_has, succeed};

fn gpus_of(rig: &Rig, job: u64) -> Vec<u64> {
    serde_json::from_value(rig.reaches(job, "running")["gpus"].clone()).unwrap()
}

#[test]
fn jobs_land_inside_one_nvlink_island() {
    let rig = Rig::new(8);
    // Even GPUs form one island and odd ones the other, so that counting from 0 would be wrong.
    rig.edit_node(|node| {
        for gpu in 0..8 {
            node["gpus"][gpu]["nvlinks"] =
                json!((0..8).filter(|peer| *peer != gpu && peer % 2 == gpu % 2).collect::<Vec<_>>());
        }
    });
    let jobs = [2, 1, 4].map(|gpus| rig.submit(&format!("--gpus {gpus} -- testjob --alloc 1G --hold 600s")));
    let islands = jobs.map(|job| gpus_of(&rig, job).iter().map(|gpu| gpu % 2).collect::<Vec<_>>());
    assert_eq!(islands, [vec![0; 2], vec![0], vec![1; 4]]);
    crate::rig::until("the large job has allocated", || !rig.log(jobs[2]).is_empty());
    assert_has(rig.log(jobs[2]), rig.on(1).trim());
    assert_has(rig.ok("show 1"), "of 8 GPUs with room, the best-connected 2: they are joined by NVLink");
}

#[test]
fn a_job_runs_on_the_cpus_next_to_its_gpu() {
    let rig = Rig::new(2);
    let show = "grep Cpus_allowed_list /proc/self/status";
    let all = succeed(rig.program("sh").args(["-c", show]));
    let last: u32 = all.trim().rsplit(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap();
    rig.edit_node(|node| (node["gpus"][0]["cpus"], node["gpus"][1]["cpus"]) = (json!([last]), json!([4000])));
    let near = format!("Cpus_allowed_list:\t{last}\n");
    assert_eq!(rig.ok(&format!("run -- {show}")), near);
    let job = rig.submit(&format!("-- {show}"));
    rig.reaches(job, "succeeded");
    assert_eq!(rig.log(job), near);

    let only_on =
        |gpu: &str| succeed(rig.command(&format!("run -- {show}")).env("CUDA_VISIBLE_DEVICES", gpu));
    assert_eq!(only_on("1"), all, "none of its GPU's CPUs is allowed");
    assert_eq!(rig.ok(&format!("run -- gpuyard run --gpus 0 -- {show}")), all, "a job passes on no binding");
    if all != near {
        assert_eq!(rig.ok(&format!("run --cpus 2 -- {show}")), all, "it booked more than are near");
    }
    rig.configure("[placement]\nbind_cpus = false");
    assert_eq!(only_on("0"), all);
}

#[test]
fn the_policy_follows_the_config() {
    let rig = Rig::new(3);
    rig.edit_node(|node| {
        for (gpu, cores) in [2560, 16896, 6912].into_iter().enumerate() {
            node["gpus"][gpu]["cores"] = json!(cores);
            node["gpus"][gpu]["max_clock_mhz"] = json!(1500);
        }
    });
    let next = || gpus_of(&rig, rig.hold("--mem 10G"))[0];
    let first = next();
    assert_has(rig.job(1)["placement"].to_string(), "spread while GPUs stand idle");
    rig.configure("[placement]\npolicy = \"Best_Fit\"");
    assert_eq!(next(), first);
    rig.configure("[placement]\npolicy = \"weighted\"");
    assert_eq!(next(), 1);
    rig.configure("[placement]\npolicy = \"fastest\"");
    assert_has(crate::rig::text(&rig.output("ps").stderr), "it must be one of default, best-fit, fgd");
}

#[test]
fn under_fifo_nothing_passes() {
    let rig = Rig::new(2);
    rig.configure("[queue]\npolicy = \"fifo\"");
    let (_, big, small) = (rig.hold(""), rig.hold("--gpus 2"), rig.hold(""));
    rig.waits_for(small, "job 2 is ahead of it");
    rig.ok(&format!("cancel {big}"));
    rig.reaches(small, "running");
}

#[test]
fn under_fifo_a_job_can_wait_for_one_that_it_submits() {
    let rig = Rig::new(2);
    rig.configure("[queue]\npolicy = \"fifo\"");
    rig.submit_script("", "until [ -e go ]; do sleep 0.02; done; gpuyard run -- true");
    let big = rig.submit("--gpus 2 -- true");
    rig.write("go", "");
    rig.reaches(big, "succeeded");
}
