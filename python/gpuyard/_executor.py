"""Jobs that run functions."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from . import _calls
from ._jobs import ENDED, MOST_IDS, Job, Options, cancel, flags, job_failure, submit_all
from ._program import Error, JobFailed, answer, ask, program

if TYPE_CHECKING:
    from typing_extensions import ParamSpec, Unpack

    P = ParamSpec("P")

T = TypeVar("T")
# How soon a new job is waited for, in seconds.
GLANCE = 0.1
# With a second between them.
MOST_FAILED_WAITS = 5


class Future(concurrent.futures.Future[T]):
    """It can be cancelled until its job has ended, so it never counts as `running()`. Ask `job.state` for that."""

    job: Job | None = None

    def cancel(self) -> bool:
        """Cancels the job too, and returns once its processes are gone."""
        cancel_all([self])
        return self.cancelled()


def cancel_all(futures: Iterable[Future[Any]]) -> None:
    unfinished = [future for future in futures if not future.done()]
    try:
        for future in unfinished:
            concurrent.futures.Future.cancel(future)
    finally:
        # That ran their callbacks, which may have raised.
        cancel([future.job for future in unfinished if future.job and future.cancelled()])


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    # Words for the job's command.
    labels: Sequence[str]


class Pending(NamedTuple):
    future: Future[Any]
    path: Path
    uuid: str


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


class Executor(concurrent.futures.Executor):
    """Runs each call as a job with these options, in a new process of this Python. The jobs are one group."""

    def __init__(self, **options: Unpack[Options]) -> None:
        # A misspelt option is refused at once.
        flags(options)
        if options.get("server"):
            raise ValueError("an Executor runs functions on this machine; for another server, use gpuyard.submit")
        self.group = options.get("group") or f"executor-{os.urandom(4).hex()}"
        self._options = {**options, "group": self.group}
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._pending: dict[int, Pending] = {}
        self._has_news = False
        self._is_shut_down = False
        # The folder and the thread exist only while a call is pending, so an Executor that is dropped leaves nothing.
        self._folder: _calls.Folder | None = None
        # There is no thread. `Thread.join` wouldn't do, since after Ctrl-C it takes its thread to have ended.
        self._idle = threading.Event()
        self._idle.set()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._submit([Call(fn, args, kwargs, [name_of(fn)])])[0]

    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: float | None = None, chunksize: int = 1
    ) -> Iterator[T]:
        """Queues all the calls in one request. Each is a job, whatever `chunksize` is."""
        deadline = None if timeout is None else time.monotonic() + timeout
        futures = self._submit([Call(fn, args, {}, [name_of(fn)]) for args in zip(*iterables)])

        def results() -> Iterator[T]:
            # A result that has been given out is not kept.
            futures.reverse()
            try:
                while futures:
                    yield futures[-1].result(None if deadline is None else deadline - time.monotonic())
                    futures.pop()
            finally:
                cancel_all(reversed(futures))

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """`cancel_futures` cancels the jobs that haven't started."""
        with self._lock:
            self._is_shut_down = True
            pending = dict(self._pending)
        if cancel_futures and pending:
            queued = {job["id"] for job in ask("ps", f"--group={self.group}") if job["state"] == "queued"}
            cancel_all(call.future for job, call in pending.items() if job in queued)
        if wait:
            self._idle.wait()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        try:
            if error is None:
                self.shutdown()
        finally:
            # Nothing is pending now, unless there was an exception, or Ctrl-C during that wait.
            with self._lock:
                self._is_shut_down = True
                futures = [call.future for call in self._pending.values()]
            cancel_all(futures)
            self.shutdown()

    def _submit(self, calls: Sequence[Call]) -> list[Future[Any]]:
        futures: list[Future[Any]] = [Future() for _ in calls]
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("this Executor has been shut down; make a new one")
            folder = self._folder = self._folder or _calls.Folder()
            paths = [folder.path / f"{next(self._numbers)}.call" for _ in calls]
            try:
                self._queue(calls, futures, paths)
            except BaseException:
                for path in paths:
                    _calls.remove_call(path)
                raise
            finally:
                if self._idle.is_set() and self._pending:
                    threading.Thread(target=self._watch, name=self.group).start()
                    self._idle.clear()
                elif self._idle.is_set():
                    self._tidy()
        return futures

    def _queue(self, calls: Sequence[Call], futures: Sequence[Future[Any]], paths: Sequence[Path]) -> None:
        commands, written = [], []
        for call, future, path in zip(calls, futures, paths):
            try:
                _calls.write_call(path, call.function, call.args, call.kwargs)
            except Error as error:
                future.set_exception(error)
                continue
            labels = [" ".join(label.split()) for label in call.labels]
            commands.append([sys.executable, "-m", "gpuyard._worker", str(path), *labels])
            written.append((future, path))
        if commands:
            options = {**self._options, "name": self._options.get("name") or name_of(calls[0].function)}
            for (future, path), job in zip(written, submit_all(commands, options)):
                future.job = Job(job["id"])
                self._pending[job["id"]] = Pending(future, path, job["uuid"])
            self._has_news = True

    def _tidy(self) -> None:
        if self._folder:
            self._folder.remove()
            self._folder = None

    def _watch(self) -> None:
        failures = 0
        while True:
            with self._lock:
                self._has_news = False
                ids = list(itertools.islice(self._pending, MOST_IDS))
                if not ids:
                    self._tidy()
                    self._idle.set()
                    return
            try:
                for ended in self._wait_for_any(ids):
                    self._settle(ended["id"], ended)
                failures = 0
            except Exception as error:
                failures += 1
                if failures < MOST_FAILED_WAITS:
                    time.sleep(1)
                else:
                    self._give_up(ids, error)
                    failures = 0

    def _wait_for_any(self, ids: Sequence[int]) -> list[dict[str, Any]]:
        """Returns no job if more have been submitted meanwhile."""
        command = [program(), "wait", "--any", "--json", *map(str, ids)]
        # In its own session, Ctrl-C and a notebook's interrupt don't reach it.
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        ) as process:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output = process.communicate(timeout=GLANCE)
                    return list(answer(subprocess.CompletedProcess(command, process.returncode, *output)))
                if self._has_news:
                    process.kill()
                    return []

    def _give_up(self, ids: Sequence[int], error: Exception) -> None:
        """One job that the daemon has forgotten fails a wait for all, so the others are spared."""
        try:
            alive = {job["id"] for job in ask("ps", f"--group={self.group}") if job["state"] not in ENDED}
        except Exception:
            alive = set()
        for job in [job for job in ids if job not in alive] or ids:
            self._settle(job, error)

    def _settle(self, job: int, end: Mapping[str, Any] | Exception) -> None:
        with self._lock:
            call = self._pending[job]
        value, error = None, None
        try:
            if not call.future.cancelled():
                value, error = outcome_of(job, call, end)
        except BaseException as unreadable:
            error = unreadable
        with contextlib.suppress(OSError):
            _calls.remove_call(call.path)
        with self._lock:
            del self._pending[job]
        if not call.future.set_running_or_notify_cancel():
            return
        # A callback may call `sys.exit`, which must not end the thread that the other futures depend on.
        with contextlib.suppress(SystemExit):
            if error is None:
                call.future.set_result(value)
            else:
                call.future.set_exception(error)


def outcome_of(job: int, call: Pending, end: Mapping[str, Any] | Exception) -> tuple[Any, BaseException | None]:
    """`end` is the ended job, or why it can't be waited for. A value counts however the job ended afterwards."""
    outcome = _calls.read_outcome(call.path, job)
    if isinstance(end, Exception):
        return outcome or (None, end)
    if end["uuid"] != call.uuid:
        return outcome or (None, JobFailed(f"job {job} is gone, since gpuyard's state folder was replaced", "lost"))
    if outcome and (outcome[1] is None or end["state"] != "cancelled"):
        return outcome
    if end["state"] == "succeeded":
        return None, JobFailed(f"job {job} exited before its function returned; see `gpuyard logs {job}`", "failed")
    return None, job_failure(end)
