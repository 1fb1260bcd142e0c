//! A cancel and a time limit give a trainer the chance to save that a move does.

use crate::rig::{Process, Rig, assert_has, is_alive, text, until};

/// It saves only if its worker is still there to finish the step, as with a loader's.
const TRAINER: &str = r#"
import signal, subprocess, sys, time
worker = subprocess.Popen(["sleep", "600"])
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
print(worker.pid, file=open(sys.argv[1] + ".worker", "w"), flush=True)
while not asked:
    time.sleep(0.02)
time.sleep(0.3)
if worker.poll() is None:
    open(sys.argv[1] + ".saved", "w")
"#;

#[test]
fn a_trainer_saves_before_its_workers_are_ended() {
    let rig = Rig::new(4);
    rig.write("train.py", TRAINER);
    let direct = rig.submit("-- python3 train.py direct");
    let scripted = rig.submit_bash("", "python3 train.py scripted; touch published");
    rig.write(
        "drive.py",
        "import subprocess\nsubprocess.run(['python3', 'train.py', 'driven'])\nopen('published', 'w')",
    );
    let driven = rig.submit("--gpus 0 -- python3 drive.py");
    let outside = Process::start(rig.program("python3").args(["train.py", "adopted"]));
    let mut workers = ["direct", "scripted", "driven", "adopted"]
        .map(|name| rig.pids(&format!("{name}.worker"), 1)[0])
        .to_vec();
    let adopted = rig.ok(&format!("adopt {} --pin 3", outside.0.id()));
    rig.ok(&format!("cancel {direct} {scripted} {driven} {adopted}"));
    assert_has(
        rig.ends(rig.submit("--time 4s -- python3 train.py late"))["reason"].to_string(),
        "time limit",
    );
    workers.extend(rig.pids("late.worker", 1));
    for name in ["direct", "scripted", "driven", "adopted", "late"] {
        assert!(rig.path(&format!("{name}.saved")).exists(), "{name}");
    }
    assert!(!workers.into_iter().any(is_alive) && !rig.path("published").exists());
}

#[test]
fn a_scripts_trap_runs_though_its_command_has_no_handler() {
    let rig = Rig::without_gpus();
    let job = rig.submit_bash(
        "--grace 1h",
        "trap 'touch cleaned; exit' TERM; sh -c 'echo up; exec tail -f /dev/null'",
    );
    until("it is up", || rig.log(job) == "up\n");
    rig.ok(&format!("cancel {job}"));
    assert!(rig.path("cleaned").exists());
}

#[test]
fn a_cancel_names_the_jobs_that_the_cancelled_one_submitted() {
    let rig = Rig::without_gpus();
    let inner = "gpuyard submit -- sleep 600";
    let parent = rig.submit_script(
        "",
        format!("{inner}; gpuyard wait $(gpuyard submit -- {inner}); touch up; sleep 600"),
    );
    until("it has submitted", || rig.path("up").exists());
    let stranger = rig.hold("");
    assert_has(text(&rig.output(&format!("cancel {parent}")).stderr), "`gpuyard cancel 2 4`");
    assert_eq!(text(&rig.output(&format!("cancel {stranger}")).stderr), "");
}
