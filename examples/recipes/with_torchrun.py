"""gpuyard submit --gpus 2 --move restart --signal USR1 --grace 2m -- torchrun --nproc-per-node 2 with_torchrun.py STEPS

The ranks get the signal and torchrun doesn't, so its own 30 seconds never start.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import task
import torch
from torch import distributed

asked = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: asked.set())

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
distributed.init_process_group("gloo" if device == "cpu" else "nccl")
rank, ranks = distributed.get_rank(), distributed.get_world_size()
model = task.model().to(device)
optimizer = torch.optim.AdamW(model.parameters())
checkpoint, start = Path(f"checkpoint-{os.environ.get('GPUYARD_JOB_UUID')}.pt"), 0
if int(os.environ.get("GPUYARD_RESTART_COUNT", 0)) and checkpoint.exists():
    start, weights, moments = torch.load(checkpoint, map_location=device)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
parallel = torch.nn.parallel.DistributedDataParallel(model)

for step, batch in zip(range(start, int(sys.argv[1])), task.loader(start, rank, ranks), strict=False):
    # The signal reaches the ranks at different steps, and all must stop at the same one.
    votes = torch.tensor(int(asked.is_set()), device=device)
    distributed.all_reduce(votes)
    if votes.item():
        if rank == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), f"{checkpoint}.draft")
            os.replace(f"{checkpoint}.draft", checkpoint)
            print(f"saved at step {step}")
        # With any status but 0, torchrun would kill the rank that is saving.
        break
    torch.manual_seed(step * ranks + rank)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(parallel(batch["inputs"].to(device)), batch["labels"].to(device)).backward()
    optimizer.step()
    if step % 100 == 0 and rank == 0:
        print(f"step {step}", flush=True)
else:
    if rank == 0:
        print(f"trained to {task.digest(model)}")
distributed.barrier()
distributed.destroy_process_group()
