"""Finds the phases of a PyTorch job by wrapping the few calls that begin and end them.

Each wrapper stands aside while `torch.compile` traces it, so compiled graphs are what they would have been.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import types
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

from . import ring
from .device import DeviceTimer
from .recorder import RECORDER
from .ring import COLLECTIVE, COMPUTE, DATA, OPTIMIZER, UNDECIDED, WAITING

Function = Callable[..., Any]

COLLECTIVES = """
    all_reduce all_reduce_coalesced reduce broadcast all_gather all_gather_into_tensor all_gather_coalesced gather
    scatter reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single barrier monitored_barrier send recv
    all_gather_single reduce_scatter_single _broadcast_coalesced
"""


def not_compiling() -> bool:
    return False


is_compiling: Callable[[], bool] = not_compiling
enter = RECORDER.enter


class Loop:
    """Where the training loop stands."""

    # Its helper threads then act for the thread that is blocked in it.
    in_backward = False
    is_stepping = False
    # The optimizers that have stepped since the last step was counted. A GAN's two make one step between them.
    stepped: set[int] = set()


def is_ours() -> bool:
    return not is_compiling() and (Loop.in_backward or get_ident() == RECORDER.owner)


def replace(owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(wrap(original)))


def during(phase: int) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if not is_ours():
                return original(*arguments, **options)
            previous = enter(phase)
            # After an error the phase stays, so a job that dies of a collective's timeout is seen to have died there.
            result = original(*arguments, **options)
            enter(previous)
            return result

        return wrapper

    return wrap


def hook_loaders(torch: Any) -> None:
    # Each live iterator, and whether it has been met (1) or its workers boosted too (2).
    met: dict[int, int] = {}

    def meet(iterator: Any, stage: int) -> None:
        if id(iterator) not in met:
            weakref.finalize(iterator, left, id(iterator)).atexit = False
        met[id(iterator)] = stage
        if RECORDER.booster:
            RECORDER.booster.adopt_workers([worker.pid for worker in getattr(iterator, "_workers", ())])

    def left(key: int) -> None:
        """After a `break`, no forward pass follows the last batch."""
        met.pop(key, None)
        if RECORDER.phase == COMPUTE and get_ident() == RECORDER.owner and not Loop.in_backward:
            enter(UNDECIDED)

    def fetching(original: Function) -> Function:
        def wrapper(iterator: Any) -> Any:
            if is_compiling() or RECORDER.phase == DATA:
                return original(iterator)
            if get_ident() != RECORDER.owner:
                RECORDER.flag(ring.LOADS_ELSEWHERE)
                return original(iterator)
            enter(DATA)
            RECORDER.count_batch()
            Loop.stepped.clear()
            stage = 2 if RECORDER.booster else 1
            if met.get(id(iterator)) != stage:
                with contextlib.suppress(Exception):
                    meet(iterator, stage)
            following = UNDECIDED
            try:
                batch = original(iterator)
                following = COMPUTE
                return batch
            finally:
                enter(following)

        return wrapper

    loaders = torch.utils.data.dataloader
    replace(loaders._BaseDataLoaderIter, "__next__", fetching)
    replace(loaders.DataLoader, "__iter__", during(DATA))


def hook_backward(torch: Any) -> None:
    def exchange_follows(_gradient: Any) -> None:
        """DDP waits for its gradients in a callback, and never in Python. This one is queued ahead of that."""
        if is_compiling():
            return
        with contextlib.suppress(Exception):
            torch.autograd.Variable._execution_engine.queue_callback(begin_exchange)

    def begin_exchange() -> None:
        enter(COLLECTIVE)

    def watch_exchange(tensors: Any) -> Any:
        root = tensors[0] if isinstance(tensors, (list, tuple)) and tensors else tensors
        try:
            if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1 and not is_compiled():
                return root.register_hook(exchange_follows)
        except Exception:
            pass
        return None

    def is_compiled() -> bool:
        """Compiled autograd would take our hook into its graph."""
        return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))

    def backward(original: Function) -> Function:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            # Checkpointing runs one backward pass inside another.
            if is_compiling() or Loop.in_backward:
                return original(*arguments, **options)
            RECORDER.begin_backward()
            handle = watch_exchange(arguments[0]) if arguments else None
            Loop.in_backward = True
            try:
                result = original(*arguments, **options)
            finally:
                Loop.in_backward = False
                if handle is not None:
                    handle.remove()
            RECORDER.end_backward()
            return result

        return wrapper

    replace(torch.autograd, "backward", backward)


def hook_optimizers(torch: Any) -> None:
    class AsCompute:
        """Lightning and L-BFGS run the forward and backward passes inside the step, in a closure."""

        def __init__(self, closure: Function) -> None:
            self.closure = closure

        def __call__(self, *arguments: Any, **options: Any) -> Any:
            return during(COMPUTE)(self.closure)(*arguments, **options)

        def __getattr__(self, name: str) -> Any:
            return getattr(self.closure, name)

    def before(_optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if is_compiling():
            return None
        if not Loop.in_backward:
            RECORDER.take_over()
        enter(OPTIMIZER)
        Loop.is_stepping = True
        if callable(options.get("closure")):
            return arguments, {**options, "closure": AsCompute(options["closure"])}
        if len(arguments) == 2 and type(arguments[1]) in (types.FunctionType, functools.partial):
            return (arguments[0], AsCompute(arguments[1])), options
        return None

    def after(optimizer: Any, _arguments: Any, _options: Any) -> None:
        if is_compiling():
            return
        enter(COMPUTE if Loop.in_backward else UNDECIDED)
        # One optimizer may wrap another, and then only the inner one counts.
        if Loop.is_stepping:
            Loop.is_stepping = False
            if not Loop.stepped or id(optimizer) in Loop.stepped or len(Loop.stepped) > 100_000:
                Loop.stepped.clear()
                RECORDER.count_step()
            Loop.stepped.add(id(optimizer))

    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(before)
    optimizers.register_optimizer_step_post_hook(after)


def hook_collectives(torch: Any) -> None:
    distributed = torch.distributed
    if not distributed.is_available():
        return

    for name in COLLECTIVES.split():
        if hasattr(distributed, name):
            replace(distributed, name, during(COLLECTIVE))
            # Pickle looks a function up where it was defined.
            if hasattr(distributed.distributed_c10d, name):
                setattr(distributed.distributed_c10d, name, getattr(distributed, name))
    replace(torch._C._distributed_c10d.Work, "wait", awaiting)


def awaiting(original: Function) -> Function:
    # pybind11 takes this for a subclass's override, and recurses unless it has that name and makes the call itself.
    def wait(self: Any, *arguments: Any, **options: Any) -> Any:
        if not is_ours():
            return original(self, *arguments, **options)
        previous = enter(COLLECTIVE)
        result = original(self, *arguments, **options)
        enter(previous)
        return result

    return wait


def hook_waits(torch: Any) -> None:
    def reading(original: Function) -> Function:
        waiting = during(COMPUTE | WAITING)(original)

        def wrapper(tensor: Any, *arguments: Any, **options: Any) -> Any:
            # A subclass may act on any attribute that is read.
            is_on_gpu = not is_compiling() and type(tensor) is torch.Tensor and tensor.is_cuda
            return (waiting if is_on_gpu else original)(tensor, *arguments, **options)

        return wrapper

    def after_any_pause(original: Function) -> Function:
        # These two are reported to crash a checkpointed process, where a kernel's launch waits for its return.
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if not is_compiling() and torch.cuda.is_initialized():
                with contextlib.suppress(Exception):
                    torch.zeros(1, device="cuda")
            return original(*arguments, **options)

        return wrapper

    for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event):
        replace(owner, "synchronize", during(COMPUTE | WAITING))
    if os.environ.get("GPUYARD_MOVE") == "live":
        for owner in (torch.cuda, torch.cuda.Stream):
            replace(owner, "synchronize", after_any_pause)
    replace(torch.cuda.CUDAGraph, "capture_begin", counting_captures(1))
    replace(torch.cuda.CUDAGraph, "capture_end", counting_captures(-1))
    if torch.version.cuda or torch.version.hip:
        # Not `cpu`, which lazy modules know by its identity.
        for name in ("item", "tolist"):
            replace(torch.Tensor, name, reading)
            vars(torch.Tensor)[name].__module__, vars(torch.Tensor)[name].__qualname__ = "torch", f"Tensor.{name}"


def counting_captures(change: int) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            DeviceTimer.captures = max(0, DeviceTimer.captures + change)
            return original(*arguments, **options)

        return wrapper

    return wrap


def install(torch: Any) -> None:
    global is_compiling
    if RECORDER.torch or RECORDER.is_off:
        return
    RECORDER.torch = torch
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or getattr(
        torch._utils, "is_compiling", not_compiling
    )
    os.register_at_fork(after_in_child=lambda: setattr(Loop, "in_backward", False))
    for hook, missing in (
        (hook_loaders, ring.NO_LOADER_HOOK),
        (hook_backward, ring.NO_BACKWARD_HOOK),
        (hook_optimizers, ring.NO_OPTIMIZER_HOOK),
        (hook_collectives, ring.NO_COLLECTIVE_HOOK),
        (hook_waits, ring.NO_WAIT_HOOK),
    ):
        try:
            hook(torch)
        except Exception:
            RECORDER.flag(missing)


def hide_from_compiler(dynamo: Any) -> None:
    """Between two graphs, the compiler tries every function that runs. Ours are to run as they are."""

    def hide(code: types.CodeType) -> None:
        dynamo.eval_frame.skip_code(code)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                hide(inner)

    for name in ("pytorch", "recorder", "ring", "device", "cpu"):
        module = sys.modules[f"{__package__}.{name}"]
        own = [value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__]
        for value in own + [member for kind in own if isinstance(kind, type) for member in vars(kind).values()]:
            function = getattr(value, "__func__", value)
            if isinstance(function, types.FunctionType):
                hide(function.__code__)
