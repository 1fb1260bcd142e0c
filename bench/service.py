"""Measures how fast the system service answers 50 clients of 5 users while 10,000 jobs are queued.

Needs `cargo build --release --workspace`, and root. Prints a Markdown table.
"""

import argparse
import json
import os
import random
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from queues import BUILD, output, row, sandbox, wait_until

UIDS = range(60001, 60006)
CLIENTS = 50
Environment = dict[str, str]


def by_command(environment: Environment, verb: str) -> None:
    program = environment["GPUYARD"]
    arguments = [program, verb, *(["--", "sleep", "1h"] if verb == "submit" else [])]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    if os.waitpid(os.posix_spawn(program, arguments, environment, file_actions=quiet), 0)[1]:
        raise RuntimeError(f"{verb} failed")


def by_socket(environment: Environment, verb: str) -> None:
    """The same requests, without starting a program for each."""
    context = {"variables": list(environment.items()), "attributes": {"umask": 0, "limits": [], "nice": 0, "cpus": []}}
    submission = {
        "token": random.getrandbits(63),
        "request": {"models": [], "viewpoint": {}},
        "options": {},
        "command": {"argv": ["sleep", "1h"], "cwd": "/"},
        "mode": {"detached": context},
    }
    request, expected = ({"submit": submission}, b"submitted") if verb == "submit" else ("overview", b"overview")
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect(f"{environment['GPUYARD_HOME']}/gpuyard.sock")
        daemon.sendall(json.dumps({"version": 4, "request": request}).encode() + b"\n")
        if not (answer := daemon.makefile("rb").readline()).startswith(b'{"' + expected):
            raise RuntimeError(answer)


def crowd(environment: Environment, ask: Callable[[Environment, str], None], pause: float, rounds: int) -> list[float]:
    """Each client takes turns at the two verbs, and pauses for a random time of that mean after each."""
    pipes = []
    begin = time.monotonic() + 0.5
    for client in range(CLIENTS):
        reader, writer = os.pipe()
        if os.fork() == 0:
            try:
                os.setuid(UIDS[client % len(UIDS)])
                random.seed()
                time.sleep(max(0, begin - time.monotonic()))
                times: dict[str, list[float]] = {"ps": [], "submit": []}
                for turn in range(2 * rounds):
                    time.sleep(random.uniform(0, 2 * pause))
                    verb, begun = ("ps", "submit")[(turn + client) % 2], time.perf_counter()
                    ask(environment, verb)
                    times[verb].append((time.perf_counter() - begun) * 1000)
                os.write(writer, json.dumps(times).encode())
            finally:
                os._exit(0)
        os.close(writer)
        pipes.append(reader)
    results = []
    for reader in pipes:
        with open(reader) as pipe:
            results.append(json.load(pipe))
    figures = [CLIENTS * 2 * rounds / (time.monotonic() - begin)]
    for verb in ("ps", "submit"):
        cuts = statistics.quantiles([taken for result in results for taken in result[verb]], n=100)
        figures += [cuts[49], cuts[98]]
    return figures


def measure(folder: Path, environment: Environment, queued: int, rounds: int) -> None:
    def jobs() -> int:
        status = json.loads(output(environment, "gpuyard", "daemon", "status", "--json"))
        return int(status["queued_jobs"] + status["running_jobs"])

    (folder / "sweep").write_text("sleep 1h\n" * (queued // len(UIDS)))
    for uid in UIDS:
        command = [environment["GPUYARD"], "submit", "--from", str(folder / "sweep")]
        subprocess.run(command, env=environment, user=uid, capture_output=True, check=True)
    print("| 50 clients | Answers a second | `ps`, median (ms) | 99th | `submit`, median (ms) | 99th |")
    print("|---|---:|---:|---:|---:|---:|")
    runs = [
        ("On the socket, without pause", by_socket, 0.0),
        ("Commands, without pause", by_command, 0.0),
        ("Commands, 5 a second each", by_command, 0.2),
    ]
    for title, ask, pause in runs:
        row(title, crowd(environment, ask, pause, rounds), 0)
    if jobs() != queued + len(runs) * CLIENTS * rounds:
        raise RuntimeError("jobs were lost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    queued, rounds = (50, 1) if parser.parse_args().quick else (10_000, 20)
    with sandbox() as (folder, environment):
        folder.chmod(0o755)
        os.chdir(folder)
        environment |= {"LD_LIBRARY_PATH": f"{folder}/node", "GPUYARD_HOME": f"{folder}/service"}
        environment["GPUYARD"] = str(shutil.copy(BUILD / "gpuyard", folder))
        output(environment, "standin", str(folder / "node"))
        service = subprocess.Popen(["gpuyard", "daemon", "run", "--system"], env=environment, stderr=subprocess.DEVNULL)
        try:
            wait_until((folder / "service/gpuyard.sock").exists)
            measure(folder, environment, queued, rounds)
        finally:
            output(
                environment,
                "gpuyard",
                "cancel",
                *(str(job["id"]) for job in json.loads(output(environment, "gpuyard", "ps", "--json"))),
            )
            service.terminate()
            service.wait()


if __name__ == "__main__":
    main()
