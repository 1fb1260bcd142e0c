"""Measures what the hook and attaching cost, and what CPU scheduling by phase gains beside two simple policies.

Needs `cargo build --release`, root, and TORCH_BIN naming a folder with PyTorch's python, torchrun and py-spy.
"""

import argparse
import contextlib
import itertools
import json
import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from queues import BUILD, cpu_seconds, wait_until

HERE = Path(__file__).resolve().parent
GPUYARD, JOB = str(BUILD / "gpuyard"), str(HERE / "feeding.py")
POLICIES = {"everything": ["--boost=everything"], "workers": ["--boost=workers"], "gpuyard": []}
SPINNING, STARVED, WELL_FED = ["10", "1", "20"], ["30", "1", "10"], ["3", "1", "30"]
TWO_RANKS = ["torchrun", "--standalone", "--nproc-per-node=2", JOB]
# The jobs, the number of hogs, and whether each of them is in a session of its own.
SCENARIOS = {
    "3 hogs, a spinning wait": ([["python", JOB, *SPINNING]], 3, False),
    "The same, with a wait that the hook can't see": ([["python", JOB, *SPINNING, "--unseen"]], 3, False),
    "The same, each in a scheduling group of its own": ([["python", JOB, *SPINNING]], 3, True),
    "3 hogs, a forward pass heavy on the host": ([["python", JOB, "10", "12", "20"]], 3, False),
    "3 hogs, 2-rank DDP": ([[*TWO_RANKS, "5", "1", "20"]], 3, False),
    "Two spinning jobs, a worker each": (
        [["python", JOB, *job, "--workers=1"] for job in (STARVED, WELL_FED)],
        0,
        False,
    ),
    "The same, with two workers each": ([["python", JOB, *job] for job in (STARVED, WELL_FED)], 0, False),
}
EMPTY_STEPS = """
import time, torch
model = torch.nn.Linear(1, 1)
optimizer, one, times = torch.optim.SGD(model.parameters(), lr=0), torch.ones(1), []
for _ in range(20):
    start = time.perf_counter()
    for _ in torch.utils.data.DataLoader(range(250), batch_size=None):
        model(one).backward()
        optimizer.step()
    times.append((time.perf_counter() - start) / 250)
print(min(times) * 1e6)
"""


@contextlib.contextmanager
def running(*command: str, alone: bool = False) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=alone
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def number_from(process: subprocess.Popen[bytes]) -> int:
    return int(process.stdout.readline() if process.stdout else b"")


def contest(commands: list[list[str]], hogs: int, apart: bool, policy: str | None, seconds: float) -> list[float]:
    """Each job's steps, then the hogs' CPU time, all on one core."""
    pinned = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    launcher = [
        "env",
        f"GPUYARD_BOOST={int(policy == 'gpuyard')}",
        *pinned,
        GPUYARD,
        "run",
        "--",
        *["setsid", "--wait"] * apart,
    ]
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(running(*launcher, *command, *POLICIES.get(policy or "", []))) for command in commands
        ]
        pids = [number_from(job) for job in jobs]
        spinners = [
            stack.enter_context(running(*pinned, "sh", "-c", "while :; do :; done", alone=apart)).pid
            for _ in range(hogs)
        ]

        def counts(after: float) -> list[float]:
            time.sleep(after)
            for pid in pids:
                os.kill(pid, signal.SIGUSR1)
            return [*map(number_from, jobs), *([cpu_seconds(spinners)] if hogs else [])]

        return [-before + after for before, after in zip(counts(seconds / 3), counts(seconds), strict=True)]


def scheduling(seconds: float, scenarios: int) -> None:
    print("\n| Against default scheduling | Boost everything | Boost the workers | gpuyard |\n|---|---:|---:|---:|")
    for title, (commands, hogs, apart) in itertools.islice(SCENARIOS.items(), scenarios):
        usual = contest(commands, hogs, apart, None, seconds)
        results = [contest(commands, hogs, apart, policy, seconds) for policy in POLICIES]
        cells = [
            " / ".join(f"{ours / base:.2f}" for ours, base in zip(result, usual, strict=True)) for result in results
        ]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def hook_cost(rounds: int) -> None:
    def step_us(*launcher: str) -> float:
        return float(subprocess.check_output([*launcher, "python", "-c", EMPTY_STEPS], stderr=subprocess.DEVNULL))

    times = [(step_us(), step_us(GPUYARD, "profile", "--"), step_us(GPUYARD, "run", "--")) for _ in range(rounds)]
    # A shared machine can halve a whole process's speed, so it takes many rounds to see each at its best.
    plain, watched, boosted = (min(column) for column in zip(*times, strict=True))
    print(
        f"The hook adds {watched - plain:.0f} µs to a step of {plain:.0f}, and {boosted - plain:.0f} with scheduling."
    )


def attaching(seconds: int) -> None:
    script = str(HERE.parent / "suites/scripts/loop.py")
    with running("python", script, "--steps=100000", "--load-ms=40", "--workers=1", f"--seconds={seconds + 2}") as job:
        wait_until(
            lambda: subprocess.run(["pgrep", "-P", str(job.pid), "pt_data"], capture_output=True).returncode == 0
        )
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [GPUYARD, "profile", f"--pid={job.pid}", f"--duration={seconds}s", "--json"]
        report = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        cost = (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / seconds
        job.wait()
    boundaries, error = json.loads(Path("rank0.json").read_text())["boundaries"], 0.0
    for phase, sampled in report["phases"].items():
        own = sum(end - start for (start, name), (end, _) in itertools.pairwise(boundaries) if name == phase)
        error = max(error, abs(own / (boundaries[-1][0] - boundaries[0][0]) - sampled / sum(report["phases"].values())))
    print(f"Attaching ({report['source']}) takes {cost:.2%} of a core, and is up to {error * 100:.1f} points off.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(
            GPUYARD_HOME=folder, PATH=f"{os.environ['TORCH_BIN']}:{os.environ['PATH']}", OMP_NUM_THREADS="1"
        )
        try:
            hook_cost(1 if quick else 20)
            attaching(2 if quick else 30)
            scheduling(0.5 if quick else 9, 1 if quick else len(SCENARIOS))
        finally:
            subprocess.run([GPUYARD, "daemon", "stop"], capture_output=True, check=False)


if __name__ == "__main__":
    main()
