"""Runs a command on each run of the directory that `run=` names. `tune` first makes one choice per recipe."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path

import pandas as pd
import yaml
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from oodlab.cli.config_resolution import resolve_job
from oodlab.cli.job_runner import run_job
from oodlab.runs.identity import read_identity, select_replicates
from oodlab.runs.instantiator import escape_interpolations
from oodlab.runs.job import Job
from oodlab.runs.report import run_report
from oodlab.runs.run_directory import BEST, has_config, is_finished, require_no_results, write_yaml
from oodlab.runs.run_set import is_run_set, read_run_set, write_run_list
from oodlab.runs.shared_training import share_training

log = logging.getLogger(__name__)


def find_run_set(composed: DictConfig) -> Path | None:
    """Return the directory that `run=` names, if it holds several runs instead of one."""
    try:
        run = None if composed.get("resume") else composed.run
    except OmegaConfBaseException:  # `resolve_job` reports it
        return None
    return directory if run and is_run_set(directory := Path(str(run)).expanduser().absolute()) else None


def run_on_run_set(
    command: str,
    composed: DictConfig,
    hydra_config: DictConfig,
    source: Path,
    directory: Path,
    sweep_directory: Path | None = None,
) -> None:
    """Write a run per run of `source` to `directory`/0, 1, …. Those that an interrupted command finished are kept."""
    groups, indices = read_run_set(source), count()

    def resolve_member_job(run: Path) -> Job:
        (member := deepcopy(composed)).run = escape_interpolations(str(run))
        return resolve_job(
            command, member, hydra_config, directory / str(next(indices)), (sweep_directory or directory).name
        )

    if not sweep_directory:
        require_no_results(directory)
    jobs = {label: list(map(resolve_member_job, runs)) for label, runs in groups.items()}
    pending = {label: [job for job in group if not is_job_finished(job)] for label, group in jobs.items()}
    for label, runs in groups.items():
        log.info(f"Runs of one recipe in {source}: {label.removeprefix('runs ') or len(runs)}")
        searches = _search_replicates(jobs[label], runs) if command == "tune" and pending[label] else {}
        for job in pending[label]:
            with share_training(replace(job, searches=searches), sweep_directory) as shared_job:
                run_job(shared_job)

    outputs = {label: [job.output_directory for job in group] for label, group in jobs.items()}
    if command == "tune":
        settings = {label: yaml.safe_load((runs[0] / BEST).read_bytes()) for label, runs in outputs.items()}
        write_yaml(directory / BEST, settings.get("", settings))
    write_run_list(directory, outputs)
    if not sweep_directory:
        run_report([run for runs in outputs.values() for run in runs], directory)


def is_job_finished(job: Job) -> bool:
    """Raise if the job's directory holds another job's finished run."""
    if (has_results := is_finished(job.output_directory)) and not has_config(job.output_directory, job.config):
        require_no_results(job.output_directory)
    return has_results


def _search_replicates(jobs: Sequence[Job], runs: Sequence[Path]) -> dict[str, pd.DataFrame]:
    distinct_runs = [run.directory for run in select_replicates(map(read_identity, runs))]
    replicates = [job for job, run in zip(jobs, runs, strict=True) if run in distinct_runs]
    return run_job(replace(jobs[0], command="search", replicates=replicates))
