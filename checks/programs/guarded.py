"""Cases to run under the guard. The one that is named prints what it found, and the guard's counts, as JSON."""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cuda_job import MIB, OUT_OF_MEMORY, Cuda

DEVICE = os.environ.get("CHECK_DEVICE", "cuda")
PIECE, MOST_PIECES = 256 * MIB, 32
# Where the first GPU's counts are, by crates/gpuyard-guard/src/ledger.rs.
LEDGER_MAGIC, LEDGER_PEAK = b"gyguard1", 4280
PER_THREAD_STREAM = 2
WRAPPED = """
cuInit cuGetProcAddress_v2 cuDeviceTotalMem_v2 cuMemGetInfo_v2 cuMemAlloc_v2 cuMemAllocPitch_v2 cuMemFree_v2
cuMemFreeAsync cuMemFreeAsync_ptsz cuArrayCreate_v2 cuArray3DCreate_v2 cuMipmappedArrayCreate cuArrayDestroy
cuMipmappedArrayDestroy cuMemCreate cuMemRelease cuMemRetainAllocationHandle cuMemMap cuMemUnmap cuMemAllocAsync
cuMemAllocAsync_ptsz cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz cuMemPoolCreate cuMemPoolDestroy
cuMemPoolTrimTo cuCtxDestroy_v2 cuDevicePrimaryCtxReset_v2 cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain"""


def counts() -> dict[str, int]:
    if "GPUYARD_GUARD_LEDGER" not in os.environ:
        return {}
    ledger = Path(os.environ["GPUYARD_GUARD_LEDGER"]).read_bytes()
    assert ledger.startswith(LEDGER_MAGIC), "the ledger has another layout"
    peak, allocated, freed, _, _, refusals = struct.unpack_from("6Q", ledger, LEDGER_PEAK)
    return {"peak": peak, "allocated": allocated, "freed": freed, "refusals": refusals}


def look_up(library: ctypes.CDLL, symbol: str, version: int) -> int | None:
    function, status = ctypes.c_void_p(), ctypes.c_int()
    name = symbol.removesuffix("_ptsz").removesuffix("_v2").encode()
    flags = ctypes.c_uint64(PER_THREAD_STREAM if symbol.endswith("_ptsz") else 0)
    library.cuGetProcAddress_v2(name, ctypes.byref(function), version, flags, ctypes.byref(status))
    return function.value


def addresses() -> dict[str, Any]:
    """The calls whose address by `cuGetProcAddress` is not the one by `dlsym`."""
    cuda, newest = Cuda(), ctypes.c_int()
    cuda.call("cuDriverGetVersion", ctypes.byref(newest))
    libraries = {"proxy": cuda.library, "driver": ctypes.CDLL("libgpuyard-driver.so", os.RTLD_NOLOAD)}

    def exported(name: str, symbol: str) -> int | None:
        return ctypes.cast(getattr(libraries[name], symbol), ctypes.c_void_p).value

    return {
        "unwrapped": [symbol for symbol in WRAPPED.split() if exported("proxy", symbol) == exported("driver", symbol)],
        "differing": [
            f"{symbol} of the {name}, for version {version}"
            for name, library in libraries.items()
            for version in sorted({12000, newest.value})
            for symbol in WRAPPED.split()
            if look_up(library, symbol, version) != exported(name, symbol)
        ],
    }


def kinds() -> dict[str, Any]:
    """What is counted for one piece of each kind. Each is freed before the next."""
    cuda, handle, pitch, size = Cuda(), ctypes.c_uint64(), ctypes.c_size_t(), ctypes.c_size_t(PIECE)
    cuda.open_first_gpu()
    counted: dict[str, int] = {}

    def note(kind: str, free: str, *arguments: object) -> None:
        counted[kind] = counts()["allocated"] - sum(counted.values())
        cuda.call(free, handle, *arguments)

    cuda.call("cuMemAlloc_v2", ctypes.byref(handle), size)
    note("plain", "cuMemFree_v2")
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
    assert signature(look_up(cuda.library, "cuMemAlloc_v2", 12000) or 0)(ctypes.byref(handle), size) == 0
    note("looked_up", "cuMemFree_v2")
    width, height = ctypes.c_size_t(16384), ctypes.c_size_t(PIECE // 16384)
    cuda.call("cuMemAllocPitch_v2", ctypes.byref(handle), ctypes.byref(pitch), width, height, 4)
    note("pitched", "cuMemFree_v2")
    # A CUmemAllocationProp for pinned memory on device 0.
    cuda.call("cuMemCreate", ctypes.byref(handle), size, (ctypes.c_int * 8)(1, 0, 1, 0), ctypes.c_uint64(0))
    note("created", "cuMemRelease")
    peak = counts()["peak"]
    cuda.call("cuMemAllocAsync", ctypes.byref(handle), size, None)
    note("pooled", "cuMemFreeAsync", None)
    return {"asked": PIECE, "counted": counted, "peak_before_the_pool": peak}


def fill(total: int, take: Callable[[], bool]) -> dict[str, Any]:
    pieces = next((number for number in range(MOST_PIECES) if not take()), MOST_PIECES)
    return {"total": total, "taken": pieces * PIECE}


def fill_by_driver() -> dict[str, Any]:
    cuda, free, total = Cuda(), ctypes.c_size_t(), ctypes.c_size_t()
    cuda.open_first_gpu()
    cuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))

    def take() -> bool:
        code = cuda.library.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(PIECE))
        assert code in (0, OUT_OF_MEMORY), f"the error is {code}"
        return bool(code == 0)

    return fill(total.value, take)


def fill_by_pytorch() -> dict[str, Any]:
    import torch

    kept = []

    def take() -> bool:
        try:
            kept.append(torch.ones(PIECE, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            return False
        return True

    totals = torch.cuda.mem_get_info()[1], torch.cuda.get_device_properties(0).total_memory
    assert totals[0] == totals[1], f"mem_get_info and the device's properties give two sizes: {totals}"
    return {**fill(totals[0], take), "backend": torch.cuda.get_allocator_backend()}


def runtime() -> dict[str, Any]:
    """The path of PyTorch's libcudart, or else of one that the loader finds."""
    for load in ("import torch", *(f"import ctypes; ctypes.CDLL('libcudart.so.{major}')" for major in (13, 12))):
        script = f"{load}; print(open('/proc/self/maps').read())"
        maps = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
        for line in maps.splitlines():
            if "/libcudart" in line:
                return {"path": line.split(maxsplit=5)[-1]}
    return {"path": None}


def model_and_batch() -> tuple[Any, Any, Any]:
    """Its convolution is cuDNN's, and its product cuBLAS's. The last is the result on the CPU."""
    import torch

    # In a rehearsal this alone allocates on a GPU. PyTorch takes the same context.
    if DEVICE == "cpu":
        kinds()
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(16 * 14 * 14, 4)]
    model, batch = torch.nn.Sequential(*layers).requires_grad_(False), torch.rand(8, 3, 16, 16)
    expected = model(batch)
    return model.to(DEVICE), batch.to(DEVICE), expected


def expect_close(found: Any, expected: Any) -> None:
    assert (found.cpu() - expected).abs().max() < 0.01, f"the result is {found}, and {expected} on the CPU"


def libraries() -> dict[str, Any]:
    import torch

    model, batch, expected = model_and_batch()
    expect_close(model(batch), expected)
    return {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}


def reduce_as(rank: int, ranks: int) -> None:
    import torch

    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    store = f"file://{os.environ['GPUYARD_HOME']}/store-{os.environ['GPUYARD_JOB_ID']}"
    torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store, rank=rank, world_size=ranks)
    ones = torch.ones(MIB, device=DEVICE)
    torch.distributed.all_reduce(ones)
    expect_close(ones, ranks)
    torch.distributed.destroy_process_group()


def nccl() -> dict[str, Any]:
    import torch

    model_and_batch()
    ranks = Cuda().count_gpus()
    torch.multiprocessing.spawn(reduce_as, (ranks,), ranks)
    return {"ranks": ranks}


def graphs() -> dict[str, Any]:
    import torch

    model, batch, expected = model_and_batch()
    stream, graph, given = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.zeros_like(batch)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(given)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = model(given)
    given.copy_(batch)
    graph.replay()
    expect_close(result, expected)
    return {}


def compiled() -> dict[str, Any]:
    import torch

    _, batch, _ = model_and_batch()
    expect_close(torch.compile(lambda values: values.sin() + 1)(batch), batch.cpu().sin() + 1)
    return {"has_used_triton": "triton" in sys.modules}


def profiler() -> dict[str, Any]:
    import torch

    model, batch, expected = model_and_batch()
    with torch.profiler.profile() as profile:
        expect_close(model(batch), expected)
    events = [event for event in profile.events() if event.device_type.name == DEVICE.upper()]
    assert events, "the profiler saw nothing on the device"
    return {"events": len(events)}


def jax() -> dict[str, Any]:
    import jax

    ones = jax.numpy.ones((512, 512))
    assert float((ones @ ones)[0, 0]) == 512
    return {"jax": jax.__version__, "limit": jax.devices("gpu")[0].memory_stats()["bytes_limit"]}


def vllm() -> dict[str, Any]:
    """A tiny model with random weights, so that nothing is downloaded."""
    vllm = importlib.import_module("vllm")
    folder = Path(os.environ["GPUYARD_HOME"], "model")
    folder.mkdir(exist_ok=True)
    kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float16"}
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
    (folder / "config.json").write_text(json.dumps({**kind, **sizes, "vocab_size": 1024}))
    engine = vllm.LLM(str(folder), load_format="dummy", skip_tokenizer_init=True, max_model_len=256)
    sampling = vllm.SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False)
    (answer,) = engine.generate({"prompt_token_ids": [1, 2, 3]}, sampling)
    assert len(answer.outputs[0].token_ids) == 8
    return {"vllm": vllm.__version__}


def llama_cpp() -> dict[str, Any]:
    subprocess.run(["llama-bench", "-m", os.environ["CHECK_GGUF"], "-p", "16", "-n", "16", "-r", "1"], check=True)
    return {}


if __name__ == "__main__":
    print("\nfound", json.dumps({**globals()[sys.argv[1]](), **counts()}), flush=True)
