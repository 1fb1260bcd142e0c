"""Marks training phases in a framework that gpuyard doesn't know. See docs/hook.md."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from _gpuyard import ring
from _gpuyard.recorder import RECORDER

__all__ = ["phase", "step"]


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Counts the time inside as DataLoading, GpuCompute, NcclCollective, OptimizerStep or Unknown."""
    if name not in ring.PHASES:
        raise ValueError(f"{name!r} is no phase; they are {', '.join(ring.PHASES)}")
    RECORDER.take_over()
    previous = RECORDER.enter(ring.PHASES.index(name))
    try:
        yield
    finally:
        RECORDER.enter(previous)


def step() -> None:
    """Counts one training step as finished."""
    RECORDER.count_step()
