"""Decides from the config whether a run is cross-fitted, and which detector `auto` is."""

import inspect
import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from oodlab.data.cross_fit_splits import CrossFitSplits
from oodlab.data.overlap import find_copies
from oodlab.data.splits import Splits
from oodlab.data.training_record import Role, TrainingRecord
from oodlab.detectors import DEFAULT_GUARD_DETECTOR, Auto
from oodlab.errors import OodlabError
from oodlab.runs.config import ModelConfig, RunConfig
from oodlab.runs.job import Job

log = logging.getLogger(__name__)

GENERAL_AUTO, KERNEL_ENSEMBLE = "oodlab.detectors.Auto", "oodlab.detectors.KernelEnsemble"
# These read only the logits, so the probe's out-of-fold logits give their out-of-fold scores.
LOGIT_DETECTORS = {f"oodlab.detectors.{name}" for name in ("MaxSoftmax", "MaxLogit", "Energy", "Entropy", "GEN")}
ABNORMALITY = "oodlab.detectors.Abnormality"
# DINOv2 has no classes for `evaluate` and `tune` to test, and no feature map for the abnormality module's decoder.
DEFAULT_TRAINED_MODEL = "resnet18.a1_in1k"
TIMM_SETTINGS: dict[str, Any] = {"size": None, "crop_fraction": None, "max_aspect_ratio": 1.8, "hints": {}}
DEFAULT_DETECTORS = ["msp", "odin", "auto"]


def resolve_cross_fitting(config: RunConfig, command: str, keys: Collection[str], is_inherited: bool) -> RunConfig:
    """Return `config` with what will be done, so that config.yaml records it. `keys` are those overridden.

    An inherited `model.cross_fit` stays, because it describes the stored model.
    """
    if config.model.hints.get("auto_detector") and not is_inherited:
        has_decoder = any(node.get("_target_") == ABNORMALITY for node in config.detectors.values())
        is_frozen_backbone = command == "train" and not has_decoder
        config = config.model_copy(update={"model": _adapt_backbone(config.model, is_frozen_backbone, keys)})
    detectors, model = dict(config.detectors), config.model
    auto_node = detectors.get(DEFAULT_GUARD_DETECTOR, {})
    general_settings = inspect.signature(Auto).parameters
    if (
        model.hints.get("auto_detector") == "kernel_ensemble"
        and model.trainable == "head"
        and auto_node.get("_target_") == GENERAL_AUTO
        and not any(f"detectors.{DEFAULT_GUARD_DETECTOR}.{name}" in keys for name in general_settings)
        and not (is_inherited and "detectors" not in keys)
    ):
        settings = {name: value for name, value in auto_node.items() if name not in general_settings}
        detectors[DEFAULT_GUARD_DETECTOR] = settings | {"_target_": KERNEL_ENSEMBLE}
    if is_inherited or not model.cross_fit:
        return config.model_copy(update={"detectors": detectors})

    uses_odin = config.analysis or config.guard.detector == "odin" or command != "train"
    is_odin_named = any(key in ("detectors", "experiment") or key.startswith("detectors.odin") for key in keys)
    if list(detectors) == DEFAULT_DETECTORS and not (uses_odin or is_odin_named):
        del detectors["odin"]  # it costs four passes through the backbone
    config = config.model_copy(update={"detectors": detectors})
    if command == "train" and config.data.name == "folder":
        if not (reason := "split=val" if config.split == "val" else find_held_out_requirement(config, command)):
            return config
        log.info(f"This run is not cross-fitted: {reason} requires held-out splits.")
    return config.model_copy(update={"model": model.model_copy(update={"cross_fit": False})})


def _adapt_backbone(model: ModelConfig, is_frozen_backbone: bool, keys: Collection[str]) -> ModelConfig:
    """The input settings of `model=dinov2` do not bind another network, least of all one that is tested as it is."""
    name = model.name or ""
    if not is_frozen_backbone and {"model", "model.name", "experiment"}.isdisjoint(keys):
        name = DEFAULT_TRAINED_MODEL
    if "dinov2" in name:
        return model
    changes = {"size": None} if is_frozen_backbone else TIMM_SETTINGS
    changes = {key: value for key, value in changes.items() if f"model.{key}" not in keys}
    return model.model_copy(update=changes | {"name": name})


def confirm_cross_fitting(job: Job, splits: Splits, record: TrainingRecord) -> Splits:
    """Return `splits`, or held-out ones if a cross-fitted run is tested on other images than its own.

    Raise if the job would score an image with a model that was fitted to it.
    """
    if not isinstance(splits, CrossFitSplits):
        return splits
    config = job.config
    trained = record.select_roles(Role.TRAINED)
    (is_recorded,) = find_copies([splits.train.take_first(config.limit)], [trained])
    has_held_out_splits = len(record.select_roles(Role.OWN_VALIDATION).rows) > 0  # `run=` was itself such a test
    is_other_data = config.data.all_held_out or has_held_out_splits or 2 * is_recorded.sum() <= len(is_recorded)
    reason = find_held_out_requirement(config, job.command)
    if not len(splits.train) or (is_other_data and (reason or job.command != "train")):
        return replace(splits.draw_held_out_splits(), unknown=splits.unknown)
    if reason:
        raise OodlabError(
            f"{config.run or job.resume} was cross-fitted to all of these images, but {reason} requires held-out ones. "
            "Train a new run with model.cross_fit=false, which reuses the cached embeddings."
        )
    if config.weights and not job.resume and is_recorded.any():
        raise OodlabError(
            f"Cannot cross-fit: {config.weights} was trained on {is_recorded.sum():,} of these images. "
            "Set model.cross_fit=false, which keeps them out of the held-out splits."
        )
    if config.run and not is_recorded.all():
        log.info(f"{(~is_recorded).sum():,} images are new since {config.run}, and join the fit.")
    if config.run and (absent_count := max(0, len(trained.rows) - is_recorded.sum())):
        log.info(f"{absent_count:,} images of {config.run} are not in the data, and leave the fit.")
    return splits


def find_held_out_requirement(config: RunConfig, command: str) -> str | None:
    """Return the first setting for which there are no out-of-fold scores, if any."""
    requirements = {
        "model.trainable=all": config.model.trainable == "all",
        "oodlab tune": command == "tune",
        "analysis=": config.analysis,
        "ood.corruptions": config.ood.corruptions,
        "data.all_held_out": config.data.all_held_out,
    } | {
        f"the detector '{name}'": node.get("_target_") not in {KERNEL_ENSEMBLE, *LOGIT_DETECTORS}
        for name, node in config.detectors.items()
    }
    return next((setting for setting, is_used in requirements.items() if is_used), None)
