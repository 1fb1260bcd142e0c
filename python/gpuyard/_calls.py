"""The files in which a call goes to its job, and its outcome comes back.

Call N is `N.call` and its outcome is `N.outcome`, in a folder that only its owner can open. The caller keeps that
folder locked, so a job can tell whether anybody still waits for it.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import marshal
import os
import pickle
import shutil
import sys
import tempfile
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ._program import Error


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in a job."""


class Folder:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="gpuyard-calls-")).absolute()
        self.lock = os.open(self.path, os.O_RDONLY)
        # Some network file systems can't lock a folder. Jobs then take the caller to be there.
        with contextlib.suppress(OSError):
            fcntl.flock(self.lock, fcntl.LOCK_EX)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self.lock)


@functools.cache
def pickler_class() -> Any:
    """Made on first use, since the rest of the package works without cloudpickle."""
    try:
        import cloudpickle
    except ImportError:
        raise Error("running functions takes cloudpickle; install it with pip", "no_cloudpickle") from None

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            # cloudpickle would drop the file's name, which tracebacks and `inspect.getsource` need.
            if isinstance(value, types.CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    return Pickler


def dumps(value: object, what: str) -> bytes:
    pickled = io.BytesIO()
    pickler = pickler_class()(pickled)
    try:
        pickler.dump(value)
        return pickled.getvalue()
    except Exception as error:
        advice = "use plain data in place of open files, locks and connections"
        raise Error(f"{what} can't be pickled ({error}); {advice}", "not_picklable") from error


def write(path: Path, contents: object) -> None:
    draft = path.with_suffix(".draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        pickle.dump(contents, file)
    draft.rename(path)


def import_path() -> list[str]:
    """If this process is a job, its hook and its copy of a snapshot are not for other jobs, and may not last."""
    entries = [Path(os.path.abspath(entry)) for entry in sys.path if "/gpuyard-hook-" not in str(entry)]
    if "GPUYARD_SNAPSHOT_COPY" in os.environ:
        root, copy = Path(os.environ["GPUYARD_SNAPSHOT_ROOT"]), Path(os.environ["GPUYARD_SNAPSHOT_COPY"]).resolve()
        entries = [root / entry.relative_to(copy) if entry.is_relative_to(copy) else entry for entry in entries]
    return list(map(str, entries))


def write_call(path: Path, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    # The job needs our import path before it can load the function.
    write(path, (import_path(), dumps((function, args, kwargs), "the function or one of its arguments")))


def remove_call(path: Path) -> None:
    for suffix in (".call", ".outcome", ".draft"):
        path.with_suffix(suffix).unlink(missing_ok=True)


def read_outcome(path: Path, job: int) -> tuple[Any, BaseException | None] | None:
    """A value or an exception, or None if the job left neither."""
    try:
        pickled, trace = pickle.loads(path.with_suffix(".outcome").read_bytes())
    except FileNotFoundError:
        return None
    try:
        outcome = pickle.loads(pickled)
    except Exception as error:
        what = f"its exception, {trace.splitlines()[-1]}," if trace else "its result"
        outcome = Error(f"job {job} ended, but {what} can't be unpickled here ({error})", "not_picklable")
        if not trace:
            outcome.__cause__ = error
            return None, outcome
    if not trace:
        return outcome, None
    outcome.__cause__ = RemoteTraceback(f"in job {job}:\n{trace.rstrip()}")
    return None, outcome


def is_abandoned(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        finally:
            os.close(descriptor)
    return False


def load_call(path: Path) -> Callable[[], Any]:
    callers, pickled = pickle.loads(path.read_bytes())
    sys.path[:] = [*callers, *(entry for entry in sys.path if entry not in callers)]
    function, args, kwargs = pickle.loads(pickled)
    return functools.partial(function, *args, **kwargs)


def run_call(path: Path) -> int:
    """The job's side. Returns its exit status."""
    if not path.exists():
        print(f"gpuyard: {path} is gone, as its Executor is done with it; submit the function again", file=sys.stderr)
        return 1
    # Lightning starts its other ranks by running this command again. The outcome is the first rank's.
    if os.environ.get("GPUYARD_CALL") == str(path):
        load_call(path)()
        return 0
    os.environ["GPUYARD_CALL"] = str(path)
    outcome = path.with_suffix(".outcome")
    # An earlier attempt's.
    outcome.unlink(missing_ok=True)
    try:
        result = dumps(load_call(path)(), "the function's result")
    except BaseException as error:
        trace = traceback.format_exc()
        # gpuyard reads this to learn that a GPU ran out of memory.
        print(trace, end="", file=sys.stderr)
        try:
            pickled = dumps(error, f"the function's exception, {error!r},")
        except Error as unpicklable:
            pickled = pickle.dumps(unpicklable)
        write(outcome, (pickled, trace))
        return 1
    if is_abandoned(path.parent):
        remove_call(path)
        with contextlib.suppress(OSError):
            path.parent.rmdir()
    else:
        write(outcome, (result, None))
    return 0
