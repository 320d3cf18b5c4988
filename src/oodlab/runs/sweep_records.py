"""What a sweep directory records about the sweep and its jobs, so that it can be summarized and continued."""

import os
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import NamedTuple

import yaml

from oodlab.errors import OodlabError
from oodlab.runs.config import RunConfig
from oodlab.runs.run_directory import (
    CONFIG,
    FORMAT,
    HYDRA_SWEEP,
    UNFINISHED_SWEEP,
    read_config,
    require_no_results,
    write_yaml,
)

JOB_RECORD = "job.yaml"
DEFAULT_SELECTING_KEYS = ("data", "model", "detectors", "experiment", "run", "resume")
REPLICATE_KEYS = ("seed", "run", "resume", "weights")  # their values may be replicates, which are never selected
UNSELECTED_KEYS = (*REPLICATE_KEYS, "experiment")
PROTOCOL_SECTIONS = ("data", "ood", "limit", "split", "metric")


class SweepJob(NamedTuple):
    directory: Path
    overrides: dict[str, str]
    error: str | None


def begin_sweep(directory: Path, command: str, overrides: list[str], normalize: Callable[[str], str]) -> None:
    """Reject a directory that holds results, unless they are from this same, unfinished sweep.

    `normalize` gives a stored override the quoting of `overrides`, which version 0.2.0 did not apply.
    """
    path = directory / UNFINISHED_SWEEP
    if not path.exists():
        require_no_results(directory)
        write_yaml(path, {"oodlab_format": FORMAT, "command": [command, *overrides]})
    elif (stored := list(map(normalize, yaml.safe_load(path.read_bytes())["command"]))) != [command, *overrides]:
        raise OodlabError(
            f"{directory} holds earlier results, of the unfinished sweep '{' '.join(stored)}'. "
            "Repeat that command to continue it, or choose another directory."
        )


def read_sweep_overrides(directory: Path) -> list[str]:
    path = directory / UNFINISHED_SWEEP  # absent if a cluster repeats a job after the sweep has ended
    return yaml.safe_load(path.read_bytes())["command"][1:] if path.exists() else []


def find_protocol_keys(keys: Iterable[str]) -> list[str]:
    """Return the keys that change what a metric is measured on. `hints` only feed other keys, such as the recipe's."""
    paths = {key: key.lstrip("+~").split(".") for key in keys}
    return [key for key, path in paths.items() if path[0] in PROTOCOL_SECTIONS and path[:2] != ["data", "hints"]]


def normalize_key(key: str) -> str:
    return key.lstrip("+") if key.lstrip("+") in UNSELECTED_KEYS or key.startswith("++detectors.") else key


def find_trial_directory(directory: Path, overrides: list[str]) -> Path:
    """A continued optimizer may propose other settings than before. The earlier trial then keeps `directory`."""
    options = (directory.with_name(f"{directory.name}_{index}") if index else directory for index in count())
    return next(
        option
        for option in options
        if not (option / JOB_RECORD).exists() or _read_job(option / JOB_RECORD).overrides == _parse_overrides(overrides)
    )


def is_format_1_sweep(directory: Path) -> bool:
    path = directory / UNFINISHED_SWEEP
    return path.exists() and "oodlab_format" not in yaml.safe_load(path.read_bytes())


def find_format_1_config(directory: Path, overrides: list[str]) -> RunConfig | None:
    """Return the config of a job of a format 1 sweep that selects the same config groups as `overrides`."""
    values = _parse_overrides(overrides)
    for job in read_jobs(directory):
        has_same_groups = all(job.overrides.get(key) == values.get(key) for key in DEFAULT_SELECTING_KEYS)
        if has_same_groups and (job.directory / CONFIG).exists():
            return read_config(job.directory)
    return None


def finish_sweep(directory: Path) -> None:
    (directory / UNFINISHED_SWEEP).unlink(missing_ok=True)


def discard_sweep(directory: Path) -> None:
    """Remove the records of a sweep that started no job."""
    (directory / HYDRA_SWEEP).unlink(missing_ok=True)
    finish_sweep(directory)


def record_job(
    directory: Path, overrides: list[str], error: str | None = "it did not finish", results: Path | None = None
) -> None:
    """Called when a job starts and when it ends, so that a killed job is counted too.

    `results` differs from `directory` if the job resumed a run elsewhere.
    """
    relative_path = os.path.relpath(results or directory, directory)
    write_yaml(directory / JOB_RECORD, {"overrides": overrides, "error": error, "results": relative_path})


def read_jobs(directory: Path) -> list[SweepJob]:
    return [_read_job(path) for path in sorted(directory.rglob(JOB_RECORD), key=lambda path: (len(str(path)), path))]


def _read_job(path: Path) -> SweepJob:
    record = yaml.safe_load(path.read_bytes())
    overrides = _parse_overrides(record["overrides"])
    return SweepJob(Path(os.path.normpath(path.parent / record["results"])), overrides, record["error"])


def _parse_overrides(overrides: list[str]) -> dict[str, str]:
    return {normalize_key(key): value for key, _, value in (text.partition("=") for text in overrides)}
