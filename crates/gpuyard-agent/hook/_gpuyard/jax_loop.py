"""Finds the steps of a JAX loop, and how long its device waits for them, from JAX's hook after each compiled call.

A call only queues its work, and nothing says when that ends. So now and then one call is timed, from its start to its
result. With that, and with whether the last result was ready, each call shows how long the device had been idle.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import deque
from threading import get_ident
from time import monotonic_ns, sleep
from types import FrameType
from typing import Any

from . import editing, ring
from .passes import Pass
from .recorder import RECORDER
from .ring import COMPUTE, DATA, UNKNOWN

SECOND = 1_000_000_000
# Timing a call keeps the host from running ahead. After the first few, that takes at most a hundredth of the time.
FIRST_TIMINGS, CALLS_PER_TIMING = 3, 100
# A step over several machines may be waiting for this one to go on.
LONGEST_WAIT = 10 * SECOND
# A gap this many times the usual one is something else, such as saving.
UNUSUAL_GAP = 3


def median(values: deque[int]) -> int:
    return sorted(values)[(len(values) - 1) // 2]


class Compiled:
    """One of the program's own jitted functions."""

    def __init__(self, is_step: bool) -> None:
        self.is_step = is_step
        self.compilations = self.calls = self.timed_at_call = self.timed_at = self.ended_at = 0
        # From a call's start to its result, and the part of that before it returned.
        self.durations: deque[int] = deque(maxlen=FIRST_TIMINGS)
        self.launches: deque[int] = deque(maxlen=FIRST_TIMINGS)
        self.gaps: deque[int] = deque(maxlen=7)

    def wants_timing(self, now: int) -> bool:
        is_due = self.calls >= self.timed_at_call + CALLS_PER_TIMING and now >= self.timed_at + 2 * SECOND
        return is_due or (len(self.durations) < FIRST_TIMINGS and self.calls < 5 * FIRST_TIMINGS)


class CallTimer:
    """Notes when the calling code last ran, which is when its call began. Nothing else precedes a compiled call."""

    def __init__(self, frame: FrameType, until: int) -> None:
        self.code, self.until, self.ran_at = frame.f_code, until, 0
        self.frame: FrameType | None = frame
        frame.f_trace, frame.f_trace_opcodes = self.on_instruction, True
        sys.settrace(self.on_call)

    @staticmethod
    def is_possible() -> bool:
        """Before Python 3.11, tracing can undo another thread's write to a shared variable."""
        return sys.gettrace() is None and sys.version_info >= (3, 11)

    def on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if frame.f_code is self.code:
            frame.f_trace, frame.f_trace_opcodes = self.on_instruction, True
            return self.on_instruction
        if monotonic_ns() > self.until:
            self.stop()
        return None

    def on_instruction(self, _frame: FrameType, _event: str, _argument: Any) -> Any:
        self.ran_at = monotonic_ns()
        if self.ran_at > self.until:
            self.stop()
        return self.on_instruction if self.frame else None

    def stop(self) -> None:
        # A debugger may have taken over meanwhile.
        if self.frame and sys.gettrace() == self.on_call:
            sys.settrace(None)
            self.frame.f_trace, self.frame.f_trace_opcodes = None, False
        self.frame = None


def is_ready(result: Any) -> bool | None:
    """`None` once the array has gone, or has been donated."""
    array = result and result()
    return None if array is None or array.is_deleted() else bool(array.is_ready())


def await_result(result: Any) -> int | None:
    """When it was ready. Polling raises none of the program's errors, and can be given up."""
    began = monotonic_ns()
    while (ready := is_ready(result)) is False:
        waited = monotonic_ns() - began
        if waited > LONGEST_WAIT:
            return None
        sleep(waited / 100 / SECOND)
    return monotonic_ns() if ready else None


class Loop:
    def __init__(self, api: Any) -> None:
        self.api = api
        self.functions: weakref.WeakKeyDictionary[Any, Compiled | None] = weakref.WeakKeyDictionary()
        self.timer: CallTimer | None = None
        self.timed: Compiled | None = None
        self.result: Any = None
        self.evaluation = Pass()
        # The functions that have run since the last step was counted. Gradients and their update make one step.
        self.stepped: set[Compiled] = set()
        self.called_at = self.own_call_at = self.busy_until = self.longest_gap = 0

    def after_call(self, function: Any, arguments: Any, options: Any, output: Any) -> None:
        now = monotonic_ns()
        began = self.timer.ran_at if self.timer and self.timer.frame else 0
        try:
            if RECORDER.is_off or RECORDER.has_trained:
                return
            if function not in self.functions:
                self.functions[function] = self.classify(function, (arguments, options), output)
            compiled = self.functions[function]
            if compiled and compiled.is_step:
                RECORDER.take_over()
            if get_ident() != RECORDER.owner:
                return
            self.longest_gap = max(self.longest_gap, now - self.called_at)
            if compiled and (compiled.is_step or self.own_call_at):
                self.follow(compiled, function, output, sys._getframe(1), began, now)
            self.called_at = monotonic_ns()
        except Exception as error:
            RECORDER.fail(error)

    def classify(self, function: Any, inputs: Any, output: Any) -> Compiled | None:
        """A step gives back something shaped like its weights. Evaluation gives a few figures, or predictions."""
        inner = getattr(function, "_fun", function)
        module = str(getattr(getattr(inner, "func", inner), "__module__", ""))
        if module.partition(".")[0] == "jax" or hasattr(inner, "_apply_primitive"):
            return None

        def shapes(tree: Any) -> set[Any]:
            return {(leaf.shape, leaf.dtype) for leaf in self.api.tree_leaves(tree) if getattr(leaf, "ndim", 0)}

        return Compiled(is_step=bool(shapes(inputs) & shapes(output)))

    def follow(self, compiled: Compiled, function: Any, output: Any, caller: FrameType, began: int, now: int) -> None:
        earlier, self.result = self.result, self.small_part(output)
        # JAX doesn't call its hook when it has had to compile.
        compilations = function._cache_size() if hasattr(function, "_cache_size") else 0
        unseen, compiled.compilations = max(0, compilations - compiled.compilations), compilations
        compiled.calls += 1
        was_ready, interval = is_ready(earlier), now - (self.own_call_at or now)

        if self.timer and (self.timed is compiled or now > self.timer.until):
            self.timer.stop()
            self.timer = None
            if began and self.timed is compiled and not unseen:
                self.time(compiled, began, now, earlier if was_ready is False else None)

        if not self.own_call_at:
            RECORDER.flag(ring.IS_JAX)
        elif unseen or not compiled.durations:
            # Whether the device was busy is known only if it still is.
            RECORDER.enter(COMPUTE if was_ready is False or unseen else UNKNOWN, self.own_call_at)
            self.busy_until = now
        else:
            self.record_idleness(compiled, was_ready, now)
        RECORDER.enter(COMPUTE, now)
        RECORDER.settle(now)
        RECORDER.turn_to(None if compiled.is_step else self.evaluation)
        if compiled.is_step:
            self.count_steps(compiled, unseen)
        self.own_call_at, self.longest_gap = now, 0

        if self.timer is None and compiled.wants_timing(now) and CallTimer.is_possible():
            compiled.timed_at_call, compiled.timed_at = compiled.calls, now
            patience = max(SECOND, 4 * interval) if interval else LONGEST_WAIT
            self.timed, self.timer = compiled, CallTimer(caller, monotonic_ns() + patience)

    def small_part(self, output: Any) -> Any:
        """That is most likely the loss, which the program keeps and doesn't donate."""
        if isinstance(output, tuple) and output:
            output = output[-1]
        arrays = [leaf for leaf in self.api.tree_leaves(output) if hasattr(leaf, "is_ready")]
        return weakref.ref(arrays[-1]) if arrays else None

    def time(self, compiled: Compiled, began: int, now: int, ahead_of_it: Any) -> None:
        start = await_result(ahead_of_it) if ahead_of_it else began
        end = await_result(self.result) if start else None
        if start and end:
            compiled.durations.append(end - start)
            compiled.launches.append(0 if ahead_of_it else now - began)
            compiled.ended_at = end

    def record_idleness(self, compiled: Compiled, was_ready: bool | None, now: int) -> None:
        """The device takes its calls in turn. Until this one began, it had only the earlier ones to do."""
        began = max(self.own_call_at, now - median(compiled.launches))
        idle_from = began if was_ready is False else min(began, max(self.own_call_at, self.busy_until))
        if was_ready is not None:
            self.busy_until = min(self.busy_until, now) if was_ready else max(self.busy_until, now)
        self.busy_until = max(self.busy_until, began) + median(compiled.durations)
        if compiled.ended_at > now:
            self.busy_until = compiled.ended_at

        compiled.gaps.append(self.longest_gap)
        is_usual = self.longest_gap <= UNUSUAL_GAP * median(compiled.gaps)
        # Only one unbroken stretch can be the batch's. The rest is other calls into JAX.
        data_from = max(idle_from, now - self.longest_gap) if is_usual else began
        if data_from > idle_from:
            RECORDER.enter(UNKNOWN, idle_from)
        if began > data_from:
            RECORDER.enter(DATA, data_from)
        RECORDER.enter(COMPUTE, began)

    def count_steps(self, compiled: Compiled, unseen: int) -> None:
        if not self.stepped or compiled in self.stepped:
            self.stepped.clear()
            for _ in range(1 + unseen):
                RECORDER.count_step()
        self.stepped.add(compiled)


def install(api: Any) -> None:
    loop = Loop(api)

    def attach() -> None:
        """JAX's own check for NaNs has the same place, and comes first."""
        if hasattr(api, "_post_hook_state"):
            if api._post_hook_state.get_global() is None:
                api._post_hook_state.set_global(loop.after_call)
        elif api.jax_jit.global_state().post_hook is None:
            api.jax_jit.global_state().post_hook = loop.after_call

    @contextlib.contextmanager
    def then_attach() -> Any:
        yield
        attach()

    if not RECORDER.is_off:
        attach()
        editing.surround(api._update_debug_special_global, then_attach)
