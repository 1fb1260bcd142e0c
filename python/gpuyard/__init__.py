"""Runs commands and functions as jobs of gpuyard's queue, and marks a job's training phases."""

from ._executor import Executor, Future
from ._jobs import Job, Options, submit
from ._marks import phase, step
from ._program import Error, JobFailed, Timeout

__all__ = ["Error", "Executor", "Future", "Job", "JobFailed", "Options", "Timeout", "phase", "step", "submit"]
