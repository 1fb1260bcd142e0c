"""Keeps PyTorch to the job's `--mem`, and keeps the limit that gpuyard gave JAX out of the way of the user's own."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from . import editing

JAX_OLD_NAME = "XLA_PYTHON_CLIENT_MEM_FRACTION"


class Limit:
    """Only on a GPU that the process turns to, since some versions make a context on the one that they limit."""

    cuda: Any = None
    settled: set[int] = set()
    is_setting = False

    @classmethod
    def set_on_current(cls) -> None:
        with contextlib.suppress(Exception):
            settings = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
            device = cls.cuda.current_device()
            if device in cls.settled or "per_process_memory_fraction" in settings:
                return
            cls.settled.add(device)
            share = int(os.environ["GPUYARD_MEM_POOL_BYTES"]) / cls.cuda.get_device_properties(device).total_memory
            cls.is_setting = True
            cls.cuda.memory.set_per_process_memory_fraction(min(1.0, share), device)
        cls.is_setting = False

    @classmethod
    def set_if_alone(cls) -> None:
        # A job that moves live may see other GPUs behind its one.
        has_one = os.environ.get("GPUYARD_MOVE") == "live" or "," not in os.environ.get("GPUYARD_VISIBLE_DEVICES", ",")
        if has_one or cls.cuda.device_count() == 1:
            cls.set_on_current()


class ChoosingDevice:
    def __enter__(self) -> None:
        pass

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is None:
            Limit.set_on_current()


class SettingFraction:
    """A program that sets its own limit is left to it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is None and not Limit.is_setting:
            Limit.settled.update(range(Limit.cuda.device_count()))


def limit_pytorch(torch: Any) -> None:
    Limit.cuda = torch.cuda
    # PyTorch starts CUDA before it takes the program's own limit, which so comes after ours.
    torch.cuda._lazy_call(Limit.set_if_alone)
    editing.surround(torch.cuda.memory.set_per_process_memory_fraction, SettingFraction)
    editing.surround(torch.cuda.set_device, ChoosingDevice)
    if hasattr(getattr(torch, "accelerator", None), "set_device_index"):
        editing.surround(torch.accelerator.set_device_index, ChoosingDevice)


def has_gone_around_guard() -> bool:
    """JAX has loaded the driver by the time that it reads its fraction."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        drivers = [line for line in maps if b"/libcuda.so" in line]
        return bool(drivers) and not any(b"/gpuyard-guard-" in line for line in drivers)
    return False


def without_our_fraction() -> contextlib.nullcontext[None]:
    ours = f"{JAX_OLD_NAME}={os.environ.get(JAX_OLD_NAME)}" in os.environ.get("GPUYARD_MEM_SETTINGS", "").split()
    if ours and os.environ.get("XLA_CLIENT_MEM_FRACTION"):
        del os.environ[JAX_OLD_NAME]
    elif ours and "GPUYARD_MEM_CARD_BYTES" in os.environ and has_gone_around_guard():
        # Our fraction was of the booking, but this process sees the whole card, or the driver's limit.
        seen = os.environ.get("GPUYARD_MEM_DRIVER_BYTES", os.environ["GPUYARD_MEM_CARD_BYTES"])
        share = int(os.environ["GPUYARD_MEM_POOL_BYTES"]) / int(seen)
        os.environ[JAX_OLD_NAME] = f"{max(int(share * 1e4), 1) / 1e4:.4f}"
    return contextlib.nullcontext()


def yield_to_jax(client: Any) -> None:
    """A script may set the newer name for its fraction. JAX refuses the two together, and then runs on the CPU."""
    editing.surround(client.generate_pjrt_gpu_plugin_options, without_our_fraction)
