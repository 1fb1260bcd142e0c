"""A training loop on a real GPU, for hardware.py. It prints its last loss, a step's time, and a step's work."""

import os
import sys
import time
from typing import Any

import torch

STEPS = 60
DEVICE = os.environ.get("CHECK_DEVICE", "cuda")
WIDTH = 2048 if DEVICE == "cuda" else 128
mode = sys.argv[1]
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.rand(4 * WIDTH, WIDTH, device=DEVICE)


def step() -> Any:
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def timed(batches: Any) -> tuple[float, float]:
    start, loss = time.monotonic(), 0.0
    for _ in batches:
        last = step()
        loss = last.item() if mode == "waits" else loss
    return last.item(), (time.monotonic() - start) / len(batches)


def collate(samples: list[int]) -> int:
    """A host that loads for half a step keeps ahead of its GPU, and one that loads for two leaves it half idle."""
    time.sleep(work * {"ahead": 0.5, "starved": 2, "waits": 0}[mode])
    return samples[0]


timed(range(3))
work = timed(range(5))[1]
print(*timed(torch.utils.data.DataLoader(range(STEPS), collate_fn=collate)), work)
