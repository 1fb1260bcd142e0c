"""Twenty steps that mark their own phases, so that no framework is needed."""

import time

import gpuyard

for _ in range(20):
    with gpuyard.phase("GpuCompute"):
        time.sleep(0.005)
    gpuyard.step()
