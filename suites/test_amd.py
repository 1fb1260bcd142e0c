"""The whole program on AMD's files, which a mount namespace puts where the kernel would."""

import pytest
from rig import GIB


def add_card(classes, node, gibibytes_used):
    properties = f"simd_count 416\nlocation_id {node << 8}\ndomain 0\ndrm_render_minor {128 + node}\nunique_id {node}"
    card = f"drm/renderD{128 + node}/device"
    files = {
        f"kfd/kfd/topology/nodes/{node}/properties": properties,
        f"kfd/kfd/topology/nodes/{node}/gpu_id": 1000 + node,
        f"{card}/product_name": "AMD Instinct MI210",
        f"{card}/mem_info_vram_total": 64 * GIB,
        f"{card}/mem_info_vram_used": gibibytes_used * GIB,
        f"{card}/gpu_busy_percent": 10 * node,
        f"{card}/hwmon/hwmon{node}/power1_average": 100_000_000,
    }
    for name, value in files.items():
        (classes / name).parent.mkdir(parents=True, exist_ok=True)
        (classes / name).write_text(f"{value}\n")


@pytest.fixture
def classes(root, node):
    for number, used in [(1, 60), (2, 0), (3, 0)]:
        add_card(node.folder / "class", number, used)
    return node.folder / "class"


@pytest.fixture
def user(node, classes):
    user = node.user(prefix=node.namespace("--mount", setup=f"mount --bind {classes} /sys/class"))
    del user.environment["LD_LIBRARY_PATH"]
    return user


def test_jobs_are_pinned_and_cards_are_measured(user):
    def masks(*options, **variables):
        command = ["env", *(f"{name}={value}" for name, value in variables.items()), "gpuyard", "run", *options]
        lines = user.execute(*command, "--", "env").stdout.splitlines()
        masks = [line for line in sorted(lines) if "_VISIBLE_DEVICES" in line and not line.startswith("GPUYARD")]
        return " ".join(masks).replace("_VISIBLE_DEVICES", "")

    assert masks("--gpus", 2) == "HIP=0,1 ROCR=1,2"
    assert masks("--mem", "20G", ROCR_VISIBLE_DEVICES="0,2", HIP_VISIBLE_DEVICES="1") == "HIP=0 ROCR=2"
    assert masks("--uuids", "--model", "mi210", CUDA_VISIBLE_DEVICES="1") == "HIP=0 ROCR=GPU-0000000000000002"
    assert masks("--gpus", 0) == "HIP= ROCR="

    system = user.json("metrics", "--interval", "100ms")["system"]
    assert (system["gpu_memory_mb"], system["gpu_utilization"], system["power_watts"]) == (60 << 10, 20, 300)
    assert [gpu["vendor"] for gpu in user.json("gpus")] == ["amd"] * 3
    assert "AMD driver" in user.run("doctor").stdout


def test_ray_finds_the_jobs_gpus(user, launchers_bin):
    script = """from ray._private.accelerators import AMDGPUAcceleratorManager as manager
print(manager.get_current_process_visible_accelerator_ids())"""
    for count, expected in [(2, "['0', '1']\n"), (0, "[]\n")]:
        assert user.ok("run", "--gpus", count, "--", launchers_bin / "python", "-c", script) == expected


def test_a_script_can_still_choose_among_its_gpus_by_any_variable(user):
    def hip_mask(*settings):
        script = "import os; print(os.environ['HIP_VISIBLE_DEVICES'])"
        return user.ok("run", "--gpus", 2, "--", "env", *settings, "python3", "-c", script).strip()

    assert hip_mask() == "0,1"
    assert hip_mask("CUDA_VISIBLE_DEVICES=1") == "1"
    assert hip_mask("ROCR_VISIBLE_DEVICES=2") == "0"
    assert hip_mask("HIP_VISIBLE_DEVICES=1", "CUDA_VISIBLE_DEVICES=0") == "1"


def test_a_fenced_jobs_container_is_given_the_jobs_own_card(idle_team, classes):
    team, docker = idle_team, idle_team.node.folder / "bin/docker"
    docker.write_text('#!/bin/sh\n[ "$1" = run ] && echo "$ROCR_VISIBLE_DEVICES $*"')
    docker.chmod(0o755)
    # Card 2 has no UUID.
    properties = classes / "kfd/kfd/topology/nodes/2/properties"
    properties.write_text(properties.read_text().replace("unique_id 2", "unique_id 0"))
    team.root.shell(
        f"""mount --bind {classes} /sys/class && cd /dev && mkdir dri && mv nvidiactl kfd &&
        mv nvidia0 dri/renderD129 && mv nvidia1 dri/renderD130 && mv nvidia2 dri/renderD131"""
    )
    for user in team.node.users:
        del user.environment["LD_LIBRARY_PATH"]
    team.start()

    def given(gpu):
        words = team.alice.prints("--pin", gpu, "--", "docker", "run", "--device=/dev/dri", "image").split()
        return [words[0], *(word.split("=")[-1] for word in words if "/dev/" in word or "ROCR" in word)]

    assert given(2) == ["0", "/dev/kfd", "/dev/dri/renderD131", "GPU-0000000000000003"]
    assert given(1) == ["0", "/dev/kfd", "/dev/dri/renderD130", "0"]
    assert "leave out --privileged" in team.alice.fails(
        "run", "--pin", 1, "--", "docker", "run", "--privileged", "image"
    )
