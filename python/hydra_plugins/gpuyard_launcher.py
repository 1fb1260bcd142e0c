"""`python train.py -m hydra/launcher=gpuyard`. Every Hydra program imports this, so gpuyard is imported only on use."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict

OPTIONS = "gpus model pin exclude cpus ram name priority time retries move signal grace group max_running snapshot"

ConfigStore.instance().store(
    group="hydra/launcher",
    name="gpuyard",
    node={"_target_": f"{__name__}.GpuyardLauncher", "mem": "auto", **dict.fromkeys(OPTIONS.split())},
    provider="gpuyard",
)
log = logging.getLogger(__name__)


class GpuyardLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        self.options = options

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.context, self.task, self.config = hydra_context, task_function, config
        name = config.hydra.job.name
        self.options["name"] = self.options.get("name") or name
        # A sweeper may launch many batches, which learn their size from each other.
        self.options["group"] = self.options.get("group") or f"{name}-{os.urandom(3).hex()}"
        if self.options.get("gpus") == 0 and self.options.get("mem") == "auto":
            del self.options["mem"]

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from gpuyard._executor import Call, Executor

        setup_globals()
        configure_log(self.config.hydra.hydra_logging, self.config.hydra.verbose)
        Path(self.config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
        calls, singletons = [], Singleton.get_state()
        for number, overrides in enumerate(job_overrides, initial_job_idx):
            # Composed now, so that editing a config file changes no job that is queued.
            config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
            calls.append(Call(run, (self.context, self.task, config, number, singletons), {}, overrides))

        with Executor(**self.options) as executor:
            futures = executor._submit(calls)
            log.info(f"Launching {len(calls)} jobs in gpuyard's group {executor.group}")
            for number, (future, overrides) in enumerate(zip(futures, job_overrides), initial_job_idx):
                job = f" (job {future.job.id})" if future.job else ""
                log.info(f"\t#{number}{job} : {' '.join(filter_overrides(overrides))}")

        returns = []
        for future, overrides in zip(futures, job_overrides):
            error = future.exception()
            if error is None:
                returns.append(future.result())
            else:
                # Hydra goes on to raise only the first.
                log.error(f"{' '.join(overrides)} failed: {error!r}")
                returns.append(JobReturn(overrides=list(overrides), status=JobStatus.FAILED, _return_value=error))
        return returns


def run(context: HydraContext, task: TaskFunction, config: DictConfig, number: int, singletons: Any) -> JobReturn:
    """The job's side."""
    Singleton.set_state(singletons)
    setup_globals()
    with open_dict(config):
        config.hydra.job.id, config.hydra.job.num = os.environ["GPUYARD_JOB_ID"], number
    returned = run_job(
        hydra_context=context,
        task_function=task,
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
    )
    # This raises the task's exception, so that the job fails too.
    _ = returned.return_value
    return returned
