"""A submitit job's command. It starts the tasks, and signals them shortly before the time limit, as Slurm would."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time

from submitit.core.job_environment import JobEnvironment
from submitit.core.utils import JobPaths

from ._jobs import Job
from ._program import Error

# After one task has failed, the others have this long to write their own errors.
LAST_WORDS_SECONDS = 5
TAIL_BYTES = 4096


def start(paths: JobPaths, folder: str, tasks: int, is_one_log: bool) -> subprocess.Popen[bytes]:
    number, _, index = str(paths.job_id).partition("_")
    own = {"JOB_ID": str(paths.job_id), "NUM_TASKS": str(tasks), "RANK": str(paths.task_id)}
    if index:
        own |= {"ARRAY_JOB_ID": number, "ARRAY_TASK_ID": index}
    # This job may have been submitted by another.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SUBMITIT_GPUYARD_")}
    environment |= {f"SUBMITIT_GPUYARD_{name}": value for name, value in own.items()}
    environment["SUBMITIT_EXECUTOR"] = "gpuyard"
    # An earlier attempt's.
    paths.result_pickle.unlink(missing_ok=True)
    paths.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    print(f"task {paths.task_id} writes to {paths.stdout}", flush=True)
    with open(paths.stdout, "ab") as output, open(paths.stdout if is_one_log else paths.stderr, "ab") as errors:
        command = [sys.executable, "-u", "-m", "submitit.core._submit", folder]
        return subprocess.Popen(command, env=environment, stdout=output, stderr=errors)


def seconds_until_signal(signal_delay: float) -> float:
    """From the job's start. A short job has at least half its time for work."""
    limit = Job(int(os.environ["GPUYARD_JOB_ID"])).info()["request"]["time_ms"]
    return float("inf") if limit is None else float(max(limit / 1000 - signal_delay, limit / 2000))


def main(tasks: int, signal_delay: float, is_one_log: bool, folder: str, job_id: str) -> int:
    started, due, warning = time.monotonic(), 0.0, JobEnvironment._usr_sig()
    # The tasks inherit this, so a signal that comes while one is still loading waits for its handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [warning])
    all_paths = [JobPaths(folder, job_id, rank) for rank in range(tasks)]
    processes = [start(paths, folder, tasks, is_one_log) for paths in all_paths]
    while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
        elapsed = time.monotonic() - started
        if elapsed >= due:
            try:
                # Asked again when it is due, since `gpuyard update` may have given the job more time.
                due = seconds_until_signal(signal_delay)
            except Error:
                due = due or elapsed + 1
            if elapsed >= due:
                due = float("inf")
                for process in processes:
                    process.send_signal(warning)
        time.sleep(0.1)

    deadline = time.monotonic() + LAST_WORDS_SECONDS
    for process, paths in zip(processes, all_paths):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        if process.wait() != 0:
            # For `gpuyard logs`, and for gpuyard to learn that a GPU ran out of memory.
            with open(paths.stdout if is_one_log else paths.stderr, "rb") as log:
                log.seek(max(0, os.fstat(log.fileno()).st_size - TAIL_BYTES))
                sys.stderr.buffer.write(log.read())
    status = next((status for status in statuses if status), 0)
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3] == "1", sys.argv[4], sys.argv[5]))
