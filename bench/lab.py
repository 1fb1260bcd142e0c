"""Commands over five servers that are 20 ms away, and the web page with 64 GPUs and 10,000 jobs.

Run it as root. Needs `cargo build --release --workspace`, OpenSSH's server and ChromeDriver. Prints Markdown tables.
"""

import argparse
import asyncio
import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent / "suites"))

import browser
from placement import header, row
from queues import BUILD, cpu_percent, wait_until
from rig import Node
from ssh_lab import Lab

ONE_WAY_SECONDS = 0.010


async def relay(host: str) -> None:
    """A ProxyCommand that delays each direction, since not every kernel has netem."""
    loop = asyncio.get_running_loop()
    theirs, to_them = await asyncio.open_connection(host, 22)
    ours = asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(ours), sys.stdin)

    def to_us(piece: bytes) -> None:
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()

    async def carry(source: asyncio.StreamReader, write: Callable[[bytes], None]) -> None:
        while piece := await source.read(1 << 16):
            loop.call_later(ONE_WAY_SECONDS, write, piece)

    tasks = [asyncio.create_task(carry(ours, to_them.write)), asyncio.create_task(carry(theirs, to_us))]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


@contextlib.contextmanager
def machine(gpus: int) -> Iterator[Any]:
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "bin").mkdir()
        for program in ("gpuyard", "testjob"):
            shutil.copy(BUILD / program, folder / "bin")
        node = Node(folder, gpus)
        try:
            yield node
        finally:
            node.clean_up()


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def servers(rounds: int) -> None:
    header("Five servers, 20 ms away", "Median (ms)")
    with machine(1) as node:
        lab = Lab(node, dict.fromkeys("abcde", 8))
        try:
            lab.configure_ssh(f"ProxyCommand {sys.executable} {Path(__file__).resolve()} --relay %h")
            for name, server in lab.servers.items():
                server.user.ok("submit", "--each", "n=1..20", "--", "sleep", "3600.{n}")
                lab.laptop.ok("--server", name, "gpus")
            actions: dict[str, Callable[[], object]] = {
                "`--server all ps`": lambda: lab.laptop.ok("--server", "all", "ps"),
                "`--server a ps`": lambda: lab.laptop.ok("--server", "a", "ps"),
                "`--server any submit`": lambda: lab.laptop.ok("--server", "any", "submit", "true"),
            }
            for name, action in actions.items():
                row(name, f"{statistics.median(milliseconds(action) for _ in range(rounds)):.0f}")
            lab["e"].set_link("down")
            row("`--server all ps`, with one down", f"{milliseconds(actions['`--server all ps`']):.0f}")
        finally:
            lab.clean_up()


def page(jobs: int, rounds: int, seconds: float) -> None:
    header(f"The page, with 64 GPUs and {jobs:,} jobs", "")
    with machine(64) as node:
        user = node.user()
        user.ok("submit", "--each", f"n=1..{jobs}", "--time", "9h", "--", "sleep", "3600.{n}")
        wait_until(lambda: user.json("daemon", "status")["running_jobs"] == 64)
        daemon = user.json("daemon", "status")["pid"]
        web = user.start("gpuyard", "web", "--listen", 0, stdout=subprocess.PIPE)
        url = web.stdout.readline().strip()
        time.sleep(seconds / 20)
        [alone] = cpu_percent([[daemon]], seconds / 4)
        with browser.page("about:blank") as send:

            def until(test: str) -> float:
                """By the page's own clock, which starts with its request."""
                script = f"const look = () => ({test}) ? arguments[0](performance.now()) : setTimeout(look, 5); look()"
                return float(send("POST", "/execute/async", {"script": script, "args": []}))

            def load(screen: str, selector: str) -> float:
                send("POST", "/url", {"url": "about:blank"})
                time.sleep(2)
                send("POST", "/url", {"url": f"{url}#{screen}"})
                return until(f"document.querySelectorAll('{selector}').length >= 64")

            def change(job: int) -> float:
                user.ok("cancel", job)
                return milliseconds(lambda: until(f"!document.querySelector('[data-id=\"{job}\"] .queued')"))

            for screen, selector in (("gpus", ".gpu"), ("timeline", ".stay"), ("jobs", ".job")):
                row(
                    f"Loading `{screen}`, median (ms)",
                    f"{statistics.median(load(screen, selector) for _ in range(rounds)):.0f}",
                )
            changes = []
            for number in range(rounds * 2):
                time.sleep(number * 0.37 % 1)
                changes.append(change(70 + number))
            row(
                "A change is shown after, median and most (ms)", f"{statistics.median(changes):.0f}, {max(changes):.0f}"
            )
            row("The daemon without the page (% of a core)", f"{alone:.2f}")
            row("The daemon and `web`, with it open", f"{cpu_percent([[daemon, web.pid]], seconds)[0]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the figures mean little")
    parser.add_argument("--relay", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.relay:
        asyncio.run(relay(options.relay))
    elif options.quick:
        servers(1)
        page(150, 1, 0.5)
    else:
        servers(21)
        page(10_000, 5, 120)


if __name__ == "__main__":
    main()
