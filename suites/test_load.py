"""200 mixed jobs at once, each slow to allocate, beside a process that gpuyard didn't start."""

import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
from rig import until

JOBS = 200


@dataclass
class Job:
    number: int
    options: list
    script: str
    exit_code: int


def mixed_jobs(seed, exit_codes=(0,)):
    """Each job fills its booking to within 100 MiB, so any overbooking ends in an out-of-memory error."""
    draw = random.Random(seed)
    for number in range(JOBS):
        gpus = draw.choices([1, 2, 4], [85, 12, 3])[0]
        gib = draw.choice([4, 10, 20, 30, 39, 45, 60, None])
        options = ["--name", number, "--gpus", gpus, *(["--mem", f"{gib}G"] if gib else [])]
        code = draw.choice(exit_codes)
        timing = f"--delay {draw.randint(200, 900)}ms --hold {draw.randint(100, 500)}ms"
        allocation = f"--alloc {(gib or 79) * 1024 - 800}M"
        yield Job(number, options, f"echo {number} >> ran; exec testjob {timing} {allocation} --exit {code}", code)


def run_all(users, jobs):
    def submit(job):
        user = users[job.number % len(users)]
        return user, user.submit(*job.options, "--", "sh", "-c", job.script)

    with ThreadPoolExecutor(JOBS) as pool:
        submitted = list(pool.map(submit, jobs))
    for user in users:
        user.run("wait", *(id for owner, id in submitted if owner is user))
    return submitted


def check(users, jobs, submitted):
    """Every job is there once, ran once, and has its own exit code. Returns what was recorded."""
    recorded = {(user, job["id"]): job for user in users for job in user.json("ps", "--all")}
    assert len(recorded) == len(set(submitted)) == JOBS
    for job, (user, id) in zip(jobs, submitted, strict=True):
        found = recorded[user, id]
        expected = (str(job.number), job.exit_code, "failed" if job.exit_code else "succeeded")
        assert (found["name"], found["exit_code"], found["state"]) == expected, user.ok("show", id)
    ran = sorted(int(number) for user in users for number in (user.home / "ran").read_text().split())
    assert ran == list(range(JOBS))
    return list(recorded.values())


def run_and_check(users):
    users[0].outsider(3, "30G")
    jobs = list(mixed_jobs(1))
    recorded = check(users, jobs, run_all(users, jobs))
    # Running one job at a time, or avoiding the shared GPU, would be safe too.
    starts = [job["started_ms"] for job in recorded]
    assert max(sum(job["started_ms"] <= moment < job["ended_ms"] for job in recorded) for moment in starts) > 10
    assert sum(3 in job["gpus"] for job in recorded) > 5


def test_one_user(user):
    run_and_check([user])


def test_two_unprivileged_users(node, root):
    run_and_check([node.user(61001), node.user(61002)])


@pytest.mark.parametrize(
    ("pids", "uids"),
    [
        ({"pid_offset": 4_000_000}, [None]),
        ({"pid_offset": 1}, [None]),
        ({"hide_processes": True}, [None]),
        ({}, [None]),
        ({"pid_offset": 4_000_000}, [61001, 61002]),
    ],
    ids=["host pids", "host pids that collide with ours", "no pids", "translated pids", "host pids and two users"],
)
def test_inside_a_pid_namespace(node, root, pids, uids):
    node.edit(**pids)
    inside = node.namespace("--pid", "--mount", "--mount-proc")
    run_and_check([node.user(uid, inside) for uid in uids])


def daemon_of(user):
    """Found without asking it, so that it can be killed while it starts, too."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            named = (process / "comm").read_text() == "gpuyard-daemon\n"
            if named and f"HOME={user.home}\0".encode() in (process / "environ").read_bytes():
                return int(process.name)


def kill_if_daemon(pid):
    """A child that the daemon has just forked looks like it, and may have become a shim since."""
    with contextlib.suppress(OSError):
        if Path(f"/proc/{pid}/comm").read_text() == "gpuyard-daemon\n":
            os.kill(pid, signal.SIGKILL)
            return True


@pytest.mark.alone
def test_the_daemon_is_killed_at_200_seeded_moments(user):
    user.outsider(3, "30G")
    jobs = list(mixed_jobs(2, exit_codes=[0, 0, 3, 42, 255]))
    # However busy the machine, the work outlasts the kills.
    jobs[-1].script = f"until [ -e killed ]; do sleep 0.1; done; {jobs[-1].script}"
    done = threading.Event()
    kills = []

    def kill():
        draw = random.Random(3)
        while len(kills) < 200 and not done.is_set():
            if pid := daemon_of(user):
                # Not a wait: half the moments fall in its start-up and first pass, the rest in ordinary work.
                time.sleep(draw.uniform(0, draw.choice([0.015, 0.15])))
                if kill_if_daemon(pid):
                    kills.append(pid)
                    until(lambda pid=pid: daemon_of(user) != pid, "it is gone")
        (user.home / "killed").touch()

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        submitted = run_all([user], jobs)
    finally:
        done.set()
        killer.join()
    assert len(set(kills)) == 200
    check([user], jobs, submitted)
    assert not list(user.home.glob(".local/state/gpuyard/hosts/*/attempts/*"))
    until(lambda: not any(gpu["memory"]["booked_bytes"] for gpu in user.json("gpus")), "nothing is booked")
