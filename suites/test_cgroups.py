"""Jobs under each version of cgroups, in a virtual machine, where running out of memory harms nothing."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import require
from rig import BUILD, SCRIPTS


@pytest.fixture(params=[1, 2])
def said(request, tmp_path_factory):
    return boot(request.param, tmp_path_factory.getbasetemp())


@functools.cache
def boot(version, scratch):
    """What the guest's script printed under each name."""
    require(os.environ.get("GUEST_TOOLS"), "needs GUEST_TOOLS, a folder that .ci/guest-tools has filled")
    tools, folder = Path(os.environ["GUEST_TOOLS"]), scratch / f"guest{version}"
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", BUILD / "gpuyard"], text=True))
    files = {"init": SCRIPTS / "guest-init.sh", "bin/busybox": tools / "bin/busybox"}
    files |= {f"bin/{name}": BUILD / name for name in ("gpuyard", "standin", "testjob", "libgpuyard_standin.so")}
    for name, source in (files | {library[1:]: library for library in libraries}).items():
        (folder / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / "root" / name)
    for name in ("proc", "sys", "dev", "tmp", "etc"):
        (folder / "root" / name).mkdir()
    pack = 'chmod -R a+rX . && find . | "$0" cpio -o -H newc > ../root.cpio'
    subprocess.run(["sh", "-c", pack, tools / "bin/busybox"], cwd=folder / "root", check=True)

    machine = "-accel tcg -cpu max -smp 1 -m 384 -nodefaults -nic none -display none -serial stdio -no-reboot"
    command = [tools / "usr/bin/qemu-system-x86_64", *machine.split(), "-initrd", folder / "root.cpio"]
    command += [
        part
        for share in ("qemu", "seabios")
        for place in (tools, Path("/"))
        for part in ("-L", place / "usr/share" / share)
    ]
    command += ["-kernel", next(tools.glob("boot/vmlinuz-*"))]
    command += ["-append", f"console=ttyS0 loglevel=1 panic=-1 version={version}"]
    environment = {"LD_LIBRARY_PATH": f"{tools}/usr/lib/x86_64-linux-gnu:{tools}/lib/x86_64-linux-gnu"}
    guest = subprocess.run(["/usr/bin/timeout", "300", *command], env=environment, input=b"", capture_output=True)
    console = guest.stdout.decode(errors="replace")
    print(console, guest.stderr.decode())
    return {name: text.strip() for name, text in re.findall(r"^@(\w+) (.*)$", console, re.MULTILINE)}


def test_a_job_has_a_cgroup_below_the_daemons_which_goes_with_it(said):
    assert "/unit/gpuyard-job-1-" in said["membership"]
    assert said["left_over"] == ""


def test_cpus_is_a_limit(said):
    job = json.loads(said["throttled"])
    assert 0.1 < job["totals"]["cpu_ms"] / (job["ended_ms"] - job["started_ms"]) < 0.25


def test_a_job_that_is_killed_for_memory_says_whose(said):
    assert "more than its --ram 40M" in json.loads(said["over_limit"])["reason"]
    assert int(said["kernel_log"]) > 0
    assert "when the machine or container ran out of memory" in json.loads(said["host_full"])["reason"]


def test_without_a_cgroup_it_still_does(said):
    assert "more than its --ram 20M" in said["plain_over_limit"]
    assert "probably because the machine or container ran out of memory" in said["plain_host_full"]


def test_cancel_reaches_what_has_escaped_all_else_and_spares_a_daemon(said):
    assert said["escaped"] == ""
    assert json.loads(said["nested"])["state"] == "succeeded"
    assert json.loads(said["nested_daemon"])["running"]


def test_a_containers_limits_are_the_machines(said):
    metrics = json.loads(said["box_metrics"])
    assert metrics["memory"]["total_memory_mb"] == 200
    assert metrics["system"]["cpu_utilization"] > 75
    assert "this machine has 200M" in said["box_refusal"]


@pytest.mark.parametrize("said", [2], indirect=True)
def test_the_service_limits_weighs_fences_and_kills_under_version_2(said):
    assert said["fenced"].startswith(f"0 on {re.findall('GPU-([-0-9a-f]+)', said['gpu_1'])[1]} sh: ")
    assert said["fenced"].endswith("can't open /dev/nvidia1: Operation not permitted")
    assert "more than its --ram 40M" in json.loads(said["service_over_limit"])["reason"]
    assert said["service_limits"] == "200 50000 100000"
    assert {"gpuyard-shim", "sleep"} <= set(said["service_members"].split())
    assert said["survivor"] == "sleep 12345"
    assert said["service_escaped"] == said["service_left_over"] == ""


@pytest.mark.parametrize("said", [2], indirect=True)
def test_the_drivers_limit_holds_a_job_that_goes_around_the_guard_and_grows_with_a_booking(said):
    around, within, grown = (json.loads(said[name]) for name in ("around_guard", "within_limit", "grown"))
    assert around["state"] == "failed" and "ran out of memory" in around["reason"]
    assert within["state"] == grown["state"] == "succeeded" and grown["booked_bytes"] > 20 << 30
    assert said["driver_limit"] == str(11 << 30)
    assert said["refused_limit"].startswith("[] ") and " on " in said["refused_limit"]
