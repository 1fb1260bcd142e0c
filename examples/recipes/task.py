"""The small task that every recipe trains. Put yours in its place."""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

BATCH = 16


def model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))


class Samples(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        inputs = torch.randn(32, generator=torch.Generator().manual_seed(index))
        return {"inputs": inputs, "labels": inputs.sum().sin().reshape(1)}


def loader(first_step: int, rank: int = 0, ranks: int = 1) -> torch.utils.data.DataLoader:
    """Each step has its own batch, so a restart neither repeats nor skips any."""

    def batches() -> Iterator[range]:
        for number in range(first_step * ranks + rank, 1 << 30, ranks):
            yield range(number * BATCH, (number + 1) * BATCH)

    return torch.utils.data.DataLoader(Samples(), batch_sampler=batches(), num_workers=1, generator=torch.Generator())


def digest(trained: nn.Module) -> str:
    return hashlib.sha256(b"".join(part.detach().cpu().numpy().tobytes() for part in trained.parameters())).hexdigest()
