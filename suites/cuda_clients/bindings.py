"""Allocates each size, in GiB, through cuda-bindings."""

import sys
from typing import Any

from cuda.bindings import driver


def checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    if answer[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(answer[0].name)
    return answer[1:]


def main() -> None:
    checked(driver.cuInit(0))
    (device,) = checked(driver.cuDeviceGet(0))
    (context,) = checked(driver.cuDevicePrimaryCtxRetain(device))
    checked(driver.cuCtxSetCurrent(context))
    _, total = checked(driver.cuMemGetInfo())
    print("total", total)
    for size in sys.argv[1:]:
        answer = driver.cuMemAlloc(int(float(size) * 2**30))
        if answer[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            print("out of memory")
        else:
            checked(answer)
            print("ok")


if __name__ == "__main__":
    main()
