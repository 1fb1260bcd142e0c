"""gpuyard submit --mem 4G --move restart --signal USR1 --grace 2m -- python with_trainer.py STEPS

For Hugging Face's Trainer, which puts the data and the random numbers back by itself.
"""

import os
import signal
import sys
import threading
from typing import Any

import task
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

asked = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: asked.set())


class SaveWhenAsked(transformers.TrainerCallback):
    is_leaving = False

    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        votes = torch.tensor(int(asked.is_set()), device=arguments.device)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(votes)
        self.is_leaving = bool(votes.item())
        control.should_save |= self.is_leaving

    def on_save(self, _arguments: Any, state: Any, _control: Any, **_: Any) -> None:
        if self.is_leaving:
            print(f"saved at step {state.global_step}")
            sys.exit()


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = task.model()

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.mse_loss(self.model(inputs), labels)}


folder = f"checkpoints-{os.environ.get('GPUYARD_JOB_UUID')}"
settings = transformers.TrainingArguments(
    folder, max_steps=int(sys.argv[1]), lr_scheduler_type="constant", logging_steps=100, disable_tqdm=True, report_to=[]
)
trainer = transformers.Trainer(Model(), settings, train_dataset=task.Samples(), callbacks=[SaveWhenAsked()])
resumes = int(os.environ.get("GPUYARD_RESTART_COUNT", 0))
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if resumes else None)
print(f"trained to {task.digest(trainer.model)}")
