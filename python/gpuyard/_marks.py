"""The phase marks. The hook does the recording, since its format belongs to the program that started the job."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any, Literal

Phase = Literal["DataLoading", "GpuCompute", "NcclCollective", "OptimizerStep", "Unknown"]


@functools.cache
def _hook() -> Any:
    try:
        return importlib.import_module("_gpuyard.marks")
    except ImportError:
        return None


@contextlib.contextmanager
def phase(name: Phase) -> Iterator[None]:
    """Counts the time inside as this phase. Outside gpuyard it does nothing."""
    with _hook().phase(name) if _hook() else contextlib.nullcontext():
        yield


def step() -> None:
    """Counts one training step as finished. Outside gpuyard it does nothing."""
    if _hook():
        _hook().step()
