"""The GPU's side. Kernels run later than they are launched, so the host's phases don't say when the GPU is idle.

An event goes into the stream at each change of phase. The time between two, on the GPU's clock, is what that phase
cost the GPU: for loading data, which launches nothing, exactly how long the GPU had nothing to do.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from . import ring
from .passes import Pass

# A host that is further ahead than this isn't timed until the GPU has caught up.
MOST_PENDING = 512
COLLECT_EVERY = 16
# The two clocks differ by less than this over a gap between steps.
LEAST_WAIT_NS = 100_000
ALLOCATOR_FIGURES = (
    "reserved_bytes.all.current",
    "allocated_bytes.all.peak",
    "inactive_split_bytes.all.current",
    "num_alloc_retries",
    "num_ooms",
)


class Mark:
    """An event, and the stretch that it begins."""

    def __init__(self, event: Any, phase: int, evaluation: Pass | None) -> None:
        self.event, self.evaluation = event, evaluation
        # None before a stretch that isn't timed.
        self.phase: int | None = phase
        # The host's time in a stretch between steps, if the GPU had caught up by its end.
        self.host_ns = 0


class DeviceTimer:
    # Of CUDA graphs, on any thread and any GPU.
    captures = 0

    def __init__(self, cuda: Any, index: int, words: Any) -> None:
        self.cuda, self.index, self.words = cuda, index, words
        self.phase: int | None = None
        self.pending: deque[Mark] = deque()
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

    def mark(self, phase: int, evaluation: Pass | None, between_steps_ns: int) -> None:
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
            self.relabel(None)
            return
        if between_steps_ns > LEAST_WAIT_NS and self.phase == ring.UNKNOWN and self.pending[-1].event.query():
            self.pending[-1].host_ns = between_steps_ns
        event = self.spare.pop() if self.spare else self.cuda.Event(enable_timing=True)
        event.record(stream)
        self.pending.append(Mark(event, phase, evaluation))
        self.phase = phase

    def relabel(self, phase: int | None) -> None:
        """The current stretch has turned out to be this."""
        if self.phase is not None:
            self.phase = self.pending[-1].phase = phase

    def reassign(self, evaluation: Pass | None) -> None:
        if self.pending:
            self.pending[-1].evaluation = evaluation

    def collect(self) -> None:
        """Never waits for the GPU."""
        pending, words = self.pending, self.words
        while len(pending) > 1 and pending[1].event.query() and pending[0].event.query():
            start = pending.popleft()
            if start.phase is not None:
                spent = max(0, int(start.event.elapsed_time(pending[0].event) * 1e6))
                words[ring.DEVICE + start.phase] += spent
                if start.evaluation:
                    start.evaluation.add(words, ring.DEVICE_EVALUATING + start.phase, spent)
                if start.host_ns - spent > LEAST_WAIT_NS:
                    self.count_wait(start.host_ns - spent)
            self.spare.append(start.event)

    def count_wait(self, nanoseconds: int) -> None:
        """The host spent this long after a step while the GPU was still at work on it, as in `loss.item()`."""
        nanoseconds = min(nanoseconds, self.words[ring.HOST + ring.UNKNOWN])
        self.words[ring.HOST + ring.UNKNOWN] -= nanoseconds
        self.words[ring.HOST + ring.COMPUTE] += nanoseconds
        self.words[ring.WAITED] += nanoseconds

    def read_allocator(self) -> None:
        figures = self.cuda.memory_stats(self.index)
        if all(name in figures for name in ALLOCATOR_FIGURES):
            for position, name in enumerate(ALLOCATOR_FIGURES):
                self.words[ring.ALLOCATOR + position] = max(0, figures[name])
            self.words[ring.FLAGS] |= ring.HAS_ALLOCATOR
