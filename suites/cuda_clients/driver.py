"""CUDA's driver API through ctypes, for tests.

Nothing raises on a driver's error but `start`. A helper that makes or reads something gives the driver's code and then
the value, and the others give only the code. Handles and addresses are plain numbers.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

MIB = 1 << 20
GIB = 1 << 30

SUCCESS = 0
INVALID_VALUE = 1
OUT_OF_MEMORY = 2

RELEASE_THRESHOLD = 4
RESERVED_MEM_CURRENT = 5
USED_MEM_CURRENT = 7

FORMAT_UINT8 = 0x01
FORMAT_FLOAT = 0x20

PINNED = 1
ON_DEVICE = 1
ON_HOST_NUMA = 3


class Location(ctypes.Structure):
    _fields_ = [("type", c_uint), ("id", c_int)]


class PoolProperties(ctypes.Structure):
    _fields_ = [("type", c_uint), ("handle_types", c_uint), ("location", Location), ("rest", c_uint64 * 9)]


class AllocationProperties(ctypes.Structure):
    _fields_ = [("type", c_uint), ("handle_types", c_uint), ("location", Location), ("rest", c_uint64 * 2)]


class Access(ctypes.Structure):
    _fields_ = [("location", Location), ("flags", c_uint)]


class FlatShape(ctypes.Structure):
    _fields_ = [("width", c_size_t), ("height", c_size_t), ("format", c_uint), ("channels", c_uint)]


class Shape(ctypes.Structure):
    _fields_ = [
        ("width", c_size_t),
        ("height", c_size_t),
        ("depth", c_size_t),
        ("format", c_uint),
        ("channels", c_uint),
        ("flags", c_uint),
    ]


def location(device: int | None) -> Location:
    """`None` is the host."""
    return Location(ON_HOST_NUMA, 0) if device is None else Location(ON_DEVICE, device)


def form(name: str, per_thread: bool) -> str:
    return f"{name}_ptsz" if per_thread else name


class Driver:
    def __init__(self, name: str = "libcuda.so.1") -> None:
        self.library = ctypes.CDLL(name)

    def call(self, name: str, *arguments: object) -> int:
        """Calls any function. Each plain number is passed as 64 bits, which also suits a narrower parameter."""
        return int(self.library[name](*(c_uint64(it) if isinstance(it, int) else it for it in arguments)))

    def make(self, name: str, *arguments: object) -> tuple[int, int]:
        """Calls a function whose first parameter is where its result goes."""
        result = c_uint64()
        return self.call(name, byref(result), *arguments), result.value

    def start(self, device: int = 0) -> int:
        """Initialises the driver, makes the device's primary context current, and gives that context."""
        code, context = self.init(), 0
        if code == SUCCESS:
            code, context = self.retain_primary(device)
        if code := code or self.set_current(context):
            raise RuntimeError(f"starting CUDA on device {device} gave error {code}")
        return context

    def init(self) -> int:
        return self.call("cuInit", 0)

    def proc_address(self, name: str, version: int = 12000, per_thread: bool = False) -> tuple[int, int]:
        """Looks up a base name, such as cuMemAlloc. The address is 0 if there is no such function."""
        address, flags = c_uint64(), 2 if per_thread else 0
        return self.call("cuGetProcAddress_v2", name.encode(), byref(address), version, flags, None), address.value

    def symbol_address(self, name: str) -> int:
        return ctypes.cast(self.library[name], c_void_p).value or 0

    def mem_info(self) -> tuple[int, int, int]:
        """Gives the code, the free bytes and the total."""
        free, total = c_size_t(), c_size_t()
        return self.call("cuMemGetInfo_v2", byref(free), byref(total)), free.value, total.value

    def total_mem(self, device: int = 0) -> tuple[int, int]:
        return self.make("cuDeviceTotalMem_v2", device)

    # Contexts

    def retain_primary(self, device: int = 0) -> tuple[int, int]:
        return self.make("cuDevicePrimaryCtxRetain", device)

    def release_primary(self, device: int = 0) -> int:
        return self.call("cuDevicePrimaryCtxRelease_v2", device)

    def reset_primary(self, device: int = 0) -> int:
        return self.call("cuDevicePrimaryCtxReset_v2", device)

    def create_context(self, device: int = 0) -> tuple[int, int]:
        return self.make("cuCtxCreate_v2", 0, device)

    def destroy_context(self, context: int) -> int:
        return self.call("cuCtxDestroy_v2", context)

    def set_current(self, context: int) -> int:
        return self.call("cuCtxSetCurrent", context)

    def synchronize(self) -> int:
        return self.call("cuCtxSynchronize")

    # Plain allocations

    def alloc(self, size: int) -> tuple[int, int]:
        return self.make("cuMemAlloc_v2", size)

    def alloc_pitch(self, width: int, height: int) -> tuple[int, int, int]:
        """Gives the code, the address and the pitch. The width is in bytes."""
        pitch = c_size_t()
        code, address = self.make("cuMemAllocPitch_v2", byref(pitch), width, height, 4)
        return code, address, pitch.value

    def alloc_managed(self, size: int) -> tuple[int, int]:
        attach_global = 1
        return self.make("cuMemAllocManaged", size, attach_global)

    def free(self, address: int) -> int:
        return self.call("cuMemFree_v2", address)

    def alloc_host(self, size: int) -> tuple[int, int]:
        return self.make("cuMemAllocHost_v2", size)

    def host_alloc(self, size: int, flags: int = 0) -> tuple[int, int]:
        return self.make("cuMemHostAlloc", size, flags)

    def free_host(self, address: int) -> int:
        return self.call("cuMemFreeHost", address)

    def alloc_unseen(self, size: int) -> int:
        """Only the stand-in has this."""
        return self.call("standinAllocateUnseen", size)

    # Streams and pools

    def create_stream(self) -> tuple[int, int]:
        return self.make("cuStreamCreate", 0)

    def destroy_stream(self, stream: int) -> int:
        return self.call("cuStreamDestroy_v2", stream)

    def synchronize_stream(self, stream: int = 0, per_thread: bool = False) -> int:
        return self.call(form("cuStreamSynchronize", per_thread), stream)

    def begin_capture(self, stream: int, per_thread: bool = False) -> int:
        return self.call(form("cuStreamBeginCapture_v2", per_thread), stream, 0)

    def end_capture(self, stream: int, per_thread: bool = False) -> tuple[int, int]:
        graph = c_uint64()
        return self.call(form("cuStreamEndCapture", per_thread), stream, byref(graph)), graph.value

    def alloc_async(self, size: int, stream: int = 0, per_thread: bool = False) -> tuple[int, int]:
        return self.make(form("cuMemAllocAsync", per_thread), size, stream)

    def alloc_from_pool(self, size: int, pool: int, stream: int = 0, per_thread: bool = False) -> tuple[int, int]:
        return self.make(form("cuMemAllocFromPoolAsync", per_thread), size, pool, stream)

    def free_async(self, address: int, stream: int = 0, per_thread: bool = False) -> int:
        return self.call(form("cuMemFreeAsync", per_thread), address, stream)

    def default_pool(self, device: int = 0) -> tuple[int, int]:
        return self.make("cuDeviceGetDefaultMemPool", device)

    def create_pool(self, device: int | None = 0) -> tuple[int, int]:
        return self.make("cuMemPoolCreate", byref(PoolProperties(PINNED, 0, location(device))))

    def destroy_pool(self, pool: int) -> int:
        return self.call("cuMemPoolDestroy", pool)

    def trim_pool(self, pool: int, keep: int = 0) -> int:
        return self.call("cuMemPoolTrimTo", pool, keep)

    def pool_attribute(self, pool: int, attribute: int) -> tuple[int, int]:
        value = c_uint64()
        return self.call("cuMemPoolGetAttribute", pool, attribute, byref(value)), value.value

    def set_release_threshold(self, pool: int, size: int) -> int:
        return self.call("cuMemPoolSetAttribute", pool, RELEASE_THRESHOLD, byref(c_uint64(size)))

    # Virtual memory, whose sizes are multiples of 2 MiB

    def mem_create(self, size: int, device: int | None = 0) -> tuple[int, int]:
        return self.make("cuMemCreate", size, byref(AllocationProperties(PINNED, 0, location(device))), 0)

    def mem_release(self, handle: int) -> int:
        return self.call("cuMemRelease", handle)

    def address_reserve(self, size: int) -> tuple[int, int]:
        return self.make("cuMemAddressReserve", size, 0, 0, 0)

    def address_free(self, address: int, size: int) -> int:
        return self.call("cuMemAddressFree", address, size)

    def mem_map(self, address: int, size: int, handle: int) -> int:
        return self.call("cuMemMap", address, size, 0, handle, 0)

    def mem_unmap(self, address: int, size: int) -> int:
        return self.call("cuMemUnmap", address, size)

    def set_access(self, address: int, size: int, device: int = 0) -> int:
        read_write = 3
        return self.call("cuMemSetAccess", address, size, byref(Access(location(device), read_write)), 1)

    def retain_handle(self, address: int) -> tuple[int, int]:
        return self.make("cuMemRetainAllocationHandle", address)

    # Arrays, whose elements are one byte each by default

    def create_array(self, width: int, height: int, format: int = FORMAT_UINT8, channels: int = 1) -> tuple[int, int]:
        return self.make("cuArrayCreate_v2", byref(FlatShape(width, height, format, channels)))

    def create_array_3d(
        self, width: int, height: int, depth: int, format: int = FORMAT_UINT8, channels: int = 1, flags: int = 0
    ) -> tuple[int, int]:
        return self.make("cuArray3DCreate_v2", byref(Shape(width, height, depth, format, channels, flags)))

    def destroy_array(self, array: int) -> int:
        return self.call("cuArrayDestroy", array)

    def create_mipmapped(
        self, width: int, height: int, depth: int, levels: int, format: int = FORMAT_UINT8, channels: int = 1
    ) -> tuple[int, int]:
        return self.make("cuMipmappedArrayCreate", byref(Shape(width, height, depth, format, channels, 0)), levels)

    def destroy_mipmapped(self, array: int) -> int:
        return self.call("cuMipmappedArrayDestroy", array)
