"""The GPU's side. Kernels run later than they are launched, so the host's phases don't say when the GPU is idle.

An event goes into the stream at each change of phase. The time between two, on the GPU's clock, is what that phase
cost the GPU: for loading data, which launches nothing, exactly how long the GPU had nothing to do.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from . import ring

# A host that is further ahead than this isn't timed until the GPU has caught up.
MOST_PENDING = 512
COLLECT_EVERY = 16
ALLOCATOR_FIGURES = (
    "reserved_bytes.all.current",
    "allocated_bytes.all.peak",
    "inactive_split_bytes.all.current",
    "num_alloc_retries",
    "num_ooms",
)


class DeviceTimer:
    # Of CUDA graphs, on any thread and any GPU.
    captures = 0

    def __init__(self, cuda: Any, index: int, words: Any) -> None:
        self.cuda, self.index, self.words = cuda, index, words
        self.phase: int | None = None
        # Each event, and the phase that it begins, which is None before a gap.
        self.pending: deque[tuple[Any, int | None]] = deque()
        self.spare: list[Any] = []
        self.marks = 0

    @classmethod
    def if_in_use(cls, cuda: Any, words: Any) -> DeviceTimer | None:
        """An event on a GPU that the job hasn't touched would make a context there, which takes memory."""
        if not cuda.is_initialized():
            return None
        sizes = {index: cuda.memory_allocated(index) for index in range(cuda.device_count())}
        index = max(sizes, key=sizes.__getitem__)
        if not sizes[index]:
            return None
        words[ring.FLAGS] |= ring.USES_GPU
        return cls(cuda, index, words)

    def mark(self, phase: int) -> None:
        if phase == self.phase:
            return
        stream = self.cuda.current_stream(self.index)
        # While a graph is captured, an event would become part of it, and a query would spoil it.
        is_capturing = self.captures or (
            self.cuda.current_device() == self.index and self.cuda.is_current_stream_capturing()
        )
        self.marks += 1
        if not is_capturing and self.marks % COLLECT_EVERY == 0:
            self.collect()
        if is_capturing or len(self.pending) >= MOST_PENDING:
            self.phase = None
            if self.pending:
                self.pending[-1] = (self.pending[-1][0], None)
            return
        event = self.spare.pop() if self.spare else self.cuda.Event(enable_timing=True)
        event.record(stream)
        self.pending.append((event, phase))
        self.phase = phase

    def collect(self) -> None:
        """Never waits for the GPU."""
        pending = self.pending
        while len(pending) > 1 and pending[1][0].query() and pending[0][0].query():
            start, phase = pending.popleft()
            if phase is not None:
                self.words[ring.DEVICE + phase] += max(0, int(start.elapsed_time(pending[0][0]) * 1e6))
            self.spare.append(start)

    def read_allocator(self) -> None:
        figures = self.cuda.memory_stats(self.index)
        if all(name in figures for name in ALLOCATOR_FIGURES):
            for position, name in enumerate(ALLOCATOR_FIGURES):
                self.words[ring.ALLOCATOR + position] = max(0, figures[name])
            self.words[ring.FLAGS] |= ring.HAS_ALLOCATOR
