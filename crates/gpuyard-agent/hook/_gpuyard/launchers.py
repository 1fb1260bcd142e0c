"""Gives the job's port to the launchers that read no variable for theirs, and keeps DeepSpeed's to the job's GPUs.

A port that the user gave stands. So does the default of a launch over several machines, which must all agree on it.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

THIS_MACHINE = ("", "localhost", "127.0.0.1")
ACCELERATE_PREPARERS = ("prepare_multi_gpu_env", "prepare_deepspeed_cmd_env", "prepare_simple_launcher_cmd_env")


def job_port() -> int | None:
    """In a rank, the port is already its own launcher's."""
    text = os.environ.get("MASTER_PORT") or os.environ.get("PET_MASTER_PORT") or ""
    return int(text) if text.isdecimal() and "LOCAL_RANK" not in os.environ else None


def adapt_accelerate(launch: Any) -> None:
    """These are called once the command line and the config file have both been read."""

    def with_port(prepare: Any) -> Any:
        @functools.wraps(prepare)
        def wrapper(args: Any) -> Any:
            if getattr(args, "main_process_port", 0) is None and getattr(args, "num_machines", None) in (None, 1):
                args.main_process_port = job_port()
            return prepare(args)

        return wrapper

    for name in ACCELERATE_PREPARERS:
        if hasattr(launch, name):
            setattr(launch, name, with_port(getattr(launch, name)))


def adapt_notebook_launcher(launchers: Any) -> None:
    launch = launchers.notebook_launcher
    positional = launch.__code__.co_varnames[: launch.__code__.co_argcount]

    @functools.wraps(launch)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        given = {**dict(zip(positional, arguments)), **options}
        if "use_port" not in given and given.get("num_nodes", 1) == 1 and job_port():
            options["use_port"] = str(job_port())
        return launch(*arguments, **options)

    if "use_port" in positional:
        launchers.notebook_launcher = wrapper


def adapt_torchrun(api: Any) -> None:
    """`torchrun` reads PET_MASTER_PORT only for its static rendezvous. At c10d's default, two jobs would meet."""
    complete = api.LaunchConfig.__post_init__

    @functools.wraps(complete)
    def wrapper(config: Any) -> None:
        complete(config)
        is_tcp = config.rdzv_backend == "c10d" and config.rdzv_configs.get("store_type", "tcp") == "tcp"
        if is_tcp and config.max_nodes == 1 and config.rdzv_endpoint in THIS_MACHINE and job_port():
            config.rdzv_endpoint = f"{config.rdzv_endpoint or 'localhost'}:{job_port()}"

    api.LaunchConfig.__post_init__ = wrapper


def set_deepspeed_port(module: Any) -> None:
    """Over ssh the runner tells the other machines its port. With --node_rank, each is started by hand."""
    if job_port() and not any(word.startswith("--node_rank") for word in sys.argv):
        module.TORCH_DISTRIBUTED_DEFAULT_PORT = job_port()


def adapt_deepspeed_package(deepspeed: Any) -> None:
    """Under `python -m` the launcher isn't imported, and takes its default from here."""
    if sys.argv[:1] == ["-m"]:
        set_deepspeed_port(deepspeed.constants)


def adapt_deepspeed_runner(runner: Any) -> None:
    """With --num_gpus it drops CUDA_VISIBLE_DEVICES and takes the machine's first GPUs, which are other jobs'."""
    set_deepspeed_port(runner)
    parse, encode = runner.parse_args, runner.encode_world_info
    own: list[str] = []

    @functools.wraps(parse)
    def parse_args(*arguments: Any, **options: Any) -> Any:
        args = parse(*arguments, **options)
        own.clear()
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        if mask and not (args.include or args.exclude or args.num_nodes > 1 or os.path.isfile(args.hostfile)):
            gpus = mask.split(",")
            # It would read the mask as numbers.
            if args.num_gpus <= 0 and not all(gpu.isdecimal() for gpu in gpus):
                args.num_gpus = len(gpus)
            if args.num_gpus > 0:
                own[:] = gpus
        return args

    @functools.wraps(encode)
    def encode_world_info(world_info: Any) -> Any:
        if own and list(world_info) == ["localhost"]:
            # A rank too many finds no GPU, as under any other launcher.
            padded = own + ["-1"] * len(world_info["localhost"])
            world_info = {"localhost": padded[: len(world_info["localhost"])]}
        return encode(world_info)

    runner.parse_args, runner.encode_world_info = parse_args, encode_world_info
