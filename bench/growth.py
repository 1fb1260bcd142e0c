"""What cancelling, `--after`, pruning and output cost as they grow. Needs `cargo build --release --workspace`."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from placement import header, row
from queues import Queue, cpu_seconds, gpuyard, output, wait_until

# CPU-seconds, and peak MiB.
Cost = tuple[float, float]
LINES = "import sys\nfor step in range(int(sys.argv[1]) // 100): print(f'{step:099}')"


def ask(queue: Queue, *words: str) -> str:
    return output(queue.environment, "gpuyard", *words)


def daemon_of(queue: Queue) -> int:
    return int(json.loads(ask(queue, "daemon", "status", "--json"))["pid"])


def peak_mib(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def children(pid: int) -> list[int]:
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def collected_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def sweep(queue: Queue, jobs: int, *words: str) -> list[str]:
    """Two lists of values, since one argument can't hold 100,000."""
    each = [f"--each={name}={','.join(map(str, range(count)))}" for name, count in [("a", 10), ("b", jobs // 10)]]
    return ask(queue, "submit", *each, *words, "{a}", "{b}").split()


def cancelling(jobs: int) -> Cost:
    """The daemon's and the shims' CPU, from the command until the last shim is gone."""
    with gpuyard("gpuyard") as queue:
        sweep(queue, jobs, "--group=g", "--mem=600M", "--", "sleep", "1h")
        daemon = daemon_of(queue)

        def shims() -> list[int]:
            return [pid for pid in children(daemon) if Path(f"/proc/{pid}/comm").read_text() == "gpuyard-shim\n"]

        wait_until(lambda: sum(bool(children(shim)) for shim in shims()) == jobs)
        earlier = cpu_seconds([daemon, *shims(), *(job for shim in shims() for job in children(shim))])
        earlier += collected_seconds(daemon)
        ask(queue, "cancel", "--group=g")
        wait_until(lambda: len(children(daemon)) <= 3)  # The driver reader, the spawner and the watchdog.
        return cpu_seconds([daemon]) + collected_seconds(daemon) - earlier, peak_mib(daemon)


def depending(jobs: int) -> Cost:
    """A sweep is queued after another a tenth its size, whose jobs then succeed."""
    with gpuyard("gpuyard") as queue:
        blocker = ask(queue, "submit", "--gpus=8", "--", "sleep", "1h").strip()
        first = sweep(queue, jobs // 10, "--group=first", "--", "true")
        daemon = daemon_of(queue)
        earlier = cpu_seconds([daemon])
        sweep(queue, jobs, "--group=second", "--after", ",".join(first), "--", "true")
        ask(queue, "hold", "--group=second")
        ask(queue, "cancel", blocker)
        ask(queue, "wait", "--group=first")
        cost = cpu_seconds([daemon]) - earlier, peak_mib(daemon)
        ask(queue, "cancel", "--group=second")
        return cost


def pruning(jobs: int) -> Cost:
    """A new daemon forgets all but ten of the jobs, and shrinks the database."""
    with gpuyard("gpuyard") as queue:
        ask(queue, "submit", "--gpus=8", "--", "sleep", "1h")
        sweep(queue, jobs, "--group=g", "--", "true")
        ask(queue, "cancel", "--group=g")
        ask(queue, "daemon", "stop")
        config = queue.folder / ".config/gpuyard/config.toml"
        config.parent.mkdir(parents=True)
        config.write_text("queue.keep_finished = 10")
        wait_until(lambda: len(json.loads(ask(queue, "ps", "--all", "--json"))) == 11)
        return cpu_seconds([daemon_of(queue)]), peak_mib(daemon_of(queue))


def shims_cost(command: str) -> tuple[float, ...]:
    """Its CPU time, then its peak without and with shared pages. The job reads them once it has printed all."""
    with gpuyard("gpuyard") as queue:
        script = f'{command}; sleep 0.1; cat /proc/$PPID/schedstat /proc/$PPID/status > "$HOME/cost"'
        ask(queue, "wait", ask(queue, "submit", "--", "sh", "-c", script, sys.executable, LINES).strip())
        cost = (queue.folder / "cost").read_text()
        peak, shared = (int(re.findall(rf"{name}:\s*(\d+)", cost)[0]) / 1024 for name in ("VmHWM", "RssFile"))
        return int(cost.split()[0]) / 1e9, peak - shared, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    quick = parser.parse_args().quick
    cases: list[tuple[str, Callable[[int], Cost], int]] = [
        ("Cancelling running jobs", cancelling, 10 if quick else 70),
        ("A sweep `--after` another", depending, 100 if quick else 5000),
        ("Pruning", pruning, 100 if quick else 9000),
    ]
    header("", "Jobs", "CPU (s)", "Ratio", "The daemon's peak (MiB)", "Ratio")
    for name, measure, jobs in cases:
        (cpu, peak), (more_cpu, higher_peak) = measure(jobs), measure(10 * jobs)
        cpus = f"{cpu:.2f}, {more_cpu:.2f}", f"{more_cpu / max(cpu, 0.001):.1f}"
        row(name, f"{jobs:,}, {10 * jobs:,}", *cpus, f"{peak:.0f}, {higher_peak:.0f}", f"{higher_peak / peak:.1f}")

    size = 1 << (20 if quick else 30)
    bar = "yes 'Epoch 3: 45% 16200/36000 [12:34<45:06, 10.00it/s, loss=0.123]' | tr '\\n' '\\r'"
    print()
    header("Output", "The shim's CPU (s)", "Its own memory at the peak (MiB)", "With the program's shared pages")
    for name, command in [
        ("1G as fast as it comes", f"yes 'step 1 loss 0.5' | head -c {size}"),
        ("1G of Python's prints, 100 bytes each", f'"$0" -c "$1" {size}'),
        ("3G of a progress bar, so over the cap", f"{bar} | head -c {3 * size}"),
    ]:
        cpu, own, peak = shims_cost(command)
        row(name, f"{cpu:.2f}", f"{own:.1f}", f"{peak:.1f}")


if __name__ == "__main__":
    main()
