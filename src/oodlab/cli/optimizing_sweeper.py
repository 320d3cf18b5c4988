"""Prepares a sweeper that optimizes the jobs' return value, such as Optuna's."""

import re
from collections.abc import Collection
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write

from oodlab.errors import OodlabError, require_choice


def is_optimizing(hydra_config: Any) -> bool:
    return bool(re.search("optuna|nevergrad|ax_sweeper", hydra_config.sweeper._target_))


def check_search(config: DictConfig, swept_keys: Collection[str]) -> None:
    """Refuse a search that would select on test images, or select a seed or a data set."""
    from oodlab.cli.run_set_jobs import find_run_set
    from oodlab.detectors import DEFAULT_GUARD_DETECTOR
    from oodlab.runs.run_set import read_run_set
    from oodlab.runs.sweep_records import UNSELECTED_KEYS, find_protocol_keys

    if keys := [*find_protocol_keys(swept_keys), *(key for key in swept_keys if key in UNSELECTED_KEYS)]:
        raise OodlabError(
            f"An optimizing sweeper cannot search {keys[0]}: seeds, runs, experiments, data and metrics are never "
            "selected. To average over seeds, train them with the basic sweeper, and search with evaluate -m "
            "run=THAT_SWEEP."
        )
    if config.split != "val":
        raise OodlabError("An optimizing sweeper requires split=val: on split=test it would select by the test images.")
    if swept_keys and all(key.lstrip("+").startswith(f"detectors.{DEFAULT_GUARD_DETECTOR}.") for key in swept_keys):
        raise OodlabError(f"Cannot search {DEFAULT_GUARD_DETECTOR}'s settings: it is fitted to the validation sets.")
    if (source := find_run_set(config)) and len(groups := read_run_set(source)) > 1:
        raise OodlabError(
            f"An optimizing sweeper has one objective, but {source} holds {len(groups)} recipes ({'; '.join(groups)}). "
            "Give it a directory with the seeds of one recipe, or use oodlab tune."
        )


def configure_optuna(config: DictConfig) -> None:
    """Optimize in the direction of `metric`, continue after a failed trial, and repeat the trials when continued."""
    from oodlab.evaluation.metrics import HIGHER_IS_BETTER
    from oodlab.evaluation.tuning import OBJECTIVES

    if "optuna" not in (sweeper := config.hydra.sweeper)._target_:
        return
    require_choice("metric", config.metric, OBJECTIVES)
    values: dict[str, Any] = {"direction": "maximize" if config.metric in HIGHER_IS_BETTER else "minimize"}
    for override in config.hydra.overrides.hydra:
        if override.startswith("hydra.sweeper.direction=") and not override.endswith(values["direction"]):
            raise OodlabError(f"{override} contradicts metric={config.metric}, which sets the direction. Remove it.")
    values["max_failure_rate"] = 1.0
    if sweeper.sampler.get("seed", 0) is None:
        values["sampler.seed"] = 0
    with read_write(config.hydra):
        for key, value in values.items():
            OmegaConf.update(sweeper, key, value)
            config.hydra.overrides.hydra.append(f"hydra.sweeper.{key}={value}")  # Hydra composes each job from these
