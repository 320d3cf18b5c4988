"""Reads the results of a sweep's jobs, as the rows that `evaluation.selection` compares."""

from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from oodlab.detectors import DEFAULT_GUARD_DETECTOR
from oodlab.evaluation.results import select_overall_rows
from oodlab.evaluation.selection import average_over_seeds, select_best_point, select_compared_detectors
from oodlab.evaluation.tuning import OBJECTIVES
from oodlab.runs.identity import RunIdentity, read_identity
from oodlab.runs.manifest import read_manifest
from oodlab.runs.run_directory import read_results
from oodlab.runs.run_set import RunGroups, read_run_list
from oodlab.runs.sweep_records import UNSELECTED_KEYS, SweepJob


def read_job_runs(job: SweepJob) -> RunGroups:
    """A job has several runs if its `run=` is a directory of runs."""
    return read_run_list(job.directory) or {"": [job.directory]}


def read_job_rows(jobs: Sequence[SweepJob], swept_keys: Collection[str]) -> pd.DataFrame:
    """Return one row per run and compared detector. `group` labels the recipes that each get their own choice."""
    rows = [
        row | {"job": job, "group": label}
        for job in jobs
        for label, runs in read_job_runs(job).items()
        for run in runs
        for row in _read_run_rows(read_identity(run))
    ]
    setting_keys = [key for key in swept_keys if key not in UNSELECTED_KEYS]
    return select_compared_detectors(pd.DataFrame(rows), setting_keys) if rows else pd.DataFrame()


def compute_objective(job: SweepJob, swept_keys: Collection[str], metric: str) -> float | None:
    """Return the validation metric of the job's best compared detector, as a mean over the job's seeds."""
    rows = read_job_rows([job], swept_keys)
    best = select_best_point(average_over_seeds(rows.assign(candidate=0)), metric) if len(rows) else None
    return None if best is None else float(best[metric])


def _read_run_rows(run: RunIdentity) -> list[dict[str, Any]]:
    results, training = read_results(run.directory), run.training
    overall = select_overall_rows(results[results["task"] == "ood"], ["detector"])
    in_sample_names = read_manifest(run.directory).get("fitted_to_validation", [DEFAULT_GUARD_DETECTOR])  # as in 0.2.0
    module_seeds = set(run.module_seeds.values()) - {training.seed}  # several modules may share one classifier
    seed = training.weights if training.seed is None and run.config.model.weights_recipe else training.seed
    replicate = {"replicate": f"{training.weights} {module_seeds}", "seed": f"{seed} {module_seeds}"}
    return [
        row | replicate | {"identity": run, "is_in_sample": row["detector"] in in_sample_names}
        for row in overall[["detector", *OBJECTIVES]].to_dict("records")
    ]
