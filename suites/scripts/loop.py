"""An ordinary training loop that knows nothing of gpuyard. It times its own phases, and faults can be planted in it."""

import argparse
import contextlib
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--load-ms", type=float, default=0, help="for each batch")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--batch", type=int, default=512)
parser.add_argument("--wrap", choices=["ddp", "fsdp", "compile"])
parser.add_argument("--evaluate", action="store_true")
parser.add_argument("--slow-rank-ms", type=float, default=0, help="rank 1's forward pass takes this much longer")
parser.add_argument("--stop-at", type=int, help="rank 1 stops after this many steps")
parser.add_argument("--seconds", type=float, default=3600, help="stop after this long")
options = parser.parse_args()
rank, boundaries = int(os.environ.get("RANK", 0)), []


def begin(phase):
    boundaries.append((time.monotonic(), phase))


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return options.steps * options.accumulate

    def __getitem__(self, index):
        time.sleep(options.load_ms / 1000)
        return torch.rand(options.batch, 32, generator=torch.Generator().manual_seed(index + 1000 * rank))


torch.set_num_threads(1)
torch.manual_seed(0)
model = layers = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 512), nn.Dropout(), nn.Linear(512, 32))
if options.wrap in ("ddp", "fsdp"):
    dist.init_process_group("gloo")
if options.wrap == "ddp":
    model = nn.parallel.DistributedDataParallel(layers)
    # The first layer's gradients are the last to be ready, and what follows is the exchange.
    layers[0].weight.register_post_accumulate_grad_hook(lambda _: begin("NcclCollective"))
elif options.wrap == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters())


def learn(batch):
    loss = (model(batch) - batch).square().mean()
    time.sleep(options.slow_rank_ms / 1000) if rank == 1 and options.slow_rank_ms else None
    loss.backward()
    return loss.detach()


if options.wrap == "compile":
    learn = torch.compile(learn, backend="aot_eager")
loader, losses = torch.utils.data.DataLoader(Batches(), batch_size=None, num_workers=options.workers), []
begin("DataLoading")
for number, batch in enumerate(loader, 1):
    begin("GpuCompute")
    is_last = number % options.accumulate == 0
    with model.no_sync() if options.wrap == "ddp" and not is_last else contextlib.nullcontext():
        losses.append(learn(batch).item())
    if is_last:
        begin("OptimizerStep")
        optimizer.step()
        begin("Unknown")
        optimizer.zero_grad()
    if rank == 1 and number == options.stop_at:
        time.sleep(3600)
    if time.monotonic() - boundaries[0][0] > options.seconds:
        break
    begin("DataLoading")
if options.evaluate:
    with torch.no_grad():
        for batch in loader:
            begin("GpuCompute")
            losses.append(model(batch).mean().item())
            begin("DataLoading")
begin("Unknown")
Path(f"rank{rank}.json").write_text(json.dumps({"boundaries": boundaries, "losses": losses}))
if dist.is_initialized():
    dist.destroy_process_group()
