"""The plugin for submitit's `AutoExecutor(cluster="gpuyard")`.

submitit names its files by a job's id, and servers that share a folder have the same ids. So a submission gets a random
number N instead. Its jobs are `N`, or `N_0`, `N_1`… in an array, and are the group `submitit-N`.
"""

from __future__ import annotations

import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from submitit import SlurmExecutor
from submitit.core import core, job_environment, utils

from ._jobs import Job, job_failure, submit_all
from ._program import Error, ask, failure, run

R = TypeVar("R")
STATES = {"queued": "PENDING", "succeeded": "COMPLETED", "failed": "FAILED", "cancelled": "CANCELLED", "lost": "FAILED"}
# Options of `gpuyard submit`, each taken as `gpuyard_NAME`.
OPTIONS = ("mem", "time", "model", "pin", "exclude", "priority", "retries", "snapshot")
DEFAULTS = {"array_parallelism": 256, "signal_delay_s": 90, "tasks_per_node": 1, "stderr_to_stdout": False}
SHARED = ("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node")
FRESH_SECONDS = 0.5
PATIENCE_SECONDS = 10


def group_of(job_id: str) -> str:
    return f"submitit-{job_id.partition('_')[0]}"


class Watcher(core.InfoWatcher):
    """Asks about a whole array at once."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: dict[str, float] = {}

    def get_info(self, job_id: str, mode: str = "standard") -> dict[str, Any]:
        group = group_of(job_id)
        is_stale = time.monotonic() > self.asked.get(group, float("-inf")) + FRESH_SECONDS
        has_succeeded = self._info_dict.get(job_id, {}).get("state") == "succeeded"
        if mode == "force" or (mode == "standard" and is_stale and not has_succeeded):
            listed = {job["command"][-1].split()[-1]: job for job in jobs_of(group)}
            # A job that isn't listed has been forgotten.
            self._info_dict.update({job_id: {"state": "lost"}, **listed})
            self.asked[group] = time.monotonic()
        return self._info_dict.get(job_id, {})

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        info = self.get_info(job_id, mode)
        return STATES.get(info["state"], "RUNNING") if info else "UNKNOWN"


def jobs_of(group: str) -> Any:
    """The daemon may be restarting."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return ask("ps", "--all", f"--group={group}")
        except Error:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


class GpuyardJob(core.Job[R]):
    watcher = Watcher()
    # The result is written on this machine, before the job ends.
    _results_timeout_s = 0

    def done(self, force_check: bool = False) -> bool:
        """A result doesn't tell, since a job that ran out of memory may run again."""
        return self.watcher.is_done(self.job_id, "force" if force_check else "standard")

    def wait(self) -> None:
        while not self.done():
            time.sleep(FRESH_SECONDS / 2)

    def _get_outcome_and_result(self) -> tuple[str, Any]:
        try:
            return super()._get_outcome_and_result()
        except utils.UncompletedJobError as error:
            # Only gpuyard knows why a job couldn't start, or what ended it.
            info: dict[str, Any] = self.get_info("cache")
            why = job_failure(info) if "id" in info else "the daemon has forgotten this job"
            raise utils.UncompletedJobError(f"{error}\ngpuyard: {why}") from None

    def cancel(self, check: bool = True) -> None:
        try:
            if not self.done(force_check=True):
                Job(int(self.get_info("cache")["id"])).cancel()
                self.get_info("force")
        except Error:
            if check:
                raise


class OwnParameters(set[str]):
    """AutoExecutor gives a name with no prefix to the last executor that lists it. Slurm must keep its own."""

    def __iter__(self) -> Iterator[str]:
        slurms = SlurmExecutor._valid_parameters() if SlurmExecutor.affinity() > 0 else {"mem"}
        return (name for name in super().__iter__() if name not in slurms)


class GpuyardExecutor(core.Executor):
    job_class = GpuyardJob

    def __init__(self, folder: str | Path, max_num_timeout: int = 3) -> None:
        super().__init__(folder)
        self.max_num_timeout = max_num_timeout

    @classmethod
    def affinity(cls) -> int:
        """Above the local executor, which would put every task on GPU 0. Slurm ties, and wins by being first."""
        return 2

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        return OwnParameters([*OPTIONS, "array_parallelism", "signal_delay_s"])

    def _internal_update_parameters(self, **kwargs: Any) -> None:
        known = [*SHARED, *OPTIONS, *DEFAULTS]
        if unknown := [name for name in kwargs if name not in known]:
            raise ValueError(f"gpuyard has no parameter {unknown[0]!r}; it has {', '.join(known)}")
        if kwargs.get("nodes", 1) != 1:
            raise ValueError("gpuyard runs a job on one machine; use nodes=1")
        super()._internal_update_parameters(**kwargs)

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        # As under Slurm, a job has no GPU unless it asks for one.
        options = {"name": given.get("name", "submitit"), "gpus": given.get("gpus_per_node", int("mem" in given))}
        if given.get("timeout_min"):
            options["time"] = given["timeout_min"] * 60
        if given.get("mem_gb"):
            options["ram"] = f"{round(given['mem_gb'] * 1024)}M"
        if given.get("cpus_per_task"):
            options["cpus"] = given["cpus_per_task"] * given["tasks_per_node"]
        options["max_running"] = given["array_parallelism"]
        return options | {name: given[name] for name in OPTIONS if name in given}

    def _internal_process_submissions(self, delayed_submissions: list[utils.DelayedSubmission]) -> list[core.Job[Any]]:
        given: dict[str, Any] = DEFAULTS | self.parameters
        number, count = str(10**11 + secrets.randbelow(9 * 10**11)), len(delayed_submissions)
        ids = [number] if count == 1 else [f"{number}_{index}" for index in range(count)]
        settings = [given["tasks_per_node"], given["signal_delay_s"], int(given["stderr_to_stdout"]), self.folder]
        command = [sys.executable, "-m", "gpuyard._submitit_tasks", *map(str, settings)]
        pickles = [utils.JobPaths(self.folder, job_id).submitted_pickle for job_id in ids]
        try:
            for delayed, path in zip(delayed_submissions, pickles):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                delayed.set_timeout(given.get("timeout_min", 0), self.max_num_timeout)
                delayed.dump(path)
            submit_all([[*command, job_id] for job_id in ids], self._options(given) | {"group": group_of(number)})
        except BaseException as error:
            for path in pickles:
                path.unlink(missing_ok=True)
            if isinstance(error, Error):
                raise utils.FailedSubmissionError(str(error)) from error
            raise
        return [GpuyardJob(self.folder, job_id, range(given["tasks_per_node"])) for job_id in ids]


class TimeoutHandler(job_environment.SignalHandler):
    def has_timed_out(self) -> bool:
        """submitit would guess from the clock, but here the signal has no other cause."""
        return True


class GpuyardJobEnvironment(job_environment.JobEnvironment):
    # Those for nodes are never set, so submitit's defaults for one machine apply.
    _env = {
        "job_id": "SUBMITIT_GPUYARD_JOB_ID",
        "array_job_id": "SUBMITIT_GPUYARD_ARRAY_JOB_ID",
        "array_task_id": "SUBMITIT_GPUYARD_ARRAY_TASK_ID",
        "num_tasks": "SUBMITIT_GPUYARD_NUM_TASKS",
        "global_rank": "SUBMITIT_GPUYARD_RANK",
        "local_rank": "SUBMITIT_GPUYARD_RANK",
        "num_nodes": "SUBMITIT_GPUYARD_NUM_NODES",
        "node": "SUBMITIT_GPUYARD_NODE",
    }

    def _handle_signals(self, paths: utils.JobPaths, submission: utils.DelayedSubmission) -> None:
        """TERM is left alone, so that a cancel ends the task at once."""
        signal.signal(self._usr_sig(), TimeoutHandler(self, paths, submission).checkpoint_and_try_requeue)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [self._usr_sig()])

    def _requeue(self, countdown: int) -> None:
        job = Job(int(os.environ["GPUYARD_JOB_ID"]))
        result = run("update", str(job.id), f"--retries={job.info()['request']['retries'] + 1}")
        if result.returncode != 0:
            raise utils.UncompletedJobError(f"the job saved its checkpoint, but can't be requeued: {failure(result)}")
