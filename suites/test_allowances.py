"""Real JAX and PyTorch under `--mem`, as far as they go without a GPU."""

import pytest
from rig import GIB

JAX = """import os, sys, jax
from jaxlib import xla_client
os.environ.update(setting.split("=") for setting in sys.argv[1:])
print(xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"])"""

PYTORCH = """import sys, torch, types
cuda, limits = torch.cuda, []
torch._C._cuda_setMemoryFraction = lambda fraction, device: limits.append(fraction * 80)
properties = types.SimpleNamespace(total_memory=80 << 30)
vars(cuda).update(device_count=lambda: 1, current_device=lambda: 0, get_device_properties=lambda _: properties)
cuda.memory._lazy_init = lambda: None
for call, _ in cuda._queued_calls:
    if call.__module__.startswith("_gpuyard"):
        call()
torch._C._cuda_setDevice = lambda _: None
if sys.argv[1:]:
    cuda.set_per_process_memory_fraction(0.5)
cuda.set_device(0)
print(*limits)"""


def test_jax_takes_its_booking_unless_it_is_told_otherwise(user, torch_bin):
    def fraction(*settings):
        return float(user.ok("run", "--mem", "20G", "--", torch_bin / "python", "-c", JAX, *settings))

    assert fraction() * user.json("gpus")[0]["memory"]["total_bytes"] == pytest.approx(19 * GIB, rel=0.001)
    assert fraction("XLA_CLIENT_MEM_FRACTION=0.5") == 0.5


def test_pytorch_is_kept_to_its_booking_unless_it_is_told_otherwise(user, torch_bin):
    def limits(*arguments):
        return user.ok("run", "--mem", "20G", "--", torch_bin / "python", "-c", PYTORCH, *arguments).split()

    assert limits("its own") == ["19.0", "40.0"]
    user.environment["PYTORCH_ALLOC_CONF"] = "per_process_memory_fraction:0.5"
    assert limits() == []


SEVERAL = """import torch, types
cuda, current = torch.cuda, [0]
torch._C._cuda_setMemoryFraction = lambda fraction, device: print(f"{device}:{fraction * 80}")
torch._C._cuda_setDevice = torch._C._accelerator_setDeviceIndex = current.append
properties = types.SimpleNamespace(total_memory=80 << 30)
vars(cuda).update(device_count=lambda: 3, current_device=lambda: current[-1])
cuda.get_device_properties, cuda.is_initialized = lambda _: properties, lambda: True
cuda.memory._lazy_init = lambda: None
for call, _ in cuda._queued_calls:
    if call.__module__.startswith("_gpuyard"):
        call()
cuda.set_device(1)
torch.accelerator.set_device_index(2)"""


def test_pytorch_is_limited_on_each_gpu_that_it_turns_to_and_at_once_with_one(user, torch_bin):
    def limits(*options):
        return user.ok("run", "--mem", "20G", *options, "--", torch_bin / "python", "-c", SEVERAL).split()

    assert limits("--gpus", 3) == ["1:18.0", "2:18.0"]
    assert limits("--gpus", 1)[0] == "0:19.0"
