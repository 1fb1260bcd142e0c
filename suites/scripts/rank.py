"""One rank of a launch on the CPU. It keeps its port until there is a file `release`."""

import os
import time

import torch

torch.distributed.init_process_group("gloo")
# A rank that had joined another job's group would add that one's id.
total = torch.tensor(int(os.environ["GPUYARD_JOB_ID"]))
torch.distributed.all_reduce(total)
facts = [total.item(), os.environ["MASTER_PORT"], os.environ["GPUYARD_PORT"], os.environ["CUDA_VISIBLE_DEVICES"]]
print(" ".join(map(str, ["joined", *facts])) + "\n", end="", flush=True)
while not os.path.exists("release"):
    time.sleep(0.05)
torch.distributed.destroy_process_group()
