"""Keeps PyTorch to the job's `--mem`, and keeps the limit that gpuyard gave JAX out of the way of the user's own."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

# What a process's context takes outside PyTorch's allocator.
CONTEXT_BYTES = 512 << 20
JAX_OLD_NAME = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def limit_pytorch(torch: Any) -> None:
    """Only on a GPU that the process turns to, since some versions make a context on the one that they limit."""
    cuda, booked = torch.cuda, int(os.environ["GPUYARD_MEM_BYTES"])
    set_fraction, set_device = cuda.memory.set_per_process_memory_fraction, cuda.set_device
    settled: set[int] = set()

    def limit_current() -> None:
        with contextlib.suppress(Exception):
            settings = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
            device = cuda.current_device()
            if device not in settled and "per_process_memory_fraction" not in settings:
                settled.add(device)
                allowed = booked - min(CONTEXT_BYTES, booked // 4)
                set_fraction(min(1.0, allowed / cuda.get_device_properties(device).total_memory), device)

    def limit_if_alone() -> None:
        with contextlib.suppress(Exception):
            if cuda.device_count() == 1:
                limit_current()

    @functools.wraps(set_device)
    def turn_to(*arguments: Any, **options: Any) -> None:
        set_device(*arguments, **options)
        limit_current()

    @functools.wraps(set_fraction)
    def set_own_fraction(*arguments: Any, **options: Any) -> None:
        set_fraction(*arguments, **options)
        settled.update(range(cuda.device_count()))

    cuda._lazy_call(limit_if_alone)
    cuda.set_device = turn_to
    cuda.set_per_process_memory_fraction = cuda.memory.set_per_process_memory_fraction = set_own_fraction


def yield_to_jax(xla_client: Any) -> None:
    """JAX fails if both names of its limit are set, and a script may set the newer one at any time."""
    read_options = xla_client.generate_pjrt_gpu_plugin_options

    @functools.wraps(read_options)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        is_ours = f"{JAX_OLD_NAME}={os.environ.get(JAX_OLD_NAME)}" in os.environ.get("GPUYARD_MEM_SETTINGS", "").split()
        if is_ours and os.environ.get("XLA_CLIENT_MEM_FRACTION"):
            del os.environ[JAX_OLD_NAME]
        return read_options(*arguments, **options)

    xla_client.generate_pjrt_gpu_plugin_options = wrapper
