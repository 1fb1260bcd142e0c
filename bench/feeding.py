"""A job for phases.py: real PyTorch on the host, and a pretend GPU that it spins for, as CUDA does.

It prints its pid when it is warm, and the number of its steps so far at each SIGUSR1.
"""

import argparse
import contextlib
import os
import signal
import time
from typing import Any

import torch

parser = argparse.ArgumentParser()
parser.add_argument("load", type=float, help="ms of CPU for each batch")
parser.add_argument("forward", type=float, help="ms of CPU for each forward pass")
parser.add_argument("gpu", type=float, help="ms of waiting for the GPU in each step")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--unseen", action="store_true", help="wait where the hook can't see it")
parser.add_argument("--boost", choices=["everything", "workers"])
options = parser.parse_args()


def burn(milliseconds: float, clock: Any = time.thread_time) -> None:
    end = clock() + milliseconds / 1000
    while clock() < end:
        pass


def spin() -> None:
    burn(options.gpu, time.monotonic)


def load(samples: list[int]) -> int:
    burn(options.load)
    return samples[0]


def start_worker(_number: int) -> None:
    os.nice(-10 if options.boost == "workers" else 0)


os.nice(-10 if options.boost == "everything" else 0)
torch.set_num_threads(1)
model = torch.nn.Linear(256, 256)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer, steps = torch.optim.SGD(model.parameters(), lr=0), 0
vars(torch.cuda).update(_lazy_init=lambda: None, device=contextlib.nullcontext)
torch._C._cuda_synchronize = spin
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"%d\n" % steps))

for _ in torch.utils.data.DataLoader(
    range(10**6), num_workers=options.workers, collate_fn=load, worker_init_fn=start_worker
):
    burn(options.forward)
    model(torch.ones(256)).sum().backward()
    (spin if options.unseen else torch.cuda.synchronize)()
    optimizer.step()
    steps += 1
    if steps == 3 and os.environ.get("RANK", "0") == "0":
        print(os.getpid(), flush=True)
