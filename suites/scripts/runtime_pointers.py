"""Says whose function a CUDA runtime has kept for each call. It takes the runtime, the driver and the calls."""

import ctypes
import os
import sys

runtime_path, driver_path, *names = sys.argv[1:]
runtime = ctypes.CDLL(runtime_path)
runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 20))

words, is_after_runtime = set(), False
with open("/proc/self/maps") as maps:
    for line in list(maps):
        span, rights, _, _, _, *path = line.split()
        is_runtime = path == [os.path.realpath(runtime_path)]
        # Its zeroed data has no name, and follows the rest.
        if "w" in rights and (is_runtime or (is_after_runtime and not path)):
            start, end = (int(address, 16) for address in span.split("-"))
            words.update(memoryview(ctypes.string_at(start, end - start)).cast("Q"))
        is_after_runtime = is_runtime

libraries = {"proxy": ctypes.CDLL("libcuda.so.1"), "driver": ctypes.CDLL(driver_path)}
for name in names:
    addresses = {owner: ctypes.cast(library[name], ctypes.c_void_p).value for owner, library in libraries.items()}
    print(name, *(owner for owner, address in addresses.items() if address in words))
