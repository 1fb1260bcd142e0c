//! `submit --script`. How each `#SBATCH` line is read is tested beside its code.

use serde_json::json;

use crate::rig::{Rig, assert_has, text};

const ARRAY: &str = r#"#!/bin/bash -e
#SBATCH --job-name=tune --partition=gpu
#SBATCH --gres=gpu:1 -c 1 --mem=100M -t 1:00:00
#SBATCH --array=2-6:2%1
#SBATCH --output=logs/%x_%A_%a.out
#GPUYARD --mem 2G --retries 1
echo "$1 $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT in $SLURM_ARRAY_JOB_ID [$SLURM_JOB_ID$SLURM_NTASKS]"
#SBATCH --nodes=4
"#;

#[test]
fn an_array_runs_a_copy_of_its_script_however_that_was_saved() {
    for saved in [ARRAY.to_owned(), format!("\u{feff}{}", ARRAY.replace('\n', "\r\n"))] {
        let rig = Rig::new(1);
        let holder = rig.hold("");
        rig.write("job.sbatch", &saved);
        let submitted = rig.output("submit --script job.sbatch --time 2h -- hello");
        assert_eq!(text(&submitted.stdout), "2\n3\n4\n");
        for note in [
            "line 2: --partition is ignored",
            "line 7: SLURM_JOB_ID, SLURM_NTASKS will be unset",
            "line 8: this #SBATCH line is ignored",
        ] {
            assert_has(text(&submitted.stderr), note);
        }
        rig.write("job.sbatch", "exit 1");
        rig.ok(&format!("cancel {holder}"));
        rig.ok("wait --group sweep-2");
        assert_eq!(rig.read("logs/tune_2_6.out"), "hello 6 of 3 in 2 []\n");
        let request = &rig.job(4)["request"];
        let asked = ["gpus", "cpus", "ram_bytes", "mem_bytes", "time_ms", "retries"]
            .map(|field| request[field].as_f64().unwrap() as u64);
        assert_eq!(asked, [1, 1, 100 << 20, 2 << 30, 7_200_000, 1]);
        assert!(rig.job(3)["ended_ms"].as_u64() <= rig.job(4)["started_ms"].as_u64());
    }
}

#[test]
fn a_bad_directive_names_its_line_and_queues_nothing() {
    let rig = Rig::new(1);
    for line in [
        "#SBATCH --time=soon",
        "#SBATCH -J 'open",
        "#GPUYARD --mem lots",
        "#GPUYARD --speed 3",
        "#GPUYARD python x.py",
        "#GPUYARD --",
    ] {
        rig.write("job.sh", &format!("#!/bin/sh\n\n{line}\ntrue\n"));
        assert_has(rig.fails("submit --script job.sh", 1), "job.sh: line 3");
    }
    assert_eq!(rig.json("ps --all"), json!([]));
}

#[test]
fn a_script_gets_no_gpu_unless_it_asks_and_a_plain_command_is_told_of_its_lines() {
    let rig = Rig::new(1);
    rig.write("job.sh", "#SBATCH -t 5\ntrue\n");
    assert_has(text(&rig.output("submit --script job.sh").stderr), "asks for no GPU");
    let gpus = [1, rig.submit("--mem 1G --script job.sh")].map(|id| rig.job(id)["request"]["gpus"].clone());
    assert_eq!(gpus, [0, 1]);
    assert_has(
        text(&rig.output("submit -- bash job.sh").stderr),
        "`gpuyard submit --script job.sh` honours them",
    );
}

#[test]
fn a_dependency_on_an_array_is_on_all_its_tasks_and_a_list_on_the_command_line_wins() {
    let rig = Rig::new(2);
    rig.write("array.sh", "#SBATCH -a 1-3\ntrue\n");
    rig.ok("submit --begin 1h --script array.sh");
    rig.write("job.sh", "#SBATCH -d afterok:1 --gres=gpu:h100\n#GPUYARD --exclude 0\ntrue\n");
    let request = &rig.job(rig.submit("--script job.sh --exclude 1 --gpus 0"))["request"];
    assert_eq!((&request["after"], request["exclude"].as_array().unwrap().len()), (&json!([1, 2, 3]), 1));
}
