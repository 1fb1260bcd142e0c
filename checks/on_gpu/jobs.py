"""Placing, suspending, moving and fencing jobs that need only the driver."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from .trial import MIB, Trial, Unavailable, eventually, program

ALLOCATION = 512 * MIB
NOBODY = 65534


def start(trial: Trial, *options: str) -> str:
    job = trial.submit("--mem", "2G", *options, "--", *program("cuda_job.py", ALLOCATION))
    trial.goes_on(job)
    return job


def expect_its_own_gpu(trial: Trial, job: str) -> None:
    given, used = trial.device(job)["uuid"], trial.gpuyard("logs", job).strip()
    trial.expect(used and given.endswith(used), f"it was given {given}, and says: {used}")


def await_freeing(trial: Trial, uuid: str, used_bytes: int) -> None:
    def is_freed() -> bool:
        return bool(trial.device_with(uuid)["memory"]["used_bytes"] <= used_bytes)

    eventually(is_freed, lambda: "its memory was not freed", 15)


def job_is_placed_seen_and_ended(trial: Trial) -> None:
    job = start(trial)
    expect_its_own_gpu(trial, job)
    device = trial.device(job)
    during = device["memory"]["used_bytes"]
    measured = next(owner for owner in device["owners"] if owner["kind"] == "job")["used_bytes"]
    trial.note(allocated_bytes=ALLOCATION, measured_bytes=measured)
    trial.expect(during >= ALLOCATION and (measured or ALLOCATION) >= ALLOCATION, f"its memory isn't seen: {device}")

    def has_peak() -> bool:
        return (trial.ask("show", job)["totals"]["gpu_memory_peak_bytes"] or 0) >= ALLOCATION

    eventually(has_peak, lambda: "it has no peak", 15)
    trial.kill_daemon()
    trial.expect(trial.ask("show", job)["state"] == "running", "it did not outlive the daemon")
    trial.gpuyard("cancel", job)
    await_freeing(trial, device["uuid"], during - ALLOCATION)


def job_runs_near_its_gpu(trial: Trial) -> None:
    script = "import os; print(os.environ['GPUYARD_JOB_ID'], *os.sched_getaffinity(0))"
    job, *cpus = trial.gpuyard("run", "--mem", "1G", "--", sys.executable, "-c", script).split()
    own = os.sched_getaffinity(0)
    near = own & set(trial.device(job)["cpus"] or ()) or own
    trial.note(cpus=len(own), cpus_near=len(near), placement=trial.ask("show", job)["placement"])
    trial.expect(set(map(int, cpus)) == near, f"it ran on CPUs {cpus}, not {sorted(near)}")


def out_of_memory_is_reported(trial: Trial) -> None:
    job = trial.submit("--mem", "2G", "--", *program("cuda_job.py", 1 << 42))
    trial.attempt("wait", job)
    reason = str(trial.ask("show", job)["reason"])
    trial.note(reason=reason)
    trial.expect("ran out of memory" in reason, f"{reason}: {trial.gpuyard('logs', job)}")


def live_move_refusal(trial: Trial) -> str | None:
    """`doctor` tries a live move, without which the daemon takes no such job."""
    findings = json.loads(trial.attempt("doctor", "--json").stdout)
    finding = next(found for found in findings if found["check"] == "live moves")
    trial.expect(finding["level"] == "ok", finding["message"])
    return finding["message"] if finding["level"] != "ok" or "not offered" in finding["message"] else None


def suspend_and_resume(trial: Trial, job: str, at_least: int) -> None:
    """`at_least` is how many bytes its suspension is to free."""
    device, began = trial.device(job), time.monotonic()
    trial.gpuyard("suspend", job)
    trial.note(suspend_seconds=round(time.monotonic() - began, 2))
    await_freeing(trial, device["uuid"], device["memory"]["used_bytes"] - at_least)
    trial.kill_daemon()
    began = time.monotonic()
    trial.gpuyard("resume", job)
    trial.note(resume_seconds=round(time.monotonic() - began, 2))
    trial.goes_on(job)
    trial.expect(trial.ask("show", job)["restarts"] == 0, "it was restarted")


def job_is_suspended_and_resumed(trial: Trial) -> None:
    if refusal := live_move_refusal(trial):
        raise Unavailable(refusal)
    suspend_and_resume(trial, start(trial, "--move", "live"), ALLOCATION)


def job_is_moved_live(trial: Trial) -> None:
    names = [gpu["name"] for gpu in trial.ask("gpus")]
    if len(names) < 2 or len(set(names)) > 1:
        raise Unavailable("it takes a machine with several GPUs, all of one model")
    if refusal := live_move_refusal(trial):
        raise Unavailable(refusal)
    job = start(trial, "--move", "live")
    for way in ("there", "back"):
        trial.note(**{way: trial.gpuyard("move", job).strip()})
        trial.goes_on(job)


def start_service(trial: Trial) -> None:
    if os.geteuid() != 0:
        raise Unavailable("it takes root")
    with (trial.home / "daemon.log").open("w") as log:
        command = [trial.binary, "daemon", "run", "--system"]
        subprocess.Popen(command, env=trial.environment, stdout=log, stderr=log, start_new_session=True)

    def answers() -> bool:
        return bool(json.loads(trial.attempt("daemon", "status", "--json").stdout or "{}").get("system"))

    eventually(answers, lambda: "the service doesn't answer", 15)


def service_fences_its_jobs(trial: Trial) -> None:
    start_service(trial)

    def gpus_opened(*options: str) -> int:
        return int(trial.gpuyard("run", *options, "--", "env", "-u", "CUDA_VISIBLE_DEVICES", *program("cuda_job.py")))

    last = str(trial.ask("gpus")[-1]["index"])
    opened = [gpus_opened("--gpus", "0"), gpus_opened("--mem", "2G", "--pin", last)]
    trial.note(gpus_opened=opened, problems=trial.ask("daemon", "status")["problems"])
    trial.expect(opened == [0, 1], f"with their masks unset, jobs with no GPU and with one could open {opened}")
    job = start(trial, "--pin", last)
    expect_its_own_gpu(trial, job)
    owners = trial.device(job)["owners"]
    trial.expect([owner["kind"] for owner in owners] == ["job"], f"its process isn't seen as the job's: {owners}")


def logins_are_kept_off_the_gpus(trial: Trial) -> None:
    logins = Path("/sys/fs/cgroup/user.slice")
    if os.geteuid() != 0 or not (logins / "cgroup.controllers").exists() or not Path("/dev/nvidia-uvm").exists():
        raise Unavailable("it takes root, systemd's user.slice in version 2 cgroups, and /dev/nvidia-uvm")
    # The service must itself be outside every login.
    (logins.parent / "cgroup.procs").write_text("0")
    login = logins / "gpuyard-check"

    def works(*command: str) -> bool:
        def log_in() -> None:
            (login / "cgroup.procs").write_text("0")
            os.setuid(NOBODY)

        login.mkdir(exist_ok=True)
        try:
            return subprocess.run(command, preexec_fn=log_in, cwd="/", capture_output=True).returncode == 0
        finally:
            login.rmdir()

    compute = ["/usr/bin/python3", "-c", "import ctypes; exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"]
    if not Path(compute[0]).exists() or not works(*compute):
        raise Unavailable("an ordinary user's /usr/bin/python3 can't open CUDA even without the setting")
    (trial.home / "config.toml").write_text("service.jobs_only = true\n")
    start_service(trial)
    eventually(lambda: not works(*compute), lambda: f"a login still computes: {trial.gpuyard('daemon', 'status')}", 15)
    trial.expect(works("nvidia-smi"), "nvidia-smi doesn't work in a login")
    expect_its_own_gpu(trial, start(trial))
