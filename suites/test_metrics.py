"""The host's figures under known loads, against psutil or the truth. Each is summed over the same stretch of time."""

import json
import mmap
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from rig import BUILD

pytestmark = pytest.mark.alone

MIB = 1 << 20
WATCH = [BUILD / "gpuyard", "metrics", "--watch", "--interval", "200ms"]


def around(load, watch=WATCH):
    """Readings from just before `load` until one that was taken after it."""
    with subprocess.Popen(watch, stdout=subprocess.PIPE) as watcher:
        try:
            readings = [json.loads(watcher.stdout.readline())]
            load()
            ended = time.time() * 1000
            while readings[-1]["system"]["timestamp_ms"] <= ended:
                readings.append(json.loads(watcher.stdout.readline()))
            return readings
        finally:
            watcher.kill()


def integral(readings, field):
    systems = [reading["system"] for reading in readings]
    pairs = zip(systems, systems[1:], strict=False)
    return sum(now[field] * (now["timestamp_ms"] - then["timestamp_ms"]) / 1000 for then, now in pairs)


def busy_seconds():
    times = psutil.cpu_times()
    return sum(times[:8]) - times.idle - times.iowait


def test_a_spinning_core():
    marks = []

    def spin():
        marks.append(busy_seconds())
        subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 4: pass"], check=True)

    readings = around(spin)
    truth = busy_seconds() - marks[0]
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", 1)
    cpus = psutil.cpu_count() if quota == "max" else min(psutil.cpu_count(), int(quota) / int(period))
    assert integral(readings, "cpu_utilization") / 100 * cpus == pytest.approx(truth, rel=0.1)


def test_a_gibibyte_touched():
    with mmap.mmap(-1, 1024 * MIB, flags=mmap.MAP_PRIVATE) as pages:
        readings = around(lambda: [pages.write(b"x" * MIB) for _ in range(1024)])
        machine = psutil.virtual_memory()
    first, last = readings[0]["memory"], readings[-1]["memory"]
    assert last["peak_memory_mb"] >= last["allocated_memory_mb"] > first["allocated_memory_mb"] + 512
    if last["total_memory_mb"] == machine.total // MIB:
        assert last["allocated_memory_mb"] == pytest.approx((machine.total - machine.available) / MIB, rel=0.1)
    else:
        assert last["allocated_memory_mb"] - first["allocated_memory_mb"] == pytest.approx(1024, rel=0.1)


def test_direct_disk_writes():
    target = BUILD / "direct-writes"
    command = ["dd", "if=/dev/zero", f"of={target}", "bs=4M", "count=128", "oflag=direct", "status=none"]
    os.sync()
    try:
        readings = around(lambda: subprocess.run(command, check=True))
    finally:
        target.unlink(missing_ok=True)
    assert integral(readings, "disk_io_mbps") == pytest.approx(512, rel=0.1)


def test_traffic_over_a_veth_pair(root, tmp_path):
    """Both ends are in a network namespace of its own, so each shows every byte."""
    pid = tmp_path / "pid"
    set_up = (
        "mount -t sysfs sysfs /sys && ip link add near type veth peer name far && ip link set near up"
        ' && ip link set far up && echo $$ > "$0" && exec "$@"'
    )
    send = (
        "import socket; wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW); wire.bind(('near', 0))\n"
        "for _ in range(100 * 1024): wire.send(bytes(1024))"
    )

    def load():
        subprocess.run(["nsenter", "-n", "-t", pid.read_text().strip(), sys.executable, "-c", send], check=True)

    readings = around(load, ["unshare", "--net", "--mount", "sh", "-c", set_up, pid, *WATCH])
    assert integral(readings, "network_bandwidth_mbps") == pytest.approx(100, rel=0.1)
