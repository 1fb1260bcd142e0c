"""Measures moves of real processes on the stand-in driver, each beside the same thing done by hand in the same run.

Needs `cargo build --release --workspace`. Prints Markdown tables.
"""

import argparse
import contextlib
import ctypes
import itertools
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from queues import BUILD

GPUS = 4
# How much of a GPU each job would take alone, in percent.
MIXES = {"8 busy jobs": [100] * 8, "8 mixed jobs": [90, 70, 60, 50, 45, 35, 30, 20]}


def soon(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("a job did not get going")
        time.sleep(0.0005)


class Node:
    def __init__(self, folder: Path, config: str) -> None:
        self.folder = folder
        subprocess.run([BUILD / "standin", folder / "driver", "--gpus", str(GPUS)], check=True)
        (folder / "config.toml").write_text(config)
        self.environment = {"GPUYARD_HOME": str(folder), "LD_LIBRARY_PATH": str(folder / "driver")}
        self.outsiders: list[subprocess.Popen[bytes]] = []

    def gpuyard(self, *arguments: object) -> str:
        command = [str(BUILD / "gpuyard"), *map(str, arguments)]
        return subprocess.check_output(command, env=self.environment, cwd=self.folder, text=True)

    def steps(self, name: str) -> int:
        with contextlib.suppress(OSError, ValueError):
            return int((self.folder / name).read_text())
        return 0

    def submit(self, name: str, means: str, busy: int = 50) -> str:
        options = ["--mem", "2G", "--move", means, "--signal", "USR1"]
        job = self.gpuyard("submit", *options, "--", BUILD / "testjob", "--train", name, "--busy", busy)
        soon(lambda: self.steps(name))
        return job.strip()

    def start(self, name: str, gpu: int, busy: int = 50) -> subprocess.Popen[bytes]:
        """By hand. Returns once it is on its GPU."""
        command: list[str | Path] = [BUILD / "testjob", "--train", name, "--busy", str(busy)]
        environment = self.environment | {"CUDA_VISIBLE_DEVICES": str(gpu)}
        process = subprocess.Popen(command, env=environment, cwd=self.folder, stdout=subprocess.PIPE)
        self.outsiders.append(process)
        _ = process.stdout and process.stdout.readline()
        return process

    def work(self, demands: list[int], seconds: float) -> float:
        """Steps a second, each weighed by the GPU time that it takes."""
        names = [f"steps-{number}" for number in range(len(demands))]
        before, start = [self.steps(name) for name in names], time.monotonic()
        time.sleep(seconds)
        done = [self.steps(name) - first for name, first in zip(names, before, strict=True)]
        return sum(count * busy / 100 for count, busy in zip(done, demands, strict=True)) / (time.monotonic() - start)


@contextlib.contextmanager
def fresh_node(config: str = "") -> Iterator[Node]:
    with tempfile.TemporaryDirectory() as folder:
        node = Node(Path(folder), config)
        try:
            yield node
        finally:
            for process in node.outsiders:
                process.kill()
                process.communicate()
            if jobs := [job["id"] for job in json.loads(node.gpuyard("ps", "--json"))]:
                node.gpuyard("cancel", *jobs)
            node.gpuyard("daemon", "stop")


def restart_by_hand(node: Node) -> Callable[[int], object]:
    running = [node.start("by-hand", 0)]

    def move(gpu: int) -> None:
        running[-1].send_signal(signal.SIGUSR1)
        running[-1].wait()
        running.append(node.start("by-hand", gpu))

    return move


def live_by_hand(node: Node) -> Callable[[int], object]:
    pid, cuda = node.start("by-hand", 0).pid, ctypes.CDLL(str(node.folder / "driver/libcuda.so.1"))
    gpus = json.loads((node.folder / "driver/node.json").read_text())["gpus"]
    uuids = [uuid.UUID(gpu["uuid"].removeprefix("GPU-")).bytes for gpu in gpus]
    pairs = ctypes.create_string_buffer(b"".join(map(bytes.__add__, uuids, [uuids[1], uuids[0], *uuids[2:]])))
    cuda.cuInit(0)

    def move(_: int) -> None:
        swap = (ctypes.c_uint64 * 8)(ctypes.addressof(pairs), GPUS)
        for call in ("Lock", "Checkpoint", "Restore", "Unlock"):
            if code := getattr(cuda, f"cuCheckpointProcess{call}")(pid, swap if call == "Restore" else None):
                raise SystemExit(f"{call} gave {code}")

    return move


def times(means: str, count: int) -> list[list[float]]:
    """Milliseconds for each move: by `gpuyard move`, from its start to its exit, and by hand."""
    with fresh_node() as node:
        node.gpuyard("doctor")
        job, by_hand = node.submit("steps", means), (live_by_hand if means == "live" else restart_by_hand)(node)
        moves = [lambda _: node.gpuyard("move", job), by_hand]
        taken: list[list[float]] = [[], []]
        for number in range(1, count + 1):
            for move, series in zip(moves, taken, strict=True):
                time.sleep(0.05 + number % 7 * 0.003)
                start = time.perf_counter()
                move(number % 2)
                series.append((time.perf_counter() - start) * 1000)
        return taken


def best_places(demands: list[int]) -> tuple[int, ...]:
    def work(places: tuple[int, ...]) -> int:
        loads = (sum(busy for busy, at in zip(demands, places, strict=True) if at == gpu) for gpu in range(GPUS))
        return sum(min(100, load) for load in loads)

    return max(itertools.product(range(GPUS), repeat=len(demands)), key=work)


def throughput(demands: list[int], config: str, settle: float, seconds: float) -> str:
    with fresh_node() as node:
        for number, (busy, gpu) in enumerate(zip(demands, best_places(demands), strict=True)):
            node.start(f"steps-{number}", gpu, busy)
        ideal = node.work(demands, seconds)
    with fresh_node(config) as node:
        others = ",".join(map(str, range(1, GPUS)))
        node.gpuyard("doctor")
        node.gpuyard("drain", others)
        for number, busy in enumerate(demands):
            node.submit(f"steps-{number}", ["restart", "live"][number % 2], busy)
        skewed, start = node.work(demands, seconds), time.time()
        node.gpuyard("drain", "--undo", others)
        time.sleep(settle)
        balanced = node.work(demands, seconds)
        moves = [move for job in json.loads(node.gpuyard("ps", "--json")) for move in job["moves"]]
    last = max((move["began_ms"] / 1000 - start for move in moves), default=0)
    return f"{skewed / ideal:.0%} | {balanced / ideal:.0%} | {len(moves)} | {last:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    quick = parser.parse_args().quick
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    print("| A move (ms) | gpuyard, median | 95% | By hand, median | Added |\n|---|---:|---:|---:|---:|")
    for means in ("restart", "live"):
        ours, theirs = times(means, 3 if quick else 100)
        median, slow, plain = statistics.median(ours), sorted(ours)[len(ours) * 95 // 100], statistics.median(theirs)
        print(f"| {means} | {median:.1f} | {slow:.1f} | {plain:.1f} | {median - plain:.1f} |", flush=True)
    print("\n| Work, as a part of the best arrangement's | All on one GPU | Rebalanced | Moves | The last after (s) |")
    print("|---|---:|---:|---:|---:|")
    for name, demands in list(MIXES.items())[: 1 if quick else None]:
        figures = throughput(demands, '[moves]\npatience = "1s"', 2, 0.5) if quick else throughput(demands, "", 70, 8)
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
