"""A submitit array whose jobs save their progress at the time limit, and go on from there.

python with_submitit.py STEPS TIME
"""

import sys
import time

import submitit


class Training(submitit.helpers.Checkpointable):
    """At the time limit submitit pickles this object, and the next attempt calls that copy."""

    def __init__(self) -> None:
        self.step = 0
        self.starts: list[int] = []

    def __call__(self, seed: int, steps: int) -> str:
        self.starts.append(self.step)
        while self.step < steps:
            time.sleep(0.1)
            self.step += 1
        return f"seed {seed} took {self.step} steps, starting at {self.starts}"


if __name__ == "__main__":
    executor = submitit.AutoExecutor(folder="logs", cluster="gpuyard", gpuyard_max_num_timeout=10)
    executor.update_parameters(gpuyard_mem="8G", gpuyard_time=sys.argv[2], gpuyard_array_parallelism=2)
    for job in executor.map_array(Training(), [1, 2], [int(sys.argv[1])] * 2):
        print(job.result())
