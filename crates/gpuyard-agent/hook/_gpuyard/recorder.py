"""Keeps this process's current phase and its totals in the ring. No method raises an error of its own."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import traceback
from threading import get_ident
from time import monotonic_ns
from typing import Any

from . import ring
from .cpu import Booster
from .device import DeviceTimer
from .passes import Pass
from .ring import COMPUTE, CURRENT, EVENT_COUNT, EVENTS, HOST, PHASE_BITS, TALLY, TIME_SHIFT, TOTALS, UNDECIDED, WAITING

CHORES_EVERY_NS = 1_000_000_000


def let_through(error: Exception) -> None:
    """Raises it again if it is the program's own, from a signal handler that ran in the middle of our code."""
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


class Recorder:
    def __init__(self) -> None:
        self.torch: Any = None
        self.flags = 0
        self.start_afresh()
        self.inherited: list[DeviceTimer | None] = []
        os.register_at_fork(after_in_child=self.after_fork)
        atexit.register(self.close)

    def after_fork(self) -> None:
        # Freeing the parent's events would call CUDA, which a forked child must never do.
        self.inherited.append(self.device)
        self.start_afresh()

    def start_afresh(self) -> None:
        self.words: Any = None
        self.is_off = not os.environ.get("GPUYARD_PHASES") or os.environ.get("GPUYARD_HOOK") == "0"
        # Only the thread that trains has a phase. A thread that prefetches holds nobody up by waiting.
        self.owner = get_ident()
        self.phase = ring.UNKNOWN
        self.since = self.undecided_ns = self.chores_due = self.overview_due = 0
        self.overview_stride = CHORES_EVERY_NS
        self.undecided_phase = ring.UNKNOWN
        self.has_trained = False
        # The pass over a loader that the time now goes to, unless that is training's.
        self.evaluation: Pass | None = None
        self.device: DeviceTimer | None = None
        self.booster: Booster | None = None

    def take_over(self) -> None:
        self.owner = get_ident()

    def flag(self, bits: int) -> None:
        if self.words is None:
            self.flags |= bits
        else:
            self.words[ring.FLAGS] |= bits

    def fail(self, error: Exception) -> None:
        let_through(error)
        self.flag(ring.FAILED)
        self.close()

    def open(self, now: int) -> Any:
        if self.torch and self.torch.utils.data.get_worker_info() is not None:
            self.is_off = True
            return None
        self.words = words = ring.create(os.environ["GPUYARD_PHASES"])
        words[ring.PID], words[ring.FLAGS], words[ring.STARTED] = os.getpid(), self.flags, now
        words[CURRENT], self.since = now << TIME_SHIFT, now
        words[ring.SEEN_ALIVE], words[ring.MAGIC] = now, ring.FORMAT
        if "multiprocessing.util" in sys.modules:
            # A child of `multiprocessing` leaves without `atexit`.
            sys.modules["multiprocessing.util"].Finalize(None, self.close, exitpriority=0)
        return words

    def enter(self, phase: int, now: int = 0) -> int:
        """Returns the phase before. `now` is for a change that is found out only afterwards."""
        previous = self.phase
        if phase == previous or self.is_off:
            return previous
        try:
            now = now or monotonic_ns()
            words = self.words or self.open(now)
            if words is None:
                return previous
            self.charge(words, now)
            self.phase = phase
            count = words[EVENT_COUNT]
            words[CURRENT] = words[EVENTS + count % ring.EVENT_SLOTS] = now << TIME_SHIFT | phase
            words[EVENT_COUNT] = count + 1
            if phase == ring.COLLECTIVE:
                words[ring.EXCHANGES] += 1
            if self.device and not phase & WAITING:
                self.mark_device(self.device, phase)
            if self.booster:
                self.booster.enter(phase & ~UNDECIDED, now)
            if now > self.chores_due:
                self.do_chores(now)
        except Exception as error:
            self.fail(error)
        return previous

    def charge(self, words: Any, now: int) -> None:
        """Adds the time since the last change to the current phase."""
        phase, spent = self.phase, now - self.since
        if spent < 0:
            return
        self.since = now
        words[HOST + (phase & PHASE_BITS)] += spent
        if self.evaluation:
            self.evaluation.add(words, ring.HOST_EVALUATING + (phase & PHASE_BITS), spent)
        elif phase & UNDECIDED:
            self.undecided_ns += spent
            self.undecided_phase = phase & PHASE_BITS
        if phase & WAITING:
            words[ring.WAITED] += spent

    def settle(self, now: int) -> None:
        """For a loop that goes on with no change of phase."""
        if self.words is not None and not self.is_off:
            self.charge(self.words, now)
            self.words[CURRENT] = now << TIME_SHIFT | self.phase
            if now > self.chores_due:
                self.do_chores(now)

    def turn_to(self, source: Pass | None) -> None:
        evaluation = None if source is None or source.is_training else source
        if evaluation is not self.evaluation and self.words is not None:
            self.evaluation = evaluation
            self.words[ring.IS_EVALUATING] = int(evaluation is not None)
            if self.device:
                self.device.reassign(evaluation)

    def note_training(self, sources: list[Pass]) -> None:
        self.has_trained = True
        self.flag(ring.HAS_TRAINED)
        for source in sources:
            source.turn_to_training(self.words)
        self.turn_to(None)

    def count_batch(self, source: Pass) -> None:
        self.undecided_ns = 0
        self.turn_to(source)
        if self.words is not None:
            self.words[ring.BATCHES] += 1

    def begin_backward(self) -> None:
        """What has passed since the last step, with no batch fetched, turns out to have been the forward pass."""
        self.owner = get_ident()
        if self.device and self.phase & UNDECIDED:
            self.device.relabel(COMPUTE)
        self.enter(COMPUTE)
        if self.undecided_ns and self.words is not None:
            moved = min(self.undecided_ns, self.words[HOST + self.undecided_phase])
            self.words[HOST + self.undecided_phase] -= moved
            self.words[HOST + COMPUTE] += moved
        self.undecided_ns = 0

    def end_backward(self) -> None:
        self.enter(COMPUTE)
        if self.booster:
            self.booster.end_launch(monotonic_ns())

    def count_step(self) -> None:
        if self.is_off:
            return
        try:
            words = self.words or self.open(monotonic_ns())
            if words is None:
                return
            words[ring.STEPS] += 1
            words[ring.EXCHANGES] = 0
            if words[ring.STEPS] == 1:
                # JAX's phases are known only afterwards, which is too late to act on them.
                may_boost = get_ident() == self.owner and not words[ring.FLAGS] & ring.IS_JAX
                self.booster = Booster.if_wanted(words) if may_boost else None
                self.do_chores(self.since)
                self.copy_totals(ring.WARM)
        except Exception as error:
            self.fail(error)

    def mark_device(self, device: DeviceTimer, phase: int) -> None:
        try:
            is_forward_pass = phase == UNDECIDED and not self.words[ring.BATCHES]
            between_steps = self.undecided_ns if phase == ring.DATA else 0
            device.mark(COMPUTE if is_forward_pass else phase & PHASE_BITS, self.evaluation, between_steps)
        except Exception as error:
            let_through(error)
            self.device = None
            self.flag(ring.DEVICE_FAILED)

    def copy_totals(self, slot: int, size: int = TALLY) -> None:
        self.words[TOTALS] = self.since
        self.words[slot : slot + size] = self.words[TOTALS : TOTALS + size]

    def do_chores(self, now: int) -> None:
        words, self.chores_due = self.words, now + CHORES_EVERY_NS
        words[ring.RANK], words[ring.WORLD] = self.rank_and_world()
        self.look_at_gpu()
        self.copy_totals(ring.RECENT + words[ring.RECENT_COUNT] % ring.RECENT_SLOTS * TALLY)
        words[ring.RECENT_COUNT] += 1
        if now >= self.overview_due:
            self.extend_overview()
            self.overview_due = now + self.overview_stride
        if self.booster:
            self.booster.review()

    def extend_overview(self) -> None:
        """When it is full, every other entry goes, and they come half as often."""
        words, count, size = self.words, self.words[ring.OVERVIEW_COUNT], ring.OVERVIEW_TALLY
        if count >= ring.OVERVIEW_SLOTS:
            count, self.overview_stride = ring.OVERVIEW_SLOTS // 2, self.overview_stride * 2
            for kept in range(1, count):
                source, target = ring.OVERVIEW + 2 * kept * size, ring.OVERVIEW + kept * size
                words[target : target + size] = words[source : source + size]
        self.copy_totals(ring.OVERVIEW + count * size, size)
        words[ring.OVERVIEW_COUNT] = count + 1

    def rank_and_world(self) -> tuple[int, int]:
        distributed = self.torch and self.torch.distributed
        if distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        if self.words[ring.WORLD] > 1:
            return self.words[ring.RANK], self.words[ring.WORLD]
        rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        if not (rank and world):
            rank, world = os.environ.get("SLURM_PROCID", ""), os.environ.get("SLURM_STEP_NUM_TASKS", "")
        return (int(rank), int(world)) if rank.isdecimal() and world.isdecimal() else (0, 1)

    def look_at_gpu(self) -> None:
        if not self.torch or self.words[ring.FLAGS] & ring.DEVICE_FAILED:
            return
        try:
            self.device = self.device or DeviceTimer.if_in_use(self.torch.cuda, self.words)
            if self.device:
                self.device.read_allocator()
        except Exception as error:
            let_through(error)
            self.device = None
            self.flag(ring.DEVICE_FAILED)

    def close(self) -> None:
        if self.words is None or self.is_off:
            self.is_off = True
            return
        self.is_off, self.words[ring.ENDED] = True, monotonic_ns()
        self.look_at_gpu()
        with contextlib.suppress(Exception):
            if self.device:
                self.device.collect()
        if self.booster:
            self.booster.restore()


RECORDER = Recorder()
