"""gpuyard submit --mem 4G --move restart --signal USR1 --grace 2m -- python with_pytorch.py STEPS"""

import os
import signal
import sys
import threading
from pathlib import Path

import task
import torch

asked = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: asked.set())

device = "cuda" if torch.cuda.is_available() else "cpu"
model = task.model().to(device)
optimizer = torch.optim.AdamW(model.parameters())
checkpoint, start = Path(f"checkpoint-{os.environ.get('GPUYARD_JOB_UUID')}.pt"), 0
if int(os.environ.get("GPUYARD_RESTART_COUNT", 0)) and checkpoint.exists():
    start, weights, moments = torch.load(checkpoint, map_location=device)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

for step, batch in zip(range(start, int(sys.argv[1])), task.loader(start), strict=False):
    if asked.is_set():
        # A save that is cut short must not replace a whole one.
        torch.save((step, model.state_dict(), optimizer.state_dict()), f"{checkpoint}.draft")
        os.replace(f"{checkpoint}.draft", checkpoint)
        print(f"saved at step {step}")
        sys.exit()
    # Dropout is then the same whether or not it was restarted.
    torch.manual_seed(step)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch["inputs"].to(device)), batch["labels"].to(device)).backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}", flush=True)
print(f"trained to {task.digest(model)}")
