"""gpuyard submit --mem 4G --move restart --signal USR1 --grace 2m -- python with_lightning.py STEPS"""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import lightning
import task
import torch

asked = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: asked.set())
checkpoint = Path(f"checkpoint-{os.environ.get('GPUYARD_JOB_UUID')}.ckpt")


class SaveWhenAsked(lightning.Callback):
    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.strategy.reduce_boolean_decision(asked.is_set(), all=False):
            trainer.save_checkpoint(checkpoint)
            trainer.print(f"saved at step {trainer.global_step}")
            sys.exit()


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model, self.first_step = task.model(), 0

    def on_load_checkpoint(self, saved: dict[str, Any]) -> None:
        # Lightning doesn't put a plain DataLoader back where it was.
        self.first_step = saved["global_step"]

    def train_dataloader(self) -> torch.utils.data.DataLoader:
        return task.loader(self.first_step, self.global_rank, self.trainer.world_size)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        if self.global_step % 100 == 0:
            self.print(f"step {self.global_step}", flush=True)
        torch.manual_seed(self.global_step * self.trainer.world_size + self.global_rank)
        return torch.nn.functional.mse_loss(self.model(batch["inputs"]), batch["labels"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


module = Module()
trainer = lightning.Trainer(
    max_steps=int(sys.argv[1]),
    callbacks=[SaveWhenAsked()],
    use_distributed_sampler=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    logger=False,
)
resumes = int(os.environ.get("GPUYARD_RESTART_COUNT", 0)) and checkpoint.exists()
trainer.fit(module, ckpt_path=checkpoint if resumes else None)
trainer.print(f"trained to {task.digest(module)}")
