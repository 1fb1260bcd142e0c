"""Checks gpuyard on this machine's real GPUs, and writes one JSON record of what it finds. See docs/hardware.md.

It needs only Python 3.9, nvidia-smi and a gpuyard binary, and ends within ten minutes whatever fails or hangs.
"""

from __future__ import annotations

import argparse
import datetime
import json
import multiprocessing
import os
import platform
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from on_gpu import driver_costs, frameworks, guard, jobs, readings
from on_gpu.trial import Mismatch, Trial, Unavailable

Check = Callable[[Trial], None]

# Each has its limit in seconds. Quick ones and those that have never run on a GPU come first.
CHECKS: list[tuple[Check, int]] = [
    (readings.doctor, 60),
    (readings.discovery, 30),
    (readings.sensors, 30),
    (readings.labels, 30),
    (guard.guard_passes_its_self_test, 90),
    (guard.guard_knows_the_drivers_addresses, 30),
    (guard.guard_counts_each_allocation_once, 30),
    (guard.guard_refuses_a_neighbours_memory, 30),
    (guard.guard_has_the_drivers_limit, 45),
    (guard.guard_leads_a_mask_to_the_jobs_gpu, 30),
    (guard.guard_steps_aside_for_a_live_job, 90),
    (jobs.job_is_suspended_and_resumed, 90),
    (jobs.job_is_moved_live, 90),
    (jobs.service_fences_its_jobs, 60),
    (jobs.logins_are_kept_off_the_gpus, 60),
    (driver_costs.nvml_calls_are_timed, 60),
    (driver_costs.energy_is_read_in_other_ways, 40),
    (guard.guard_holds_pytorchs_allocators, 90),
    (guard.guard_runs_cublas_cudnn_and_nccl, 120),
    (guard.guard_runs_graphs, 90),
    (guard.guard_runs_triton, 120),
    (guard.guard_runs_the_profiler, 60),
    (frameworks.pytorch_is_suspended_and_resumed, 120),
    (frameworks.pytorch_with_nccl_is_not_suspended, 90),
    (frameworks.pytorch_is_kept_to_its_booking, 90),
    (frameworks.phases_are_timed_on_the_gpu, 120),
    (frameworks.hook_changes_nothing, 240),
    (jobs.job_is_placed_seen_and_ended, 60),
    (jobs.job_runs_near_its_gpu, 30),
    (jobs.out_of_memory_is_reported, 30),
    (readings.exporter, 30),
    # Few machines have these programs, and one that is slow to start must not take the others' time.
    (guard.guard_fits_jax, 60),
    (guard.guard_runs_llama_cpp, 60),
    (guard.guard_fits_vllm, 240),
]
# The rest of the ten minutes is for cleaning up after the last.
BUDGET_SECONDS = 560


def attempt(check: Check, trial: Trial) -> None:
    """Runs in a process of its own, since a call into the driver may never return."""
    os.setpgid(0, 0)
    try:
        check(trial)
    except Unavailable as reason:
        trial.save(skipped=str(reason))
    except Mismatch as mismatch:
        trial.expect(False, str(mismatch))
    except Exception:
        trial.expect(False, traceback.format_exc())
    trial.save(finished=True)


def run(check: Check, binary: str, seconds: float) -> dict[str, Any]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        trial = Trial(binary, Path(home))
        child = multiprocessing.get_context("fork").Process(target=attempt, args=(check, trial), daemon=True)
        child.start()
        try:
            child.join(seconds)
        finally:
            found = trial.load()
            if not found["finished"]:
                found["failures"].append(f"it had not finished after {time.monotonic() - began:.0f} s")
            trial.clean_up()
            if child.is_alive() and child.pid:
                os.killpg(child.pid, signal.SIGKILL)
        if found["failures"]:
            found["daemon_log"] = trial.daemon_log()
    del found["finished"]
    outcome = "failed" if found["failures"] else "skipped" if found["skipped"] else "passed"
    return {"outcome": outcome, "seconds": round(time.monotonic() - began, 1), **found}


def main() -> int:
    names = [check.__name__ for check, _ in CHECKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpuyard", nargs="?", default=str(Path(__file__).parent.parent / "target/release/gpuyard"))
    parser.add_argument("--record", type=Path, default="hardware.json", help="where to write it")
    parser.add_argument("--only", action="append", choices=names, metavar="CHECK", help="may be repeated")
    options = parser.parse_args()
    if not (binary := shutil.which(options.gpuyard)):
        parser.error(f"there is no program {options.gpuyard}; run `cargo build --release`, or give its path")

    results: dict[str, dict[str, Any]] = {}
    record = {
        "date": datetime.date.today().isoformat(),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "is_root": os.geteuid() == 0,
        "checks": results,
    }
    deadline = time.monotonic() + BUDGET_SECONDS
    for check, limit in CHECKS:
        if options.only and check.__name__ not in options.only:
            continue
        if (left := deadline - time.monotonic()) > 1:
            result = run(check, os.path.abspath(binary), min(limit, left))
        else:
            result = {"outcome": "failed", "failures": ["no time was left; run it with --only"], "skipped": None}
        results[check.__name__] = result
        options.record.write_text(json.dumps(record, indent=1) + "\n")
        print(f"{result['outcome']:8}{check.__name__}", *result["failures"], sep="\n        ", flush=True)
        if result["skipped"]:
            print(f"        {result['skipped']}")

    counts = Counter(result["outcome"] for result in results.values())
    print(f"The figures are in {options.record}.")
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
