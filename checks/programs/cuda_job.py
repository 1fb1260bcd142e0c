"""A job that needs only the driver. It allocates so many bytes, prints its GPU's UUID, and keeps checking them.

With no argument it prints how many GPUs it can open.
"""

from __future__ import annotations

import ctypes
import os
import sys
import time
import uuid
from pathlib import Path

MIB = 1 << 20
OUT_OF_MEMORY = 2


class Cuda:
    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self.library, name)(*arguments):
            sys.exit(f"{name}: {'CUDA_ERROR_OUT_OF_MEMORY' if code == OUT_OF_MEMORY else code}")

    def count_gpus(self) -> int:
        count = ctypes.c_int()
        if self.library.cuInit(0) == 0:
            self.call("cuDeviceGetCount", ctypes.byref(count))
        return count.value

    def open_first_gpu(self) -> uuid.UUID:
        device, context, identity = ctypes.c_int(), ctypes.c_void_p(), (ctypes.c_ubyte * 16)()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), 0)
        self.call("cuDeviceGetUuid_v2", identity, device)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)
        return uuid.UUID(bytes=bytes(identity))


def report_check() -> None:
    Path(os.environ["GPUYARD_HOME"], f"checked-{os.environ['GPUYARD_JOB_ID']}").touch()
    time.sleep(0.1)


def hold(size: int) -> None:
    cuda, pointer = Cuda(), ctypes.c_uint64()
    identity = cuda.open_first_gpu()
    cuda.call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
    pattern, found = os.urandom(MIB), ctypes.create_string_buffer(MIB)
    cuda.call("cuMemcpyHtoD_v2", pointer, pattern, ctypes.c_size_t(MIB))
    print(identity, flush=True)
    for _ in range(3000):
        cuda.call("cuMemcpyDtoH_v2", found, pointer, ctypes.c_size_t(MIB))
        if found.raw != pattern:
            sys.exit("its GPU memory has changed")
        report_check()


if __name__ == "__main__":
    if sys.argv[1:]:
        hold(int(sys.argv[1]))
    else:
        print(Cuda().count_gpus())
