"""An ordinary Hydra script, which knows nothing of gpuyard.

python with_hydra.py -m hydra/launcher=gpuyard lr=0.1,0.3 seed=1,2
"""

import random
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="with_hydra", version_base=None)
def train(config: DictConfig) -> float:
    weight = random.Random(config.seed).random()
    for _ in range(10):
        weight -= config.lr * 2 * weight
    Path(HydraConfig.get().runtime.output_dir, "loss.txt").write_text(f"{weight**2}\n")
    return weight**2


if __name__ == "__main__":
    train()
