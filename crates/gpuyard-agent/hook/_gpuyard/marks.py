"""What `gpuyard.phase` and `gpuyard.step` do in a job. Packages of other releases call these too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from . import ring
from .recorder import RECORDER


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
