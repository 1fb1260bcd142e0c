"""No-op functions through `gpuyard.Executor`, and through submitit's local executor, in one run.

Needs `cargo build --release --workspace`, and submitit. Prints a Markdown table.
"""

import argparse
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import submitit
from placement import header, row
from queues import gpuyard as own_queue

PACKAGE = str(Path(__file__).resolve().parent.parent / "python")
# The stand-in has 8 GPUs, and each of gpuyard's jobs takes one. submitit would start all its jobs at once.
AT_ONCE = 8


def with_map(calls: int) -> list[int]:
    import gpuyard

    with gpuyard.Executor() as executor:
        return list(executor.map(lambda number: number, range(calls)))


def with_submit(calls: int) -> list[int]:
    import gpuyard

    with gpuyard.Executor() as executor:
        futures = [executor.submit(lambda number: number, number) for number in range(calls)]
    return [future.result() for future in futures]


def with_submitit(calls: int) -> list[int]:
    executor = submitit.LocalExecutor(Path.home() / "submitit")
    # By default it pauses for 0.2 seconds between submissions.
    executor._throttling = 0
    running: deque[submitit.Job[int]] = deque()
    results = []
    for number in range(calls + AT_ONCE):
        if number >= AT_ONCE and running:
            # Its own wait would look only once a second.
            while not running[0].done():
                time.sleep(0.01)
            results.append(running.popleft().result())
        if number < calls:
            running.append(executor.submit(lambda number: number, number))
    return results


def seconds(way: Callable[[int], list[int]], calls: int) -> float:
    before = dict(os.environ)
    with own_queue("gpuyard") as queue:
        os.environ.clear()
        os.environ.update(queue.environment, PYTHONPATH=PACKAGE)
        started = time.monotonic()
        results = way(calls)
        spent = time.monotonic() - started
    os.environ.clear()
    os.environ.update(before)
    assert results == list(range(calls))
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    calls = 10 if parser.parse_args().quick else 1000
    sys.path.insert(0, PACKAGE)
    ways: dict[str, Callable[[int], list[int]]] = {
        "`gpuyard.Executor`, `map`": with_map,
        "`gpuyard.Executor`, a `submit` each": with_submit,
        f"submitit {submitit.__version__}, local": with_submitit,
    }
    header(f"{calls:,} no-op functions", "Time (s)", "Functions a second")
    for name, way in ways.items():
        spent = seconds(way, calls)
        row(name, f"{spent:.1f}", f"{calls / spent:.1f}")


if __name__ == "__main__":
    main()
