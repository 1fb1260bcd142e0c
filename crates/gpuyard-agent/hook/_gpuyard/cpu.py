"""Gives the CPU to what feeds the GPU. It is done from inside the job, since a phase can be over in a millisecond.

Only the job's own threads and groups are changed, so nothing outlasts the job, however it ends.
"""

from __future__ import annotations

import contextlib
import os
import struct
import threading
from typing import Any

from . import ring

# Helpers weigh five ordinary threads each. The thread that trains must be well ahead of them, or the worker that it
# has just woken delays the very launch that would let both work at once.
HELPER, TRAINER = -7, -15
SHORT_SLICE_NS = 100_000
SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "ppc64le": 355}
# By the start of their names.
FEEDING_THREADS = ("pt_gloo", "gloo_", "pt_data_pin")
# These poll, so they get to run promptly and no longer.
POLLING_THREADS = ("NCCL", "pt_nccl")
AUTOGROUP = "/proc/self/autogroup"
HUNGRY, WELL_FED = 0.10, 0.02
# Each level makes the job's group weigh about half as much again.
NICE_PER_LEVEL, MOST_LEVELS = -2, 3


def shorten_slice(thread: int) -> None:
    """From Linux 6.12, a thread with a short slice preempts others when it wakes. It needs no privilege."""
    import ctypes

    number = SCHED_SETATTR.get(os.uname().machine)
    policy = os.sched_getscheduler(thread)
    if number and policy & ~os.SCHED_RESET_ON_FORK == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, thread)
        attributes = struct.pack(
            "IIQiIQQQ", 48, os.SCHED_OTHER, policy != os.SCHED_OTHER, nice, 0, SHORT_SLICE_NS, 0, 0
        )
        ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(thread), attributes, ctypes.c_long(0))


def has_own_autogroup() -> bool:
    """Outside a CPU cgroup, the kernel may make a group of each session. The user's shell's isn't ours to change."""
    with contextlib.suppress(OSError), open(AUTOGROUP) as file:
        return file.read().split()[:1] not in ([], [os.environ.get("GPUYARD_OUTER_AUTOGROUP")])
    return False


class Booster:
    def __init__(self, words: Any) -> None:
        self.words = words
        self.thread = threading.get_native_id()
        self.nice = self.level = 0
        self.sees_waits = self.boosts_launch = self.boosts_gaps = False
        self.launch_began = self.launch_ns = self.wait_began = self.waited_ns = 0
        self.seen: set[int] = set()
        self.last_review = (0, 0, 0, 0, 0)
        try:
            os.setpriority(os.PRIO_PROCESS, self.thread, TRAINER)
            os.setpriority(os.PRIO_PROCESS, self.thread, 0)
            # What the job starts later must not inherit a boost.
            os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
            # So that it soon notices when the GPU has finished, though it waits with no boost.
            shorten_slice(self.thread)
            self.may_boost = True
        except OSError:
            self.may_boost = False
        words[ring.FLAGS] |= ring.BOOSTED if self.may_boost else ring.MAY_NOT_BOOST
        # Whoever started the job ends a boost that outlasts any feeding.
        words[ring.BOOSTED_THREAD] = self.thread if self.may_boost else 0

    @classmethod
    def if_wanted(cls, words: Any) -> Booster | None:
        if os.environ.get("GPUYARD_BOOST") != "1":
            return None
        if os.getpriority(os.PRIO_PROCESS, 0) != 0 or os.sched_getscheduler(0) != os.SCHED_OTHER:
            words[ring.FLAGS] |= ring.HAS_OWN_PRIORITY
            return None
        return cls(words)

    def enter(self, phase: int, now: int) -> None:
        """CUDA spins while it waits, and a boost would only let it spin harder."""
        # The ring also counts waits that were found afterwards, and those can't be acted on.
        if self.wait_began:
            self.waited_ns += now - self.wait_began
        self.wait_began = now if phase & ring.WAITING else 0
        if phase == ring.COMPUTE:
            self.launch_began = now
            is_boosted = self.boosts_launch
        else:
            is_boosted = self.boosts_gaps if phase & ring.PHASE_BITS == ring.UNKNOWN else not phase & ring.WAITING
        self.renice(TRAINER if is_boosted else 0)

    def end_launch(self, now: int) -> None:
        """The backward pass has been launched. A wait that can't be seen most likely comes next."""
        self.launch_ns += now - (self.launch_began or now)
        self.launch_began = 0
        if not self.sees_waits:
            self.renice(0)

    def renice(self, nice: int) -> None:
        if nice == self.nice or not self.may_boost:
            return
        self.nice = nice
        try:
            if os.getpriority(os.PRIO_PROCESS, self.thread) in (0, TRAINER):
                os.setpriority(os.PRIO_PROCESS, self.thread, nice)
            else:
                self.may_boost = False
                self.words[ring.FLAGS] |= ring.HAS_OWN_PRIORITY
        except (PermissionError, ProcessLookupError):
            self.may_boost = False

    def boost_helper(self, thread: int) -> None:
        if self.may_boost and os.getpriority(os.PRIO_PROCESS, thread) == 0:
            os.setpriority(os.PRIO_PROCESS, thread, HELPER)

    def adopt_workers(self, pids: list[int]) -> None:
        """A loader's workers are boosted all the time. Once the job waits for them, it is too late."""
        for pid in pids:
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    self.boost_helper(int(thread))

    def review(self) -> None:
        """Once a second."""
        with contextlib.suppress(OSError):
            self.find_new_threads()
        host = self.words[ring.HOST : ring.HOST + len(ring.PHASES)]
        now = (
            sum(host),
            host[ring.DATA] + host[ring.COLLECTIVE],
            self.waited_ns,
            host[ring.UNKNOWN],
            self.launch_ns,
        )
        time, hungry, waited, gaps, launching = (new - old for new, old in zip(now, self.last_review))
        self.last_review = now
        if time <= 0 or not self.may_boost:
            return
        # A stretch that is long may hide a wait, unless the waits are seen elsewhere.
        self.sees_waits = waited > 0.05 * time
        self.boosts_launch = self.sees_waits or 0 < launching < 0.5 * time
        self.boosts_gaps = gaps < 0.25 * time
        change = 1 if hungry > HUNGRY * time else -1 if hungry < WELL_FED * time else 0
        self.weigh(min(max(self.level + change, 0), MOST_LEVELS))

    def find_new_threads(self) -> None:
        threads = {int(name) for name in os.listdir("/proc/self/task")}
        new, self.seen = threads - self.seen, threads
        for thread in new:
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", errors="replace") as file:
                name = file.read()
                if name.startswith(FEEDING_THREADS):
                    self.boost_helper(thread)
                if name.startswith(FEEDING_THREADS + POLLING_THREADS):
                    shorten_slice(thread)

    def weigh(self, level: int) -> None:
        """Niceness counts only inside a scheduling group. Against other groups, it takes the group's weight."""
        if level == self.level:
            return
        self.level, nice = level, level * NICE_PER_LEVEL
        path = os.environ.get("GPUYARD_CPU_WEIGHT")
        if path and os.environ.get("LOCAL_RANK", "0") == "0":
            value = round((1024 if path.endswith("cpu.shares") else 100) * 1.25**-nice)
        elif not path and has_own_autogroup():
            path, value = AUTOGROUP, nice
        else:
            return
        with contextlib.suppress(OSError), open(path, "w") as file:
            file.write(str(value))

    def restore(self) -> None:
        self.renice(0)
        self.weigh(0)
