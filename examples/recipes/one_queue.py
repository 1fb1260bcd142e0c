"""One queue over several servers: Dask offers each line of a file to each server's gpuyard in turn, until it starts.

    python one_queue.py commands.txt gpu1 gpu2 gpu3

Each server needs this file in the same folder below your home, and `pip install distributed cryptography`.
"""

import argparse
import asyncio
import json
import shlex
import subprocess
import sys
from pathlib import Path

import dask
from distributed import Client, Future, LocalCluster, Security, Worker, as_completed, get_client, get_worker


def gpuyard(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["gpuyard", *words], capture_output=True, text=True, check=False)


def attempt(number: int, line: str, options: list[str], patience: float) -> tuple[str, str]:
    """Runs on a worker. Gives the job's state and name, or `busy` and the server if it found no room."""
    scheduler, server = get_client(), str(get_worker().name)
    # Dask repeats a task whose worker or result it has lost, while the job goes on under gpuyard.
    if earlier := scheduler.get_metadata(["sent", str(number)], None):
        return "unknown", earlier
    scheduler.set_metadata(["sent", str(number)], server)
    queued = gpuyard("submit", *options, "--", "sh", "-c", line)
    if queued.returncode:
        return "refused", f"{server} ({queued.stderr.strip()})"
    job = queued.stdout.strip()
    # Only a job that has not started can be held, so one that is cancelled here has never run.
    if gpuyard("wait", f"--timeout={patience}s", job).returncode == 124 and gpuyard("hold", job).returncode == 0:
        gpuyard("cancel", "--reason=it is offered to another server", job)
        scheduler.set_metadata(["sent", str(number)], None)
        return "busy", server
    gpuyard("wait", job)
    return json.loads(gpuyard("show", "--json", job).stdout)["state"], f"{server}:{job}"


async def work() -> None:
    """Runs on a server, for as long as its `ssh` lasts. The keys come on standard input, which nobody else can read."""
    given = json.loads(sys.stdin.readline())
    threads = given["slots"] * max(1, len(json.loads(gpuyard("gpus", "--json").stdout)))
    security = Security(require_encryption=True, **given["keys"])
    async with Worker(given["scheduler"], name=given["name"], nthreads=threads, security=security, dashboard=False):
        await asyncio.to_thread(sys.stdin.read)


def start_worker(ssh: list[str], name: str, given: dict[str, object]) -> subprocess.Popen[str]:
    folder = Path.cwd().relative_to(Path.home())
    login = f"cd {shlex.quote(str(folder))} && exec python3 one_queue.py --worker"
    worker = subprocess.Popen(
        [*ssh, name, shlex.join(["bash", "-lc", login])], stdin=subprocess.PIPE, stdout=sys.stderr, text=True
    )
    print(json.dumps(given | {"name": name}), file=worker.stdin, flush=True)
    return worker


def address_towards(ssh: list[str], name: str) -> str:
    """This machine's, as a server sees it."""
    return subprocess.check_output([*ssh, name, "echo $SSH_CLIENT"], text=True).split()[-3]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", type=Path)
    parser.add_argument("servers", nargs="+")
    parser.add_argument("--options", default="", help="for `gpuyard submit`, as in --options='--mem 20G'")
    parser.add_argument("--slots", type=int, default=1, help="how many jobs to offer for each GPU")
    parser.add_argument("--patience", type=float, default=60, help="how many seconds a job waits on one server")
    parser.add_argument("--ssh", default="ssh")
    given = parser.parse_args()
    ssh, lines = shlex.split(given.ssh), [line for line in given.commands.read_text().splitlines() if line.strip()]

    # Whoever can reach a worker can run code as you, so every connection needs these keys.
    security = Security.temporary()
    names = ["tls_ca_file", *(f"tls_{role}_{part}" for role in ("worker", "client") for part in ("cert", "key"))]
    keys = {name: getattr(security, name) for name in names}
    dask.config.set({"distributed.scheduler.allowed-failures": 1000})
    cluster = LocalCluster(n_workers=0, host="0.0.0.0", security=security, dashboard_address="127.0.0.1:0")
    port = cluster.scheduler_address.rpartition(":")[2]
    workers = []
    for name in given.servers:
        scheduler = f"tls://{address_towards(ssh, name)}:{port}"
        workers.append(start_worker(ssh, name, {"scheduler": scheduler, "keys": keys, "slots": given.slots}))

    with cluster, Client(cluster, security=security) as client:
        client.wait_for_workers(len(workers), timeout=120)

        def offer(number: int, servers: list[str] | None = None) -> None:
            task = (attempt, number, lines[number], shlex.split(given.options), given.patience)
            future = client.submit(*task, pure=False, workers=servers, allow_other_workers=bool(servers))
            numbers[future] = number
            pending.add(future)

        numbers: dict[Future, int] = {}
        pending, failures = as_completed(), 0
        for number in range(len(lines)):
            offer(number)
        for future in pending:
            number, (state, place) = numbers.pop(future), future.result()
            if state == "busy":
                offer(number, [given.servers[(given.servers.index(place) + 1) % len(given.servers)]])
            else:
                print(state, place, lines[number], flush=True)
                failures += state != "succeeded"
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(work()) if sys.argv[1:] == ["--worker"] else main())
