"""A job's Lightning loggers. They stay open across its training phases and its test."""

import csv
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from pytorch_lightning.loggers import CSVLogger, Logger, WandbLogger
from pytorch_lightning.loggers.csv_logs import ExperimentWriter
from pytorch_lightning.loggers.logger import DummyLogger

from oodlab import distributed
from oodlab.errors import OodlabError, summarize_error
from oodlab.report.html_page import Page
from oodlab.runs.instantiator import Instantiator
from oodlab.runs.run_directory import LOGS
from oodlab.schema import is_node
from oodlab.training.lightning_compatibility import is_lightning_instance

log = logging.getLogger(__name__)


class AppendingWriter(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        """Continue an existing metrics.csv, which the base class would delete."""
        with suppress(FileNotFoundError), Path(self.metrics_file_path).open(newline="") as file:
            self.metrics_keys = next(csv.reader(file), [])


class ResumableCSVLogger(CSVLogger):
    """Appends to `logs/version_0/metrics.csv` in `run_directory`, across restarts of the run."""

    def __init__(self, run_directory: Path) -> None:
        super().__init__(run_directory, name=LOGS, version=0)
        self._experiment = AppendingWriter(self.log_dir)


class FaultTolerantWandbLogger(WandbLogger):
    """Logs to one W&B run per job. If W&B fails after a valid start, the job continues without it.

    Args:
        init_arguments: Arguments of `wandb.init`. Those that are None keep their defaults.
    """

    def __init__(self, **init_arguments: Any) -> None:
        super().__init__()
        self.init_arguments = {key: value for key, value in init_arguments.items() if value is not None}
        self.has_failed = False

    def start_run(self, run_directory: Path, sweep_name: str | None, config: dict[str, Any]) -> None:
        """Start a run, or continue the last one that was logged to `run_directory`."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_FINISH_TIMEOUT", "300")  # the default waits forever for an unreachable server
        import wandb
        from wandb.errors import AuthenticationError, UsageError

        name = f"{sweep_name}/{run_directory.name}" if sweep_name else run_directory.name
        arguments: dict[str, Any] = {"name": name, "group": sweep_name, "dir": run_directory, "reinit": "create_new"}
        if earlier_runs := sorted(path.name.partition("run-")[2] for path in run_directory.glob("wandb/*run-*-*")):
            arguments |= {"id": earlier_runs[-1].partition("-")[2], "resume": "allow"}
        with self.suppress_failures():
            try:
                self._experiment = wandb.init(**arguments | self.init_arguments, config=config)
            except (AuthenticationError, UsageError, ValueError, TypeError) as error:
                reason = summarize_error(error)
                raise OodlabError(f"W&B did not start: {reason} (logger.mode=offline needs no account)") from error
            self._experiment.define_metric("*", step_metric="trainer/global_step")

    @contextmanager
    def suppress_failures(self) -> Iterator[None]:
        try:
            yield
        except OodlabError:
            raise
        except Exception as error:  # its service, sockets and files each raise their own types
            self.has_failed = True
            log.warning(f"Continuing without W&B, which failed: {summarize_error(error)}\nThe metrics are in {LOGS}/.")

    @property
    def experiment(self) -> Any:
        return DummyLogger().experiment if self.has_failed else self._experiment

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        with self.suppress_failures():
            super().log_metrics(metrics, step)

    def log_hyperparams(self, params: Any) -> None:
        if not self.has_failed:
            with self.suppress_failures():
                super().log_hyperparams(params)

    def finish_run(self, exit_code: int) -> None:
        if self._experiment is not None:
            with self.suppress_failures():
                self._experiment.finish(exit_code=exit_code)


def instantiate_loggers(config: dict[str, Any], instantiate: Instantiator, run_directory: Path) -> list[Any]:
    """`config` is one logger's node, a mapping of names to nodes, or both, as with `logger=[wandb,tensorboard]`."""
    if not distributed.is_rank_zero():
        return []
    save_dir = str(run_directory / LOGS)
    children = {
        key: instantiate(f"logger.{key}", node, save_dir=save_dir) for key, node in config.items() if is_node(node)
    }
    loggers = {key: child for key, child in children.items() if is_lightning_instance(child, Logger)}
    if own_node := {key: value for key, value in config.items() if key not in loggers}:
        if not is_node(own_node):
            raise OodlabError(f"Unknown key 'logger.{next(iter(own_node))}': no selected logger takes it.")
        loggers[""] = instantiate("logger", own_node, expected=Logger, save_dir=save_dir)
    return list(loggers.values())


@contextmanager
def open_loggers(
    loggers: Sequence[Any], run_directory: Path, sweep_name: str | None, config: dict[str, Any]
) -> Iterator[list[Logger]]:
    """Yield `loggers` and the CSV logger. Their W&B runs are finished afterward, or a multirun's jobs would merge."""
    if not distributed.is_rank_zero():
        yield [DummyLogger()]
        return
    exit_code = 1
    try:
        for logger in loggers:
            if isinstance(logger, FaultTolerantWandbLogger):
                logger.start_run(run_directory, sweep_name, config)
            else:
                logger.log_hyperparams(config)
        yield [*loggers, ResumableCSVLogger(run_directory)]  # `self.logger` is the first
        exit_code = 0
    finally:
        for logger in loggers:
            if isinstance(logger, FaultTolerantWandbLogger):
                logger.finish_run(exit_code)
            elif is_lightning_instance(logger, WandbLogger):
                logger.experiment.finish(exit_code=exit_code)


def log_report(loggers: Sequence[Logger], page: Page, results: pd.DataFrame) -> None:
    for logger in loggers:
        if isinstance(logger, FaultTolerantWandbLogger) and not logger.has_failed:
            from oodlab.report.wandb_panels import build_wandb_media

            with logger.suppress_failures():
                logger.experiment.log(build_wandb_media(page, results))
