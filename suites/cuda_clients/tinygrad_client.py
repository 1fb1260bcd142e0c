"""Allocates each size, in GiB, through the allocator of tinygrad's CUDA backend."""

import ctypes
import sys

from tinygrad import Device
from tinygrad.runtime.autogen import cuda
from tinygrad.runtime.ops_cuda import check


def main() -> None:
    device = Device["CUDA"]
    # tinygrad never asks for a GPU's size, so this uses its binding of the driver.
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    check(cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
    print("total", total.value)
    for size in sys.argv[1:]:
        try:
            device.allocator.alloc(int(float(size) * 2**30))
        except MemoryError as error:
            # tinygrad turns every error from the driver into this one.
            if not str(error.__cause__).startswith(f"CUDA Error {cuda.CUDA_ERROR_OUT_OF_MEMORY},"):
                raise
            print("out of memory")
        else:
            print("ok")


if __name__ == "__main__":
    main()
