"""A loop on a pretend GPU, whose stream runs behind the host as a real one does.

Arguments: the milliseconds of loading and of GPU work in a step, then `ahead`, `waits`, `reads` or `broken`.
"""

import os
import sys
import time

import torch

load, work, mode = float(sys.argv[1]) / 1000, float(sys.argv[2]) / 1000, sys.argv[3]


parent = os.getpid()


class Stream:
    busy_until = 0.0
    idle = 0.0


def launch(seconds):
    now = time.monotonic()
    Stream.idle += max(0, now - Stream.busy_until) if Stream.busy_until else 0
    Stream.busy_until = max(now, Stream.busy_until) + seconds


class Event:
    def __init__(self, enable_timing):
        assert mode != "broken"

    def record(self, stream):
        self.at = max(time.monotonic(), stream.busy_until)

    def __del__(self, getpid=os.getpid, leave=os._exit, parent=parent):
        if getpid() != parent:
            leave(1)

    def query(self):
        return self.at <= time.monotonic()

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return (later.at - self.at) * 1000


class OnGpu:
    """Takes the place of the driver's context, under the real `torch.cuda.synchronize`."""

    def __init__(self, _device):
        pass

    __enter__ = __exit__ = lambda *_: None


figures = {"reserved_bytes.all.current": 4 << 30, "allocated_bytes.all.peak": 3 << 30, "num_ooms": 1}
figures |= {"inactive_split_bytes.all.current": 1 << 30, "num_alloc_retries": 2}
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
vars(torch.cuda).update(
    Event=Event,
    device=OnGpu,
    _lazy_init=lambda: None,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    memory_allocated=lambda _: 1,
    current_stream=lambda _: Stream,
    is_current_stream_capturing=lambda: False,
    memory_stats=lambda _: figures,
)
torch._C._cuda_synchronize = lambda: time.sleep(max(0, Stream.busy_until - time.monotonic()))

for _ in torch.utils.data.DataLoader(range(50), collate_fn=lambda _: time.sleep(load)):
    launch(work)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.cuda.synchronize() if mode == "waits" else None
    # As `loss.item()` does, where no hook can see it.
    torch._C._cuda_synchronize() if mode == "reads" else None
torch.cuda.synchronize()
print(Stream.idle)
if (child := os.fork()) == 0:
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0, "a forked child used the GPU"
