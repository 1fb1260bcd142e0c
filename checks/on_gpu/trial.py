"""One check's private daemon, and what the check has found so far."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MIB = 1 << 20
PROGRAMS = Path(__file__).parent.parent / "programs"


class Mismatch(Exception):
    """The check has failed, and can't go on."""


class Unavailable(Exception):
    """This machine lacks what the check needs."""


def program(name: str, *arguments: object) -> list[str]:
    return [sys.executable, str(PROGRAMS / name), *map(str, arguments)]


def eventually(condition: Callable[[], object], otherwise: Callable[[], str], seconds: int = 50) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise Mismatch(otherwise())
        time.sleep(0.1)


class Trial:
    def __init__(self, binary: str, home: Path) -> None:
        self.binary, self.home = binary, home
        self.environment = {**os.environ, "GPUYARD_HOME": str(home)}
        self.found: dict[str, Any] = {"failures": [], "figures": {}, "skipped": None, "finished": False}
        self.save()

    def save(self, **changes: object) -> None:
        """Findings go to a file at once, so that those of a check that hangs are kept."""
        self.found.update(changes)
        (self.home / "draft.json").write_text(json.dumps(self.found))
        (self.home / "draft.json").rename(self.home / "found.json")

    def load(self) -> Any:
        return json.loads((self.home / "found.json").read_text())

    def note(self, **figures: object) -> None:
        self.save(figures={**self.found["figures"], **figures})

    def expect(self, holds: object, otherwise: str) -> None:
        """The check goes on after a failure, since the next run on a GPU may be far off."""
        if not holds:
            self.save(failures=[*self.found["failures"], otherwise])

    def attempt(self, *arguments: str, seconds: float | None = None) -> subprocess.CompletedProcess[str]:
        command = [self.binary, *arguments]
        return subprocess.run(
            command, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds
        )

    def gpuyard(self, *arguments: str) -> str:
        result = self.attempt(*arguments)
        if result.returncode:
            raise Mismatch(f"gpuyard {' '.join(arguments)}: {result.stdout}{result.stderr}")
        return result.stdout

    def ask(self, *arguments: str) -> Any:
        return json.loads(self.gpuyard(*arguments, "--json"))

    def submit(self, *arguments: str) -> str:
        return self.gpuyard("submit", *arguments).strip()

    def device(self, job: str) -> Any:
        """The job's first GPU or MIG instance, as it is now."""
        return self.device_with(self.ask("show", job)["gpu_uuids"][0])

    def device_with(self, uuid: str) -> Any:
        devices = [device for gpu in self.ask("gpus") for device in [gpu, *gpu["mig_instances"]]]
        return next(device for device in devices if device["uuid"] == uuid)

    def goes_on(self, job: str) -> None:
        """Returns once the job has found its GPU memory unchanged, which it tells by a file."""
        file = self.home / f"checked-{job}"

        def has_checked() -> bool:
            if (shown := self.ask("show", job))["ended_ms"] is not None:
                raise Mismatch(f"the job has ended: {shown['reason']}\n{self.gpuyard('logs', job)}")
            return file.exists()

        # The first may be of a check that was made before.
        for _ in range(2):
            file.unlink(missing_ok=True)
            eventually(has_checked, lambda: f"the job doesn't check its memory: {self.gpuyard('logs', job)}")

    def kill_daemon(self) -> None:
        os.kill(self.ask("daemon", "status")["pid"], signal.SIGKILL)

    def daemon_log(self) -> list[str]:
        logs = self.home.rglob("daemon.log")
        return [line for log in logs for line in log.read_text(errors="replace").splitlines()[-20:]]

    def clean_up(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            listed = json.loads(self.attempt("ps", "--json", seconds=5).stdout or "[]")
            if listed:
                self.attempt("cancel", *(str(job["id"]) for job in listed), seconds=20)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.attempt("daemon", "stop", seconds=10)
