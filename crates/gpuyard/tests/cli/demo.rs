use std::process::Stdio;

use crate::rig::{Process, Rig, assert_has, signal, until};

fn demo(rig: &Rig) -> std::process::Command {
    std::fs::create_dir(rig.path("tmp")).unwrap();
    let mut command = rig.command("demo");
    command.env("TMPDIR", rig.path("tmp")).env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn assert_nothing_is_left(rig: &Rig) {
    assert_eq!(std::fs::read_dir(rig.path("tmp")).unwrap().count(), 0);
    let mark = rig.path("tmp/gpuyard-demo-").into_os_string().into_string().unwrap();
    let is_its = |entry: std::fs::DirEntry| {
        crate::rig::text(&std::fs::read(entry.path().join("environ")).unwrap_or_default()).contains(&mark)
    };
    until("its processes are gone", || !std::fs::read_dir("/proc").unwrap().flatten().any(is_its));
    assert!(!rig.path("home/hosts").exists());
}

#[test]
fn the_demo_packs_waits_and_moves_on_simulated_gpus_and_cleans_up() {
    let rig = Rig::new(1);
    let output = demo(&rig).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let story = crate::rig::text(&output.stdout);
    for scene in [
        "Simulated GPU",
        "job 1 (20G), job 5 (20G)",
        "needs 2 whole GPUs",
        "job 6 needs the room",
        "saved at step",
    ] {
        assert_has(&story, scene);
    }
    assert_has(&story, "CUDA_ERROR_OUT_OF_MEMORY for 50G");
    for notice in ["refused 50G in all", "books a whole GPU, since", "books 11.5G, since 1 run"] {
        assert_has(crate::rig::text(&output.stderr), notice);
    }
    assert!(!story.contains("Stand-in"));
    assert_nothing_is_left(&rig);
}

#[test]
fn an_interrupted_demo_cleans_up_too() {
    let rig = Rig::without_gpus();
    let mut demo = Process::start(
        demo(&rig).stdout(std::fs::File::create(rig.path("story")).unwrap()).stderr(Stdio::null()),
    );
    until("its jobs run", || rig.read("story").contains("needs 2 whole GPUs"));
    signal(demo.0.id(), "INT");
    assert_eq!(demo.exit_code(), Some(1));
    assert_nothing_is_left(&rig);
}
