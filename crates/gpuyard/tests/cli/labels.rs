//! What depends on this machine's PCI bus is left to the suites, which can replace it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::rig::*;

const PRINT: &str = "labels --oneshot --use-node-feature-api=false --output=";
const TO_FILE: &str = "labels --use-node-feature-api=false -o gfd";

fn parsed(lines: &str) -> BTreeMap<String, String> {
    let pairs = lines.lines().map(|line| line.trim_start_matches("nvidia.com/").split_once('=').unwrap());
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn printed(rig: &Rig, flags: &str) -> BTreeMap<String, String> {
    parsed(&rig.ok(format!("{PRINT} {flags}").trim()))
}

fn serve(rig: &Rig, flags: &str) -> Process {
    let log = fs::File::create(rig.path("log")).unwrap();
    Process::start(rig.command(&format!("{TO_FILE} {flags}")).stderr(log))
}

#[track_caller]
fn file_gets(rig: &Rig, line: &str) {
    until(line, || rig.read("gfd").lines().any(|found| found.trim_start_matches("nvidia.com/") == line));
}

pub fn partitioned() -> Value {
    let instance = |slot: u32, gi: u32, gi_profile: &str, ci_profile: &str, mib: u32| {
        let attributes = json!({"memory_mib": mib, "multiprocessors": 16, "gi_slices": 3, "ci_slices": 1, "copy_engines": 4, "decoders": 5, "encoders": 6, "jpeg_engines": 7, "ofa_engines": 8});
        json!({"index": slot, "uuid": format!("MIG-{slot}"), "gi_id": gi, "ci_id": slot, "gi_profile": gi_profile, "ci_profile": ci_profile, "attributes": attributes})
    };
    let devices = [
        instance(0, 1, "3_SLICE", "1_SLICE", 40_192),
        instance(1, 1, "3_SLICE", "1_SLICE", 40_192),
        instance(4, 9, "1_SLICE_REV1", "1_SLICE", 9_856),
    ];
    json!({"enabled": true, "pending": false, "max_devices": 7, "devices": devices})
}

#[test]
fn it_is_gpu_feature_discovery_when_called_so() {
    let rig = Rig::new(2);
    rig.write("machine", "Big Box (2U)\n");
    let link = rig.path("gpu-feature-discovery");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_gpuyard"), &link).unwrap();
    let script =
        "umask 077; $0 -oneshot --use-node-feature-api=F -o gfd -machine-type-file machine --no-timestamp";
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).arg(link).current_dir(rig.path(""));
    assert!(shell.env_clear().env("LD_LIBRARY_PATH", rig.path("node")).status().unwrap().success());
    assert_eq!(fs::metadata(rig.path("gfd")).unwrap().permissions().mode() & 0o777, 0o644);
    let mut labels = parsed(&rig.read("gfd"));
    labels.retain(|key, _| key != "gpu.mode" && !key.starts_with("vgpu."));
    let expected = "cuda.driver-version.full=580.95.05 cuda.driver-version.major=580 cuda.driver-version.minor=95 \
        cuda.driver-version.revision=05 cuda.driver.major=580 cuda.driver.minor=95 cuda.driver.rev=05 \
        cuda.runtime-version.full=13.0 cuda.runtime-version.major=13 cuda.runtime-version.minor=0 cuda.runtime.major=13 \
        cuda.runtime.minor=0 gpu.compute.major=9 gpu.compute.minor=0 gpu.count=2 gpu.family=hopper gpu.machine=Big-Box-2U \
        gpu.memory=81920 gpu.product=Stand-in-H100 gpu.replicas=1 gpu.sharing-strategy=none mig.capable=false mps.capable=false";
    assert_eq!(labels, parsed(&expected.replace(' ', "\n")));
    assert_has(rig.ok("help labels"), "$GFD_MIG_STRATEGY");
}

#[test]
fn a_flag_beats_the_variables_which_beat_the_file() {
    let mut rig = Rig::new(1);
    rig.write("config", "flags: {migStrategy: single}");
    let strategy = |rig: &Rig, flags| printed(rig, flags).remove("mig.strategy").unwrap_or_default();
    rig.variables.extend([("CONFIG_FILE", "config".to_owned()), ("GFD_MIG_STRATEGY", String::new())]);
    assert_eq!(strategy(&rig, ""), "single");
    rig.variables.push(("MIG_STRATEGY", "mixed".to_owned()));
    assert_eq!(strategy(&rig, ""), "mixed");
    rig.variables.push(("GFD_MIG_STRATEGY", "none".to_owned()));
    assert_eq!(strategy(&rig, ""), "");
    assert_eq!(strategy(&rig, "-mig-strategy mixed -mig-strategy=single"), "single");
}

#[test]
fn bad_input_exits_1_says_where_and_leaves_the_last_output() {
    let rig = Rig::new(1);
    rig.write("gfd", "good");
    rig.write("config", "flags:\n  gfd:\n    oneshot: maybe\n");
    for (flags, complaint) in [
        ("--config-file config", "config file config: flags.gfd.oneshot is \"maybe\""),
        ("--config-file /dev/zero", "larger than 1 MiB"),
        ("--config-file absent", "can't read the config file absent"),
        ("--sleep-interval 60", "--sleep-interval is \"60\", and it must be a time"),
        ("--mig-strategy=Mixed", "one of none, single, mixed"),
        ("--device-discovery-strategy=pci", "one of auto, nvml, tegra, vfio"),
        ("--oneshot false", "takes its value after ="),
        ("--oneshot=yes", "true or false"),
        ("--output other", "-o and --output are the same flag"),
        ("--namespace", "--namespace needs a value"),
        ("--colour=red", "no flag --colour;"),
        ("-o absent/gfd", "its folder doesn't exist"),
        ("-o node", "isn't an ordinary file"),
    ] {
        assert_has(rig.fails(&format!("{TO_FILE} {flags}"), 1), complaint);
        assert_eq!(rig.read("gfd"), "good");
    }
}

#[test]
fn a_lost_or_hanging_gpu_costs_only_its_own_place_in_the_count() {
    let rig = Rig::new(4);
    rig.edit_node(|node| {
        node["gpus"][0]["errors"] = json!({"handle": "GPU_IS_LOST"});
        node["gpus"][1]["errors"] = json!({"compute_capability": "HANG"});
        node["gpus"][2]["errors"] = json!({"memory": "UNKNOWN"});
    });
    let output = rig.command(&format!("{PRINT} --extra-labels")).output().unwrap();
    let labels = parsed(&text(&output.stdout));
    assert_eq!(
        ["gpu.count", "gpuyard.io/gpu.count", "gpuyard.io/gpu.healthy"].map(|key| &labels[key]),
        ["2", "4", "1"]
    );
    assert_has(text(&output.stderr), "GPU 0 is left out of the labels: lost (it has fallen off the bus)");
    assert_has(text(&output.stderr), "GPU 1 is left out of the labels: not answering");
}

#[test]
fn a_hang_that_only_the_extra_labels_meet_costs_only_them() {
    let rig = Rig::new(2);
    rig.edit_node(|node| node["gpus"][0]["errors"] = json!({"nvlink": "HANG"}));
    let labels = printed(&rig, "--extra-labels");
    assert_eq!((&*labels["gpu.count"], labels.get("gpuyard.io/gpu.healthy")), ("2", None));
}

#[test]
fn mig_profiles_and_cliques_come_from_the_driver() {
    let rig = Rig::new(1);
    let cluster = "0a1b2c3d-0000-4000-8000-00000000ffff";
    rig.edit_node(|node| {
        node["gpus"][0]["mig"] = partitioned();
        node["gpus"][0]["fabric"] =
            json!({"cluster_uuid": cluster, "clique_id": 4, "state": "completed", "status": "SUCCESS"});
    });
    let labels = printed(&rig, "--mig-strategy=mixed");
    let attributes = "count memory multiprocessors slices.gi slices.ci engines.copy engines.decoder engines.encoder engines.jpeg engines.ofa";
    let found: Vec<_> =
        attributes.split(' ').map(|name| &*labels[&format!("mig-1c.3g.40gb.{name}")]).collect();
    assert_eq!(found.join(" "), "2 40192 16 3 1 4 5 6 7 8");
    assert_eq!(labels["mig-1g.10gb.me.product"], "Stand-in-H100-MIG-1g.10gb.me");

    rig.edit_node(|node| node["errors"] = json!({"gpu_instance": "NO_PERMISSION"}));
    assert_has(rig.fails(&format!("{PRINT} --mig-strategy=mixed"), 1), "NVIDIA_MIG_MONITOR_DEVICES");

    // A driver that has dropped the deprecated call.
    rig.write("kept.json", &rig.node().to_string());
    let calls = "nvmlInit_v2,nvmlSystemGetDriverVersion,nvmlSystemGetCudaDriverVersion,nvmlDeviceGetCount_v2,\
        nvmlDeviceGetHandleByIndex_v2,nvmlDeviceGetName,nvmlDeviceGetCudaComputeCapability,nvmlDeviceGetGpuFabricInfoV";
    rig.install(&["--node", rig.path("kept.json").to_str().unwrap(), "--only", calls]);
    assert_eq!([&labels["gpu.clique"], &printed(&rig, "")["gpu.clique"]], [&format!("{cluster}.4"); 2]);
}

#[test]
fn an_integrated_gpu_is_read_through_cuda() {
    let rig = Rig::new(1);
    rig.edit_node(|node| node["gpus"][0]["name"] = "Orin (nvgpu)".into());
    let version = |flags| ["cuda.driver.major", "gpu.memory"].map(|key| printed(&rig, flags)[key].clone());
    assert_eq!(version(""), ["unknown", "81920"]);
    assert_eq!(version("--device-discovery-strategy=nvml"), ["580", "81920"]);
}

#[test]
fn a_driver_that_comes_up_late_is_found() {
    let rig = Rig::new(2);
    let library = rig.path("node/libnvidia-ml.so.1");
    rig.edit_node(|node| node["errors"] = json!({"init": "DRIVER_NOT_LOADED"}));
    assert_has(rig.fails(TO_FILE, 1), "modprobe nvidia");
    fs::copy(&library, rig.path("later")).unwrap();
    let _labeller = serve(&rig, "--fail-on-init-error=false --sleep-interval=20ms");
    until("it has written", || rig.read("log").contains("wrote"));
    assert!(!rig.read("gfd").contains("gpu.count"));
    fs::rename(rig.path("later"), library).unwrap();
    rig.edit_node(|node| node["errors"] = json!({}));
    file_gets(&rig, "gpu.count=2");
    assert_eq!(rig.read("log").matches("modprobe").count(), 1);
}

#[test]
fn only_a_stop_removes_the_file_and_not_if_it_is_to_be_kept() {
    let rig = Rig::new(1);
    for (name, flags, is_kept) in [
        ("TERM", "--sleep-interval=0", false),
        ("INT", "--sleep-interval=1h", false),
        ("QUIT", "--sleep-interval=1h", false),
        ("TERM", "--keep-output", true),
        ("TERM", "--sleep-interval=infinite", true),
    ] {
        let mut labeller = serve(&rig, flags);
        until("it has written", || rig.read("log").contains("wrote"));
        signal(labeller.0.id(), name);
        assert_eq!((labeller.exit_code(), rig.path("gfd").exists()), (Some(0), is_kept), "{name} {flags}");
    }
    let mut labeller = serve(&rig, "--sleep-interval=10ms");
    until("it has written", || rig.read("log").contains("wrote"));
    rig.edit_node(|node| node["errors"] = json!({"count": "UNKNOWN"}));
    assert_eq!(labeller.exit_code(), Some(1));
    assert_has(rig.read("gfd"), "gpu.count=1");
}

#[test]
fn sighup_reads_the_config_again_and_a_bad_one_leaves_the_file() {
    let rig = Rig::new(1);
    rig.write("config", "");
    let mut labeller = serve(&rig, "--config-file=config");
    file_gets(&rig, "gpu.replicas=1");
    let first = parsed(&rig.read("gfd"))["gfd.timestamp"].clone();
    rig.write("config", "sharing: {mps: {resources: [{name: gpu, replicas: 3}]}}");
    until("the timestamp is renewed", || {
        signal(labeller.0.id(), "HUP");
        parsed(&rig.read("gfd"))["gfd.timestamp"] != first
    });
    file_gets(&rig, "gpu.product=Stand-in-H100-SHARED");
    rig.write("config", "version: v2");
    signal(labeller.0.id(), "HUP");
    assert_eq!(labeller.exit_code(), Some(1));
    assert_has(rig.read("gfd"), "gpu.count=1");
}

#[test]
fn it_can_be_stopped_while_the_driver_hangs() {
    let rig = Rig::new(1);
    rig.edit_node(|node| node["errors"] = json!({"init": "HANG"}));
    for (flags, status) in [("--sleep-interval=1s", 0), ("--oneshot", 1)] {
        let mut labeller = serve(&rig, flags);
        let reader = || {
            Command::new("sh")
                .args(["-c", "grep -qs \"^PPid:.$0$\" /proc/[0-9]*/status", &labeller.0.id().to_string()])
                .status()
        };
        until("it reads the driver", || reader().unwrap().success());
        signal(labeller.0.id(), "TERM");
        assert_eq!(labeller.exit_code(), Some(status));
    }
}
