"""Times sweeps on two stand-in GPUs: with `--mem auto`, with a size set by hand, on whole GPUs, and by task-spooler.

Needs `cargo build --release --workspace`, with `tsp` on PATH. Prints a Markdown table.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from queues import output, sandbox

CONTEXT_MIB = 700
# With two slots, a job that finds GPU 0 locked has GPU 1 to itself.
PIN = 'exec 9>"$HOME/gpu0"; flock -n 9; CUDA_VISIBLE_DEVICES=$? exec "$@"'


@dataclass
class Sweep:
    name: str
    jobs: int
    sizes_gib: list[int]
    busy_percent: int
    work_ms: int
    later_gib: int = 0

    def seeds(self) -> range:
        return range(-(-self.jobs // len(self.sizes_gib)))

    def count(self) -> int:
        return len(self.seeds()) * len(self.sizes_gib)

    def command(self, size: object, seed: object) -> list[str]:
        flags = f"--alloc {size}G --util {self.busy_percent} --work {self.work_ms}ms"
        later = f"--later {self.later_gib}G --later-after {self.work_ms * 4 // 5}ms" if self.later_gib else ""
        return f"env SEED={seed} testjob {flags} {later}".split()

    def smallest_mem(self) -> str:
        return f"{(max(self.sizes_gib) + self.later_gib) * 1024 + CONTEXT_MIB}M"


@dataclass
class Outcome:
    seconds: float
    succeeded: int
    restarted: int = 0


@contextlib.contextmanager
def node() -> Iterator[tuple[Path, dict[str, str]]]:
    with sandbox() as (folder, environment):
        environment["LD_LIBRARY_PATH"] = str(folder / "node")
        output(environment, "standin", str(folder / "node"), "--gpus", "2")
        yield folder, environment


@contextlib.contextmanager
def daemon(guard: str) -> Iterator[tuple[Path, dict[str, str]]]:
    """It has its own node, home and claims, so that it knows nothing of earlier runs or of those beside it."""
    with node() as (folder, environment):
        config = folder / ".config/gpuyard/config.toml"
        config.parent.mkdir(parents=True)
        config.write_text(f'[gpus]\nclaims_dir = "{folder}/claims"\n[jobs]\nguard = "{guard}"\n')
        output(environment, "gpuyard", "gpus")
        try:
            yield folder, environment
        finally:
            if ids := [str(job["id"]) for job in json.loads(output(environment, "gpuyard", "ps", "--json"))]:
                output(environment, "gpuyard", "cancel", *ids)
            output(environment, "gpuyard", "daemon", "stop")


def by_gpuyard(sweep: Sweep, mem: str | None, keep: Path | None) -> Outcome:
    with daemon("always") as (_, environment):
        options = ["--group", "sweep", *(["--mem", mem] if mem else [])]
        for name, values in (("size", sweep.sizes_gib), ("seed", sweep.seeds())):
            options += ["--each", f"{name}={','.join(map(str, values))}"]
        begun = time.perf_counter()
        output(environment, "gpuyard", "submit", *options, "--", *sweep.command("{size}", "{seed}"))
        subprocess.run(["gpuyard", "wait", "--group", "sweep"], env=environment, capture_output=True, check=False)
        seconds = time.perf_counter() - begun
        listed = output(environment, "gpuyard", "ps", "--all", "--json")
    if keep:
        (keep / f"{sweep.name}, {mem or 'whole'}.json").write_text(listed)
    jobs = json.loads(listed)
    succeeded = sum(job["state"] == "succeeded" for job in jobs)
    print(f"{sweep.name}, {mem or 'whole GPUs'}: {seconds:.1f} s, {succeeded} succeeded", file=sys.stderr)
    return Outcome(seconds, succeeded, sum(job["restarts"] > 0 for job in jobs))


def by_task_spooler(sweep: Sweep) -> Outcome:
    with node() as (folder, environment):
        environment["TS_SOCKET"] = str(folder / "socket")
        subprocess.run(["tsp", "-S", "2"], env=environment, check=True)
        try:
            begun = time.perf_counter()
            commands = [sweep.command(size, seed) for size in sweep.sizes_gib for seed in sweep.seeds()]
            ids = [output(environment, "tsp", "sh", "-c", PIN, "sh", *command).strip() for command in commands]
            codes = [subprocess.run(["tsp", "-w", job], env=environment, check=False).returncode for job in ids]
            return Outcome(time.perf_counter() - begun, codes.count(0))
        finally:
            subprocess.run(["tsp", "-K"], env=environment, check=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    parser.add_argument(
        "--keep",
        type=lambda name: Path(name).resolve(),
        metavar="DIR",
        help="leave each run's `ps --all --json` in this folder",
    )
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    jobs, few, work_ms = (6, 4, 300) if options.quick else (200, 24, 5000)
    sweeps = [
        Sweep("Alike", jobs, [6], 10, work_ms),
        Sweep("Three sizes", jobs, [3, 8, 18], 10, work_ms),
        Sweep("Late peaks", jobs, [4], 10, work_ms, later_gib=8),
        Sweep("Compute-bound", few, [6], 100, work_ms),
    ]
    # Runs of two jobs at a time mostly sleep, so they all go at once. Those that share GPUs go two by two beside them.
    with ThreadPoolExecutor(2 * len(sweeps)) as slow, ThreadPoolExecutor(2) as stacked:
        rows = [
            [
                stacked.submit(by_gpuyard, sweep, "auto", options.keep),
                stacked.submit(by_gpuyard, sweep, sweep.smallest_mem(), options.keep),
                slow.submit(by_gpuyard, sweep, None, options.keep),
                slow.submit(by_task_spooler, sweep),
            ]
            for sweep in sweeps
        ]
    print(
        "| Sweep | Jobs | `auto` (s) | By hand (s) | Whole GPUs (s) | task-spooler (s) "
        f"| `auto` / by hand | `auto` / whole | Succeeded | Restarted |\n|---|{'---:|' * 9}"
    )
    for sweep, row in zip(sweeps, rows, strict=True):
        auto, by_hand, whole, spooled = outcomes = [run.result() for run in row]
        if any(other.succeeded != sweep.count() for other in (by_hand, whole, spooled)):
            raise RuntimeError(f"{sweep.name}: jobs failed in a run that `auto` is compared with: {outcomes}")
        times = " | ".join(f"{outcome.seconds:.1f}" for outcome in outcomes)
        ratios = f"{auto.seconds / by_hand.seconds:.2f} | {auto.seconds / whole.seconds:.2f}"
        print(f"| {sweep.name} | {sweep.count()} | {times} | {ratios} | {auto.succeeded} | {auto.restarted} |")


if __name__ == "__main__":
    main()
