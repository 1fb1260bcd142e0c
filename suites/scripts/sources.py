"""Trains and validates on batches from the source that is named, of which one side is slow."""

import sys
import time

import torch

source, slow = sys.argv[1:]


class Samples(torch.utils.data.Dataset):
    def __init__(self, side):
        self.delay = 0.03 if side == slow else 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError
        time.sleep(self.delay)
        return torch.ones(4)


def batches(side):
    if source == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Samples(side))
    if source == "nodes":
        from torchdata import nodes

        return nodes.Loader(nodes.Prefetcher(nodes.IterableWrapper(Samples(side)), 1))
    if source == "generator":
        return iter(Samples(side))
    loader = torch.utils.data.DataLoader(Samples(side))
    if source == "accelerate":
        import accelerate

        return accelerate.Accelerator(cpu=True).prepare(loader)
    return loader


def forward(batch):
    time.sleep(0.005)
    return model(batch).sum()


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for training, validation in [(batches("training"), batches("validation")) for _ in range(2)]:
    for number, batch in enumerate(training):
        forward(batch).backward()
        optimizer.step()
        if number == 5:
            for held_out in validation:
                with torch.no_grad():
                    forward(held_out)
