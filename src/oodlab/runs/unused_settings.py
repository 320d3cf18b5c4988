"""Keeps the settings of a training that a job does not run out of its config.yaml."""

import logging
from collections.abc import Collection
from typing import Any

from oodlab.errors import OodlabError
from oodlab.runs.config import RunConfig
from oodlab.runs.recipe_settings import (
    PASSIVE_TRAINER_KEYS,
    flatten_settings,
    has_abnormality_module,
    is_abnormality_node,
)

log = logging.getLogger(__name__)

TRAINING_CALLBACKS = ("EarlyStopping", "ModelCheckpoint", "LearningRateMonitor")


def remove_unused_settings(
    config: RunConfig, command: str, keys: Collection[str], stored: RunConfig | None
) -> RunConfig:
    """Raise for an unused recipe among the overridden `keys`. `stored` is the config that `run=` or `resume=` names.

    A recipe that a config file brings gives way to the stored one, and unused trainer settings are dropped.
    """
    trains_module = command == "train" and has_abnormality_module(config)
    is_finished = bool(config.run or config.weights) and trains_module
    trains_classifier = command == "train" and config.model.trainable == "all" and not is_finished
    if command != "train":
        recipe_reason = module_reason = f"{command} trains nothing. Give it to train"
    else:
        module_reason = "no abnormality module is trained. Add it to the detectors, as in 'detectors=[msp,abnormality]'"
        recipe_reason = (
            "it needs model.trainable=all, since a new head is a logistic regression"
            if config.model.trainable == "head"
            else "with the abnormality module, a finished classifier is not trained further. Train the classifier "
            "first, in a run of its own"
        )

    if stored and (config.data.name, config.data.path) == (stored.data.name, stored.data.path):
        _reject_changes("data.split_seed", config, keys, stored, "a stored run keeps its splits")
    changes: dict[str, Any] = {}
    if not trains_classifier:
        _reject_changes("model.recipe", config, keys, stored, recipe_reason)
        changes |= {"model": config.model.model_copy(update={"recipe": stored.model.recipe})} if stored else {}
    if command != "train":
        _reject_changes("model.trainable", config, keys, stored, recipe_reason)
    if not trains_module:
        _reject_changes("abnormality", config, keys, stored, module_reason)
        changes |= {"abnormality": stored.abnormality} if stored else {}
    for name, node in config.detectors.items():
        if is_abnormality_node(node) and (settings := node.keys() - {"_target_"}):
            raise OodlabError(f"detectors.{name}.{min(settings)} has no effect: the module is set under abnormality.")
    if not (trains_classifier or trains_module):
        changes |= _remove_trainer_settings(config, keys)
    return config.model_copy(update=changes)


def _reject_changes(
    section: str, config: RunConfig, keys: Collection[str], stored: RunConfig | None, reason: str
) -> None:
    """Repeating the stored run's own value is no change."""

    def select_values(source: RunConfig) -> dict[str, Any]:
        return {key: value for key, value in flatten_settings(source.model_dump()).items() if key.startswith(section)}

    given_keys = [key for key in keys if f"{key}.".startswith(f"{section}.")]
    if given_keys and not (stored and select_values(stored) == select_values(config)):
        raise OodlabError(f"{given_keys[0]} has no effect: {reason}.")


def _remove_trainer_settings(config: RunConfig, keys: Collection[str]) -> dict[str, Any]:
    defaults = {"max_epochs": None, "precision": "auto"}
    trainer = {
        key: defaults.get(key, value)
        for key, value in config.trainer.items()
        if key in PASSIVE_TRAINER_KEYS or key in defaults or key == "plugins"
    }
    callbacks = {
        name: node
        for name, node in config.callbacks.items()
        if not (node and node.get("_target_", "").endswith(TRAINING_CALLBACKS))
    }
    removed = [f"trainer.{key}" for key, value in config.trainer.items() if trainer.get(key) != value]
    removed += ["num_workers"] * bool(config.num_workers) + ["callbacks"] * (callbacks != config.callbacks)
    if given_keys := [key for key in removed if key in keys]:
        log.warning(f"Ignoring {', '.join(given_keys)}: this job runs no training loop.")
    return {"trainer": trainer, "callbacks": callbacks, "num_workers": 0}
