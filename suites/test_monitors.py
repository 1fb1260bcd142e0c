"""The stand-in driver, read by code that isn't ours."""

import json
import re
import sys
from pathlib import Path

import pytest
from rig import GIB, SCRIPTS, until

pytestmark = pytest.mark.alone

MIB = 1 << 20


def start_jobs(user):
    jobs = [
        user.submit("--mem", "20G", "--", "testjob", "--alloc", "10G", "--busy", 40, "--hold", "1h"),
        user.submit("--mem", "20G", "--", "testjob", "--alloc", "5G", "--hold", "1h"),
        user.submit("--", "testjob", "--alloc", "8G", "--busy", 90, "--hold", "1h"),
    ]
    until(lambda: all(user.ok("logs", job) for job in jobs), "they have allocated")


def test_nvitop_shows_the_gpus_and_our_jobs(user):
    start_jobs(user)
    result = user.execute(Path(sys.executable).with_name("nvitop"), "--once", "--ascii")
    print(result.stdout)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.findall(r"\|\s+(\d)\s+Stand-in H100", result.stdout) == list("01234567")
    devices = re.findall(r"(\S+) / 80.00GiB \|\s+(\d+)%", result.stdout)
    assert devices == [("10940MiB", "40"), ("5820MiB", "0"), ("8892MiB", "90")] + [("0B", "0")] * 5
    processes = re.findall(r"\|\s+(\d)\s+\d+ C\s+\S+\s+(\S+)\s+(\d+) .*testjob", result.stdout)
    assert sorted(processes) == [("0", "10940MiB", "40"), ("1", "5820MiB", "0"), ("2", "8892MiB", "90")]


def test_nvidias_bindings_read_what_we_read(node, user):
    gpus = node.description()["gpus"]
    attributes = {"memory_mib": 9856, "gi_slices": 1}
    instance = {
        "index": 1,
        "uuid": gpus[7]["uuid"].replace("GPU", "MIG"),
        "gi_id": 5,
        "ci_id": 0,
        "attributes": attributes,
    }
    gpus[7]["mig"] = {"enabled": True, "pending": True, "max_devices": 7, "devices": [instance]}
    node.edit(gpus=gpus)
    user.outsider(instance["uuid"], "2G")
    outsiders = [user.outsider(gpus[2]["uuid"], size) for size in ("1G", "3G")]
    result = user.execute(sys.executable, SCRIPTS / "read_nvml.py")
    assert result.returncode == 0, result.stderr
    theirs, ours = json.loads(result.stdout), user.json("gpus")

    for seen, gpu in zip(theirs["gpus"], ours[:7], strict=True):
        assert seen["identity"] == [gpu["uuid"], gpu["name"], gpu["bus_id"]]
        assert seen["memory"] == [gpu["memory"][f"{part}_bytes"] for part in ("total", "reserved", "used", "free")]
        assert seen["processes"] == [[owner["pid"], owner["used_bytes"]] for owner in gpu["owners"]]
        assert seen["cpu_mask"] == sum(1 << cpu for cpu in gpu["cpus"])
    assert theirs["gpus"][2]["processes"] == [
        [outsiders[0].pid, GIB + 700 * MIB],
        [outsiders[1].pid, 3 * GIB + 700 * MIB],
    ]
    assert theirs["mig"] == [instance["uuid"], 5, ours[7]["mig_instances"][0]["memory"]["used_bytes"]]
    assert theirs["ancestors"] == [10, 40, 50]
