"""Measures the placement and queue policies side by side. Needs `cargo build --release`. Prints Markdown tables."""

import argparse
import csv
import json
import resource
import subprocess
import tempfile
from pathlib import Path
from statistics import mean, median
from typing import Any

import workloads
from queues import BUILD
from workloads import Node, Pod

GPUYARD = BUILD / "gpuyard"
POLICIES = "--policy=default,fgd,best-fit"
DEMAND = 1.3
SEEDS = range(11, 21)


def simulate(*arguments: object) -> Any:
    """Each summary also gets the CPU time of the whole command, with reading and writing its files."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [str(word) for word in (GPUYARD, "simulate", *arguments, "--json")]
    summaries = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    spent = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return [{**summary, "command_seconds": spent} for summary in summaries]


def pack(nodes: list[Node], pods: list[Pod], *options: str) -> Any:
    with tempfile.TemporaryDirectory() as name:
        files = {kind: Path(name, f"{kind}.csv") for kind in ("nodes", "pods", "out", "moves-out")}
        workloads.write(files["nodes"], Node._fields, nodes)
        workloads.write(files["pods"], ["name", *Pod._fields], [(f"p{n}", *pod) for n, pod in enumerate(pods)])
        return simulate("pack", *(f"--{kind}={path}" for kind, path in files.items()), *options)


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    print(f"|---|{'---:|' * (len(titles) - 1)}")


def allocated(summary: Any) -> float:
    return float(summary["allocated_at_100"] or summary["allocated_at_end"])


def made_up(count: int) -> None:
    header("Made-up clusters", "`default`", "`fgd`", "`best-fit`", "Runs where `default` is behind `fgd`")
    for scale in (1, 4, 16):
        cases = [workloads.made_up(1000 * scale + number, scale) for number in range(count)]
        runs = [[allocated(summary) for summary in pack(*case, POLICIES)] for case in cases]
        behind = sum(ours < fgd - 0.005 for ours, fgd, _ in runs)
        means = (f"{mean(column):.2f}" for column in zip(*runs, strict=True))
        row(f"about {mean(len(nodes) for nodes, _ in cases):.0f} nodes", *means, f"{behind} of {count}")


def order(nodes: list[Node], trace: list[Pod], seed: int) -> list[Pod]:
    return workloads.arrivals(trace, DEMAND * sum(node.gpu for node in nodes), seed)


def packing(nodes: list[Node], traces: dict[str, list[Pod]]) -> None:
    header("Trace", "`default`", "with moves", "`fgd`", "`best-fit`", "CPU-only pods, of `fgd`'s")
    for name, trace in traces.items():
        orders = [order(nodes, trace, seed) for seed in SEEDS]
        ours, fgd, best_fit = zip(*(pack(nodes, pods, POLICIES) for pods in orders), strict=True)
        moving = [pack(nodes, pods, "--moves-per-pod=0.1")[0] for pods in orders]
        cpu_only = sum(run["cpu_only_placed"] for run in ours) / sum(run["cpu_only_placed"] for run in fgd)
        row(name, *(f"{mean(map(allocated, runs)):.2f}" for runs in (ours, moving, fgd, best_fit)), f"{cpu_only:.1%}")


def speed(nodes: list[Node], traces: dict[str, list[Pod]]) -> None:
    header("Trace", "Decisions a CPU-second", "with files read and written", "Time for 10 times the nodes and pods")
    larger = [node._replace(sn=f"{node.sn}-{copy}") for copy in range(10) for node in nodes]
    for name, trace in traces.items():
        # The two sizes take turns, so that a slow moment of the machine falls on both.
        pairs = [[pack(size, order(size, trace, seed))[0] for size in (nodes, larger)] for seed in SEEDS[:5]]
        rates = (median(run["pods"] / run[time] for run, _ in pairs) for time in ("cpu_seconds", "command_seconds"))
        growth = median(large["cpu_seconds"] / small["cpu_seconds"] for small, large in pairs)
        row(name, *(f"{round(rate, -3):,.0f}" for rate in rates), f"{growth:.0f}×")


def queueing(jobs: Path) -> None:
    header("Policy", "Mean wait", "8-GPU jobs: mean", "8-GPU jobs: longest", "Moves")
    for option in ("--policy=fifo", "--policy=default", "--move-cost=5", "--no-moves"):
        [run] = simulate("queue", f"--jobs={jobs}", "--cluster=120x8", option)
        large = run["by_size"][-1]
        waits = (run["mean_wait"], large["mean_wait"], large["longest_wait"], run["moves"])
        row(f"`{option.replace('=', ' ')}`", *(f"{wait:,.0f}" for wait in waits))


def estimates(jobs: Path) -> None:
    header("Time limits", "Median error of an estimated start")
    with jobs.open() as source, tempfile.NamedTemporaryFile("w", suffix=".csv") as limited:
        rows = list(csv.DictReader(source))
        for name, factor in (("Exact", 1), ("Twice too long", 2)):
            limited.seek(0)
            limited.truncate()
            writer = csv.DictWriter(limited, [*rows[0], "time_limit"])
            writer.writeheader()
            writer.writerows(job | {"time_limit": float(job["duration"]) * factor} for job in rows)
            limited.flush()
            [run] = simulate("queue", f"--jobs={limited.name}", "--cluster=120x8", "--no-moves", "--estimate-every=200")
            row(name, f"{run['median_estimate_error']:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="a folder with the traces that docs/benchmarks.md names")
    parser.add_argument("--plots", type=Path, help="a folder for packing.svg and queueing.svg; needs --traces")
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    options = parser.parse_args()
    made_up(2 if options.quick else 100)
    if not options.traces:
        return
    nodes = workloads.read_nodes(options.traces / "openb_node_list_gpu_node.csv")
    files = sorted(options.traces.glob("openb_pod_list_*.csv"))
    traces = {file.stem.rsplit("_", 1)[1]: workloads.read_pods(file) for file in files}
    philly = options.traces / "chronus_philly_slo.csv"
    packing(nodes, traces)
    speed(nodes, {name: traces[name] for name in ("default", "gpuspec33", "multigpu50")})
    queueing(philly)
    estimates(philly)
    if options.plots:
        pack(nodes, order(nodes, traces["default"], 1), f"--plot={options.plots}/packing.svg")
        simulate("queue", f"--jobs={philly}", "--cluster=120x8", f"--plot={options.plots}/queueing.svg")


if __name__ == "__main__":
    main()
