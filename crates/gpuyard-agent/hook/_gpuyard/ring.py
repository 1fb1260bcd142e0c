"""The file in which a process publishes its phases: 64-bit words, of a fixed number however long it runs.

gpuyard-core's `phases/ring.rs` reads it, and describes the layout.
"""

from __future__ import annotations

import mmap
import os

PHASES = ("Unknown", "DataLoading", "GpuCompute", "NcclCollective", "OptimizerStep")
UNKNOWN, DATA, COMPUTE, COLLECTIVE, OPTIMIZER = range(5)
PHASE_BITS, WAITING, UNDECIDED, TIME_SHIFT = 7, 8, 16, 5

FORMAT = int.from_bytes(b"gyring02", "little")
MAGIC, PID, RANK, WORLD, FLAGS, STARTED, ENDED, CURRENT, BATCHES, WAITED = range(10)
EVENT_COUNT, RECENT_COUNT, OVERVIEW_COUNT, SEEN_ALIVE, BOOSTED_THREAD, IS_EVALUATING, ALLOCATOR = range(10, 17)
EXCHANGES = 21
TALLY, OVERVIEW_TALLY = 22, 7
TOTALS, WARM, RECENT, RECENT_SLOTS, OVERVIEW_SLOTS = 24, 46, 68, 12, 128
STEPS, HOST, DEVICE, HOST_EVALUATING, DEVICE_EVALUATING = (TOTALS + offset for offset in (1, 2, 7, 12, 17))
OVERVIEW = RECENT + RECENT_SLOTS * TALLY
EVENTS, EVENT_SLOTS = 1728, 4096
SIZE = (EVENTS + EVENT_SLOTS) * 8

(
    FAILED,
    NO_LOADER_HOOK,
    NO_BACKWARD_HOOK,
    NO_OPTIMIZER_HOOK,
    NO_COLLECTIVE_HOOK,
    NO_WAIT_HOOK,
    USES_GPU,
    DEVICE_FAILED,
    HAS_ALLOCATOR,
    BOOSTED,
    MAY_NOT_BOOST,
    HAS_OWN_PRIORITY,
    LOADS_ELSEWHERE,
    IS_JAX,
    HAS_TRAINED,
) = (1 << bit for bit in range(15))

MOST_RINGS = 256


def create(folder: str) -> memoryview:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if os.lstat(folder).st_uid != os.geteuid():
        raise PermissionError(folder)
    names = os.listdir(folder)
    if len(names) >= MOST_RINGS:
        # A sweep of many short runs keeps its last ones. Names begin with the pid.
        ended = [f"{folder}/{name}" for name in names if not os.path.exists(f"/proc/{name.partition('-')[0]}")]
        os.unlink(min(ended, key=os.path.getmtime))
    file = os.open(f"{folder}/{os.getpid()}-{os.urandom(4).hex()}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        # The folder says who may read it.
        os.fchmod(file, 0o644)
        # Touching a page that a full file system can't supply would kill the job.
        os.posix_fallocate(file, 0, SIZE)
        # The lock shows that this process lives. A child doesn't inherit it, and closing the file would end it.
        os.lockf(file, os.F_TLOCK, 0)
        return memoryview(mmap.mmap(file, SIZE)).cast("Q")
    except BaseException:
        os.close(file)
        raise
