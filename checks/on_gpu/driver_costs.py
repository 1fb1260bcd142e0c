"""What each NVML call of a sample costs, and whether energy can be had for less."""

from __future__ import annotations

import ctypes
import statistics
import struct
import time
from collections.abc import Callable
from typing import Any

from . import jobs
from .trial import Mismatch, Trial

ROUNDS = 8
# The driver keeps some answers for a moment, which would hide what a sample each second pays.
PAUSE_SECONDS = 0.5
ENERGY_SECONDS = 10
# Stands for a buffer that the call fills.
OUT = object()
# A field's id, scope, time, latency, type, error and value.
FIELD = struct.Struct("IIqqiiQ")
ENERGY_FIELDS = {"TOTAL_ENERGY_CONSUMPTION": 83, "ENERGY": 191}
POWER_FIELDS = {"POWER_AVERAGE": 185, "POWER_INSTANT": 186}
SAMPLED_FIELDS = {"MEMORY_TEMP": 82, "GET_GPU_RECOVERY_ACTION": 230}


def buffer(start: bytes = b"") -> Any:
    return ctypes.create_string_buffer(start, 64 << 10)


def versioned(size: int, version: int) -> bytes:
    return struct.pack("I", size | version << 24)


ROOM = struct.pack("I", 64)
# The arguments after the GPU's handle. Bytes are the start of a buffer.
DEVICE_CALLS: dict[str, list[Any]] = {
    "GetMigMode": [OUT, OUT],
    "GetPciInfo_v3": [OUT],
    "GetUtilizationRates": [OUT],
    "GetMinorNumber": [OUT],
    "GetPersistenceMode": [OUT],
    "GetComputeMode": [OUT],
    "GetUUID": [OUT, 96],
    "GetName": [OUT, 96],
    "GetComputeRunningProcesses_v3": [ROOM, OUT],
    "GetGraphicsRunningProcesses_v3": [ROOM, OUT],
    "GetMemoryInfo_v2": [versioned(40, 2)],
    "GetProcessUtilization": [OUT, ROOM, ctypes.c_ulonglong(0)],
    "GetTemperatureV": [versioned(12, 1)],
    "GetTemperature": [0, OUT],
    "GetPowerUsage": [OUT],
    "GetEnforcedPowerLimit": [OUT],
    "GetTotalEnergyConsumption": [OUT],
    "GetClockInfo": [1, OUT],
    "GetEncoderUtilization": [OUT, OUT],
    "GetDecoderUtilization": [OUT, OUT],
    "GetFanSpeed_v2": [0, OUT],
    "GetPcieReplayCounter": [OUT],
    "GetCurrentClocksEventReasons": [OUT],
    "GetTotalEccErrors": [0, 0, OUT],
    "GetRemappedRows": [OUT] * 4,
}


class Nvml:
    """Of the GPU with this UUID."""

    def __init__(self, uuid: str) -> None:
        self.library, self.gpu = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        error = self.library.nvmlInit_v2()
        if error := error or self.library.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(self.gpu)):
            raise Mismatch(f"NVML gave error {error} for {uuid}")

    def prepare(self, name: str, *arguments: Any) -> Callable[[], int] | None:
        """Gives the call with its buffers made, so that they are no part of its time."""
        function = getattr(self.library, f"nvml{name}", None)
        made = [buffer() if it is OUT else buffer(it) if isinstance(it, bytes) else it for it in arguments]
        return (lambda: int(function(*made))) if function else None

    def number(self, name: str) -> int | None:
        value = ctypes.c_uint64()
        call = self.prepare(f"Device{name}", self.gpu, ctypes.byref(value))
        return value.value if call and call() == 0 else None

    def field(self, number: int) -> int | None:
        answer = buffer(struct.pack("I", number))
        error = self.library.nvmlDeviceGetFieldValues(self.gpu, 1, answer)
        *_, kind, own_error, value = FIELD.unpack_from(answer)
        is_32_bits = kind in (1, 5)
        return None if error or own_error or kind == 0 else value & 0xFFFFFFFF if is_32_bits else value


def open_used_gpu(trial: Trial) -> Nvml:
    """Some calls cost more once there is a process."""
    return Nvml(trial.device(jobs.start(trial))["uuid"])


def nvml_calls_are_timed(trial: Trial) -> None:
    nvml = open_used_gpu(trial)
    calls = {"DeviceGetCount_v2": [OUT], "DeviceGetHandleByIndex_v2": [0, OUT], "SystemGetDriverVersion": [OUT, 80]}
    calls |= {f"Device{name}": [nvml.gpu, *arguments] for name, arguments in DEVICE_CALLS.items()}
    for name, number in (SAMPLED_FIELDS | ENERGY_FIELDS | POWER_FIELDS).items():
        calls[f"DeviceGetFieldValues {name}"] = [nvml.gpu, 1, struct.pack("I", number)]
    sample = ctypes.c_void_p()
    if (allocate := nvml.prepare("GpmSampleAlloc", ctypes.byref(sample))) and allocate() == 0:
        calls["GpmSampleGet"] = [nvml.gpu, sample]

    times: dict[str, list[tuple[int, int, int]]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, arguments in calls.items():
            if call := nvml.prepare(name.split()[0], *arguments):
                cpu, wall = time.thread_time_ns(), time.perf_counter_ns()
                error = call()
                times[name].append((time.perf_counter_ns() - wall, time.thread_time_ns() - cpu, error))
        time.sleep(PAUSE_SECONDS)

    costs = {}
    for name, rounds in times.items():
        if rounds:
            wall_us, cpu_us = (round(statistics.median(each[part] for each in rounds) / 1000) for part in (0, 1))
            costs[name] = {"wall_us": wall_us, "cpu_us": cpu_us, "error": rounds[-1][2]}
    trial.note(calls=costs, absent=[name for name in calls if name not in costs])
    # Those are a wrong argument and a wrong version of a struct, which would time nothing.
    refused = [name for name, cost in costs.items() if cost["error"] in (2, 25)]
    trial.expect(not refused, f"the driver didn't take the arguments of {refused}")


def energy_is_read_in_other_ways(trial: Trial) -> None:
    """Each way is read once a second, as the daemon would, and compared with the count that gpuyard reads today."""
    nvml = open_used_gpu(trial)
    readings = []
    for _ in range(ENERGY_SECONDS + 1):
        fields = {name: nvml.field(number) for name, number in (ENERGY_FIELDS | POWER_FIELDS).items()}
        calls = {name: nvml.number(name) for name in ("GetTotalEnergyConsumption", "GetPowerUsage")}
        readings.append((time.monotonic(), calls | fields))
        time.sleep(1)

    joules: dict[str, float | None] = {}
    seconds = readings[-1][0] - readings[0][0]
    for name in readings[0][1]:
        values = [value for _, reading in readings if (value := reading[name]) is not None]
        if len(values) < len(readings):
            joules[name] = None
        elif "power" in name.lower():
            joules[name] = round(statistics.mean(values[1:]) * seconds / 1000, 1)
        else:
            joules[name] = round((values[-1] - values[0]) / 1000, 1)
    trial.note(seconds=round(seconds, 2), joules=joules)
    counted, summed = joules["GetTotalEnergyConsumption"], joules["GetPowerUsage"]
    if counted is not None and summed is not None:
        trial.expect(abs(summed - counted) <= 0.1 * counted, f"the count gives {counted} J, and the power {summed} J")
