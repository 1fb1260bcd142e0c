"""Has Python import a job's code from its snapshot, by whatever path it comes to the real checkout."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any


class Snapshot:
    def __init__(self, root: str, copy: str) -> None:
        self.root, self.copy = os.path.realpath(root), os.path.realpath(copy)

    def copied(self, path: str) -> str | None:
        """What git ignores, such as a venv, is only a link in the copy, and so stays real."""
        real = os.path.realpath(path)
        if not (real + os.sep).startswith(self.root + os.sep) or (real + os.sep).startswith(self.copy + os.sep):
            return None
        copied = self.copy + real[len(self.root) :]
        return copied if os.path.exists(copied) and os.path.realpath(copied).startswith(self.copy) else None

    def finder_for(self, entry: str) -> Any:
        """For a folder on `sys.path`, as with `python -m` and most editable installs."""
        if copied := self.copied(entry):
            for hook in sys.path_hooks:
                try:
                    if hook != self.finder_for:
                        return hook(copied)
                except ImportError:
                    continue
        raise ImportError(f"{entry} is not in the snapshot")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """For the editable installs that have a finder of their own."""
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: ModuleSpec | None = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                copied = self.copied(spec.origin) if spec.has_location and spec.origin else None
                return spec_from_file_location(name, copied) if copied else spec
        return None


def install(_: Any) -> None:
    snapshot = Snapshot(os.environ["GPUYARD_SNAPSHOT_ROOT"], os.environ["GPUYARD_SNAPSHOT_COPY"])
    sys.path_hooks.insert(0, snapshot.finder_for)
    sys.path_importer_cache.clear()
    # The watcher for frameworks stays first.
    sys.meta_path.insert(1, snapshot)
