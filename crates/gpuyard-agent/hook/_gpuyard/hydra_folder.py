"""Hydra names its output folder after the second, so jobs that start together would overwrite each other's."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from .editing import surround

DEFAULT = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"


def install(callbacks: Any) -> None:
    """This is the first call to be given the finished config, before anything has read the folder from it."""
    surround(callbacks.Callbacks.on_run_start, own_folder, "config")


@contextlib.contextmanager
def own_folder(config: Any) -> Iterator[None]:
    with contextlib.suppress(Exception):
        unresolved = sys.modules["omegaconf"].OmegaConf.to_container(config.hydra.run, resolve=False)
        is_chosen = any("hydra.run.dir=" in override for override in config.hydra.overrides.hydra)
        if unresolved["dir"] == DEFAULT and not is_chosen:
            config.hydra.run.dir = f"{DEFAULT}-job{os.environ['GPUYARD_JOB_ID']}"
    yield
