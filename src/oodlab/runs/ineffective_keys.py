"""Rejects recipe keys that the other settings of a run would make ineffective."""

from collections.abc import Collection
from importlib.resources import files
from pathlib import Path

import yaml

from oodlab.errors import OodlabError
from oodlab.runs.config import RunConfig
from oodlab.runs.recipe_settings import (
    Settings,
    describe_abnormality_recipe,
    describe_classifier_recipe,
    has_abnormality_module,
)
from oodlab.runs.run_directory import CHECKPOINTS, is_finished, read_config
from oodlab.schema import is_node
from oodlab.training.checkpoints import read_checkpoint
from oodlab.training.recipe import Recipe

BATCH_KEYS = {"epochs", "batch_size", "transform", "crop_padding", "crop_border", "flip", "alternate_flips"}
RESUMABLE_SECTIONS = ("model.recipe.epochs", "trainer.", "callbacks.", "abnormality.")


def check_classifier_recipe(config: RunConfig, overridden_keys: Collection[str], is_user_module: bool) -> None:
    """`is_user_module` says whether the network trains by its own `training_step`."""
    recipe = config.model.recipe
    keys = _get_set_keys("model.recipe", recipe, overridden_keys)
    if config.model.architecture == "custom":  # a config file's keys count too, if they differ from the defaults
        defaults = yaml.safe_load(files("oodlab.conf").joinpath("model/custom.yaml").read_bytes())["recipe"]
        keys |= {key for key, value in Recipe(**defaults | {"flip": recipe.flip}) if getattr(recipe, key) != value}
    if is_user_module:
        reason = f"{config.model.target} has its own training_step. Pass its arguments with +model.options.NAME="
        _reject_keys("model.recipe", keys - BATCH_KEYS, reason)
    if config.data.name == "custom":
        reason = "with data=custom, the data module's loader builds the batches"
        _reject_keys("model.recipe", keys & {"batch_size"}, reason)
        _reject_keys("model.recipe", ["alternate_flips"] * (recipe.flip and recipe.alternate_flips), reason)
        _reject_keys("", ["num_workers"] * bool(config.num_workers), reason)
    if config.trainer.get("max_epochs") not in (None, recipe.epochs):
        reason = f"trainer.max_epochs={config.trainer['max_epochs']} replaces it"
        _reject_keys("model.recipe", _get_set_keys("model.recipe", recipe, overridden_keys) & {"epochs"}, reason)
    _check_components("model.recipe", recipe, overridden_keys)


def check_abnormality_recipes(config: RunConfig, overridden_keys: Collection[str], trains_decoder: bool) -> None:
    """`trains_decoder` says whether the decoder has a phase of its own."""
    assert config.abnormality is not None
    decoder, red = config.abnormality.decoder, config.abnormality.red
    if not (trains_decoder or config.run):  # with run=, the values may be inherited
        reason = "the decoder is trained together with the classifier, by model.recipe"
        _reject_keys("abnormality.decoder", _get_set_keys("abnormality.decoder", decoder, overridden_keys), reason)
    reason = "abnormality.clean and the distortions' counts set the batch size"
    _reject_keys("abnormality.red", _get_set_keys("abnormality.red", red, overridden_keys) & {"batch_size"}, reason)
    if "abnormality.outlier_count" in overridden_keys and not config.abnormality.outliers:
        _reject_keys("abnormality", ["outlier_count"], "it requires abnormality.outliers")
    _check_components("abnormality.decoder", decoder, overridden_keys)
    _check_components("abnormality.red", red, overridden_keys)


def check_resumed_settings(config: RunConfig, resumed_directory: Path) -> None:
    """Reject a change on resume if the classifier's checkpoint leaves no epoch that it could apply to."""
    path = resumed_directory / CHECKPOINTS / "classifier.ckpt"
    if not path.exists() or _trains_module_on_resume(config, resumed_directory):
        return
    configs = (read_config(resumed_directory), config)
    old, new = (describe_classifier_recipe(each) for each in configs)
    if has_abnormality_module(config):
        old, new = (recipe | _describe_module(each) for recipe, each in zip((old, new), configs, strict=True))
    if keys := [key for key in old | new if old.get(key) != new.get(key) and key.startswith(RESUMABLE_SECTIONS)]:
        checkpoint, epoch_count = read_checkpoint(path), new["model.recipe.epochs"]
        finished_count, is_stopped = checkpoint["epoch"] + 1, checkpoint.get("stopped_early")
        if is_stopped or finished_count > epoch_count or finished_count == epoch_count == old["model.recipe.epochs"]:
            reason = f"the run {'stopped early after' if is_stopped else 'has finished'} {finished_count} epochs"
            _reject_keys("", [key.replace("model.recipe.epochs", "The number of epochs") for key in keys], reason)


def _trains_module_on_resume(config: RunConfig, resumed_directory: Path) -> bool:
    """A finished module continues with more epochs, and is trained again if another of its settings changes."""
    old, new = _describe_module(read_config(resumed_directory)), _describe_module(config)
    return bool(new) and (
        not is_finished(resumed_directory)
        or any(
            new[key] > old.get(key, 0) if key.endswith(".epochs") else old.get(key) != new.get(key) for key in old | new
        )
    )


def _describe_module(config: RunConfig) -> Settings:
    trainer_sections = ("abnormality.trainer.", "abnormality.callbacks.")
    return {
        key: value for key, value in describe_abnormality_recipe(config).items() if not key.startswith(trainer_sections)
    }


def _check_components(section: str, recipe: Recipe, overridden_keys: Collection[str]) -> None:
    keys = _get_set_keys(section, recipe, overridden_keys)
    if is_node(recipe.optimizer) and not recipe.optimizer["_target_"].endswith(".SGD"):
        _reject_keys(
            section, keys & {"momentum", "nesterov", "muon_lr", "muon_norm_lr"}, "set it in the optimizer's node"
        )
    if is_node(recipe.schedule):
        _reject_keys(section, keys & {"drops_at"}, "it belongs to schedule=steps")
    else:
        _reject_keys(section, keys & {"schedule_interval"}, "the built-in schedules advance every step")
    requirements = {
        "optimizer=sgd": ({"nesterov"}, recipe.optimizer == "sgd" or is_node(recipe.optimizer)),
        "optimizer=sgd or muon": ({"momentum"}, recipe.optimizer not in ("adam", "adamw")),
        "optimizer=muon": ({"muon_lr", "muon_norm_lr"}, recipe.optimizer == "muon"),
        "schedule=steps": ({"drops_at"}, recipe.schedule == "steps"),
        "outliers": ({"outlier_weight", "outlier_count"}, recipe.outliers),
        "crop_padding": ({"crop_border"}, recipe.crop_padding),
        "flip=true": ({"alternate_flips"}, recipe.flip),
    }
    for requirement, (dependent_keys, is_met) in requirements.items():
        if not is_met:  # a value such as false or [] asks for nothing
            enabled_keys = [key for key in keys & dependent_keys if getattr(recipe, key)]
            _reject_keys(section, enabled_keys, f"it requires {section}.{requirement}")


def _get_set_keys(section: str, recipe: Recipe, overridden_keys: Collection[str]) -> set[str]:
    """Return the keys of `recipe` that the command line sets, or that hold a `_target_` node."""
    keys = {key.split(".")[2] for key in overridden_keys if key.startswith(f"{section}.")}
    return keys | {key for key, value in recipe if is_node(value)}


def _reject_keys(section: str, keys: Collection[str], reason: str) -> None:
    if keys:
        raise OodlabError(f"{f'{section}.{min(keys)}'.lstrip('.')} has no effect: {reason}.")
