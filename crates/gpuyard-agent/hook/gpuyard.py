"""Gives way to the gpuyard package. In a Python that lacks the package, it has the phase marks. See docs/hook.md."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder


def _find_package() -> ModuleSpec | None:
    elsewhere = [entry for entry in sys.path if "/gpuyard-hook-" not in str(entry)]
    # An editable install may have a finder of its own.
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec("gpuyard", elsewhere if finder is PathFinder else None)
            # A mere folder of this name has no origin.
            if spec and spec.origin not in (None, __file__):
                return spec
    return None


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"gpuyard.{name} isn't here: {sys.executable} lacks the gpuyard package, so it has only `phase` and `step`; "
        "install the wheel with pip"
    )


_spec = _find_package()
if _spec and _spec.loader:
    # An import gives whatever is in `sys.modules` when it ends.
    sys.modules["gpuyard"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["gpuyard"])
else:
    from _gpuyard.marks import phase, step

    __all__ = ["phase", "step"]
