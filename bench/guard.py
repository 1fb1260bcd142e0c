"""Measures what the guard adds to an allocation within the booking, and to a job's start.

Needs `cargo build --release --workspace`, and `cc`. Prints a Markdown table.
"""

import argparse
import contextlib
import json
import os
import select
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from queues import BUILD, Queue, finish_submitting, output, row, start_submitting, wait_until
from sharing import daemon

# With one argument it writes the clock to that pipe. With a count as well, it first makes an allocation, and also
# writes how long so many pairs of allocating and freeing take.
PROBE = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define CUDA(name, ...) if (((int (*)())dlsym(driver, #name))(__VA_ARGS__)) return 1

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(int count, char **arguments) {
    long long begun = now(), allocated = begun, looped = begun;
    if (count > 2) {
        void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
        if (!driver) return 1;
        int (*allocate)(unsigned long long *, size_t) = dlsym(driver, "cuMemAlloc_v2");
        int (*release)(unsigned long long) = dlsym(driver, "cuMemFree_v2");
        unsigned long long pointer;
        CUDA(cuInit, 0);
        CUDA(cuDevicePrimaryCtxRetain, &context, 0);
        CUDA(cuCtxSetCurrent, context);
        if (allocate(&pointer, 1 << 20)) return 1;
        allocated = now();
        for (long left = atol(arguments[2]); left > 0; left--)
            if (allocate(&pointer, 1 << 20) || release(pointer)) return 1;
        looped = now();
    }
    FILE *pipe = fopen(arguments[1], "w");
    return !pipe || fprintf(pipe, "%lld %lld %lld", begun, allocated, looped) < 0 || fclose(pipe);
}
"""


@contextlib.contextmanager
def queue_with(guard: str) -> Iterator[Queue]:
    with daemon(guard) as (folder, environment):
        description = folder / "node/node.json"
        (folder / "draft").write_text(json.dumps(json.loads(description.read_text()) | {"free_allocations": True}))
        (folder / "draft").rename(description)
        os.mkfifo(folder / "pipe")
        submit = [str(BUILD / "gpuyard"), "submit", "--mem", "10G", "--"]
        yield Queue(guard, folder, environment, submit, lambda: True, list)


def run_probe(queue: Queue, probe: Path, *pairs: int) -> list[int]:
    """The nanoseconds from starting `submit` until the probe had begun, had allocated, and had looped."""
    reader = os.open(queue.folder / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    begun = time.monotonic_ns()
    client = start_submitting(queue, str(probe), str(queue.folder / "pipe"), *map(str, pairs))
    if not select.select([reader], [], [], 60)[0]:
        raise TimeoutError(f"the probe did not finish with guard = {queue.name}")
    times = [int(word) - begun for word in os.read(reader, 100).split()]
    os.close(reader)
    finish_submitting(client)
    wait_until(lambda: output(queue.environment, "gpuyard", "ps", "--json").strip() == "[]")
    return times


def compare(title: str, queues: list[Queue], rounds: int, digits: int, measure: Callable[[Queue], float]) -> None:
    # They take turns, and turns at going first, so that a slow moment of the machine falls on both alike.
    found: dict[str, list[float]] = {queue.name: [] for queue in queues}
    for number in range(rounds):
        for queue in queues[:: 1 if number % 2 else -1]:
            found[queue.name].append(measure(queue))
    without, guarded = map(statistics.median, found.values())
    row(title, [without, guarded, guarded - without], digits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    loops, pairs, starts = (3, 10_000, 3) if parser.parse_args().quick else (21, 200_000, 201)
    with tempfile.TemporaryDirectory() as folder, queue_with("never") as never, queue_with("always") as always:
        probe, queues = Path(folder, "probe"), [never, always]
        subprocess.run(["cc", "-std=gnu11", "-O2", "-xc", "-", "-o", probe, "-ldl"], input=PROBE, text=True, check=True)
        for queue in queues:
            run_probe(queue, probe, 1)
            if json.loads(output(queue.environment, "gpuyard", "show", "1", "--json"))["guarded"] != (queue is always):
                raise RuntimeError(f"guard = {queue.name} was not followed")

        def pair_ns(queue: Queue) -> float:
            _, allocated, looped = run_probe(queue, probe, pairs)
            return (looped - allocated) / pairs

        def start_ms(queue: Queue) -> float:
            return run_probe(queue, probe)[0] / 1e6

        def first_allocation_ms(queue: Queue) -> float:
            return run_probe(queue, probe, 0)[1] / 1e6

        print("| Median | Without the guard | With it | Added |\n|---|---:|---:|---:|")
        compare("An allocation and its free (ns)", queues, loops, 0, pair_ns)
        compare("Submit to a plain program's start (ms)", queues, starts, 2, start_ms)
        compare("Submit to a CUDA program's first allocation (ms)", queues, starts, 2, first_allocation_ms)


if __name__ == "__main__":
    main()
