"""How a run's classifier and detectors came to be: recorded in its manifest, or inferred for a run of version 0.2.0."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from safetensors import safe_open

from oodlab.runs.config import RunConfig
from oodlab.runs.cross_fit_config import GENERAL_AUTO, KERNEL_ENSEMBLE
from oodlab.runs.manifest import read_manifest
from oodlab.runs.recipe_settings import (
    Settings,
    describe_abnormality_recipe,
    describe_classifier_recipe,
    describe_model,
    flatten_settings,
    is_abnormality_node,
)
from oodlab.runs.run_directory import BEST, CHECKPOINTS, CONFIG, LOGS, MANIFEST, MODEL, read_config

TUNED = "tuned"  # the value of a detector setting that `tune` or a sweep chose


@dataclass(frozen=True)
class Training:
    """One trained classifier.

    Attributes:
        recipe: What affected its training, without the seed. Keys under `initial.` describe the initial weights.
        weights: The SHA-256 of its weights. Evaluations and copies of one network share it.
        seed: The seed that it was trained with, or None for outside weights.
        images: The SHA-256 of its training images, if they are known.
        initial_weights: The SHA-256 of the weights that its training continued from.
    """

    recipe: Settings
    weights: str
    seed: int | None = None
    images: str | None = None
    initial_weights: str | None = None


@dataclass(frozen=True)
class Lineage:
    """What a run scores with.

    Attributes:
        detectors: Each detector's settings, with `TUNED` in place of a value that `tune` or a sweep chose.
        module_seeds: The training seed of each detector that is a trained network itself.
    """

    training: Training
    detectors: dict[str, Settings]
    module_seeds: dict[str, int] = field(default_factory=dict)


def read_lineage(directory: Path, descendants: Collection[Path] = ()) -> Lineage:
    manifest = read_manifest(directory)
    if recorded := manifest.get("lineage"):
        return Lineage(**recorded | {"training": Training(**recorded["training"])})
    return trace_lineage(directory, read_config(directory), manifest, descendants)


def trace_lineage(
    directory: Path, config: RunConfig, manifest: dict[str, Any], descendants: Collection[Path] = ()
) -> Lineage:
    """Derive a run's lineage from its files and from the run that its `run=` names."""
    weights = manifest.get("weights", {}).get("sha256") or _hash_stored_weights(directory)
    has_new_head = config.model.trainable == "head" and not config.data.trained_elsewhere
    has_checkpoint = (directory / CHECKPOINTS / "classifier.ckpt").exists()
    is_trained = manifest.get("trains_classifier", has_checkpoint or has_new_head)

    source, visited = Path(config.run or directory), {*descendants, directory.resolve()}
    parent = read_lineage(source, visited) if source.resolve() not in visited and (source / CONFIG).exists() else None
    if parent and not (is_trained or "trains_classifier" in manifest) and (source / MANIFEST).exists():
        parent = parent if parent.training.weights == weights else None  # else another run has taken its directory

    if parent and (parent.training.weights == weights or not is_trained):
        training = parent.training
    elif not is_trained and (config.run or config.weights or config.model.pretrained or config.data.trained_elsewhere):
        training = Training(describe_model(config) | _describe_outside_weights(config, weights), weights)
    else:
        initial = parent.training.weights if parent else config.run or _hash_file(config.weights)
        initial_recipe = parent.training.recipe if parent else _describe_outside_weights(config, initial)
        recipe = describe_classifier_recipe(config) | flatten_settings({"initial": initial_recipe})
        recipe = recipe if "trains_classifier" in manifest else _infer_extension(directory) | recipe
        training = Training(
            recipe, weights, config.seed, manifest.get("splits", {}).get("train", {}).get("sha256"), initial
        )

    detectors, module_seeds = _describe_detectors(directory, config, manifest), {}
    if parent:
        _inherit_tuning(detectors, parent.detectors, read_config(source), manifest.get("overridden_keys", ()))
    for name in (name for name, node in config.detectors.items() if is_abnormality_node(node)):
        if parent and name in parent.module_seeds and not (directory / CHECKPOINTS / "red_layers.ckpt").exists():
            detectors[name], module_seeds[name] = parent.detectors[name], parent.module_seeds[name]
        else:
            detectors[name], module_seeds[name] = detectors[name] | describe_abnormality_recipe(config), config.seed
    return Lineage(training, detectors, module_seeds)


def _describe_outside_weights(config: RunConfig, digest: str | None) -> Settings:
    """Their recipe is unknown, so each file is a recipe of its own, unless `model.weights_recipe` names it."""
    return {} if config.model.weights_recipe else {"weights": digest}


def _describe_detectors(directory: Path, config: RunConfig, manifest: dict[str, Any]) -> dict[str, Settings]:
    tuned = yaml.safe_load(path.read_bytes()).get("detectors", {}) if (path := directory / BEST).exists() else {}
    detectors = {}
    for name, node in config.detectors.items():
        selected_keys = manifest.get("selected_by_sweep", {}).get(name, ())
        selected_keys = [key for key in selected_keys if f"detectors.{name}.{key}" not in manifest["overridden_keys"]]
        settings = node | dict.fromkeys([*selected_keys, *tuned.get(name, ())], TUNED)
        is_fitted_to_validation = node.get("_target_") in (GENERAL_AUTO, KERNEL_ENSEMBLE)
        if is_fitted_to_validation or name in manifest.get("fitted_to_validation", ()):
            settings["ood.validation"] = config.ood.validation
        if name in tuned:
            grid = config.tune.grid.get(name) if config.tune else None
            shared = manifest.get("has_shared_search") or None
            search = {"metric": config.metric, "validation": config.ood.validation, "grid": grid, "shared": shared}
            settings["tune"] = search
        detectors[name] = flatten_settings(settings | {"precision": config.precision})
    return detectors


def _inherit_tuning(
    detectors: dict[str, Settings], inherited: dict[str, Settings], parent: RunConfig, overridden_keys: Collection[str]
) -> None:
    """Mark the values in `detectors` that were tuned by an earlier run, and have not been given again."""
    for name, settings in detectors.items():
        tuned = {
            key: TUNED
            for key, value in inherited.get(name, {}).items()
            if value == TUNED
            and settings.get(key) == parent.detectors[name].get(key)
            and f"detectors.{name}.{key}" not in overridden_keys
        }
        if tuned:
            settings |= {
                k: v for k, v in inherited[name].items() if k.startswith("tune.") and k not in settings
            } | tuned


def _infer_extension(directory: Path) -> Settings:
    """Version 0.2.0 extended a finished run in a new directory, whose log therefore starts at a later epoch."""
    try:
        epochs = pd.read_csv(directory / LOGS / "version_0/metrics.csv").dropna(subset="classifier/loss")["epoch"]
    except OSError, KeyError, ValueError:
        return {}
    return {"resumed_from.model.recipe.epochs": int(epochs.min())} if epochs.min() > 0 else {}


def _hash_file(path: str | None) -> str | None:
    if not (path and Path(path).is_file()):
        return path
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_stored_weights(directory: Path) -> str:
    """For a run without a manifest."""
    if not (path := directory / MODEL / "model.safetensors").exists():
        return str(directory.resolve())
    digest = hashlib.sha256()
    with safe_open(path, "pt") as tensors:
        for name in sorted(name for name in tensors.keys() if name.startswith("network.")):  # noqa: SIM118
            digest.update(tensors.get_tensor(name).double().numpy().tobytes())
    return digest.hexdigest()
