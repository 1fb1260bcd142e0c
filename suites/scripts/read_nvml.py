"""Reads the driver through NVIDIA's own Python bindings: as JSON, or with --csv in nvidia-smi's form."""

import json
import sys

import pynvml as nvml


def read(handle):
    memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
    bus_id = nvml.nvmlDeviceGetPciInfo(handle).busId
    return {
        "identity": [nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), bus_id],
        "memory": [memory.total, memory.reserved, memory.used, memory.free],
        "processes": [[each.pid, each.usedGpuMemory] for each in nvml.nvmlDeviceGetComputeRunningProcesses(handle)],
        "cpu_mask": nvml.nvmlDeviceGetCpuAffinity(handle, 1)[0],
    }


nvml.nvmlInit()
handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
if any("temperature" in argument for argument in sys.argv):
    for handle in handles:
        celsius, watts = nvml.nvmlDeviceGetTemperature(handle, 0), nvml.nvmlDeviceGetPowerUsage(handle) / 1000
        print(nvml.nvmlDeviceGetUUID(handle), celsius, watts, sep=", ")
elif any("compute_cap" in argument for argument in sys.argv):
    for handle in handles:
        capability = ".".join(map(str, nvml.nvmlDeviceGetCudaComputeCapability(handle)))
        size = nvml.nvmlDeviceGetMemoryInfo(handle).total >> 20
        print(nvml.nvmlDeviceGetName(handle), size, capability, nvml.nvmlSystemGetDriverVersion(), sep=", ")
elif "--csv" in sys.argv:
    for index, gpu in enumerate(map(read, handles)):
        print(index, *gpu["identity"], gpu["memory"][0] >> 20, gpu["memory"][3] >> 20, sep=", ")
else:
    instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handles[7], 1)
    used = nvml.nvmlDeviceGetMemoryInfo(instance).used
    reading = {
        "gpus": [read(handle) for handle in handles[:7]],
        "mig": [nvml.nvmlDeviceGetUUID(instance), nvml.nvmlDeviceGetGpuInstanceId(instance), used],
        "ancestors": [nvml.nvmlDeviceGetTopologyCommonAncestor(handles[0], handles[peer]) for peer in (1, 2, 4)],
    }
    json.dump(reading, sys.stdout)
