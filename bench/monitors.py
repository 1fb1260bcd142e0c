"""Measures gpuyard's exporter, sampling, `top` and `gpus` beside node-exporter, nvitop and gpustat, in one run.

Needs `cargo build --release --workspace`, with tmux and those three on PATH. Prints a Markdown table.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from queues import Queue, cpu_percent, free_port, gpuyard, memory_mib, output, program, submit_many, wait_until

JOBS = 64


def scrape(port: int) -> bytes:
    """Over a bare socket, so that little of the time is the client's."""
    chunks = []
    with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        while chunk := connection.recv(1 << 20):
            chunks.append(chunk)
    return b"".join(chunks)


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    return [pid, *(member for child in " ".join(lists).split() for member in family(int(child)))]


def daemon_and_reader(node: Queue) -> list[int]:
    daemon = json.loads(output(node.environment, "gpuyard", "daemon", "status", "--json"))["pid"]
    return [pid for pid in family(daemon) if Path(f"/proc/{pid}/comm").read_text().startswith("gpuyard-d")]


@contextlib.contextmanager
def running(node: Queue, *command: str) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen(command, env=node.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        subprocess.run(["kill", *map(str, family(process.pid))], check=False, stderr=subprocess.DEVNULL)
        process.wait()


@contextlib.contextmanager
def in_a_terminal(node: Queue, command: str, shows: str) -> Iterator[list[int]]:
    tmux = ["tmux", "-u", "-S", str(node.folder / "tmux")]
    pid = output(node.environment, *tmux, "new", "-dP", "-F#{pane_pid}", "-x120", "-y40", f"exec {command}")
    try:
        wait_until(lambda: shows in output(node.environment, *tmux, "capture-pane", "-p"))
        yield family(int(pid))
    finally:
        output(node.environment, *tmux, "kill-server")
        wait_until(lambda: subprocess.run([*tmux, "ls"], capture_output=True).stderr.startswith(b"no server"))


def row(title: str, ours: float, peer: str = "", theirs: float | None = None) -> None:
    beside = "| | |" if theirs is None else f"| {peer} {theirs:.2f} | {ours / theirs:.3f} |"
    print(f"| {title} | {ours:.2f} {beside}", flush=True)


def exporters(node: Queue, rounds: int, seconds: float, strangers: int) -> None:
    ports = [free_port() for _ in range(2)]
    with (
        running(node, "gpuyard", "exporter", "--dcgm", "--listen", str(ports[0])) as ours,
        running(node, "prometheus-node-exporter", f"--web.listen-address=127.0.0.1:{ports[1]}") as theirs,
    ):
        wait_until(lambda: scrape(ports[0]).count(b"\ngpuyard_job_gpu_power") == JOBS and bool(scrape(ports[1])))

        def scrape_ms(port: int) -> float:
            time.sleep(0.02)
            begun = time.perf_counter()
            scrape(port)
            return (time.perf_counter() - begun) * 1000

        times = [[scrape_ms(port) for port in ports] for _ in range(rounds)]
        medians = [statistics.median(column) for column in zip(*times, strict=True)]
        series = [sum(line[:1].isalpha() for line in scrape(port).split(b"\r\n\r\n")[1].splitlines()) for port in ports]
        row(f"A scrape, median (ms; {series[0]} and {series[1]} series)", medians[0], "node-exporter", medians[1])
        sizes = [memory_mib(family(exporter.pid), "Rss") for exporter in (ours, theirs)]
        row("Its memory (MiB, resident)", sizes[0], "node-exporter", sizes[1])

        samplers = [family(ours.pid), daemon_and_reader(node)]
        quiet = cpu_percent(samplers, seconds)
        with running(node, "sh", "-c", f"for i in $(seq {strangers}); do sleep 1h & done; wait") as crowd:
            wait_until(lambda: len(family(crowd.pid)) > strangers)
            crowded = cpu_percent(samplers, seconds)
        for name, before, after in zip(["The exporter", "The daemon"], quiet, crowded, strict=True):
            row(f"{name} sampling once a second (% of a core)", before)
            row(f"{name}, with {strangers:,} more processes", after)


def live_views(node: Queue, seconds: float) -> None:
    """`top` is charged with what it adds to the daemon's work."""
    daemon = daemon_and_reader(node)
    (unwatched,) = cpu_percent([daemon], seconds)
    with in_a_terminal(node, "gpuyard top", "testjob") as top:
        own, watched = cpu_percent([top, daemon], seconds)
    with in_a_terminal(node, program("nvitop"), "testjob") as nvitop:
        (theirs,) = cpu_percent([nvitop], seconds)
    row("`top` (% of a core)", own + max(watched - unwatched, 0), "nvitop", theirs)


def listings(node: Queue, rounds: int) -> None:
    def answer_ms(*command: str) -> float:
        begun = time.perf_counter()
        listing = output(node.environment, *command)
        elapsed = (time.perf_counter() - begun) * 1000
        if listing.count("Stand-in H100") != 8:
            raise RuntimeError(f"{command[0]} did not list the GPUs: {listing}")
        return elapsed

    times = [(answer_ms(node.submit[0], "gpus"), answer_ms(program("gpustat"))) for _ in range(rounds)]
    ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
    row("`gpus`, median (ms)", ours, "gpustat", theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    parser.add_argument("--no-cgroups", action="store_true", help="measure jobs by their process trees")
    options = parser.parse_args()
    rounds, seconds, strangers = (5, 1, 20) if options.quick else (201, 30, 2000)
    with gpuyard("gpuyard", "--mem", "8G") as node:
        config = node.folder / ".config/gpuyard/config.toml"
        config.parent.mkdir(parents=True)
        config.write_text(f"[jobs]\ncgroups = {str(not options.no_cgroups).lower()}\n")
        submit_many(node, JOBS, "testjob --alloc 4G --busy 10 --hold 1h")
        wait_until(lambda: output(node.environment, "gpuyard", "ps").count("4.7G/8G") == JOBS)
        print("| | gpuyard | Peer | Ratio |\n|---|---:|---:|---:|")
        exporters(node, rounds, seconds, strangers)
        live_views(node, seconds)
        listings(node, rounds // 5)


if __name__ == "__main__":
    main()
