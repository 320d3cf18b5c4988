"""A directory of runs, such as a sweep over seeds, which `run=` accepts in place of one run."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from oodlab.errors import OodlabError, summarize_error
from oodlab.runs.identity import RunIdentity, group_by_recipe, read_identity, serialize_settings
from oodlab.runs.recipe_settings import flatten_settings
from oodlab.runs.run_directory import (
    BEST,
    CONFIG,
    HYDRA_SWEEP,
    RESULTS,
    RUN_LIST,
    UNFINISHED_SWEEP,
    is_finished,
    write_yaml,
)
from oodlab.schema import is_node

log = logging.getLogger(__name__)

type RunGroups = Mapping[str, Sequence[Path]]
"""Run directories, by the label of their recipe. The label is "" if there is only one."""


def is_run_set(directory: Path) -> bool:
    return not (directory / CONFIG).exists() and ((directory / RUN_LIST).exists() or bool(_find_runs(directory)))


def read_run_set(directory: Path) -> RunGroups:
    """Return the runs that `directory` stands for, by recipe: those that it lists, or else all that are finished."""
    listed = read_run_list(directory)
    runs = [run for group in listed.values() for run in group] if listed else _find_runs(directory)
    if missing := [str(run) for run in runs if not is_finished(run)]:
        raise OodlabError(f"{directory / RUN_LIST} lists runs that are missing: {', '.join(missing)}")
    if (directory / UNFINISHED_SWEEP).exists():
        log.warning(f"The sweep in {directory} is unfinished, so only {len(runs)} of its runs are used.")
    groups = [[run.directory for run in group] for group in group_replicates(list(map(read_identity, runs)))]
    labels = [f"runs {', '.join(os.path.relpath(run, directory) for run in group)}" for group in groups]
    return dict(zip(labels if len(groups) > 1 else [""], groups, strict=True))


def group_replicates(runs: Sequence[RunIdentity]) -> list[list[RunIdentity]]:
    """Group the runs that have one training recipe, the same detectors and the same suite."""
    groups = defaultdict(list)
    for index, trainings in enumerate(group_by_recipe(runs)):
        for run in trainings:
            protocol = run.config.model_dump(include={"ood", "limit"}) | {"data": run.config.data.name}
            groups[index, serialize_settings(flatten_settings(protocol | {"detectors": run.detectors}))].append(run)
    return list(groups.values())


def write_run_list(directory: Path, groups: RunGroups) -> None:
    paths = {
        label: [Path(os.path.relpath(run, directory)).as_posix() for run in runs] for label, runs in groups.items()
    }
    write_yaml(directory / RUN_LIST, paths)


def read_run_list(directory: Path) -> RunGroups | None:
    if not (path := directory / RUN_LIST).exists():
        return None
    try:
        groups = yaml.safe_load(path.read_bytes()).items()
        return {label: [Path(os.path.normpath(directory / str(run))) for run in runs] for label, runs in groups}
    except (yaml.YAMLError, AttributeError, TypeError) as error:
        raise OodlabError(f"Cannot read {path}: {summarize_error(error)}") from error


def read_selected_settings(run: Path) -> dict[str, list[str]]:
    """Return the names of each detector's settings that a sweep chose, if `run` is one of its winning runs."""
    for sweep in run.parents[:2]:
        if (sweep / BEST).exists() and (sweep / HYDRA_SWEEP).exists():
            best = yaml.safe_load((sweep / BEST).read_bytes())
            for label in (label for label, runs in (read_run_list(sweep) or {}).items() if run in runs):
                nodes = best.get(label, best).get("detectors", {})
                return {
                    name: list(node) for name, node in nodes.items() if isinstance(node, dict) and not is_node(node)
                }
    return {}


def _find_runs(directory: Path) -> list[Path]:
    runs = (path.parent for path in directory.rglob(RESULTS) if path.with_name(CONFIG).exists())
    return sorted(runs, key=lambda run: (len(str(run)), run))
