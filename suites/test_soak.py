"""Ordinary work, among seeded faults that overlap. SOAK_SECONDS and SOAK_SEED change its length and its luck."""

import contextlib
import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conftest import require
from rig import until
from test_load import daemon_of, kill_if_daemon

SECONDS, SEED = float(os.environ.get("SOAK_SECONDS", 60)), int(os.environ.get("SOAK_SEED", 1))
GPUS = 4


class Faults:
    """Each is on or off. `strike` turns one on, or all off, so the node works for about half of the time."""

    def __init__(self, user, disk, draw):
        self.user, self.disk, self.draw, self.struck = user, disk, draw, Counter()
        self.gpus = user.node.description()["gpus"]

    def break_gpu(self, error):
        broken = self.draw.randrange(GPUS)
        self.user.node.edit(
            gpus=[gpu | {"errors": {"all": error} if index == broken else {}} for index, gpu in enumerate(self.gpus)]
        )

    def lose_gpu(self):
        self.break_gpu("GPU_IS_LOST")

    def hang_gpu(self):
        self.break_gpu("HANG")

    def hang_driver(self):
        self.user.node.edit(errors={"all": "HANG"})

    def fill_disk(self):
        assert "No space" in self.user.execute("dd", "if=/dev/zero", "bs=1M", f"of={self.disk}/filler").stderr

    def jump_clock(self):
        set_clock(self.user, self.draw.choice([-86400, -3600, -5, 5, 3600, 86400]))

    def kill_daemon(self):
        if pid := daemon_of(self.user):
            kill_if_daemon(pid)

    def heal(self):
        self.user.node.edit(gpus=self.gpus, errors={})
        self.user.execute("rm", "-f", self.disk / "filler")

    def strike(self, with_kills):
        kinds = [self.lose_gpu, self.hang_gpu, self.hang_driver, self.fill_disk, self.jump_clock]
        kinds += [self.kill_daemon] * 2 * with_kills
        unused = [kind for kind in kinds if not self.struck[kind.__name__]]
        fault = self.draw.choice(unused or kinds) if self.draw.random() < 0.5 else self.heal
        self.struck[fault.__name__] += 1
        fault()


def set_clock(user, offset):
    (user.home / "draft").write_text(f"{offset:+}")
    (user.home / "draft").rename(user.home / "clock")


class Work:
    """Every job notes each start in `ran`. A trainee checks its GPU memory at each step, and runs until cancelled."""

    def __init__(self, user, draw):
        self.user, self.draw, self.count = user, draw, 0
        self.accepted, self.refused, self.cancelled, self.trainees = {}, set(), set(), {}

    def submit(self, options, command, code):
        self.count += 1
        script = f"echo {self.count} $GPUYARD_RESTART_COUNT >> ran; exec testjob {command} >> said.{self.count}"
        result = self.user.run("submit", "--name", self.count, *options.split(), "--", "sh", "-c", script)
        if result.returncode == 0:
            self.accepted[int(result.stdout)] = (self.count, code)
            return int(result.stdout)
        assert re.search("is full|No space|the GPU driver", result.stderr), result
        self.refused.add(self.count)

    def cancel(self, job, later):
        self.cancelled.add(job)
        later("cancel", job)

    def step(self, later):
        draw, means = self.draw, self.draw.choice(["live", "restart"])
        roll = draw.random()
        if means not in self.trainees:
            options = f"--mem 2G --move {means} --priority 1" + (" --uuids" if means == "live" else " --signal USR1")
            if job := self.submit(options, f"--train {means}{self.count}", None):
                self.trainees[means] = job
        elif roll < 0.6:
            gib, code = draw.choice([4, 10, 20, 30]), draw.choice([0, 0, 3])
            options = f"--mem {gib}G --gpus {draw.choice([1, 1, 1, 2])}"
            # Without the guard, only UUIDs keep a job on its GPUs when another is lost.
            options += draw.choice(["", "", "", " --uuids --env GPUYARD_MEM_LIMIT=0"])
            self.submit(options, f"--alloc {gib * 1024 - 800}M --hold {draw.randint(0, 900)}ms --exit {code}", code)
        elif roll < 0.7:
            if recent := [job for job in list(self.accepted)[-6:] if job not in self.trainees.values()]:
                self.cancel(draw.choice(recent), later)
        elif roll < 0.98:
            later("move", self.trainees[means], "--to", draw.randrange(GPUS))
        else:
            self.cancel(self.trainees.pop(means), later)

    def finish(self):
        self.cancelled |= set(self.trainees.values())
        self.trainees.clear()
        self.user.ok("cancel", *self.cancelled)
        self.user.run("wait", *self.accepted)

    def gpus_reached(self, number):
        said = self.user.home / f"said.{number}"
        return {f"GPU-{uuid}" for uuid in re.findall("on (.*)", said.read_text())} if said.exists() else set()

    def check(self):
        jobs = {job["id"]: job for job in self.user.json("ps", "--all") if not job["foreground"]}
        assert jobs.keys() == self.accepted.keys()
        starts = Counter(tuple(map(int, line.split())) for line in (self.user.home / "ran").read_text().splitlines())
        runs = Counter(number for number, _ in starts)
        assert set(starts.values()) == {1} and not self.refused & runs.keys()
        for id, (number, code) in self.accepted.items():
            job = jobs[id]
            assert job["name"] == str(number) and (job["request"]["move"] == "restart" or runs[number] <= 1), job
            if code is not None and runs[number]:
                assert self.gpus_reached(number) <= set(job["gpu_uuids"]), json.dumps(job)
            if job["state"] == "cancelled":
                assert id in self.cancelled, job
            elif (job["exit_code"], runs[number]) != (code, 1):
                # Its GPU may have been lost just as it started.
                said = self.user.ok("logs", id)
                assert (job["exit_code"], job["state"]) == (1, "failed"), json.dumps(job)
                assert "failed with CUDA error" in said, json.dumps(job)
        assert {job["guarded"] for job in jobs.values() if job["state"] == "succeeded"} == {True, False}
        return Counter(job["state"] for job in jobs.values()), sum(len(job["moves"]) for job in jobs.values())


def footprint(user, most_files):
    """The daemon's pid, open files and memory in KiB, once it has closed those of the last jobs."""
    pid = user.json("daemon", "status")["pid"]
    files = until(lambda: (count := len(os.listdir(f"/proc/{pid}/fd"))) <= most_files and count, "files are closed")
    return pid, files, int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def strays(user):
    """The names of the processes in its mount namespace."""
    mounts, names = os.readlink(f"/proc/{daemon_of(user)}/ns/mnt"), []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "ns/mnt") == mounts:
                names.append((process / "comm").read_text().strip())
    return sorted(names)


def test_nothing_is_lost_run_twice_or_leaked(node, root):
    faketime = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    require(faketime, "needs libfaketime")
    disk = node.folder / "disk"
    disk.mkdir()
    node.edit(gpus=node.description()["gpus"][:GPUS])
    user = node.user(prefix=node.namespace("--mount", setup=f"mount -t tmpfs -o size=96m none {disk}"))
    set_clock(user, 0)
    user.environment |= {"GPUYARD_HOME": str(disk), "LD_PRELOAD": str(faketime), "FAKETIME_NO_CACHE": "1"}
    user.environment |= {"FAKETIME_TIMESTAMP_FILE": f"{user.home}/clock", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    config = f'gpus = {{ driver_deadline = "1s", claims_dir = "{node.folder}/claims" }}\njobs.guard = "always"'
    user.shell('echo "$0" > "$GPUYARD_HOME/config.toml"; gpuyard doctor || true', config)
    faults, work, marks = Faults(user, disk, random.Random(SEED)), Work(user, random.Random(f"work {SEED}")), []
    user.ok("run", "--", "testjob", "--hold", "2s")
    idle, (_, files, _) = strays(user), footprint(user, 100)

    # The daemon is spared after the first third, since a new one would hide a leak.
    for with_kills in (True, False, False):
        with ThreadPoolExecutor(8) as pool:
            end, turn = time.monotonic() + SECONDS / 3, 0
            while time.monotonic() < end:
                if (turn := turn + 1) % 8 == 0:
                    faults.strike(with_kills)
                work.step(lambda *words: pool.submit(user.execute, "timeout", 3, "gpuyard", *words))
                # Not a wait: this is the pace of the work.
                time.sleep(0.1)
            faults.heal()
        work.finish()
        until(
            lambda: not any(gpu["owners"] or gpu["memory"]["booked_bytes"] for gpu in user.json("gpus")), "all is free"
        )
        until(lambda: not Counter(strays(user)) - Counter(idle), "no process is left")
        # They are kept until the jobs' ends are on disk, which after a full disk takes until the next try.
        until(lambda: user.shell("ls $GPUYARD_HOME/hosts/*/attempts") == "", "the attempts' files are gone")
        marks.append(footprint(user, files))

    states, moves = work.check()
    print(states, f"{moves} moves on record, {len(work.refused)} refusals", faults.struck, marks)
    assert len(faults.struck) == 7 and min(states["succeeded"], states["failed"], states["cancelled"], moves) > 0
    pids, _, memory = zip(*marks, strict=True)
    assert len(set(pids)) == 1 and memory[2] <= memory[1] + 1024
