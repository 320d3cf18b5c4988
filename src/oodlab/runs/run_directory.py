"""The files of a run directory. results.csv is written last, so it marks a finished run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from filelock import FileLock, Timeout
from pydantic import ValidationError

from oodlab import distributed
from oodlab.detectors import Detector
from oodlab.errors import OodlabError, summarize_error
from oodlab.files import escape_csv_formula, remove_partial_files, require_format, write_text
from oodlab.models.classifier import Classifier
from oodlab.runs.config import RunConfig
from oodlab.scoring.saved_model import save_model

FORMAT = 2
CONFIG, MANIFEST, RESULTS, SCORES = "config.yaml", "manifest.json", "results.csv", "scores.parquet"
CHECKPOINTS, LOGS, MODEL, GUARD, REPORT, BEST = "checkpoints", "logs", "model", "guard", "report.html", "best.yaml"
LOCK, RUN_LIST = ".lock", "runs.yaml"
SWEEP_TABLE, SWEEP_HEAT_MAP, HYDRA_SWEEP, UNFINISHED_SWEEP = (
    "sweep.csv",
    "heatmap.png",
    "multirun.yaml",
    "unfinished.yaml",
)
RUN_OUTPUTS = (CONFIG, MANIFEST, RESULTS, SCORES, CHECKPOINTS, MODEL, GUARD, REPORT, BEST)
SWEEP_OUTPUTS = (SWEEP_TABLE, SWEEP_HEAT_MAP, HYDRA_SWEEP, UNFINISHED_SWEEP, RUN_LIST)


def is_finished(directory: Path) -> bool:
    return (directory / RESULTS).exists()


def is_resumable(directory: Path) -> bool:
    return not is_finished(directory) and any((directory / CHECKPOINTS).glob("[!.]*.ckpt"))


def has_config(directory: Path, config: RunConfig) -> bool:
    """Tuning writes its choices into config.yaml, so a tuned run's detectors are compared by name only."""
    stored, requested = read_config(directory).model_dump(), config.model_dump()
    if (directory / BEST).exists():
        stored, requested = (each | {"detectors": list(each["detectors"])} for each in (stored, requested))
    return stored == requested


def require_no_results(directory: Path) -> None:
    if found := [name for name in RUN_OUTPUTS + SWEEP_OUTPUTS if (directory / name).exists()]:
        advice = f"Continue it with resume={directory}, or choose" if is_resumable(directory) else "Choose"
        raise OodlabError(f"{directory} holds earlier results ({', '.join(found[:3])}). {advice} another directory.")


@contextmanager
def lock_output_directory(directory: Path, config: RunConfig, is_resumed: bool = False) -> Iterator[None]:
    """Exclude other runs. An unfinished run in `directory` is continued, or replaced if it has saved no work."""
    if not distributed.is_rank_zero():
        yield
        return
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK).acquire(timeout=0)
    except Timeout:
        raise OodlabError(f"Another run is writing to {directory}.") from None
    try:
        with lock:
            if _is_reusable(directory, config, is_resumed):
                for name in ("", CHECKPOINTS, MODEL, GUARD):
                    remove_partial_files(directory / name)
            else:
                require_no_results(directory)
            yield
    finally:
        with suppress(OSError):  # after the release: Windows cannot delete a lock file that is held
            (directory / LOCK).unlink()


def write_config(directory: Path, config: RunConfig) -> None:
    write_yaml(directory / CONFIG, {"oodlab_format": FORMAT} | config.model_dump())


def read_config(directory: Path) -> RunConfig:
    if (directory / HYDRA_SWEEP).exists() and not (directory / CONFIG).exists():
        raise OodlabError(
            f"{directory} holds a sweep. Name one of its jobs, or continue it by repeating its command with "
            f"hydra.sweep.dir={directory}"
        )
    try:
        config = yaml.safe_load((directory / CONFIG).read_bytes())
        require_format(version := config.pop("oodlab_format"), FORMAT, directory)
        return RunConfig.model_validate(_migrate_format_1(config) if version == 1 else config)
    except (OSError, yaml.YAMLError, KeyError, AttributeError, TypeError, ValidationError) as error:
        raise OodlabError(f"{directory} is not a run directory: {summarize_error(error)}") from error


def read_results(directory: Path) -> pd.DataFrame:
    try:
        results = pd.read_csv(directory / RESULTS, dtype={"set": str}, keep_default_na=False, na_values=[""])
        return results.assign(set=results["set"].str.replace(r"^'(?=\s*[=+@-])", "", regex=True))
    except (ValueError, KeyError) as error:
        raise OodlabError(f"Cannot read {directory / RESULTS}: {summarize_error(error)}") from error


@distributed.run_on_rank_zero
def write_model(directory: Path, classifier: Classifier, detectors: Mapping[str, Detector]) -> None:
    save_model(directory / MODEL, classifier, detectors)


@distributed.run_on_rank_zero
def write_yaml(path: Path, content: dict[str, Any]) -> None:
    write_text(path, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


@distributed.run_on_rank_zero
def write_csv(path: Path, table: pd.DataFrame) -> None:
    write_text(path, table.map(escape_csv_formula).to_csv(index=False, lineterminator="\n"))


def _migrate_format_1(config: dict[str, Any]) -> dict[str, Any]:
    """Format 1 selected the logger with `logger.kind`, and recorded unknown top-level keys without using them."""
    logger = dict(config["logger"])
    is_wandb = logger.pop("kind") == "wandb"
    logger = {"_target_": "oodlab.runs.loggers.FaultTolerantWandbLogger", **logger} if is_wandb else {}
    config["model"]["legacy_decoding"] = bool(config["data"].get("path"))  # built-in data decodes as before
    if not config["data"].get("path"):  # these keys do not affect built-in data, so they take the current defaults
        config["data"] |= {"layout": "auto", "detect_near_duplicates": True}
        config["model"]["max_aspect_ratio"] = 1.8
    known_keys = RunConfig.model_fields.keys() - {"callbacks", "num_workers"}
    return {key: value for key, value in config.items() if key in known_keys} | {"logger": logger}


def _is_reusable(directory: Path, config: RunConfig, is_resumed: bool) -> bool:
    try:
        is_same_run = has_config(directory, config) or is_resumed
    except OodlabError:
        return False
    has_work = is_resumable(directory) or any((directory / MODEL).glob("model.*")) or (directory / SCORES).exists()
    return not is_finished(directory) and (is_same_run or not has_work)
