"""Measures `gpuyard labels` on 8 stand-in GPUs, and in the same run NVIDIA's gpu-feature-discovery if it is given.

Needs `cargo build --release --workspace` and GNU time. Prints a Markdown table.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from queues import BUILD, memory_mib, wait_until


class Labeller:
    def __init__(self, name: str, command: list[str], driver: Path) -> None:
        self.name, self.file = name, driver / name
        self.command = [*command, "--use-node-feature-api=false", "--no-timestamp", f"--output-file={self.file}"]
        self.environment = {"LD_LIBRARY_PATH": str(driver)}

    def once(self, *prefix: str) -> str:
        command = [*prefix, *self.command, "--oneshot"]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, check=True).stderr

    def pass_ms(self) -> float:
        start = time.perf_counter()
        self.once()
        return (time.perf_counter() - start) * 1000

    def peak_mib(self) -> float:
        """Through a small parent, since a child's peak starts at its parent's size."""
        return int(self.once("/usr/bin/time", "--format=%M").split()[-1]) / 1024

    def idle_mib(self) -> float:
        self.file.unlink()
        with subprocess.Popen(self.command, env=self.environment, stderr=subprocess.DEVNULL) as process:
            try:
                wait_until(self.file.exists)
                time.sleep(1)
                return memory_mib([process.pid], "Rss")
            finally:
                process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gfd", metavar="PATH", help="NVIDIA's gpu-feature-discovery")
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([BUILD / "standin", folder], check=True)
        tools = [Labeller("gpuyard", [str(BUILD / "gpuyard"), "labels"], Path(folder))]
        tools += [Labeller("GFD", [options.gfd], Path(folder))] if options.gfd else []
        times = [[tool.pass_ms() for tool in tools] for _ in range(3 if options.quick else 101)]
        if len({frozenset(tool.file.read_text().splitlines()) for tool in tools}) > 1:
            raise SystemExit("their labels differ")
        print(f"| | {' | '.join(tool.name for tool in tools)} |\n|---|{'---:|' * len(tools)}")
        for title, figures in {
            "One pass, from start to exit, median (ms)": map(statistics.median, zip(*times, strict=True)),
            "Its largest process at its peak (MiB, resident)": [tool.peak_mib() for tool in tools],
            "Between passes (MiB, resident)": [tool.idle_mib() for tool in tools],
        }.items():
            print(f"| {title} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
