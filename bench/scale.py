"""Measures gpuyard at a usual size and at ten times that. Needs `cargo build --release --workspace`."""

import argparse
import json
import re
import statistics
import subprocess
import time
from pathlib import Path

from placement import header, row
from queues import BUILD, output, sandbox, wait_until

Figures = dict[str, float]


def write_history(folder: Path, sample: str, days: int) -> None:
    """As many copies of a real point as that many days leave in the coarse tiers."""
    point, now = json.loads(sample), int(time.time()) - 3600
    for tier, step, kept in [("5m", 300, 7), ("1h", 3600, 90)]:
        lines = []
        for end in range(now - min(days, kept) * 86400, now, step):
            point["span_ms"], point["system"]["timestamp_ms"] = 1000 * step, 1000 * end
            lines.append(json.dumps(point, separators=(",", ":")) + "\n")
        # A file is replaced when it reaches 4M, and the one before it is kept.
        most = (4 << 20) // len(lines[-1])
        (folder / f"{tier}.jsonl").write_text("".join(lines[-most:]))
        (folder / f"{tier}.old.jsonl").write_text("".join(lines[-2 * most : -most]))


def measure(jobs: int, gpus: int, days: int) -> Figures:
    with sandbox() as (folder, environment):
        environment["LD_LIBRARY_PATH"] = str(folder / "node")
        output(environment, "standin", str(folder / "node"), "--gpus", str(gpus))
        figures: Figures = {}

        def gpuyard(words: str) -> str:
            return output(environment, str(BUILD / "gpuyard"), *words.split())

        def timed(words: str, first: str = "") -> tuple[float, float]:
            """Milliseconds, and the command's peak MiB."""
            if first:
                gpuyard(first)
            began, command = time.perf_counter(), ["/usr/bin/time", "-f", "%M", "gpuyard", *words.split()]
            done = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            done.check_returncode()
            return 1000 * (time.perf_counter() - began), int(done.stderr.split()[-1]) / 1024

        try:
            blocker = gpuyard("submit -- sleep 1d").strip()
            for sweep in range(10):
                values = ",".join(map(str, range(jobs // 10)))
                gpuyard(f"submit --after {blocker} --group g{sweep} --each n={values} -- true {{n}}")
                gpuyard(f"cancel --group g{sweep}")
            history = Path(json.loads(gpuyard("daemon status --json"))["state_dir"], "history")
            wait_until(lambda: (history / "1s.jsonl").exists() and "\n" in (history / "1s.jsonl").read_text())
            gpuyard(f"cancel {blocker}")
            gpuyard("daemon stop")
            write_history(history, (history / "1s.jsonl").read_text().splitlines()[0], days)
            figures["Starting the daemon (ms)"] = statistics.median(timed("ps", "daemon stop")[0] for _ in range(5))
            for words in ["ps", "gpus", "run -- true", "ps --all", "ps --all --json", f"metrics --since {days}d"]:
                times, peaks = zip(*(timed(words) for _ in range(5)), strict=True)
                name = re.sub(r"\d+d", "…", words)
                figures[f"`{name}` (ms)"] = statistics.median(times)
                if "--all" in words or "--since" in words:
                    figures[f"`{name}`, its peak (MiB)"] = max(peaks)
            status = Path(f"/proc/{json.loads(gpuyard('daemon status --json'))['pid']}/status").read_text()
            figures["The daemon's peak (MiB)"] = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
            figures["The database (MiB)"] = (history.parent / "jobs.db").stat().st_size / 2**20
            return figures
        finally:
            gpuyard("daemon stop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    jobs = 100 if parser.parse_args().quick else 10_000
    usual, large = measure(jobs, 6, 3), measure(10 * jobs, 64, 30)
    header("", f"{jobs:,} jobs, 6 GPUs, 3 days", f"{10 * jobs:,} jobs, 64 GPUs, 30 days", "Ratio")
    for name, figure in usual.items():
        row(name, f"{figure:,.1f}", f"{large[name]:,.1f}", f"{large[name] / figure:.1f}")


if __name__ == "__main__":
    main()
