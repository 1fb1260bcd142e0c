"""Every Python of a job runs this at its start. It waits for frameworks and launchers, and runs the user's own file.

It imports nothing that isn't loaded already, and keeps to syntax that any Python 3 can read.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


# Before Python 3.10, exit functions go with the module.
_KEPT = []  # type: list[Any]
# The modules that are awaited, and the module and function of ours that each is then given to.
_PHASES = {
    "jax._src.api": ("jax_loop", "install"),
    "torch": ("pytorch", "install"),
    "torch._dynamo": ("pytorch", "hide_from_compiler"),
    "torchdata.nodes.base_node": ("pytorch", "install_for_torchdata"),
    "torchdata.stateful_dataloader.stateful_dataloader": ("pytorch", "install_for_torchdata"),
}
_LIMITS = {"jaxlib.xla_client": ("limits", "yield_to_jax"), "torch": ("limits", "limit_pytorch")}
_LAUNCHERS = {
    "accelerate.launchers": ("launchers", "adapt_notebook_launcher"),
    "accelerate.utils.launch": ("launchers", "adapt_accelerate"),
    "deepspeed": ("launchers", "adapt_deepspeed_package"),
    "deepspeed.launcher.runner": ("launchers", "adapt_deepspeed_runner"),
    "hydra._internal.callbacks": ("hydra_folder", "install"),
    "torch.distributed.launcher.api": ("launchers", "adapt_torchrun"),
}


class _Watcher:
    """An import finder that finds nothing itself."""

    is_gpuyards = True

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.tables = [_PHASES]
        if "GPUYARD_MEM_SETTINGS" in os.environ:
            self.tables.append(_LIMITS)
        # `profile` only watches.
        if "GPUYARD_ATTEMPT" in os.environ:
            self.tables.append(_LAUNCHERS)
        self.awaited = {name for table in self.tables for name in table}

    def catch_up(self) -> None:
        """A .pth file runs before this one, and may have imported anything."""
        for name in sorted(self.awaited & set(sys.modules)):
            self.awaited.discard(name)
            self.hook(name, sys.modules[name])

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
            try:
                execute(module)
            except BaseException as error:
                # This frame is no part of the program's traceback.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            if module.__name__ == name:
                loader.exec_module = execute
                self.awaited.discard(name)
                self.hook(name, module)

        loader.exec_module = execute_then_hook

    def hook(self, name: str, module: "Any") -> None:
        _yield_hip_mask()
        for table in self.tables:
            if name in table:
                self.hand_over(module, *table[name])

    def hand_over(self, module: "Any", ours: str, function: str) -> None:
        # The script may have replaced its path by now.
        sys.path.insert(0, self.folder)
        try:
            getattr(__import__("_gpuyard." + ours, fromlist=[function]), function)(module)
        except Exception:
            return
        finally:
            sys.path.remove(self.folder)


def _yield_hip_mask() -> None:
    """On AMD, the HIP_VISIBLE_DEVICES that a job gets would override the script's own choice by another variable."""
    given, rocr = os.environ.get("GPUYARD_VISIBLE_DEVICES"), os.environ.get("ROCR_VISIBLE_DEVICES")

    def numbers(mask: str) -> str:
        return ",".join(str(number) for number in range(mask.count(",") + 1)) if mask else ""

    if given and rocr is not None and os.environ.get("HIP_VISIBLE_DEVICES") == numbers(given):
        os.environ["HIP_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", numbers(rocr))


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


def _restore_pythonpath(folder: str) -> None:
    """Undoes what preload.c did to have this file run, so that the program sees the variable as its script set it."""
    first, colon, theirs = os.environ.get("PYTHONPATH", "").partition(os.pathsep)
    if first.endswith("/") and os.path.abspath(first) == folder:
        if colon or first.endswith("//"):
            os.environ["PYTHONPATH"] = theirs
        else:
            del os.environ["PYTHONPATH"]


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    _restore_pythonpath(folder)
    # Some tools run every sitecustomize on the path.
    is_first = not any(getattr(type(finder), "is_gpuyards", False) for finder in sys.meta_path)
    if is_first and sys.version_info >= (3, 9) and os.environ.get("GPUYARD_HOOK") != "0":  # noqa: UP036
        watcher = _Watcher(folder)
        sys.meta_path.insert(0, watcher)
        if "GPUYARD_SNAPSHOT_COPY" in os.environ:
            watcher.hand_over(None, "snapshot", "install")
        _watch_exit()
        _yield_hip_mask()
        watcher.catch_up()
    # Under another name, or none, another sitecustomize is running this one, and sees to the rest itself.
    if getattr(sys.modules.get("sitecustomize"), "__dict__", None) is not globals():
        return
    own = sys.modules.pop("sitecustomize")
    ours = [(place, entry) for place, entry in enumerate(sys.path) if os.path.abspath(entry) == folder]
    for _, entry in ours:
        sys.path.remove(entry)
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)
        for place, entry in ours:
            sys.path.insert(place, entry)


_start()
