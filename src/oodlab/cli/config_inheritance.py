"""With run= or resume=, keys that the command line does not set keep the stored run's values."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from oodlab.errors import OodlabError
from oodlab.runs.config import RunConfig
from oodlab.runs.instantiator import escape_interpolations

RUN_SECTIONS = {"model", "data", "ood", "detectors", "abnormality", "guard", "seed", "limit", "data_dir"}
RESUME_SECTIONS = RunConfig.model_fields.keys() - {"cache", "metric", "origin", "tune"}
EXPERIMENT_SECTIONS = {"ood", "detectors", "abnormality"}
CHANGED_DEFAULTS = (
    *(f"model.{key}" for key in ("name", "size", "crop_fraction", "max_aspect_ratio", "cross_fit", "legacy_decoding")),
    *("model.hints", "model.recipe.lr", "data.layout", "data.detect_near_duplicates"),
)
SINGLE_DEVICE = {"accelerator": "auto", "devices": 1, "num_nodes": 1, "strategy": "auto"}


def inherit_config(
    composed: dict[str, Any], stored_config: RunConfig, is_resumed: bool, keys: Sequence[str]
) -> dict[str, Any]:
    """`keys` are those that the command line overrides."""
    replaced = {key for key in keys if "." not in key}
    if "experiment" in replaced:
        replaced |= EXPERIMENT_SECTIONS
    if is_resumed and "debug" in replaced:
        raise OodlabError("debug= cannot be combined with resume=, which keeps the run's trainer config.")
    config, stored = deepcopy(composed), escape_interpolations(stored_config.model_dump())
    config |= {name: stored[name] for name in (RESUME_SECTIONS if is_resumed else RUN_SECTIONS) - replaced}
    if "trainer" in replaced and is_resumed:  # the group selects hardware, and must not reset the epochs
        hardware = {key: composed["trainer"].get(key, default) for key, default in SINGLE_DEVICE.items()}
        config["trainer"] = stored["trainer"] | hardware
    config["model"]["legacy_decoding"] = stored["model"]["legacy_decoding"]
    if "data" in replaced:
        config["data"]["trained_elsewhere"] = stored["data"]["trained_elsewhere"]
        if config["data"]["name"] == stored["data"]["name"] and not config["data"].get("split_seed"):
            config["data"]["split_seed"] = stored["data"]["split_seed"]
    if "detectors" in replaced:
        config["detectors"] = {
            name: stored["detectors"].get(name, node) for name, node in config.get("detectors", {}).items()
        }
        if config["guard"]["detector"] not in config["detectors"]:
            config["guard"]["detector"] = None
    for key in keys:
        if "." in key:
            _copy_value(composed, config, key.split("."))
    return config


def restore_format_1_defaults(composed: DictConfig, stored: RunConfig, keys: Sequence[str]) -> None:
    """Give a job of a sweep that 0.2.0 started the defaults of `stored`, another job of that sweep."""
    if stored.run:  # the job inherits them from that run
        return
    stored_values = OmegaConf.create(escape_interpolations(stored.model_dump()))
    for key in CHANGED_DEFAULTS:
        section, _, name = key.rpartition(".")
        node = OmegaConf.select(composed, section)
        if key not in keys and not (name in node and OmegaConf.is_interpolation(node, name)):
            OmegaConf.update(composed, key, OmegaConf.select(stored_values, key), merge=False, force_add=True)
    with open_dict(composed):
        for name in set(composed.detectors) - set(stored.detectors):
            del composed.detectors[name]


def restore_format_1_split(composed: DictConfig, keys: Sequence[str]) -> None:
    """In a sweep that 0.2.0 started, the random splits of these data sets follow the training seed."""
    if composed.data.name in ("digits", "folder") and "data.split_seed" not in keys:
        composed.data.split_seed = composed.data.split_seed or "${seed}"


def require_compatible_config(config: RunConfig, stored: RunConfig, is_resumed: bool) -> None:
    """Reject changes that a stored model or checkpoint would silently override."""
    mutable_keys = {"recipe", "trainable", "hints"}
    if not (is_resumed or stored.model.legacy_decoding):  # 0.2.0's hashes of training images depend on its decoding
        mutable_keys |= {"value_range", "fourth_band"}
    for key, value in stored.model:
        if key not in mutable_keys and getattr(config.model, key) != value:
            raise OodlabError(f"A stored run's model cannot be changed, and its model.{key} is {value}.")
    if is_resumed:
        old_values, new_values = _select_training_values(stored), _select_training_values(config)
        for key, value in old_values.items():
            if new_values.get(key) != value:
                raise OodlabError(
                    f"{key} cannot be changed on resume: the run was started with {value}. To train further with "
                    "another value, start a new run with weights=RUN/checkpoints/classifier.ckpt."
                )


def _select_training_values(config: RunConfig) -> dict[str, Any]:
    sections: dict[str, Any] = {"data": config.data, "model.recipe": config.model.recipe}
    if config.abnormality:
        sections |= {"abnormality.decoder": config.abnormality.decoder, "abnormality.red": config.abnormality.red}
    values = {f"{name}.{key}": value for name, section in sections.items() for key, value in section}
    values |= {"seed": config.seed, "limit": config.limit, "model.trainable": config.model.trainable}
    if config.abnormality:  # a checkpoint of the red layers is kept whatever these are
        values |= {f"abnormality.{key}": getattr(config.abnormality, key) for key in ("held_out", "least_steps")}
    return {key: value for key, value in values.items() if not key.endswith((".epochs", "data.path"))}


def _copy_value(source: dict[str, Any], target: dict[str, Any], path: list[str]) -> None:
    key, *rest = path
    if key not in source:
        target.pop(key, None)
    elif rest and isinstance(target.get(key), dict):
        _copy_value(source[key], target[key], rest)
    else:
        target[key] = source[key]
