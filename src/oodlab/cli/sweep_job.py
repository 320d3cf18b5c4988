"""One job of a multirun. It records its own failure, so that the other jobs continue."""

import logging
import math
import traceback
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from oodlab.cli.config_inheritance import restore_format_1_defaults, restore_format_1_split
from oodlab.cli.config_resolution import resolve_job
from oodlab.cli.error_handling import USER_ERRORS
from oodlab.cli.job_runner import run_job
from oodlab.cli.optimizing_sweeper import is_optimizing
from oodlab.cli.run_set_jobs import find_run_set, is_job_finished, run_on_run_set
from oodlab.errors import summarize_error
from oodlab.evaluation.metrics import HIGHER_IS_BETTER
from oodlab.runs.shared_training import share_training
from oodlab.runs.sweep_records import (
    SweepJob,
    find_format_1_config,
    find_trial_directory,
    is_format_1_sweep,
    normalize_key,
    read_sweep_overrides,
    record_job,
)
from oodlab.runs.sweep_results import compute_objective

log = logging.getLogger(__name__)


def run_sweep_job(command: str, config: DictConfig, hydra_config: Any, directory: Path) -> float:
    """Return the validation metric. A job that failed, or ran on split=test, returns the worst possible value."""
    overrides, sweep_directory = list(hydra_config.overrides.task), Path(hydra_config.sweep.dir).absolute()
    if is_optimizing(hydra_config):
        directory = find_trial_directory(directory, overrides)
    log.info(f"Job {directory.name}: {' '.join(overrides)}")
    record_job(directory, overrides)
    objective = None
    try:
        output_directory = _run_job(command, config, hydra_config, directory, sweep_directory)
        if config.split == "val":
            swept_keys = find_swept_keys(read_sweep_overrides(sweep_directory), hydra_config)
            objective = compute_objective(SweepJob(output_directory, {}, None), swept_keys, config.metric)
    except Exception as error:  # one job's failure must not stop the others
        log.error(f"Error: {error}" if isinstance(error, USER_ERRORS) else traceback.format_exc())
        record_job(directory, overrides, summarize_error(error))
    else:
        record_job(directory, overrides, None, output_directory)
    worst = -math.inf if config.metric in HIGHER_IS_BETTER else math.inf  # NaN can crash Optuna's grid sampler
    return worst if objective is None else objective


def find_swept_keys(overrides: list[str], hydra_config: Any) -> list[str]:
    """Return the keys for which `overrides`, or `hydra.sweeper.params`, give several values."""
    parameters = [f"{key}={value}" for key, value in (hydra_config.sweeper.get("params") or {}).items()]
    parsed = OverridesParser.create().parse_overrides([*parameters, *overrides])
    is_swept = {normalize_key(override.get_key_element()): override.is_sweep_override() for override in parsed}
    return [key for key in is_swept if is_swept[key]]


def _run_job(command: str, config: DictConfig, hydra_config: Any, directory: Path, sweep_directory: Path) -> Path:
    """Return the directory of the results, which is not `directory` if the job resumes a run elsewhere."""
    if source := find_run_set(config):
        run_on_run_set(command, config, hydra_config, source, directory, sweep_directory)
        return directory
    if is_format_1 := is_format_1_sweep(sweep_directory):
        overrides = list(hydra_config.overrides.task)
        keys = [text.partition("=")[0].lstrip("+~") for text in overrides]
        restore_format_1_split(config, keys)
        if stored := find_format_1_config(sweep_directory, overrides):
            restore_format_1_defaults(config, stored, keys)
    job = resolve_job(command, config, hydra_config, directory, sweep_directory.name)
    if is_job_finished(job):
        log.info("It has finished already.")
    else:
        with share_training(job, None if is_format_1 else sweep_directory) as shared_job:
            run_job(shared_job)
    return job.output_directory
