"""Measures what recording a job's code, and taking a snapshot of it, add to `submit`.

Needs `cargo build --release --workspace`, and git. Prints a Markdown table.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

from queues import output
from sharing import daemon

FILES_PER_FOLDER = 20
FILE_BYTES = 8000


def make_checkout(root: Path, files: int) -> None:
    for number in range(files):
        path = root / f"package{number // FILES_PER_FOLDER}/module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {number}\n".ljust(FILE_BYTES, "#"))
    # Git reads a file again for as long as it is no older than the index.
    time.sleep(1.1)
    script = "git init -q && git add -A && git -c user.name=a -c user.email=a@example.org commit -qm first"
    subprocess.run(["sh", "-c", script], cwd=root, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    files, rounds = (100, 2) if parser.parse_args().quick else (5000, 21)
    with daemon("never") as (folder, environment):
        checkout = folder / "checkout"
        make_checkout(checkout, files)
        cases = {
            "Outside a checkout": (folder, []),
            "In the checkout": (checkout, []),
            "With `--snapshot`": (checkout, ["--snapshot"]),
        }
        submits: dict[str, list[float]] = {name: [] for name in cases}
        jobs: dict[str, list[float]] = {name: [] for name in cases}
        for number in range(rounds):
            # Each snapshot is then a new one.
            (checkout / "package0/module0.py").write_text(f"edit = {number}")
            for name, (place, options) in cases.items():
                begun = time.perf_counter()
                job = subprocess.check_output(["gpuyard", "submit", *options, "--", "true"], cwd=place, env=environment)
                submits[name].append(time.perf_counter() - begun)
                [ended] = json.loads(output(environment, "gpuyard", "wait", "--json", job.decode().strip()))
                jobs[name].append(time.perf_counter() - begun)
                if (ended["code"] is not None) != (place == checkout):
                    raise RuntimeError(f"{name}: the job's code is {ended['code']}")
    print("| Median | `submit` (ms) | Until `true` has run (ms) |\n|---|---:|---:|")
    for name in cases:
        print(f"| {name} | {statistics.median(submits[name]) * 1e3:.1f} | {statistics.median(jobs[name]) * 1e3:.1f} |")


if __name__ == "__main__":
    main()
