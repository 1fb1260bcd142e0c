"""Programs whose output, warnings and exceptions must be the same with the hook as without it.

`differential.py GROUP` runs a group's cases, and prints each one's results under a heading. Whoever runs it does so
both ways and compares. The groups are `cpu`, `jax`, `cuda`, and `ranks`, which `torchrun` starts.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import io
import os
import pickle
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

Case = Callable[[], None]
GROUPS: dict[str, list[Case]] = {"cpu": [], "jax": [], "cuda": [], "ranks": []}
# A rehearsal runs the `cuda` group on the CPU, as far as that goes.
DEVICE = os.environ.get("CHECK_DEVICE", "cuda") if sys.argv[1:2] == ["cuda"] else "cpu"

if sys.argv[1:2] != ["jax"]:
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader


class Unavailable(Exception):
    pass


def case(*groups: str, since: tuple[int, int] = (0, 0)) -> Callable[[Case], Case]:
    def register(function: Case) -> Case:
        @functools.wraps(function)
        def checked() -> None:
            if "torch" in sys.modules:
                if tuple(int(part) for part in torch.__version__.split(".")[:2]) < since:
                    raise Unavailable
                torch.manual_seed(0)
            function()

        for group in groups:
            GROUPS[group].append(checked)
        return function

    return register


@contextlib.contextmanager
def expected_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        print(type(error).__name__, str(error).partition("\n")[0], [tuple(frame) for frame in frames])
    else:
        raise AssertionError("it was meant to fail")


def network() -> Any:
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)).to(DEVICE)


def samples() -> Any:
    return torch.arange(96.0).reshape(24, 4).sin()


def train(model: Any, batches: Any, optimizer: Any = None) -> list[float]:
    optimizer, losses = optimizer or torch.optim.Adam(model.parameters()), []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch.to(DEVICE)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def graph_printer(graph: Any, _inputs: Any) -> Any:
    print([(node.op, getattr(node.target, "__name__", node.target)) for node in graph.graph.nodes])
    return graph.forward


def known_functions() -> list[Any]:
    cuda, loaders = torch.cuda, torch.utils.data.dataloader
    return [
        *(torch.autograd.backward, torch.Tensor.backward, DataLoader.__iter__, loaders._BaseDataLoaderIter.__next__),
        *(cuda.synchronize, cuda.Stream.synchronize, cuda.Event.synchronize, cuda.CUDAGraph.capture_begin),
        *(cuda.set_device, cuda.set_per_process_memory_fraction, dist.init_process_group, dist.all_reduce, dist.recv),
    ]


@case("cpu", "cuda")
def shuffled_training_leaves_the_same_random_state() -> None:
    print(train(network(), DataLoader(samples(), batch_size=4, shuffle=True)), torch.rand(2).tolist())


@case("cpu")
def no_thread_is_added_and_forking_is_quiet() -> None:
    train(network(), DataLoader(samples(), batch_size=4))
    print(len(os.listdir("/proc/self/task")), len(sys._current_frames()), sys.gettrace(), sys.getprofile())
    if (child := os.fork()) == 0:
        os._exit(0)
    print(os.waitpid(child, 0)[1])


@case("cpu", "ranks")
def functions_look_as_they_did() -> None:
    for function in known_functions():
        code = inspect.unwrap(function).__code__
        print(function.__qualname__, function.__module__, inspect.getfile(function), code.co_firstlineno)
        print(code.co_varnames, code.co_flags, len(function.__doc__ or ""), sorted(vars(function)))
        print(list(inspect.signature(function).parameters), len(inspect.getsource(function)))
        print(pickle.loads(pickle.dumps(function)) is function)
    print(torch.Tensor.item, torch.Tensor.tolist, "item" in vars(torch.Tensor))
    print(sum(map(len, torch.overrides.get_overridable_functions().values())))


@case("cpu", "cuda")
def a_function_mode_sees_the_same_calls() -> None:
    class Logging(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
            print(getattr(function, "__qualname__", function), end=" ")
            return function(*arguments, **(options or {}))

    model, batches = network(), DataLoader(samples(), batch_size=12)
    with Logging():
        train(model, batches, torch.optim.SGD(model.parameters(), lr=0.1))
        torch.autograd.backward(model(samples().to(DEVICE)).sum())
        print(torch.ones(2, device=DEVICE).tolist())


@case("cpu", "cuda")
def a_dispatch_mode_sees_the_same_calls() -> None:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Logging(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
            print(function, end=" ")
            return function(*arguments, **(options or {}))

    model, batches = network(), DataLoader(samples(), batch_size=12)
    with Logging():
        train(model, batches)


@case("cpu")
def an_optimizer_gets_the_closure_that_it_was_given() -> None:
    model = network()

    def closure() -> Any:
        model.zero_grad()
        loss = model(samples()).square().mean()
        loss.backward()
        return loss

    class Checking(torch.optim.SGD):
        def step(self, given: Any = None, **options: Any) -> Any:
            print(given is closure, options.get("closure") is closure)

    Checking(model.parameters(), lr=1).step(closure)
    Checking(model.parameters(), lr=1).step(closure=closure)
    print(torch.optim.LBFGS(model.parameters(), max_iter=4).step(closure).item())


@case("cpu")
def an_optimizer_is_copied_scheduled_and_saved() -> None:
    model, file = network(), io.BytesIO()
    optimizer = copy.deepcopy(torch.optim.AdamW(model.parameters()))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    schedule.step()
    train(model, [samples()], optimizer)
    torch.save(optimizer.state_dict(), file)
    print(sorted(vars(optimizer)), schedule.get_last_lr(), len(file.getvalue()))


class Troubled:
    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: int) -> int:
        for level in range(1, 8):
            warnings.warn(f"from {level} up", stacklevel=level)
        print([frame.name for frame in traceback.extract_stack()])
        if index == 1:
            raise ValueError("a bad sample")
        return index


@case("cpu")
def a_dataset_has_the_same_stack_warnings_and_errors() -> None:
    with expected_failure():
        list(DataLoader(Troubled()))


@case("cpu")
def backward_has_the_same_warnings_and_errors() -> None:
    leaf = torch.ones(2, requires_grad=True)
    torch.autograd.backward(leaf * 2, grad_variables=torch.ones(2))
    leaf.square().sum().backward(create_graph=True)
    with expected_failure():
        (leaf * 2).backward()
    with expected_failure():
        torch.autograd.backward()
    with expected_failure():
        torch.ones(2).item()
    with expected_failure(), torch.autograd.detect_anomaly():
        (leaf * -1).sqrt().sum().backward()


@case("cpu")
def a_signal_handlers_exception_is_never_lost() -> None:
    class Alarm(Exception):
        pass

    def ring(*_: Any) -> None:
        raise Alarm

    signal.signal(signal.SIGALRM, ring)
    caught = 0
    for attempt in range(300):
        batches = iter(DataLoader(range(10**5), batch_size=None))
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt / 10**6)
            for _ in batches:
                pass
        except Alarm:
            caught += 1
    print(caught)


@case("cpu")
def workers_load_the_same_however_they_are_started() -> None:
    # All are kept, since whether a fork warns would otherwise depend on how soon the last one's thread ends.
    loaders = [
        DataLoader(samples(), 4, True, num_workers=1, multiprocessing_context=context, persistent_workers=True)
        for context in (None, "fork", "forkserver", "spawn")
    ]
    for loader in loaders:
        print([train(network(), loader) for _ in range(2)])


@case("cpu")
def torchdata_loads_and_resumes_the_same() -> None:
    try:
        from torchdata import nodes
        from torchdata.stateful_dataloader import StatefulDataLoader
    except ImportError:
        raise Unavailable from None
    first, second = (StatefulDataLoader(samples(), batch_size=4) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    print(train(network(), second))
    chain = nodes.Prefetcher(nodes.Batcher(nodes.IterableWrapper(samples()), 4), 2)
    print(train(network(), nodes.Loader(nodes.Mapper(chain, torch.stack))))


@case("cpu", "cuda")
def checkpointing_and_function_transforms() -> None:
    from torch.utils.checkpoint import checkpoint

    model, inputs = network(), samples().to(DEVICE).requires_grad_()
    for is_reentrant in (True, False):
        checkpoint(model, inputs, use_reentrant=is_reentrant).sum().backward()
    print(inputs.grad[0].tolist(), torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(inputs)[0].tolist())


def scripted(values: torch.Tensor) -> float:
    total = (values * 2).sum()
    torch.autograd.backward([total])
    numbers: list[float] = values.tolist()
    return float(total.item()) + numbers[0]


@case("cpu")
def scripting_and_tracing() -> None:
    if not hasattr(torch.jit, "script"):
        raise Unavailable
    function = torch.jit.script(scripted)
    print(function.code, function(torch.ones(2, requires_grad=True)))
    print(torch.jit.trace(lambda values: values * values.sum().item(), torch.ones(2)).code)


@case("cpu")
def symbolic_tracing() -> None:
    print(torch.fx.symbolic_trace(network()).code)


@case("cpu", "cuda", since=(2, 4))
def a_full_graph_compile_of_item_under_a_default_device() -> None:
    with torch._dynamo.config.patch(capture_scalar_outputs=True), torch.device(DEVICE):
        print(torch.compile(lambda x: x * x.sum().item(), backend=graph_printer, fullgraph=True)(torch.ones(2)))


@case("cpu", "cuda")
def a_compiled_loop_has_the_same_graphs() -> None:
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend=graph_printer)
    def epoch(loader: Any) -> Any:
        batch = next(iter(loader)).to(DEVICE)
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return loss * 2

    print([epoch(DataLoader(samples(), batch_size=4)).item() for _ in range(3)])


@case("cpu", since=(2, 5))
def compiled_autograd_and_export() -> None:
    model = network()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: model(samples()).sum().backward(), backend="eager")()
    print(model[0].bias.grad.shape, torch.export.export(model.eval(), (samples(),)).graph_module.code)


@case("cpu")
def the_profiler_records_the_same_operations() -> None:
    model = network()
    with torch.autograd.profiler.profile() as profile:
        train(model, DataLoader(samples(), batch_size=12))
    # Its counts vary, since it merges nested events by their times.
    print(sorted(event.key for event in profile.key_averages()))


@case("cpu")
def lightning_trains_and_validates() -> None:
    try:
        import lightning
    except ImportError:
        raise Unavailable from None

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layers = network()

        def training_step(self, batch: Any) -> Any:
            return self.layers(batch).square().mean()

        def validation_step(self, batch: Any) -> None:
            print(self.layers(batch).mean().item())

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", barebones=True)
    trainer.fit(Module(), DataLoader(samples(), batch_size=4), DataLoader(samples(), batch_size=12))


@case("cpu", "cuda")
def mixed_precision() -> None:
    model, scaler = network(), torch.cuda.amp.GradScaler(enabled=DEVICE == "cuda")
    optimizer = torch.optim.Adam(model.parameters())
    for batch in DataLoader(samples(), batch_size=4, pin_memory=DEVICE == "cuda"):
        with torch.autocast(DEVICE):
            loss = model(batch.to(DEVICE, non_blocking=True)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        print(loss.item())


@case("cuda")
def a_whole_step_is_captured_in_a_graph() -> None:
    model, inputs, stream = network(), samples().to(DEVICE), torch.cuda.Stream()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(model, [inputs] * 3, optimizer)
    stream.synchronize()
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
    for batch in DataLoader(samples().repeat(40, 1), batch_size=24):
        inputs.copy_(batch)
        graph.replay()
    print(loss.item())


@case("cuda")
def the_default_compiler_with_and_without_graphs() -> None:
    for mode in ("default", "reduce-overhead"):
        print(train(torch.compile(network(), mode=mode), DataLoader(samples(), batch_size=4)))


@case("cuda")
def no_synchronization_is_added() -> None:
    model, inputs = network(), samples().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.cuda.set_sync_debug_mode("warn")
    for _ in DataLoader(range(40)):
        model(inputs).sum().backward()
        optimizer.step()
    inputs.sum().item()
    torch.cuda.set_sync_debug_mode("default")


@case("cuda")
def one_rank_under_nccl() -> None:
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", f"file://{folder}/store", rank=0, world_size=1)
        print(train(torch.nn.parallel.DistributedDataParallel(network()), DataLoader(samples(), batch_size=4)))
        dist.all_reduce(torch.ones(2, device=DEVICE), async_op=True).wait()
        dist.destroy_process_group()


@case("ranks")
def ddp_trains_the_same() -> None:
    model = torch.nn.parallel.DistributedDataParallel(network(), find_unused_parameters=True)
    print(train(model, DataLoader(samples() + dist.get_rank(), batch_size=4)))
    a_function_mode_sees_the_same_calls()


@case("ranks")
def collectives_have_the_same_results_warnings_and_errors() -> None:
    values, gathered = torch.ones(2) * dist.get_rank(), [None, None]
    print(dist.all_reduce(values, async_op=True).wait(), dist.broadcast(values, 0), values)
    dist.all_reduce_coalesced([values])
    dist.all_gather_object(gathered, dist.get_rank())
    dist.send(values, 1) if dist.get_rank() == 0 else dist.recv(values, 0)
    dist.barrier(dist.new_group([0]))
    print(gathered)
    with expected_failure():
        dist.all_reduce("no tensor")


@case("ranks", since=(2, 4))
def a_collective_is_compiled_into_the_same_graph() -> None:
    def reduce(values: Any) -> Any:
        values = values + 1
        dist.all_reduce(values)
        values = values * 2
        dist.barrier()
        return values + 3

    print(torch.compile(reduce, backend=graph_printer)(torch.ones(2)))


def jax_training(steps: int, **options: Any) -> Any:
    import jax
    import numpy

    def step(weights: Any, batch: Any) -> Any:
        loss, slope = jax.value_and_grad(lambda own: ((batch @ own) ** 2).mean())(weights)
        return weights - 0.1 * slope, loss

    compiled, weights = jax.jit(step, **options), jax.numpy.ones((64, 64))
    for number in range(steps):
        weights, loss = compiled(weights, numpy.full((8, 64), number / 100, "float32"))
    print(loss, type(compiled), len(jax.live_arrays()))
    return compiled


@case("jax")
def a_jax_loop_gives_the_same_losses_and_keeps_no_array() -> None:
    jax_training(30)
    jax_training(30, donate_argnums=0)
    print(sys.gettrace())


@case("jax")
def jax_has_the_same_errors_and_its_own_check_for_nans() -> None:
    import jax

    with expected_failure():
        jax_training(30)(jax.numpy.ones(3), jax.numpy.ones(2))
    logarithm = jax.jit(lambda value: jax.numpy.log(value))
    print(logarithm(1.0), logarithm(-1.0))
    jax.config.update("jax_debug_nans", True)
    with expected_failure():
        logarithm(-1.0)
    jax.config.update("jax_debug_nans", False)


def main() -> None:
    group = sys.argv[1]
    if group == "ranks":
        dist.init_process_group("gloo")
    for function in GROUPS[group]:
        output, outcome = io.StringIO(), "ran"
        with contextlib.redirect_stdout(output), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                function()
            except Unavailable:
                outcome = "unavailable"
            except Exception:
                outcome = "broke"
                print(traceback.format_exc())
        if os.environ.get("RANK", "0") == "0":
            print(f"== {function.__name__} {outcome}\n{output.getvalue()}")
            for warning in caught:
                text = str(warning.message).replace(str(os.getpid()), "PID")
                print(warning.category.__name__, warning.filename, warning.lineno, text)


if __name__ == "__main__":
    main()
