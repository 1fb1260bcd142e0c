"""Allocates each size, in GiB, through numba-cuda."""

import sys

from cuda.bindings.driver import CUresult
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError


def main() -> None:
    print("total", cuda.current_context().get_memory_info().total)
    kept = []
    for size in sys.argv[1:]:
        try:
            kept.append(cuda.device_array(int(float(size) * 2**30), dtype="uint8"))
        except CudaAPIError as error:
            if error.code != CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            print("out of memory")
        else:
            print("ok")


if __name__ == "__main__":
    main()
