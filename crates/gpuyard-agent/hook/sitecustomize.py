"""Every Python of a job runs this at its start. It waits for PyTorch, and then hands over to the user's own file.

It imports nothing that isn't loaded already, and keeps to syntax that any Python 3 can read.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Watcher:
    """An import finder that finds nothing itself."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.awaited = {"torch", "torch._dynamo"}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self.awaited:
            return None
        # Another finder may be doing the same as this one, and ask it in turn.
        self.awaited.discard(name)
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    self.follow(name, spec.loader)
                    return spec
            return None
        finally:
            # Libraries look for torch without importing it.
            self.awaited.add(name)

    def follow(self, name: str, loader: "Any") -> None:
        if isinstance(loader, type) or not hasattr(loader, "__dict__") or not hasattr(loader, "exec_module"):
            return
        execute = loader.exec_module

        def execute_then_hook(module: "Any") -> None:
            execute(module)
            if module.__name__ == name:
                loader.exec_module = execute
                self.awaited.discard(name)
                self.hook(name, module)

        loader.exec_module = execute_then_hook

    def hook(self, name: str, module: "Any") -> None:
        # The script may have replaced its path by now.
        sys.path.insert(0, self.folder)
        try:
            from _gpuyard import pytorch

            (pytorch.install if name == "torch" else pytorch.hide_from_compiler)(module)
        except Exception:
            return
        finally:
            sys.path.remove(self.folder)


def _start() -> None:
    folder, own = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    if sys.version_info >= (3, 9) and os.environ.get("GPUYARD_HOOK") != "0":  # noqa: UP036
        sys.meta_path.insert(0, _Watcher(folder))
    ours = [(place, entry) for place, entry in enumerate(sys.path) if os.path.abspath(entry) == folder]
    for _, entry in ours:
        sys.path.remove(entry)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)
        for place, entry in ours:
            sys.path.insert(place, entry)


_start()
