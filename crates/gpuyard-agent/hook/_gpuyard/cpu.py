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

# A thread at this niceness gets nine times the CPU of an ordinary one beside it, and never all of it.
BOOST = -10
SHORT_SLICE_NS = 300_000
SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "ppc64le": 355}
# By the start of their names.
FEEDING_THREADS = ("pt_gloo", "gloo_", "pt_data_pin")
# These poll, so they get to run promptly and no longer.
POLLING_THREADS = ("NCCL", "pt_nccl")
HUNGRY, WELL_FED = 0.10, 0.02
# Each level makes the job's group weigh about half as much again.
NICE_PER_LEVEL, MOST_LEVELS = -2, 3


def shorten_slice(thread: int) -> None:
    """From Linux 6.12, a thread with a short slice preempts others when it wakes. It needs no privilege."""
    import ctypes

    number = SCHED_SETATTR.get(os.uname().machine)
    if number and os.sched_getscheduler(thread) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, thread)
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, SHORT_SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(thread), attributes, ctypes.c_long(0))


class Booster:
    def __init__(self, words: Any) -> None:
        self.words = words
        self.thread = threading.get_native_id()
        self.nice = self.level = 0
        self.boosts_compute = False
        self.seen: set[int] = set()
        self.workers: list[int] = []
        self.last_review = (0, 0, 0)
        try:
            os.setpriority(os.PRIO_PROCESS, self.thread, BOOST)
            os.setpriority(os.PRIO_PROCESS, self.thread, 0)
            # What the job starts later must not inherit a boost.
            os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
            self.may_boost = True
        except OSError:
            self.may_boost = False
        words[ring.FLAGS] |= ring.BOOSTED if self.may_boost else ring.MAY_NOT_BOOST

    @classmethod
    def if_wanted(cls, words: Any) -> Booster | None:
        if os.environ.get("GPUYARD_BOOST") != "1":
            return None
        if os.getpriority(os.PRIO_PROCESS, 0) != 0 or os.sched_getscheduler(0) != os.SCHED_OTHER:
            words[ring.FLAGS] |= ring.HAS_OWN_PRIORITY
            return None
        return cls(words)

    def enter(self, phase: int) -> None:
        """CUDA spins while it waits, and a boost would only let it spin harder."""
        if phase & ring.WAITING or phase & ring.PHASE_BITS == ring.UNKNOWN:
            nice = 0
        else:
            nice = BOOST if phase != ring.COMPUTE or self.boosts_compute else 0
        if nice != self.nice and self.may_boost:
            self.nice = nice
            try:
                os.setpriority(os.PRIO_PROCESS, self.thread, nice)
            except OSError:
                self.may_boost = False

    def adopt_workers(self, pids: list[int]) -> None:
        """A loader's workers are boosted all the time. Once the job waits for them, it is too late."""
        self.workers = [pid for pid in self.workers if os.path.exists(f"/proc/{pid}")] + pids
        if self.may_boost:
            self.renice_workers(pids, BOOST)

    def renice_workers(self, pids: list[int], nice: int) -> None:
        for pid in pids:
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    os.setpriority(os.PRIO_PROCESS, int(thread), nice)

    def review(self) -> None:
        """Once a second."""
        with contextlib.suppress(OSError):
            self.find_new_threads()
        host = self.words[ring.HOST : ring.HOST + len(ring.PHASES)]
        now = (sum(host), host[ring.DATA] + host[ring.COLLECTIVE], self.words[ring.WAITED])
        (time, hungry, waited), self.last_review = (new - old for new, old in zip(now, self.last_review)), now
        if time <= 0 or not self.may_boost:
            return
        # Unless the waits are seen, they are hidden somewhere in the forward and backward passes.
        self.boosts_compute = waited > 0.05 * time
        change = 1 if hungry > HUNGRY * time else -1 if hungry < WELL_FED * time else 0
        self.weigh(min(max(self.level + change, 0), MOST_LEVELS))

    def find_new_threads(self) -> None:
        threads = {int(name) for name in os.listdir("/proc/self/task")}
        new, self.seen = threads - self.seen, threads
        for thread in new:
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", errors="replace") as file:
                name = file.read()
                if name.startswith(FEEDING_THREADS) and self.may_boost:
                    os.setpriority(os.PRIO_PROCESS, thread, BOOST)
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
        elif not path and str(os.getsid(0)) != os.environ.get("GPUYARD_OUTER_SESSION"):
            # Outside a CPU cgroup, the kernel may make a group of each session.
            path, value = "/proc/self/autogroup", nice
        else:
            return
        with contextlib.suppress(OSError), open(path, "w") as file:
            file.write(str(value))

    def restore(self) -> None:
        self.enter(ring.UNKNOWN)
        self.weigh(0)
