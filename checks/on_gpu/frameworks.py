"""Real PyTorch processes, against what gpuyard assumes of them."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import jobs
from .trial import MIB, Trial, Unavailable, program

# What `--mem` keeps back from a framework's pool, on one GPU and on several.
MARGIN, MARGIN_WITH_NCCL = 1024 * MIB, 2048 * MIB
MOST_DIFFERING_LINES = 40


def require_pytorch() -> None:
    """The rehearsal sets CHECK_DEVICE to `cpu`."""
    script = f"import torch; torch.ones(1, device={os.environ.get('CHECK_DEVICE', 'cuda')!r})"
    if subprocess.run([sys.executable, "-c", script], capture_output=True).returncode:
        raise Unavailable("this Python has no PyTorch that can use the GPU")


def describe_process(trial: Trial, pid: int) -> None:
    """Notes all that gpuyard could go by to tell whether the driver can carry it."""
    folder = Path(f"/proc/{pid}")
    paths = (line.split(maxsplit=5)[-1] for line in (folder / "maps").read_text().splitlines())
    links = set()
    for file in (folder / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(file))
    sockets = (line.split() for line in (folder / "net/unix").read_text().splitlines())
    trial.note(
        threads=Counter(file.read_text().strip() for file in folder.glob("task/*/comm")),
        mappings=Counter(path for path in paths if path.startswith(("/dev/", "/memfd"))),
        sockets=[row[7] for row in sockets if len(row) > 7 and f"socket:[{row[6]}]" in links],
    )


def start_training(trial: Trial, margin: int, *arguments: str) -> tuple[str, str | None]:
    """Gives the job, once its context has been measured, and the reason why it isn't a live one."""
    require_pytorch()
    refusal = jobs.live_move_refusal(trial)
    means = "never" if refusal else "live"
    job = trial.submit("--mem", "4G", "--move", means, "--", *program("torch_job.py", *arguments))
    trial.goes_on(job)
    said = json.loads(next(line for line in trial.gpuyard("logs", job).splitlines() if line.startswith("{")))
    describe_process(trial, said["pid"])
    device = trial.device(job)
    own = next(owner for owner in device["owners"] if owner["kind"] == "job")["used_bytes"]
    context = (own or device["memory"]["used_bytes"]) - said["pool_bytes"]
    trial.note(torch=said["torch"], context_mib=context // MIB, context_is_of_the_whole_gpu=not own)
    trial.expect(0 < context <= margin, f"its context is {context // MIB}M, and the margin {margin // MIB}M")
    return job, refusal


def pytorch_is_suspended_and_resumed(trial: Trial) -> None:
    job, refusal = start_training(trial, MARGIN)
    if refusal:
        raise Unavailable(refusal)
    jobs.suspend_and_resume(trial, job, 128 * MIB)


def pytorch_with_nccl_is_not_suspended(trial: Trial) -> None:
    job, refusal = start_training(trial, MARGIN_WITH_NCCL, "nccl")
    if refusal:
        raise Unavailable(refusal)
    result = trial.attempt("suspend", job)
    trial.expect(result.returncode and "NCCL" in result.stderr, f"NCCL was not seen: {result.stdout}{result.stderr}")
    if result.returncode == 0:
        trial.gpuyard("resume", job)
    trial.goes_on(job)


def pytorch_is_kept_to_its_booking(trial: Trial) -> None:
    """Its pool is 2G at first, and 3.5G after a retry."""
    require_pytorch()
    script = """import os, torch
device = os.environ.get("CHECK_DEVICE", "cuda")
kept = torch.empty(1 << 30, dtype=torch.uint8, device=device)
print("fits", flush=True)
torch.empty(2 << 30, dtype=torch.uint8, device=device)"""
    job = trial.submit("--mem", "3G", "--retries", "1", "--", sys.executable, "-c", script)
    trial.attempt("wait", job)
    shown, log = trial.ask("show", job), trial.gpuyard("logs", job)
    trial.note(warnings=shown["warnings"])
    found = (shown["state"], log.split().count("fits"))
    trial.expect(found == ("succeeded", 2), f"it should fit at the second try and not before: {found}\n{log}")


def phases_are_timed_on_the_gpu(trial: Trial) -> None:
    require_pytorch()
    path = trial.home / "report.json"
    plain_loss = subprocess.check_output(program("training.py", "waits"), text=True).split()[0]
    for mode, verdict in [("ahead", "healthy"), ("starved", "starved_for_data"), ("waits", "healthy")]:
        loss, step, work = trial.gpuyard(
            "profile", "--json-out", str(path), "--", *program("training.py", mode)
        ).split()
        report = json.loads(path.read_text())
        rank, idle = report["ranks"][0], 60 * (float(step) - float(work))
        trial.note(**{mode: {"idle_seconds_by_its_own_clock": idle, "verdict": report["verdict"], "rank": rank}})
        trial.expect(loss == plain_loss, f"{mode}: the loss is {loss}, and {plain_loss} without the hook")
        found = (report["steps"], report["verdict"])
        trial.expect(found == (68, verdict), f"{mode}: {found}, not 68 steps and {verdict}")
        measured = (rank["gpu_phases"] or {}).get("DataLoading")
        is_close = measured is not None and abs(measured - idle) < 0.1 * 60 * float(step)
        trial.expect(is_close, f"{mode}: the GPU's wait for data is {measured}, and {idle:.2f} s by the loop's clock")
        peak = (rank["allocator"] or {}).get("allocated_peak_bytes") or 0
        trial.expect(peak > 64 * MIB, f"{mode}: the allocator's peak is {peak}")
        trial.expect(rank["waited_for_gpu_seconds"], f"{mode}: no wait for the GPU was seen")


def hook_changes_nothing(trial: Trial) -> None:
    require_pytorch()

    def cases(hook: str) -> dict[str, list[str]]:
        """Each way has a compiler's cache of its own, since a hit would skip the tracing."""
        settings = [f"GPUYARD_HOOK={hook}", f"TORCHINDUCTOR_CACHE_DIR={trial.home}/cache{hook}", "PYTHONHASHSEED=0"]
        command = ["env", *settings, *program("differential.py", "cuda")]
        parts = re.split(r"^== (\w+) ", trial.gpuyard("run", "--mem", "4G", "--", *command), flags=re.MULTILINE)
        return {name: text.splitlines() for name, text in zip(parts[1::2], parts[2::2])}

    with ThreadPoolExecutor() as pool:
        hooked, plain = pool.map(cases, "10")
    trial.note(cases={name: lines[0] for name, lines in plain.items()})
    for name, lines in plain.items():
        trial.expect(lines[0] != "broke", "\n".join([f"{name} broke without the hook:", *lines[1:]]))
        differences = list(difflib.unified_diff(lines, hooked[name], "without the hook", "with it", lineterm="", n=1))
        trial.expect(not differences, "\n".join([f"{name} differs:", *differences[:MOST_DIFFERING_LINES]]))
    sources = [trial.ask("report", job)["source"] for job in "12"]
    trial.expect(sources.count("hook") == 1, f"the hook was to be in one of the two runs: {sources}")
