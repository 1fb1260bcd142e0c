"""Greedy jobs against well-behaved ones on fully booked GPUs, while processes and the daemon are killed.

RACES is how many to run. RACE_SEED decides each one's sizes, pauses and kills, though not how processes interleave.
"""

import contextlib
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from cuda_clients.driver import SUCCESS
from cuda_clients.remote import CONTEXT, Job, guard_always, keep_gpus
from rig import GIB

RACES = int(os.environ.get("RACES", 60))
SEED = os.environ.get("RACE_SEED", "1")
GPUS = 4
# Together they fill a GPU.
CAREFUL, GREEDY = 40 * GIB, [24 * GIB, 16 * GIB]
LONGEST_SECONDS = 0.2
RACES_PER_DAEMON = 20


def kill_daemon(user):
    status = user.run("daemon", "status", "--json")
    # Another GPU's race may have just killed it.
    if status.returncode == 0 and (pid := json.loads(status.stdout).get("pid")):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def race(number, user, careful_job, greedy_jobs):
    chance = random.Random(f"{SEED} {number}")
    seconds = chance.uniform(0.1, 1) * LONGEST_SECONDS
    careful = [careful_job.started() for _ in range(chance.randint(1, 2))]
    greedy = [job.started() for job in greedy_jobs for _ in range(chance.randint(1, 3))]
    for process in greedy:
        process.send("grab", chance.random(), GREEDY[0])
    for process in careful:
        process.send("behave", chance.random(), CAREFUL // len(careful) - CONTEXT, seconds)

    # It comes when its job may be full, and then has no room for a context.
    latecomer = chance.choice(greedy_jobs).process()
    latecomer.init()
    latecomer.send("retain_primary")

    # One of each lasts to the end.
    chance.shuffle(greedy)
    victims = [process for process in careful[1:] + greedy[1:] if chance.random() < 0.5]
    steps = [process.kill for process in victims]
    if number % RACES_PER_DAEMON == 0:
        steps.append(lambda: kill_daemon(user))
    chance.shuffle(steps)
    failures = []
    for step in steps:
        time.sleep(chance.uniform(0, seconds / len(steps)))
        failures.append(step())
    failures += [process.answer() for process in careful if process not in victims]
    failures += [process.kill() for process in greedy + careful if process not in victims]
    latecomer.kill()
    assert not any(failures), f"race {number} of seed {SEED}: {failures}"

    fresh = [job.started() for job in [careful_job, *greedy_jobs]]
    for process, booked in zip(fresh, [CAREFUL, *GREEDY], strict=True):
        process.send("alloc", booked - CONTEXT)
    codes = [process.answer()[0] for process in fresh]
    assert codes == [SUCCESS] * len(fresh), f"race {number} of seed {SEED} leaked a count: {codes}"
    for process in fresh:
        process.kill()


def test_no_job_runs_out_within_its_booking_and_no_count_leaks(node, user):
    keep_gpus(node, GPUS)
    guard_always(user)
    tracks = [
        [Job(user, "--pin", gpu, "--mem", f"{size // GIB}G") for size in [CAREFUL, *GREEDY]] for gpu in range(GPUS)
    ]
    first_daemon, has_failed = user.json("daemon", "status")["pid"], threading.Event()

    def run_races(gpu):
        try:
            for number in range(gpu, RACES, GPUS):
                if not has_failed.is_set():
                    race(number, user, tracks[gpu][0], tracks[gpu][1:])
        except BaseException:
            has_failed.set()
            raise

    with ThreadPoolExecutor(GPUS) as threads:
        list(threads.map(run_races, range(GPUS)))

    for track in tracks:
        jobs = [user.json("show", job.id) for job in track]
        assert [(job["guarded"], job["booked_bytes"]) for job in jobs] == [(True, size) for size in [CAREFUL, *GREEDY]]
    assert user.json("daemon", "status")["pid"] != first_daemon
    assert any("it was refused" in str(job["warnings"]) for job in user.json("ps"))
