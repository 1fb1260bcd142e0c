"""Every Python of a job runs this at its start. It waits for PyTorch and JAX, then hands over to the user's own file.

It imports nothing that isn't loaded already, and keeps to syntax that any Python 3 can read.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


# Before Python 3.10, exit functions go with the module.
_KEPT = []  # type: list[Any]


class _Watcher:
    """An import finder that finds nothing itself."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.is_limited = "GPUYARD_MEM_SETTINGS" in os.environ
        self.awaited = {"torch", "torch._dynamo"} | ({"jaxlib.xla_client"} if self.is_limited else set())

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
            if name == "jaxlib.xla_client":
                from _gpuyard import limits

                limits.yield_to_jax(module)
                return
            from _gpuyard import pytorch

            (pytorch.install if name == "torch" else pytorch.hide_from_compiler)(module)
            if name == "torch" and self.is_limited:
                from _gpuyard import limits

                limits.limit_pytorch(module)
        except Exception:
            return
        finally:
            sys.path.remove(self.folder)


def _note_last_error(path: str) -> None:
    """Under `run` gpuyard can't read the job's output, so this is how it learns that a GPU ran out of memory."""
    try:
        error = getattr(sys, "last_value", None)
        texts = []  # type: list[str]
        while error is not None and len(texts) < 4:
            texts.append(str(error)[-8000:] + " " + type(error).__module__ + "." + type(error).__name__)
            error = error.__cause__ or error.__context__
        # Only these words matter, and a launcher's own error must not replace its rank's.
        for text in texts:
            if any(word in text.lower() for word in ("memory", "alloc")):
                with open(path, "wb") as file:
                    file.write(text.encode("utf-8", "replace"))
                return
    except Exception:
        return


def _watch_exit() -> None:
    if "GPUYARD_LAST_ERROR" in os.environ:
        was_loaded = "atexit" in sys.modules
        _KEPT.append(__import__("atexit"))
        _KEPT[-1].register(_note_last_error, os.environ["GPUYARD_LAST_ERROR"])
        if not was_loaded:
            del sys.modules["atexit"]


def _start() -> None:
    folder, own = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    if sys.version_info >= (3, 9) and os.environ.get("GPUYARD_HOOK") != "0":  # noqa: UP036
        sys.meta_path.insert(0, _Watcher(folder))
        _watch_exit()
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
