"""Trains 6 steps with Hugging Face's Trainer or with Lightning, on batches that take a known time to load."""

import json
import sys
import time
from pathlib import Path

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
spent, losses = {"DataLoading": 0.0, "GpuCompute": 0.0, "OptimizerStep": 0.0}, []


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        start = time.monotonic()
        time.sleep(0.01)
        sample = {"input_ids": (torch.arange(32) * index) % 999 + 1000, "labels": index % 2}
        spent["DataLoading"] += time.monotonic() - start
        return sample


class TimedAdam(torch.optim.Optimizer):
    """Wraps another, as sharding and look-ahead optimizers do."""

    def __init__(self, parameters):
        self.inner = torch.optim.AdamW(parameters, lr=1e-5)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        loss = closure and closure()
        start = time.monotonic()
        self.inner.step()
        spent["OptimizerStep"] += time.monotonic() - start
        return loss


def with_trainer():
    import transformers

    class Trainer(transformers.Trainer):
        def training_step(self, *arguments, **options):
            start = time.monotonic()
            loss = super().training_step(*arguments, **options)
            spent["GpuCompute"] += time.monotonic() - start
            losses.append(loss.item())
            return loss

    model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[2])
    settings = transformers.TrainingArguments(
        "out",
        num_train_epochs=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    Trainer(model, settings, train_dataset=Samples(), optimizers=(TimedAdam(model.parameters()), None)).train()


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Embedding(2000, 2048), torch.nn.Linear(2048, 2048))

        def training_step(self, batch):
            self.start = time.monotonic()
            loss = self.layers(batch["input_ids"]).square().mean()
            losses.append(loss.item())
            return loss

        def on_after_backward(self):
            spent["GpuCompute"] += time.monotonic() - self.start

        def configure_optimizers(self):
            return TimedAdam(self.parameters())

    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, accelerator="cpu", barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(Samples(), batch_size=4))


with_trainer() if sys.argv[1] == "trainer" else with_lightning()
Path("rank0.json").write_text(json.dumps({"spent": spent, "losses": losses}))
