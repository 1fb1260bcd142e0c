"""Finds the phases of a PyTorch job, from its optimizer hooks and the few calls that begin and end the others.

Everything here stands aside while `torch.compile` traces, so compiled graphs are what they would have been.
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

from . import editing, ring
from .device import DeviceTimer
from .passes import Passes
from .recorder import RECORDER
from .ring import COLLECTIVE, COMPUTE, DATA, OPTIMIZER, UNDECIDED, WAITING

COLLECTIVES = """
    all_reduce all_reduce_coalesced reduce broadcast all_gather all_gather_into_tensor all_gather_coalesced gather
    scatter reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single barrier monitored_barrier send recv
    all_gather_single reduce_scatter_single
"""
# The most optimizers that can make one step between them.
MOST_OPTIMIZERS = 100_000

torch: Any = None
is_compiling: Callable[[], bool] = bool
enter = RECORDER.enter
PASSES = Passes()


class Loop:
    """Where the training loop stands."""

    def __init__(self) -> None:
        # Its helper threads then act for the thread that is blocked in it.
        self.in_backward = False
        self.is_stepping = False
        # Lightning and L-BFGS run the forward and backward passes inside the step, in a closure.
        self.in_closure = False
        self.closure_trains = True
        # The optimizers that have stepped since the last step was counted. A GAN's two make one step between them.
        self.stepped: set[int] = set()
        # The iterators whose workers have been boosted.
        self.boosted: set[int] = set()
        self.sees_collectives = False


LOOP = Loop()


def surround(function: Any, span: editing.Span, *arguments: str) -> None:
    editing.surround(function, span, *arguments, unless=is_compiling)


def is_ours() -> bool:
    return LOOP.in_backward or get_ident() == RECORDER.owner


def note_training() -> None:
    if PASSES.undecided or not PASSES.has_trained:
        RECORDER.note_training(PASSES.trained_on())


class During:
    phase: int

    def __enter__(self) -> None:
        self.previous = enter(self.phase) if is_ours() else None

    def __exit__(self, error: Any, *_: Any) -> None:
        # After an error the phase stays, so a job that dies of a collective's timeout is seen to have died there.
        if self.previous is not None and error is None:
            enter(self.previous)


class Exchanging(During):
    phase = COLLECTIVE


class Waiting(During):
    phase = COMPUTE | WAITING


class WaitingAfterAnyPause(Waiting):
    """Two of the waits are reported to crash a checkpointed process, where a kernel's launch waits for its return."""

    def __enter__(self) -> None:
        if torch.cuda.is_initialized():
            with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunction():
                torch.zeros(1, device="cuda")
        super().__enter__()


class StartingLoader:
    def __enter__(self) -> None:
        self.is_outermost = RECORDER.phase != DATA and get_ident() == RECORDER.owner
        if self.is_outermost:
            self.evaluation = RECORDER.evaluation
            self.previous = enter(DATA)
            RECORDER.turn_to(PASSES.start())

    def __exit__(self, *_: Any) -> None:
        if self.is_outermost:
            enter(self.previous)
            RECORDER.turn_to(self.evaluation)


class Fetching:
    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def __enter__(self) -> None:
        self.current = None
        if get_ident() != RECORDER.owner:
            RECORDER.flag(ring.LOADS_ELSEWHERE)
        elif RECORDER.phase != DATA:
            enter(DATA)
            key = id(self.iterator)
            if key not in PASSES.live:
                with contextlib.suppress(TypeError):
                    weakref.finalize(self.iterator, drop_iterator, key).atexit = False
            self.current = PASSES.fetch(key, torch.is_grad_enabled())
            RECORDER.count_batch(self.current)
            LOOP.stepped.clear()
            LOOP.in_closure = False
            if RECORDER.booster and key not in LOOP.boosted:
                LOOP.boosted.add(key)
                RECORDER.booster.adopt_workers([worker.pid for worker in vars(self.iterator).get("_workers", ())])

    def __exit__(self, error: Any, *_: Any) -> None:
        if self.current is None:
            return
        if error is None:
            self.current.batches += 1
            enter(COMPUTE)
        else:
            self.current.is_over = True
            enter(UNDECIDED)
            RECORDER.turn_to(None)


def drop_iterator(key: int) -> None:
    """After a `break`, no forward pass follows the last batch."""
    LOOP.boosted.discard(key)
    dropped = PASSES.live.pop(key, None)
    if dropped is None or dropped.is_over:
        return
    dropped.is_over = True
    if RECORDER.phase == COMPUTE and get_ident() == RECORDER.owner and not LOOP.in_backward:
        enter(UNDECIDED)
        RECORDER.turn_to(None)


class Backward:
    def __init__(self, tensors: Any) -> None:
        self.tensors = tensors

    def __enter__(self) -> None:
        # Checkpointing runs one backward pass inside another.
        self.is_outermost = not LOOP.in_backward
        if self.is_outermost:
            RECORDER.begin_backward()
            note_training()
            self.handle = watch_exchange(self.tensors) if LOOP.sees_collectives else None
            LOOP.in_backward = True

    def __exit__(self, error: Any, *_: Any) -> None:
        if not self.is_outermost:
            return
        LOOP.in_backward = False
        if self.handle is not None:
            self.handle.remove()
        if error is None:
            RECORDER.end_backward()
        if LOOP.in_closure:
            LOOP.closure_trains = True
            enter(OPTIMIZER | UNDECIDED)


def watch_exchange(tensors: Any) -> Any:
    """DDP waits for its gradients in a callback, and never in Python. Ours is queued ahead of that."""
    root = tensors[0] if isinstance(tensors, (list, tuple)) and tensors else tensors
    # Compiled autograd would take our hook into its graph.
    is_compiled = getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
    if is_compiled or not torch.distributed.is_initialized() or torch.distributed.get_world_size() < 2:
        return None
    with torch._C.DisableTorchFunction():
        node = root.grad_fn if isinstance(root, torch.Tensor) else None
    return node.register_prehook(exchange_follows) if node is not None else None


def exchange_follows(_gradients: Any) -> None:
    if not is_compiling():
        with contextlib.suppress(RuntimeError):
            torch.autograd.Variable._execution_engine.queue_callback(begin_exchange)


def begin_exchange() -> None:
    enter(COLLECTIVE)


def before_step(_optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if is_compiling():
        return
    if not LOOP.in_backward:
        RECORDER.take_over()
    LOOP.is_stepping = True
    had_closure = LOOP.in_closure
    LOOP.in_closure = callable(arguments[1] if len(arguments) == 2 else options.get("closure"))
    if LOOP.in_closure:
        # Until a backward pass shows it, the last closure is the best guide to this one. A wrapper passes its own on.
        if not had_closure:
            enter(COMPUTE if LOOP.closure_trains else OPTIMIZER | UNDECIDED)
            LOOP.closure_trains = False
    else:
        enter(OPTIMIZER)
    note_training()


def after_step(optimizer: Any, _arguments: Any, _options: Any) -> None:
    if is_compiling():
        return
    enter(COMPUTE if LOOP.in_backward else UNDECIDED)
    RECORDER.undecided_ns = 0
    LOOP.in_closure = False
    # One optimizer may wrap another, and then only the inner one counts.
    if LOOP.is_stepping:
        LOOP.is_stepping = False
        if not LOOP.stepped or id(optimizer) in LOOP.stepped or len(LOOP.stepped) > MOST_OPTIMIZERS:
            LOOP.stepped.clear()
            RECORDER.count_step()
        LOOP.stepped.add(id(optimizer))


class JoiningGroup:
    """Most jobs never do, and are spared the time that it takes to hook the collectives."""

    def __enter__(self) -> None:
        if not LOOP.sees_collectives:
            LOOP.sees_collectives = True
            attempt(hook_collectives, ring.NO_COLLECTIVE_HOOK)

    def __exit__(self, *_: Any) -> None:
        pass


class BeginningCapture:
    def __enter__(self) -> None:
        DeviceTimer.captures += 1

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is not None:
            DeviceTimer.captures -= 1


class EndingCapture:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        DeviceTimer.captures = max(0, DeviceTimer.captures - 1)


def hook_loaders(torch: Any) -> None:
    loaders = torch.utils.data.dataloader
    surround(loaders._BaseDataLoaderIter.__next__, Fetching, "self")
    surround(loaders.DataLoader.__iter__, StartingLoader)


def hook_stateful_loader(module: Any) -> None:
    """Its iterators fetch through PyTorch's own."""
    surround(module.StatefulDataLoader.__iter__, StartingLoader)


def hook_nodes(module: Any) -> None:
    surround(module.BaseNode.__next__, Fetching, "self")


def hook_backward(torch: Any) -> None:
    surround(torch.autograd.backward, Backward, "tensors")


def hook_optimizers(_torch: Any) -> None:
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(before_step)
    optimizers.register_optimizer_step_post_hook(after_step)


def hook_groups(torch: Any) -> None:
    if torch.distributed.is_available():
        surround(torch.distributed.init_process_group, JoiningGroup)


def hook_collectives(torch: Any) -> None:
    hook_work(torch._C._distributed_c10d.Work)
    for name in COLLECTIVES.split():
        if hasattr(torch.distributed, name):
            surround(getattr(torch.distributed, name), Exchanging)
    surround(torch.nn.parallel.DistributedDataParallel._distributed_broadcast_coalesced, Exchanging)


def hook_work(work: Any) -> None:
    """This one has no Python source, so it is the only function that is replaced."""
    original = work.wait

    # pybind11 takes this for a subclass's override, and recurses unless it has that name and makes the call itself.
    @functools.wraps(original)
    def wait(self: Any, *arguments: Any, **options: Any) -> Any:
        try:
            if is_compiling():
                return original(self, *arguments, **options)
            with Exchanging():
                return original(self, *arguments, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    work.wait = wait


def hook_waits(torch: Any) -> None:
    """`item()` and its like wait too, but are known by their identity. The GPU's timer finds those waits afterwards."""
    cuda = torch.cuda
    guarded = WaitingAfterAnyPause if os.environ.get("GPUYARD_MOVE") == "live" else Waiting
    surround(cuda.synchronize, guarded)
    surround(cuda.Stream.synchronize, guarded)
    surround(cuda.Event.synchronize, Waiting)
    surround(cuda.CUDAGraph.capture_begin, BeginningCapture)
    surround(cuda.CUDAGraph.capture_end, EndingCapture)


def attempt(hook: Callable[[Any], None], missing: int, module: Any = None) -> None:
    try:
        hook(module or torch)
    except Exception:
        RECORDER.flag(missing)


def install(module: Any) -> None:
    global torch, is_compiling
    if RECORDER.torch or RECORDER.is_off:
        return
    torch = RECORDER.torch = module
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or getattr(
        torch._utils, "is_compiling", bool
    )
    os.register_at_fork(after_in_child=lambda: setattr(LOOP, "in_backward", False))
    attempt(hook_loaders, ring.NO_LOADER_HOOK)
    attempt(hook_backward, ring.NO_BACKWARD_HOOK)
    attempt(hook_optimizers, ring.NO_OPTIMIZER_HOOK)
    attempt(hook_groups, ring.NO_COLLECTIVE_HOOK)
    attempt(hook_waits, ring.NO_WAIT_HOOK)


def install_for_torchdata(module: Any) -> None:
    if torch:
        attempt(hook_nodes if hasattr(module, "BaseNode") else hook_stateful_loader, ring.NO_LOADER_HOOK, module)


def hide_from_compiler(dynamo: Any) -> None:
    """Between two graphs, the compiler tries every function that runs. Ours are to run as they are."""

    def hide(code: types.CodeType) -> None:
        dynamo.eval_frame.skip_code(code)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                hide(inner)

    for name, module in list(sys.modules.items()):
        if not name.startswith(f"{__package__}."):
            continue
        own = [value for value in vars(module).values() if getattr(value, "__module__", None) == name]
        for value in own + [member for kind in own if isinstance(kind, type) for member in vars(kind).values()]:
            function = getattr(value, "__func__", value)
            if isinstance(function, types.FunctionType):
                hide(function.__code__)
