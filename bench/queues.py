"""Measures gpuyard beside task-spooler and gflow, in one run.

Needs `cargo build --release --workspace`, with `tsp` and gflow's programs on PATH. Prints a Markdown table.
"""

import argparse
import contextlib
import ctypes
import json
import os
import select
import shlex
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

BUILD = Path(os.environ.get("GPUYARD_BUILD", Path(__file__).resolve().parent.parent / "target" / "release")).resolve()


@dataclass
class Queue:
    name: str
    folder: Path
    environment: dict[str, str]
    submit: list[str]
    is_idle: Callable[[], bool]
    server_pids: Callable[[], list[int]]


def program(name: str) -> str:
    """Looked up beforehand, so that searching PATH is not timed."""
    return shutil.which(name) or name


def output(environment: dict[str, str], *command: str) -> str:
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {condition}")
        time.sleep(0.005)


def processes_with(variable: str) -> dict[int, str]:
    """The name of each process that has `variable` in its environment."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if variable.encode() in (process / "environ").read_bytes().split(b"\0"):
                found[int(process.name)] = (process / "comm").read_text().strip()
    return found


@contextlib.contextmanager
def sandbox() -> Iterator[tuple[Path, dict[str, str]]]:
    """A folder to be a tool's home, on the disk that TMPDIR names. Meanwhile the working folder is `/`."""
    # In a checkout each submission would also record its code, which snapshots.py measures.
    with tempfile.TemporaryDirectory() as name, contextlib.chdir("/"):
        kept = {key: value for key, value in os.environ.items() if not key.startswith(("XDG_", "CUDA_", "GPUYARD_"))}
        yield Path(name), {**kept, "HOME": name, "TMPDIR": name, "PATH": f"{BUILD}:{os.environ['PATH']}"}


@contextlib.contextmanager
def gpuyard(name: str, *options: str) -> Iterator[Queue]:
    with sandbox() as (folder, environment):
        environment["LD_LIBRARY_PATH"] = str(folder / "node")
        output(environment, "standin", str(folder / "node"), "--gpus", "8")
        output(environment, "gpuyard", "gpus")

        def is_idle() -> bool:
            status = json.loads(output(environment, "gpuyard", "daemon", "status", "--json"))
            return bool(status["queued_jobs"] + status["running_jobs"] == 0)

        def servers() -> list[int]:
            """The daemon and its driver reader."""
            return [pid for pid, name in processes_with(f"HOME={folder}").items() if name.startswith("gpuyard-d")]

        try:
            yield Queue(name, folder, environment, [str(BUILD / "gpuyard"), "submit", *options, "--"], is_idle, servers)
        finally:
            if ids := [str(job["id"]) for job in json.loads(output(environment, "gpuyard", "ps", "--json"))]:
                output(environment, "gpuyard", "cancel", *ids)
            output(environment, "gpuyard", "daemon", "stop")


@contextlib.contextmanager
def task_spooler() -> Iterator[Queue]:
    with sandbox() as (folder, environment):
        environment["TS_SOCKET"] = str(folder / "socket")
        subprocess.run(["tsp", "-S", "8"], env=environment, check=True)

        def is_idle() -> bool:
            return all("finished" in line for line in output(environment, "tsp").splitlines()[1:])

        try:
            yield Queue(
                "task-spooler",
                folder,
                environment,
                [program("tsp")],
                is_idle,
                lambda: [*processes_with(f"HOME={folder}")],
            )
        finally:
            subprocess.run(["tsp", "-K"], env=environment, check=False)


@contextlib.contextmanager
def gflow() -> Iterator[Queue]:
    with sandbox() as (folder, environment):
        port = free_port()
        config = folder / ".config/gflow/gflow.toml"
        config.parent.mkdir(parents=True)
        # Its faster executor; the default opens a tmux session for each job.
        config.write_text(f'[daemon]\nhost = "127.0.0.1"\nport = {port}\n[executor]\ntype = "process"\n')
        server = subprocess.Popen(["gflowd"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

        def is_idle() -> bool:
            # It lists a job as running for many seconds after its end, which is not held against it.
            listed = subprocess.run(
                ["gqueue", "-s", "Queued", "-o", "csv"], env=environment, capture_output=True, text=True
            )
            return listed.returncode == 0 and "gjob" not in listed.stdout

        try:
            wait_until(is_idle)
            yield Queue("gflow", folder, environment, [program("gbatch")], is_idle, lambda: [server.pid])
        finally:
            server.terminate()
            server.wait()


def start_submitting(queue: Queue, *command: str) -> int:
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    return os.posix_spawn(queue.submit[0], [*queue.submit, *command], queue.environment, file_actions=quiet)


def finish_submitting(pid: int) -> None:
    if os.waitpid(pid, 0)[1] != 0:
        raise RuntimeError("a submission failed")


def start_latency_ms(queue: Queue) -> float:
    """From starting the submit command until the job, a `touch` of a named pipe, has run."""
    pipe = queue.folder / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    begun = time.perf_counter()
    client = start_submitting(queue, "/usr/bin/touch", str(pipe))
    if not select.select([reader], [], [], 60)[0]:
        raise TimeoutError(f"{queue.name} did not start the job")
    latency = time.perf_counter() - begun
    finish_submitting(client)
    os.close(reader)
    pipe.unlink()
    wait_until(queue.is_idle)
    return latency * 1000


def submit_many(queue: Queue, count: int, command: str) -> None:
    loop = f"for i in $(seq {count}); do {shlex.join(queue.submit)} {command} || exit; done"
    subprocess.run(["bash", "-c", loop], env=queue.environment, stdout=subprocess.DEVNULL, check=True)


def jobs_per_second(queue: Queue, count: int) -> float:
    """One shell submits no-op jobs one after another; the clock stops when each has left its empty file."""
    marks = Path(tempfile.mkdtemp(dir=queue.folder))
    begun = time.perf_counter()
    submit_many(queue, count, f"/usr/bin/touch {shlex.quote(str(marks))}/$i")
    wait_until(lambda: len(os.listdir(marks)) == count)
    rate = count / (time.perf_counter() - begun)
    wait_until(queue.is_idle)
    return rate


def sweep_jobs_per_second(queue: Queue, count: int) -> float:
    """As above, but all in one `submit`."""
    marks = Path(tempfile.mkdtemp(dir=queue.folder))
    points = "n=" + ",".join(map(str, range(count)))
    begun = time.perf_counter()
    output(queue.environment, *queue.submit[:-1], "--each", points, "--", "/usr/bin/touch", f"{marks}/{{n}}")
    # Listing a large folder all along would take a tenth of the machine.
    wait_until((marks / str(count - 1)).exists)
    wait_until(lambda: len(os.listdir(marks)) == count)
    rate = count / (time.perf_counter() - begun)
    wait_until(queue.is_idle)
    return rate


def sweeps(jobs: int, length: int) -> None:
    with gpuyard("gpuyard") as gpu, gpuyard("gpuyard", "--gpus", "0") as cpu, task_spooler() as tsp:

        def spooled() -> float:
            # It slows down as its list of finished jobs grows.
            output(tsp.environment, "tsp", "-C")
            return jobs_per_second(tsp, jobs)

        rates = [[sweep_jobs_per_second(gpu, length), sweep_jobs_per_second(cpu, length), spooled()] for _ in range(3)]
        print("\n| | gpuyard, a GPU each | gpuyard, `--gpus 0` | task-spooler |\n|---|---:|---:|---:|")
        row("No-op jobs a second, in a sweep", [statistics.median(column) for column in zip(*rates, strict=True)], 0)


def sweep_seconds(length: int) -> float:
    with gpuyard("gpuyard") as queue:
        (queue.folder / "sweep").write_text("".join(f"sleep 1h {number}\n" for number in range(length)))
        begun = time.perf_counter()
        output(queue.environment, *queue.submit[:-1], "--from", str(queue.folder / "sweep"))
        return time.perf_counter() - begun


def memory_mib(pids: list[int], *fields: str) -> float:
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.split(":")[0] in fields) / 1024


def with_spawner(pids: list[int]) -> list[int]:
    """A daemon's spawner has no environment to be found by. It only sleeps between jobs, and soon exits."""
    pgrep = ["pgrep", "-P", ",".join(map(str, pids)), "-x", "gpuyard-spawner"]
    return [*pids, *map(int, subprocess.run(pgrep, capture_output=True, check=False).stdout.split())]


def cpu_seconds(pids: list[int]) -> float:
    """By each process's own clock, which still counts the threads that have ended."""
    total, clock = 0.0, ctypes.c_int()
    for pid in pids:
        if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise OSError(error, f"process {pid} has no clock")
        total += time.clock_gettime(clock.value)
    return total


def cpu_percent(pids: list[list[int]], seconds: float) -> list[float]:
    before = [cpu_seconds(group) for group in pids]
    time.sleep(seconds)
    return [(cpu_seconds(group) - earlier) / seconds * 100 for group, earlier in zip(pids, before, strict=True)]


def busy_and_stolen_ticks() -> tuple[int, int]:
    user, nice, system, _, _, interrupts, soft, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return user + nice + system + interrupts + soft + stolen, stolen


def row(title: str, values: list[float], digits: int) -> None:
    print(f"| {title} | {' | '.join(f'{value:.{digits}f}' for value in values)} |", flush=True)


def compare(rounds: int, jobs: int, idle_seconds: float) -> None:
    with (
        gpuyard("gpuyard, a GPU each") as gpu,
        gpuyard("gpuyard, `--gpus 0`", "--gpus", "0") as cpu,
        task_spooler() as tsp,
        gflow() as flow,
    ):
        queues = [gpu, cpu, tsp, flow]
        print(f"| | {' | '.join(queue.name for queue in queues)} |\n|---|{'---:|' * len(queues)}")
        # The tools take turns, so that a slow moment of the machine falls on all alike.
        latencies = [[start_latency_ms(queue) for queue in queues] for _ in range(rounds)]
        row("Submit to start, median (ms)", [statistics.median(column) for column in zip(*latencies, strict=True)], 1)
        rates = [[jobs_per_second(queue, jobs) for queue in queues] for _ in range(3)]
        row("No-op jobs a second", [statistics.median(column) for column in zip(*rates, strict=True)], 0)
        row("Idle CPU (% of a core)", cpu_percent([queue.server_pids() for queue in queues], idle_seconds), 3)


def footprint(idle_seconds: float) -> None:
    """Each tool alone, so that no other copy of its program shares its pages."""
    sizes = []
    for tool in (gpuyard("gpuyard"), gpuyard("gpuyard", "--gpus", "0"), task_spooler(), gflow()):
        with tool as queue:
            jobs_per_second(queue, 100)
            sizes.append(memory_mib(with_spawner(queue.server_pids()), "Pss"))
    row("Idle memory (MiB, proportional)", sizes, 1)

    with gpuyard("gpuyard") as queue:
        submit_many(queue, 8, "testjob --alloc 1G --hold 1h")
        wait_until(lambda: output(queue.environment, "gpuyard", "gpus").count("1.7G/") == 8)
        jobs = [pid for pid, name in processes_with(f"HOME={queue.folder}").items() if name == "testjob"]
        shims = [int(Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[1]) for pid in jobs]
        print("\n| gpuyard alone | |\n|---|---:|")
        row(
            "Private memory of a shim (MiB)",
            [max(memory_mib([shim], "Private_Clean", "Private_Dirty") for shim in shims)],
            2,
        )
        row("CPU with a job on each GPU (% of a core)", cpu_percent([queue.server_pids()], idle_seconds), 3)


def submit_ms(queue: Queue) -> float:
    begun = time.perf_counter()
    finish_submitting(start_submitting(queue, "sleep", "1h"))
    return (time.perf_counter() - begun) * 1000


def long_queue(length: int, rounds: int) -> None:
    with gpuyard("short") as short, gpuyard("alike") as alike, gpuyard("varied") as varied:
        queues = [short, alike, varied]
        for queue in queues:
            submit_many(queue, 8, "sleep 1h")
        submit_many(alike, length, "sleep 1h")
        varied.submit.pop()
        submit_many(varied, length, "--mem ${i}M -- sleep 1h")
        times = [[submit_ms(queue) for queue in queues] for _ in range(rounds)]
        titles = [
            f"0 to {rounds - 1} jobs queued",
            f"{length:,} equal jobs queued",
            f"{length:,} different jobs queued",
        ]
        for title, column in zip(titles, zip(*times, strict=True), strict=True):
            row(f"`submit` with {title}, median (ms)", [statistics.median(column)], 2)
        row(
            f"Memory with {length:,} different jobs queued (MiB, resident)",
            [memory_mib(with_spawner(varied.server_pids()), "Rss")],
            1,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    quick = parser.parse_args().quick
    rounds, jobs, idle_seconds, queued = (3, 10, 1, 50) if quick else (101, 300, 20, 10_000)
    before = busy_and_stolen_ticks()
    compare(rounds, jobs, idle_seconds)
    busy, stolen = (now - then for now, then in zip(busy_and_stolen_ticks(), before, strict=True))
    footprint(idle_seconds)
    long_queue(queued, rounds)
    row(f"Queueing a sweep of {queued:,}, median (s)", [statistics.median(map(sweep_seconds, [queued] * 3))], 2)
    sweeps(jobs, queued)
    print(f"\nA hypervisor took {stolen / busy:.0%} of the CPU time that the comparison wanted.")


if __name__ == "__main__":
    main()
