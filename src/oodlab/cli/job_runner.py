"""Runs a job, with signal handling and warning filters that end with it."""

import importlib
import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from oodlab.cli.ddp import join_ddp_job
from oodlab.cli.error_handling import Terminated
from oodlab.runs.job import Job

# Lightning's advice about choices that are deliberate here.
IGNORED_WARNINGS = (
    ".*exists and is not empty",
    "Be aware that when using `ckpt_path`",
    ".*sync_dist=True",
    ".*does not have many workers",
    "Grad strides do not match bucket view strides",
    ".*is smaller than the logging interval",
    r".*module\(s\) in eval mode",
    ".*but have no `validation_step`",
    ".*`isinstance.treespec, LeafSpec.` is deprecated",
    "The `srun` command is available",
    "GPU available but not used",
)
QUIET_LOGGERS = (
    "pytorch_lightning.utilities.rank_zero",
    "pytorch_lightning.accelerators.cuda",
    "lightning_fabric.utilities",
)


def run_job(job: Job) -> Any:
    """Return what the command returns: the rows of results.csv, or the grid points of a search."""
    run_command = getattr(importlib.import_module(f"oodlab.runs.{job.command}"), f"run_{job.command}")
    with _silence_lightning(), _raise_on_signals(), join_ddp_job(job) as shared_job:
        return run_command(shared_job)


@contextmanager
def _silence_lightning() -> Iterator[None]:
    with warnings.catch_warnings(), ExitStack() as stack:
        for message in IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for logger in map(logging.getLogger, QUIET_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


@contextmanager
def _raise_on_signals() -> Iterator[None]:
    """SIGTERM raises `Terminated`, unless a launcher such as submitit handles it. Ctrl-C raises `KeyboardInterrupt`."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(
                signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)
            )  # Lightning ignores it on exit
            if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _raise_terminated))
        try:
            yield
        except SystemExit as exit_request:  # Lightning turns a KeyboardInterrupt into exit code 1
            if isinstance(exit_request.__context__, KeyboardInterrupt):
                raise exit_request.__context__ from None
            raise


def _raise_terminated(*_: Any) -> NoReturn:
    raise Terminated
