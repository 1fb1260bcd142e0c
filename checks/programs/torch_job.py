"""A job that trains as most do, with convolutions, mixed precision and pinned batches, and with NCCL if told to.

It trains the same few steps again and again from weights that it keeps on the GPU, and ends if the loss changes.
"""

from __future__ import annotations

import copy
import json
import os
import sys

import torch
from cuda_job import Cuda, report_check

DEVICE = os.environ.get("CHECK_DEVICE", "cuda")


def main() -> None:
    # In a rehearsal this alone puts the process on a GPU. PyTorch takes the same context.
    Cuda().open_first_gpu()
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.Flatten(), torch.nn.Linear(16 * 14 * 14, 4)]
    model = torch.nn.Sequential(*layers).to(DEVICE)
    first_weights = copy.deepcopy(model.state_dict())
    trained = model
    if sys.argv[1:] == ["nccl"]:
        store = f"file://{os.environ['GPUYARD_HOME']}/store"
        torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store, rank=0, world_size=1)
        trained = torch.nn.parallel.DistributedDataParallel(model)
    batches = torch.utils.data.DataLoader(torch.rand(32, 3, 16, 16), batch_size=8, pin_memory=DEVICE == "cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train() -> float:
        model.load_state_dict(first_weights)
        for batch in batches:
            optimizer.zero_grad()
            with torch.autocast(DEVICE):
                loss = trained(batch.to(DEVICE, non_blocking=True)).float().square().mean()
            loss.backward()
            optimizer.step()
        return float(loss.item())

    first_loss = train()
    print(json.dumps({"pid": os.getpid(), "torch": torch.__version__, "pool_bytes": torch.cuda.memory_reserved()}))
    for _ in range(3000):
        if (loss := train()) != first_loss:
            sys.exit(f"the loss is {loss}, and was {first_loss}")
        report_check()


if __name__ == "__main__":
    main()
