"""The summary of a multirun: a table, a figure and, from validation data only, the best settings."""

import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from oodlab.evaluation.selection import average_over_seeds, has_all_seeds, select_best_point
from oodlab.evaluation.tuning import OBJECTIVES, describe_edge_optima
from oodlab.files import write_bytes
from oodlab.report.heat_map import plot_heat_map
from oodlab.report.tables import format_number
from oodlab.report.terminal import print_table
from oodlab.report.trial_plot import plot_trials
from oodlab.runs.identity import RunIdentity
from oodlab.runs.run_directory import BEST, SWEEP_HEAT_MAP, SWEEP_TABLE, write_csv, write_yaml
from oodlab.runs.run_set import group_replicates, write_run_list
from oodlab.runs.sweep_records import REPLICATE_KEYS, SweepJob, find_protocol_keys
from oodlab.runs.sweep_results import read_job_rows, read_job_runs

log = logging.getLogger(__name__)

TRIALS_FIGURE = "trials.png"


class Choice(NamedTuple):
    """The best candidate of one group: its grid point, one of its jobs, and its run for each seed."""

    point: pd.Series
    job: SweepJob
    runs: list[RunIdentity]


def summarize_sweep(directory: Path, all_jobs: list[SweepJob], optimized_keys: Collection[str] = ()) -> list[Choice]:
    """Return the choice of each group, if the sweep permits one. `optimized_keys` are an optimizer's search space."""
    for job in all_jobs:
        if job.error is not None:
            log.warning(f"Failed: job {job.directory.name} ({' '.join(format_overrides(job.overrides))}): {job.error}")
    jobs = [job for job in all_jobs if job.error is None]
    overrides = pd.DataFrame([job.overrides for job in all_jobs])
    swept_keys = [key for key in overrides if key in optimized_keys or overrides[key].nunique(dropna=False) > 1]
    if jobs:
        write_run_list(directory, {"": [run for job in jobs for runs in read_job_runs(job).values() for run in runs]})
    if not len(rows := read_job_rows(jobs, swept_keys)):
        return []
    rows, keys = _assign_candidates(rows, swept_keys)
    config, candidates = rows["identity"].iloc[0].config, rows.drop_duplicates("candidate")
    points = average_over_seeds(rows).merge(candidates[["candidate", "group", "job", *keys]], "left", "candidate")

    choices = {}
    if not (obstacle := _find_obstacle(rows, keys, swept_keys, has_failures=len(jobs) < len(all_jobs))):
        for label, group in points.groupby("group", sort=False):
            if (best := select_best_point(group, config.metric)) is not None:
                runs = rows[rows["candidate"] == best["candidate"]].drop_duplicates("replicate")["identity"]
                choices[str(label)] = Choice(best, best["job"], list(runs))
        if len(choices) < points["group"].nunique():
            choices = {}
            obstacle = "no candidate has every seed, and a detector that was not fitted to the validation sets"

    best_indices = [choice.point.name for choice in choices.values()]
    _write_table_and_figure(directory, points, keys, config.split, config.metric, best_indices, bool(optimized_keys))
    if obstacle:
        print(f"No best job is named: {obstacle}.")
        (directory / BEST).unlink(missing_ok=True)  # from before the sweep was continued
        return []
    settings = {
        label: _report_choice(label, choice, points, keys, config.metric, is_grid=not optimized_keys)
        for label, choice in choices.items()
    }
    write_yaml(directory / BEST, settings.get("", settings))
    write_run_list(directory, {label: [run.directory for run in choice.runs] for label, choice in choices.items()})
    return list(choices.values())


def format_overrides(overrides: dict[str, str]) -> list[str]:
    return [f"{key}={value}" if value or not key.startswith("~") else key for key, value in overrides.items()]


def _assign_candidates(rows: pd.DataFrame, swept_keys: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Return `rows` with a `candidate` index and a column per setting, and the keys of the settings that vary.

    Replicates share a candidate. Outside weights may be seeds of one recipe, so each recipe of them is a group. So is
    each experiment: a paper compares them, and needs the best settings of each.
    """
    keys = [key for key in swept_keys if key not in REPLICATE_KEYS]
    rows = rows.assign(
        **{key: [job.overrides.get(key, "") for job in rows["job"]] for key in swept_keys if key != "seed"}
    )
    if source_key := next((key for key in swept_keys if key in REPLICATE_KEYS and key != "seed"), None):
        recipes, rows = _label_recipes(rows, source_key, keys), rows.assign(group="")
        if recipes.nunique() > 1:
            if source_key == "weights" or any(run.training.seed is None for run in rows["identity"]):
                rows["group"] = f"{source_key}=" + recipes
            else:
                rows[source_key], keys = recipes, [source_key, *keys]
    if "experiment" in keys:
        keys.remove("experiment")
        rows["group"] = ("experiment=" + rows["experiment"] + " " + rows["group"]).str.strip()
    return rows.assign(candidate=rows.groupby(["group", *keys], sort=False).ngroup()), keys


def _label_recipes(rows: pd.DataFrame, source_key: str, setting_keys: list[str]) -> pd.Series:
    """Return, for each row, the swept values of `source_key` that are replicates of the row's own."""
    sources = (rows[source_key] + " " + rows["group"]).str.strip()
    labels, directories = sources.copy(), rows["identity"].map(lambda run: run.directory)
    for _, runs in rows.assign(all="").groupby(["all", *setting_keys])["identity"]:
        for replicates in group_replicates(list(runs)):
            is_replicate = directories.isin([run.directory for run in replicates])
            labels[is_replicate] = ",".join(sorted(set(sources[is_replicate])))
    return labels.groupby(sources).transform(lambda each: max(each, key=len))  # a failed job shortens a label


def _find_obstacle(rows: pd.DataFrame, keys: list[str], swept_keys: list[str], has_failures: bool) -> str | None:
    """Return why the sweep must select nothing, if it must not."""
    if any(run.config.split != "val" for run in rows["identity"]):
        return "that requires split=val"
    if protocol_keys := find_protocol_keys(swept_keys):
        return f"{protocol_keys[0]} varies, so the jobs' metrics are not comparable"
    for _, group in rows.groupby("group"):
        runs = list(group["identity"])
        if any(run.test != runs[0].test for run in runs) or len({run.training.images for run in runs} - {None}) > 1:
            return "the runs differ in their data, their splits or their OOD sets"
        points = average_over_seeds(group)
        if points["is_in_sample"].all():
            return f"{', '.join(points['detector'].unique())} is fitted to the validation sets, and scored on them"
        is_complete = has_all_seeds(points)
        if not (has_failures or is_complete.all()) and points["candidate"][is_complete].nunique() < 2:
            return "the candidates do not have the same seeds"
    return None if keys else "only seeds, replicates, experiments or weights files vary, and they are never selected"


def _write_table_and_figure(
    directory: Path,
    points: pd.DataFrame,
    keys: list[str],
    split: str,
    metric: str,
    best_indices: list[Any],
    is_optimized: bool,
) -> None:
    groups = ["group"] * (points["group"].nunique() > 1)
    axes = [*groups, *["detector"] * (points["detector"].nunique() > 1 or not keys), *keys]
    job_paths = [os.path.relpath(job.directory, directory) for job in points["job"]]
    table = points.assign(job=job_paths, seeds=points["seeds"].map(len)).sort_values("group", kind="stable")
    metrics = table[list(dict.fromkeys([metric, "auroc", "detection_error"]))].map(format_number, digits=2)
    title = f"Sweep on split={split}: means over the OOD sets and seeds, in percent"
    print_table(title, table[[*axes, "seeds"]].join(metrics), len(axes))
    write_csv(directory / SWEEP_TABLE, table[[*groups, "detector", *keys, *OBJECTIVES, "job", "seeds"]])
    if is_optimized:
        figure = plot_trials(table[~table["is_in_sample"]], keys, metric, best_indices)
    else:
        figure = plot_heat_map("sweep", table, axes, metric, *best_indices)
    write_bytes(directory / (TRIALS_FIGURE if is_optimized else SWEEP_HEAT_MAP), figure.png)
    print(f"\nThe table and its figure are in {directory}. For every set, and the spread over seeds: oodlab report")


def _report_choice(
    label: str, choice: Choice, points: pd.DataFrame, keys: Sequence[str], metric: str, is_grid: bool
) -> dict[str, Any]:
    """Print the choice, and return its settings as best.yaml holds them."""
    best, points = choice.point, points[points["group"] == label]
    settings = {key: best[key] for key in keys}
    scope = f" (mean over {len(choice.runs)} seeds)" * (len(choice.runs) > 1)
    print(
        f"Best for {best['detector']}{f' in {label}' * bool(label)}: {' '.join(format_overrides(settings))}, "
        f"with {metric} {best[metric]:.2f}{scope}"
    )
    if incomplete_count := points["candidate"][~has_all_seeds(points)].nunique():
        print(f"Candidates that lack a seed were not compared: {incomplete_count}.")
    for note in describe_edge_optima(points, settings) if is_grid else ():
        print(note)
    return _nest_settings(settings, choice.runs[0].config.model_dump(exclude={"run"}))


def _nest_settings(settings: dict[str, str], config: dict[str, Any]) -> dict[str, Any]:
    """Return the dotted keys of `settings` as a nested mapping, with the typed values that `config` holds."""
    nested: dict[str, Any] = {}
    for key, text in settings.items():
        *sections, name = key.lstrip("+").split(".")
        source, target = config, nested
        for section in sections:
            source, target = source.get(section) or {}, target.setdefault(section, {})
        target[name] = source.get(name, text)
    return nested
