"""The guard between real programs and the real driver."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from typing import Any

from . import jobs
from .frameworks import require_pytorch
from .trial import MIB, Mismatch, Trial, Unavailable, eventually, program

BOOKING = 4096 * MIB
LARGE_BOOKING = 8192 * MIB
# What a neighbour leaves unbooked, and the most that a context and a last piece may keep from a job.
SLACK, OVERHEAD = 256 * MIB, 1536 * MIB
MOST_LOG_LINES = 30
ALLOCATORS = {
    "native": "backend:native",
    "expandable_segments": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}


def set_guard(trial: Trial, mode: str = "always") -> None:
    (trial.home / "config.toml").write_text(f'[jobs]\nguard = "{mode}"\n')


def findings_in(log: str) -> Any:
    return next((json.loads(line[6:]) for line in log.splitlines() if line.startswith("found {")), None)


def run_case(trial: Trial, case: str, *options: str, mem: int = BOOKING, setting: str = "", name: str = "") -> Any:
    """What a case of guarded.py found, or `None` if it failed. It then runs unguarded, to tell whose fault that is."""
    name = name or case

    def run(mode: str) -> tuple[Any, str]:
        set_guard(trial, mode)
        command = ["env", *setting.split(), *program("guarded.py", case)]
        job = trial.submit("--mem", f"{mem // MIB}M", *options, "--", *command)
        trial.attempt("wait", job)
        return trial.ask("show", job), trial.gpuyard("logs", job)

    shown, log = run("always")
    if shown["state"] != "succeeded":
        trial.expect(False, "\n".join([f"{name} failed under the guard:", *log.splitlines()[-MOST_LOG_LINES:]]))
        # These read the proxy or its counts, or would take the neighbour's memory.
        if case not in ("addresses", "kinds") and not case.startswith("fill"):
            trial.note(**{f"{name}_without_the_guard": run("never")[0]["state"]})
        return None
    found = findings_in(log)
    trial.note(**{name: found})
    if not shown["guarded"] or "peak" not in found:
        raise Mismatch(f"{name} was not guarded: {shown['unguarded_reason']}")
    trial.expect(found["allocated"] or case == "addresses", f"{name}: the guard counted no allocation")
    return found


def guard_passes_its_self_test(trial: Trial) -> None:
    runtime = findings_in(subprocess.check_output(program("guarded.py", "runtime"), text=True))["path"]
    if not runtime:
        raise Unavailable("neither PyTorch nor the loader has a libcudart")
    folders = [os.path.dirname(runtime), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    trial.environment["LD_LIBRARY_PATH"] = ":".join(folders)
    job = jobs.start(trial)
    shown = trial.ask("show", job)
    trial.gpuyard("cancel", job)
    findings = json.loads(trial.attempt("doctor", "--json").stdout)
    said = next(found["message"] for found in findings if found["check"] == "guard")
    trial.note(runtime=runtime, doctor=said)
    if os.geteuid() == 0 and "until one of your jobs" in said:
        raise Unavailable(f"root doesn't load {runtime}, which another user could have changed")
    trial.expect("allocated through it" in said, f"the guard is {said}")
    trial.expect(shown["guarded"], f"the job was not guarded: {shown['unguarded_reason']}")


def guard_knows_the_drivers_addresses(trial: Trial) -> None:
    if found := run_case(trial, "addresses"):
        trial.expect(not found["unwrapped"], f"the proxy doesn't wrap {found['unwrapped']}")
        trial.expect(not found["differing"], f"cuGetProcAddress and dlsym differ on {found['differing']}")


def guard_counts_each_allocation_once(trial: Trial) -> None:
    if found := run_case(trial, "kinds"):
        asked, peak = found["asked"], found["peak_before_the_pool"]
        trial.expect(peak == asked, f"the peak is {peak}, not {asked}")
        for kind, counted in found["counted"].items():
            # A pool is charged what it reserves.
            is_right = asked <= counted < 2 * asked if kind == "pooled" else counted == asked
            trial.expect(is_right, f"{kind}: {counted} bytes were counted for {asked}")


def book_the_rest(trial: Trial) -> str:
    """Starts a neighbour that uses nothing, so only the guard can refuse. Gives the index of its GPU."""
    set_guard(trial)
    available, index = max(
        ((gpu["memory"] or {}).get("available_bytes") or 0, gpu["index"]) for gpu in trial.ask("gpus")
    )
    rest = available - BOOKING - SLACK
    if rest < BOOKING:
        raise Unavailable("no GPU has room for a job and a neighbour")
    job = trial.submit("--mem", f"{rest // MIB}M", "--pin", str(index), "--", "sleep", "600")
    eventually(lambda: trial.ask("show", job)["state"] == "running", lambda: trial.gpuyard("show", job), 15)
    return str(index)


def expect_held(trial: Trial, name: str, found: Any) -> None:
    trial.expect(found["total"] == BOOKING, f"{name} saw a GPU of {found['total'] // MIB}M")
    trial.expect(found["refusals"], f"{name} was never refused by the guard")
    is_held = BOOKING - OVERHEAD <= found["taken"] <= BOOKING + SLACK
    trial.expect(is_held, f"{name} took {found['taken'] // MIB}M, having booked {BOOKING // MIB}M")


def guard_refuses_a_neighbours_memory(trial: Trial) -> None:
    if found := run_case(trial, "fill_by_driver", "--pin", book_the_rest(trial)):
        expect_held(trial, "the job", found)


def guard_has_the_drivers_limit(trial: Trial) -> None:
    version = trial.ask("metrics")["driver_version"] or "0"
    if int(version.split(".")[0]) < 615 or not os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
        raise Unavailable("it takes driver 615 and cgroup v2")
    set_guard(trial)
    jobs.start_service(trial)
    options = ["--mem", f"{BOOKING // MIB}M", "--"]
    limit = trial.gpuyard("run", *options, "sh", "-c", "echo $GPUYARD_MEM_DRIVER_BYTES").strip()
    trial.note(limit=limit)
    if not limit:
        raise Mismatch(f"the driver took no limit: {(trial.home / 'daemon.log').read_text()[-1000:]}")
    too_much = program("cuda_job.py", str(BOOKING * 3 // 2))
    path = trial.environment.get("LD_LIBRARY_PATH", "")
    around = trial.attempt("run", "--time", "10s", *options, "env", f"LD_LIBRARY_PATH={path}", *too_much)
    trial.expect("OUT_OF_MEMORY" in around.stderr, f"a job that went around the guard was not refused: {around.stderr}")
    job = trial.submit(*options, *too_much)
    trial.goes_on(job)
    trial.expect(trial.ask("show", job)["booked_bytes"] > BOOKING, "the booking did not grow")


def guard_leads_a_mask_to_the_jobs_gpu(trial: Trial) -> None:
    gpus = trial.ask("gpus")
    if len(gpus) < 2:
        raise Unavailable("it takes a machine with several GPUs")
    set_guard(trial)
    command = ["env", "CUDA_VISIBLE_DEVICES=0", *program("cuda_job.py", jobs.ALLOCATION)]
    job = trial.submit("--mem", "2G", "--pin", str(gpus[-1]["index"]), "--", *command)
    trial.goes_on(job)
    jobs.expect_its_own_gpu(trial, job)


def guard_steps_aside_for_a_live_job(trial: Trial) -> None:
    set_guard(trial)
    if refusal := jobs.live_move_refusal(trial):
        raise Unavailable(refusal)
    job = jobs.start(trial, "--move", "live")
    shown = trial.ask("show", job)
    is_aside = not shown["guarded"] and "--move live" in str(shown["unguarded_reason"])
    trial.expect(is_aside, f"guarded is {shown['guarded']}, and the reason: {shown['unguarded_reason']}")
    jobs.suspend_and_resume(trial, job, jobs.ALLOCATION)


def guard_holds_pytorchs_allocators(trial: Trial) -> None:
    require_pytorch()
    gpu = book_the_rest(trial)
    for name, choice in ALLOCATORS.items():
        # The hook's limit would refuse before the guard did.
        setting = f"GPUYARD_HOOK=0 PYTORCH_CUDA_ALLOC_CONF={choice}"
        if found := run_case(trial, "fill_by_pytorch", "--pin", gpu, setting=setting, name=name):
            expect_held(trial, name, found)
            trial.expect((found["backend"] == "native") != (name == "cudaMallocAsync"), f"{name} was not used")


def guard_runs_cublas_cudnn_and_nccl(trial: Trial) -> None:
    require_pytorch()
    run_case(trial, "libraries")
    run_case(trial, "nccl", "--gpus", str(min(2, len(trial.ask("gpus")))))


def guard_runs_graphs(trial: Trial) -> None:
    require_pytorch()
    for name in ("native", "cudaMallocAsync"):
        run_case(trial, "graphs", setting=f"PYTORCH_CUDA_ALLOC_CONF={ALLOCATORS[name]}", name=name)


def guard_runs_triton(trial: Trial) -> None:
    require_pytorch()
    # With empty caches, Triton links its launcher against the driver there and then.
    caches = f"TORCHINDUCTOR_CACHE_DIR={trial.home}/inductor TRITON_CACHE_DIR={trial.home}/triton"
    if found := run_case(trial, "compiled", setting=caches):
        trial.expect(found["has_used_triton"], "torch.compile did not use Triton")


def guard_runs_the_profiler(trial: Trial) -> None:
    require_pytorch()
    run_case(trial, "profiler")


def expect_fit(trial: Trial, name: str, found: Any, mem: int) -> None:
    """For a program that takes most of what it sees. Less than half means that it was shrunk twice."""
    if found:
        trial.expect(mem // 2 < found["peak"] <= mem, f"{name} took {found['peak'] // MIB}M of {mem // MIB}M")


def guard_fits_jax(trial: Trial) -> None:
    probe = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if subprocess.run(probe, env=environment, capture_output=True).returncode:
        raise Unavailable("this Python has no JAX that can use the GPU")
    expect_fit(trial, "JAX", run_case(trial, "jax"), BOOKING)


def guard_fits_vllm(trial: Trial) -> None:
    if not importlib.util.find_spec("vllm"):
        raise Unavailable("this Python has no vLLM")
    expect_fit(trial, "vLLM", run_case(trial, "vllm", mem=LARGE_BOOKING), LARGE_BOOKING)


def guard_runs_llama_cpp(trial: Trial) -> None:
    if not (shutil.which("llama-bench") and os.environ.get("CHECK_GGUF")):
        raise Unavailable("it takes llama-bench on PATH, and a small model's file in CHECK_GGUF")
    run_case(trial, "llama_cpp", mem=LARGE_BOOKING)
