"""Labels against runs recorded from the real gpu-feature-discovery, on a driver with only the calls that it makes."""

import contextlib
import os
import random
import subprocess
import threading

import pytest
from conftest import require
from gfd import CASES, Case, case_names, lines
from rig import until

TO_FILE = ["gpuyard", "labels", "--use-node-feature-api=false"]
NO_GPU = {"nvidia.com/vgpu.present": "false"}
NO_CAPABILITY = {"gpu.compute.major": None, "gpu.compute.minor": None, "gpu.family": None}

# Where we differ on purpose: the labels that change in what was recorded, and a part of the warning.
CHANGED = {
    "machine-lenovo": ({"gpu.machine": "ThinkSystem-SR650--7X06CTO1WW"}, "would refuse"),
    "machine-oem": ({"gpu.machine": "To-Be-Filled-By-O.E.M"}, "would refuse"),
    "name-odd-characters": ({"gpu.product": "NVIDIA-AB_cD---rev"}, "would refuse"),
    "discovery-vfio": ({"gpu.memory": "65536"} | NO_CAPABILITY, ""),
    "discovery-tegra-thor": ({"gpu.family": "blackwell"}, ""),
    "family-11.0": ({"gpu.family": "blackwell"}, ""),
}
# The label that is shortened, and the ending that it keeps.
SHORTENED = {
    "machine-long": ("gpu.machine", ""),
    "mig-single-product-over-63": ("gpu.product", "-MIG-1g.24gb.gfx"),
    "mig-single-shared-over-63": ("gpu.product", "-MIG-1g.24gb.gfx-SHARED"),
}
WINNERS = {
    "models-two": "Tesla-T4",
    "models-three": "NVIDIA-GeForce-RTX-3080",
    "mig-mixed-same-profile-two-models": "NVIDIA-H100-80GB-HBM3",
}
ONLY_GPU_IS_BAD = ["fail-name", "fail-compute-capability", "fail-mig-mode", "clique-query-fails"]
# It wrote nothing, so these are some of the labels that we write.
RESCUED = {
    "fail-lost": ({"gpu.count": "2", "gpu.product": "Tesla-T4"}, "GPU 1 is left out"),
    "fail-lost-soft": ({"gpu.count": "2", "gpu.product": "Tesla-T4"}, "GPU 1 is left out"),
    "mode-other-class": ({"gpu.mode": "unknown", "gpu.count": "1"}, ""),
    "vgpu-capability-ends-at-256": ({"gpu.count": "1", "vgpu.host-driver-version": None}, "malformed"),
    "vgpu-zero-length-record": ({"gpu.count": "1", "vgpu.host-driver-version": None}, "malformed"),
    "mig-mixed-3g-gfx": ({"mig-3g.72gb.gfx.count": "1"}, ""),
    "env-empty-first": ({"mig.strategy": "mixed"}, ""),
}


def edited(labels, changes):
    merged = labels | {f"nvidia.com/{name}": value for name, value in changes.items()}
    return {key: value for key, value in merged.items() if value is not None}


def test_the_recorded_cases_are_here():
    require(case_names(), f"needs the recorded cases in {CASES}")
    assert {*CHANGED, *SHORTENED, *WINNERS, *ONLY_GPU_IS_BAD, *RESCUED} <= {*case_names()}


@pytest.mark.parametrize("name", case_names())
def test_a_recorded_case_matches_or_differs_on_purpose(root, tmp_path, name):
    case = Case(CASES / name, tmp_path)
    result, labels = case.run()
    recorded, status, warning = case.recorded(), "0", ""
    if name in CHANGED:
        changes, warning = CHANGED[name]
        assert labels == edited(recorded[0], changes)
    elif name in SHORTENED:
        (label, ending), warning = SHORTENED[name], "would refuse"
        value, too_long = labels[f"nvidia.com/{label}"], recorded[0][f"nvidia.com/{label}"]
        assert len(value) <= 63 and value.startswith(too_long[:30]) and value.endswith(ending)
        assert labels == edited(recorded[0], {label: value}) == case.run()[1]
    elif name in WINNERS:
        warning = "several models"
        assert labels in recorded and labels["nvidia.com/gpu.product"] == WINNERS[name]
    elif name in ONLY_GPU_IS_BAD:
        warning = "GPU 0 is left out"
        assert labels == NO_GPU
    elif name in RESCUED:
        some, warning = RESCUED[name]
        assert labels == edited(labels, some) and "nvidia.com/cuda.driver-version.full" in labels
    elif name == "flag-positional":
        status, warning = "1", '"mixed" is neither a flag'
        assert labels == {}
    else:
        status = lines(case.folder / "exit")[0]
        assert labels in recorded
    assert str(result.returncode) == status and warning in result.stderr, result
    case.clean_up()


def test_a_reader_never_sees_part_of_the_file_even_when_the_writer_is_killed(user):
    path = user.home / "gfd"
    command = [*TO_FILE, "--no-timestamp", "--output", path]
    assert user.execute(*command, "--oneshot").returncode == 0
    whole, seen, done = path.read_bytes(), set(), threading.Event()

    def read():
        while not done.is_set():
            try:
                seen.add(path.read_bytes())
            except OSError as error:
                seen.add(error.errno)

    def kill_while_it_writes(writer):
        before = set(os.listdir(user.home))
        while not set(os.listdir(user.home)) - before:
            assert writer.poll() is None
        for _ in range(spins.randrange(2000)):
            pass
        writer.kill()
        writer.wait()

    reader, spins = threading.Thread(target=read), random.Random(1)
    reader.start()
    with contextlib.ExitStack() as stack:
        stack.callback(reader.join)
        stack.callback(done.set)

        def twenty_died_in_the_act():
            kill_while_it_writes(user.start(*command, "--sleep-interval=0", stderr=subprocess.DEVNULL))
            return len(os.listdir(user.home)) > 20

        until(twenty_died_in_the_act, "twenty writers have been killed before their rename")
    assert seen == {whole} and len(whole.splitlines()) > 20
    assert [name for name in os.listdir(user.home) if not name.startswith(".")] == ["gfd"]

    for draft in user.home.glob(".*"):
        os.utime(draft, (0, 0))
    user.execute(*command, "--oneshot")
    assert os.listdir(user.home) == ["gfd"]


def test_a_tegra_without_nvml_is_known_by_its_marker_file(root, node):
    (node.driver / "libnvidia-ml.so.1").unlink()
    marker = "mount -t tmpfs none /sys && mkdir -p /sys/devices/soc0 && echo Tegra > /sys/devices/soc0/family"
    command = [*TO_FILE, "--oneshot", "--output="]
    assert "libnvidia-ml.so.1 wasn't found" in node.user().execute(*command).stderr
    labels = node.user(prefix=node.namespace("--mount", setup=marker)).execute(*command).stdout
    assert "gpu.count=8\n" in labels and "cuda.driver-version.full=unknown.unknown.unknown\n" in labels
