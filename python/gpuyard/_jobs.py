"""Jobs that run commands."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypedDict

from ._program import TIMED_OUT, Error, JobFailed, Timeout, answer, ask, failure, run

if TYPE_CHECKING:
    from typing_extensions import Unpack

ENDED = ("succeeded", "failed", "cancelled", "lost")
# Linux limits a command's length.
MOST_IDS = 2000
QUEUE_VARIABLES = ("HOME", "XDG_STATE_HOME", "GPUYARD_HOME", "GPUYARD_HOST")


class Options(TypedDict, total=False):
    """The options of `gpuyard submit`, the job's folder, and variables to add. A number for a time is in seconds."""

    gpus: int | None
    mem: str | None
    model: str | Sequence[str] | None
    pin: int | str | Sequence[int | str] | None
    exclude: int | str | Sequence[int | str] | None
    cpus: float | None
    ram: str | None
    name: str | None
    priority: int | None
    time: str | float | timedelta | None
    begin: str | None
    after: Job | int | Sequence[Job | int] | None
    after_group: str | None
    retries: int | None
    move: str | None
    signal: str | None
    grace: str | float | timedelta | None
    uuids: bool | None
    group: str | None
    max_running: int | None
    notify: str | None
    notify_on: str | Sequence[str] | None
    notify_group: str | None
    output: str | os.PathLike[str] | None
    snapshot: bool | None
    cwd: str | os.PathLike[str] | None
    env: Mapping[str, str] | None
    project: str | None
    server: str | None


class Job:
    """A job, by its id. Each property asks the daemon."""

    def __init__(self, id: int, server: str | None = None) -> None:
        self.id = id
        self.server = server

    def __repr__(self) -> str:
        return f"gpuyard.Job({self.id}, server={self.server!r})" if self.server else f"gpuyard.Job({self.id})"

    def __str__(self) -> str:
        """As the program takes it."""
        return f"{self.server}:{self.id}" if self.server else str(self.id)

    def info(self) -> dict[str, Any]:
        """What `gpuyard show --json` prints."""
        found: dict[str, Any] = ask("show", str(self))
        return found

    @property
    def state(self) -> str:
        return str(self.info()["state"])

    @property
    def exit_code(self) -> int | None:
        code: int | None = self.info()["exit_code"]
        return code

    def wait(self, timeout: float | None = None, *, check: bool = False) -> Job:
        """Returns the job once it has ended. With `check`, one that didn't succeed raises `JobFailed`."""
        limit = [] if timeout is None else [f"--timeout={duration(timeout)}"]
        result = run("wait", "--json", *limit, str(self))
        if result.returncode == TIMED_OUT:
            raise Timeout(f"job {self} hasn't ended after {timeout} seconds; wait again, or cancel it", "timed_out")
        [ended] = answer(result)
        if check and ended["state"] != "succeeded":
            raise job_failure(ended)
        return self

    def logs(self, lines: int | None = None) -> str:
        """Its output so far, or only the last `lines` of it."""
        result = run("logs", *([] if lines is None else [f"--lines={lines}"]), str(self))
        if result.returncode != 0:
            # `logs` has no JSON, so this is what raises an error with a code.
            self.info()
            raise failure(result)
        return result.stdout.decode(errors="replace")

    def cancel(self) -> None:
        """Returns once its processes are gone. A job that has ended is left as it is."""
        cancel([self])


def submit(argv: Sequence[str | float | os.PathLike[str]], **options: Unpack[Options]) -> Job:
    """Queues a program with its arguments, which no shell reads."""
    if isinstance(argv, (str, bytes)):
        raise TypeError(f"argv is a list of words, not one text; for a shell's command, pass ['sh', '-c', {argv!r}]")
    [queued] = ask("submit", *flags(options), "--", *map(word, argv), **context(options))
    return Job(queued["id"], queued["server"])


def submit_all(commands: Sequence[Sequence[str]], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Queues all of them in one request, or none."""
    lines = os.fsencode("".join(f"exec {shlex.join(command)}\n" for command in commands))
    return list(ask("submit", *flags(options), "--from=-", stdin=lines, **context(options)))


def cancel(jobs: Sequence[Job]) -> None:
    # The last go first, or they would start as the earlier ones make room.
    for end in range(len(jobs), 0, -MOST_IDS):
        some = jobs[max(0, end - MOST_IDS) : end]
        result = run("cancel", *(str(job) for job in some))
        if result.returncode != 0 and any(job.state not in ENDED for job in some):
            raise failure(result)


def job_failure(ended: Mapping[str, Any]) -> Error:
    reason = f" ({ended['reason']})" if ended["reason"] else ""
    job = Job(ended["id"], ended.get("server"))
    message = f"job {job} ended as {ended['state']}{reason}; see `gpuyard logs {job}`"
    return JobFailed(message, ended["state"])


def flags(options: Mapping[str, Any]) -> list[str]:
    # A job on another server gets only the variables that are named. Their values stay out of the command line.
    words = [f"--env={name}" for name in options.get("env") or {} if options.get("server")]
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"{name!r} is no option of a job; they are {', '.join(Options.__annotations__)}")
        if name in ("cwd", "env") or value is None or value is False or value in ([], ()):
            continue
        flag = "--" + name.replace("_", "-")
        if name in ("time", "grace"):
            value = duration(value)
        words.append(flag if value is True else f"{flag}={word(value)}")
    return words


def context(options: Mapping[str, Any]) -> dict[str, Any]:
    """A job gets the folder and environment of the `gpuyard submit` that queues it."""
    variables = options.get("env") or {}
    for name in QUEUE_VARIABLES:
        if name in variables and variables[name] != os.environ.get(name):
            raise ValueError(f"env can't change {name}, which chooses the queue; have the job itself set it")
    return {"cwd": options.get("cwd"), "env": {**os.environ, **variables}}


def word(value: object) -> str:
    if isinstance(value, (bytes, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return ",".join(map(word, value))
    return str(value)


def duration(value: str | float | timedelta) -> str:
    if isinstance(value, str):
        return value
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return f"{max(1, math.ceil(seconds * 1000))}ms"
