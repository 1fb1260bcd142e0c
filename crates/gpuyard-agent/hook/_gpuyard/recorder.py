"""Keeps this process's current phase and its totals in the ring. No method raises."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import sys
from threading import get_ident
from time import monotonic_ns, sleep
from typing import Any

from . import ring
from .cpu import Booster
from .device import DeviceTimer
from .ring import COMPUTE, CURRENT, EVENT_COUNT, EVENTS, HOST, PHASE_BITS, TALLY, TIME_SHIFT, TOTALS, UNDECIDED, WAITING

CHORES_EVERY_NS = 1_000_000_000
HEARTBEAT_SECONDS = 0.5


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
        self.device: DeviceTimer | None = None
        self.booster: Booster | None = None

    def take_over(self) -> None:
        self.owner = get_ident()

    def flag(self, bits: int) -> None:
        if self.words is None:
            self.flags |= bits
        else:
            self.words[ring.FLAGS] |= bits

    def fail(self) -> None:
        self.flag(ring.FAILED)
        self.close()

    def open(self, now: int) -> Any:
        if self.torch and self.torch.utils.data.get_worker_info() is not None:
            self.is_off = True
            return None
        self.words = words = ring.create(os.environ["GPUYARD_PHASES"])
        words[ring.PID], words[ring.FLAGS], words[ring.STARTED] = os.getpid(), self.flags, now
        words[CURRENT], self.since = now << TIME_SHIFT, now
        words[ring.HEARTBEAT], words[ring.MAGIC] = now, ring.FORMAT
        _thread.start_new_thread(self.keep_watch, ())
        if "multiprocessing.util" in sys.modules:
            # A child of `multiprocessing` leaves without `atexit`.
            sys.modules["multiprocessing.util"].Finalize(None, self.close, exitpriority=0)
        return words

    def keep_watch(self) -> None:
        """Shows that the process still lives, and ends a boost that has outlasted any feeding."""
        with contextlib.suppress(Exception):
            while not self.is_off:
                since = self.since
                sleep(HEARTBEAT_SECONDS)
                self.words[ring.HEARTBEAT] = monotonic_ns()
                if self.booster and since == self.since:
                    self.booster.renice(0)

    def enter(self, phase: int) -> int:
        """Returns the phase before."""
        previous = self.phase
        if phase == previous or self.is_off:
            return previous
        try:
            now = monotonic_ns()
            words = self.words or self.open(now)
            if words is None:
                return previous
            spent, self.phase, self.since = now - self.since, phase, now
            count = words[EVENT_COUNT]
            words[CURRENT] = words[EVENTS + count % ring.EVENT_SLOTS] = now << TIME_SHIFT | phase
            words[EVENT_COUNT] = count + 1
            words[HOST + (previous & PHASE_BITS)] += spent
            if previous & UNDECIDED:
                self.undecided_ns += spent
            elif previous & WAITING:
                words[ring.WAITED] += spent
            if self.device and not phase & WAITING:
                self.mark_device(self.device, phase)
            if self.booster:
                self.booster.enter(phase, now)
            if now > self.chores_due:
                self.do_chores(now)
        except Exception:
            self.fail()
        return previous

    def count_batch(self) -> None:
        self.undecided_ns = 0
        if self.words is not None:
            self.words[ring.BATCHES] += 1

    def begin_backward(self) -> None:
        """What has passed since the last step, with no batch fetched, turns out to have been the forward pass."""
        self.owner = get_ident()
        self.enter(COMPUTE)
        if self.undecided_ns and self.words is not None:
            self.words[HOST + ring.UNKNOWN] -= self.undecided_ns
            self.words[HOST + COMPUTE] += self.undecided_ns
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
            if words[ring.STEPS] == 1:
                self.booster = Booster.if_wanted(words) if get_ident() == self.owner else None
                self.do_chores(self.since)
                self.copy_totals(ring.WARM)
        except Exception:
            self.fail()

    def mark_device(self, device: DeviceTimer, phase: int) -> None:
        try:
            device.mark(COMPUTE if phase & UNDECIDED and not self.words[ring.BATCHES] else phase & PHASE_BITS)
        except Exception:
            self.device = None
            self.flag(ring.DEVICE_FAILED)

    def copy_totals(self, slot: int) -> None:
        self.words[TOTALS] = self.since
        self.words[slot : slot + TALLY] = self.words[TOTALS : TOTALS + TALLY]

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
        words, count = self.words, self.words[ring.OVERVIEW_COUNT]
        if count >= ring.OVERVIEW_SLOTS:
            count, self.overview_stride = ring.OVERVIEW_SLOTS // 2, self.overview_stride * 2
            for kept in range(1, count):
                source, target = ring.OVERVIEW + 2 * kept * TALLY, ring.OVERVIEW + kept * TALLY
                words[target : target + TALLY] = words[source : source + TALLY]
        self.copy_totals(ring.OVERVIEW + count * TALLY)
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
        except Exception:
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
