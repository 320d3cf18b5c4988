"""The settings of a config that determine what is trained, as flat mappings from dotted keys to values.

A key with the schema's default is omitted, so that a key added in a later version leaves a stored recipe unchanged.
"""

from collections.abc import Mapping
from typing import Any

from oodlab.runs.config import RunConfig

type Settings = dict[str, Any]

PASSIVE_TRAINER_KEYS = {
    *("accelerator", "devices", "num_nodes", "strategy", "benchmark", "deterministic", "detect_anomaly", "profiler"),
    *("log_every_n_steps", "num_sanity_val_steps", "default_root_dir"),
    *("enable_progress_bar", "enable_model_summary", "enable_checkpointing"),
}
PASSIVE_CALLBACKS = ("LearningRateMonitor", "DeviceStatsMonitor", "ModelSummary", "ProgressBar")


def describe_classifier_recipe(config: RunConfig) -> Settings:
    """Return what affects the classifier's training, without `seed` and the initial weights."""
    sections: Settings = {
        "data": config.data.model_dump(exclude={"hints"}, exclude_defaults=True),
        "limit": config.limit,
    }
    if config.model.trainable == "all":
        recipe = config.model.recipe.model_dump(exclude_defaults=True)
        recipe["epochs"] = config.trainer.get("max_epochs") or recipe["epochs"]
        sections |= {"model.recipe": recipe} | _describe_trainer(config)
        if config.abnormality and has_abnormality_module(config):  # its decoder is trained with the classifier
            sections["decoder"] = config.abnormality.model_dump(include={"layer", "held_out"})
    return describe_model(config) | flatten_settings(sections | {"resumed_from": config.origin.get("resumed_from")})


def describe_abnormality_recipe(config: RunConfig) -> Settings:
    if not (config.abnormality and has_abnormality_module(config)):
        return {}
    settings = config.abnormality.model_dump(exclude_defaults=True)
    for recipe in (settings["decoder"], settings["red"]):
        recipe["epochs"] = min(recipe["epochs"], config.trainer.get("max_epochs") or recipe["epochs"])
    return flatten_settings({"abnormality": settings | _describe_trainer(config)})


def describe_model(config: RunConfig) -> Settings:
    """Return the architecture and its preprocessing."""
    return flatten_settings({"model": config.model.model_dump(exclude={"recipe", "hints"}, exclude_defaults=True)})


def record_resumption(config: RunConfig, resumed: RunConfig | None) -> RunConfig:
    """Note in `origin` the earlier values of the settings that change on resume, such as the number of epochs.

    A run that was extended from 2 to 10 epochs had another schedule than one of 10 epochs, so it is another recipe.
    """
    origin = {key: value for key, value in config.origin.items() if key != "resumed_from"}
    if resumed:
        old = describe_classifier_recipe(resumed)
        new = describe_classifier_recipe(config.model_copy(update={"origin": resumed.origin}))
        keys = sorted(key for key in old | new if old.get(key) != new.get(key) and not key.startswith("data."))
        earlier = {key: value for key, value in resumed.origin.items() if key == "resumed_from"}
        origin |= {"resumed_from": {key: old.get(key, "default") for key in keys} | earlier} if keys else earlier
    return config.model_copy(update={"origin": origin})


def has_abnormality_module(config: RunConfig) -> bool:
    return any(map(is_abnormality_node, config.detectors.values()))


def is_abnormality_node(node: Mapping[str, Any]) -> bool:
    return str(node.get("_target_")).endswith(".Abnormality")


def flatten_settings(sections: Mapping[str, Any], prefix: str = "") -> Settings:
    """A key whose value is None is omitted."""
    settings: Settings = {}
    for key, value in sections.items():
        if isinstance(value, Mapping):
            settings |= flatten_settings(value, f"{prefix}{key}.")
        elif value is not None:
            settings[f"{prefix}{key}"] = value
    return settings


def _describe_trainer(config: RunConfig) -> Settings:
    return {
        "trainer": {k: v for k, v in config.trainer.items() if k not in PASSIVE_TRAINER_KEYS | {"max_epochs"}},
        "callbacks": {
            name: node | {"dirpath": None}
            for name, node in config.callbacks.items()
            if node and not node.get("_target_", "").endswith(PASSIVE_CALLBACKS)
        },
    }
