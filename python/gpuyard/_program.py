"""Runs the `gpuyard` program, and turns its failures into exceptions."""

from __future__ import annotations

import functools
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

TIMED_OUT = 124


class Error(Exception):
    """Something that gpuyard refused or couldn't do. `code` is for programs, and the text is for people."""

    def __init__(self, message: str, code: str = "unknown") -> None:
        super().__init__(message)
        self.code = code


class JobFailed(Error):
    """A job ended without succeeding. `code` is its state: `failed`, `cancelled` or `lost`."""


class Timeout(Error, TimeoutError):
    """A wait ran out of time. The job goes on."""


@functools.cache
def program() -> str:
    """The wheel's own comes first, since a venv that isn't activated is not on the PATH."""
    packages = Path(__file__).parent.parent
    for record in packages.glob("gpuyard-*.dist-info/RECORD"):
        for line in record.read_text(encoding="utf-8").splitlines():
            path = packages / line.split(",")[0]
            if path.name == "gpuyard" and path.is_file():
                return str(path.resolve())
    if found := shutil.which("gpuyard"):
        return found
    raise Error("can't find the gpuyard program; install the wheel with pip, or put it on the PATH", "no_program")


def run(*words: str, stdin: bytes = b"", **context: Any) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run([program(), *words], input=stdin, capture_output=True, check=False, **context)


def failure(result: subprocess.CompletedProcess[bytes]) -> Error:
    said = result.stderr.decode(errors="replace").strip()
    return Error(said or f"`gpuyard {result.args[1]}` ended with status {result.returncode}, and said nothing")


def answer(result: subprocess.CompletedProcess[bytes]) -> Any:
    """The status doesn't tell, since `wait` also exits 1 for a job that failed."""
    try:
        found = json.loads(result.stdout)
    except ValueError:
        raise failure(result) from None
    if isinstance(found, dict) and "error" in found:
        raise Error(found["error"]["message"], found["error"]["code"])
    return found


def ask(verb: str, *words: str, **context: Any) -> Any:
    return answer(run(verb, "--json", *words, **context))
