"""Prepares a job's detectors: reused from an earlier run, or fitted in one pass over the training images."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oodlab.data.image_set import ImageSet
from oodlab.data.ood_sets import OOD_SET_BUILDERS
from oodlab.data.splits import Splits
from oodlab.data.training_record import Role
from oodlab.detectors import DEFAULT_GUARD_DETECTOR, Detector, FitData, FittedDetector, Needs
from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier
from oodlab.models.conformance import require_input_gradient
from oodlab.runs.config import RunConfig
from oodlab.runs.fitting_images import (
    move_missing_classes_to_training,
    move_validation_half_to_training,
    read_fitting_images,
)
from oodlab.runs.run_directory import read_config
from oodlab.runs.run_inputs import USER_DATASETS, RunInputs
from oodlab.scoring.calibration import compute_min_calibration_size
from oodlab.scoring.fit_data import collect_fit_data, fit_detectors
from oodlab.scoring.scorer import require_ready
from oodlab.training.datamodule import OodDataModule

log = logging.getLogger(__name__)

MAX_BUILTIN_OUTLIER_COUNT = 1200  # per built-in OOD validation set


class FittedDetectors(NamedTuple):
    by_name: dict[str, Detector]
    guard_name: str
    guard_notes: Sequence[str] = ()  # why the guard is not the default detector, or rejects some classes


@dataclass(frozen=True)
class DetectorFitter:
    """Fits detectors to one shared pass, which runs on first use. Use it only once the classifier is final.

    Attributes:
        detectors: The job's detectors. Those in `unfitted_names` are fitted by `fit_pending`.
        guard_names: The guard's detector, then the fallback for when it has not seen every class.
        needs: The requirements of every detector that will be fitted, including tuning candidates.
    """

    detectors: dict[str, Detector]
    unfitted_names: list[str]
    guard_names: list[str]
    needs: list[Needs]
    classifier: Classifier
    splits: Splits
    outliers: list[ImageSet]
    scoring_options: dict[str, Any]
    guard_notes: Sequence[str] = ()

    def fit_pending(self) -> FittedDetectors:
        self.fit_candidates([self.detectors[name] for name in self.unfitted_names])
        name, class_count, notes = self.guard_names[0], len(self.classifier.classes), list(self.guard_notes)
        guard = self.detectors[name]
        if isinstance(guard, FittedDetector) and (guard.fitted_class_count or class_count) < class_count:
            reason = (
                f"{name} was fitted to images of only {guard.fitted_class_count} of the model's {class_count} classes, "
                "and scores the other classes as OOD"
            )
            if (fallback := self.guard_names[-1]) == name:
                notes.append(f"{reason}. To accept them, add images of them or use msp as guard.detector.")
            else:
                notes.append(
                    f"The guard uses {fallback}, because {reason}. Add images of every class, or set "
                    f"guard.detector={name} to reject the others."
                )
            name = fallback
        return FittedDetectors(self.detectors, name, notes)

    def fit_candidates(self, detectors: Sequence[Detector]) -> Sequence[Detector]:
        fittable = [detector for detector in detectors if isinstance(detector, FittedDetector)]
        for detector in detectors:
            detector.attach(self.classifier)
        for detector in fittable:
            detector.use_trained_detectors(list(self.detectors.values()))
        if fittable:
            fit_detectors(fittable, self._fit_data)
        return detectors

    @cached_property
    def _fit_data(self) -> FitData:
        images = read_fitting_images(self.splits, self.needs)
        fit_data = collect_fit_data(
            self.needs, self.classifier, images, self.splits.validation, self.outliers, **self.scoring_options
        )
        uses_all_images = any(need.moments for need in self.needs)
        self.classifier.record_images(Role.TRAINED, images if uses_all_images else fit_data.sampled)
        if any(need.validation for need in self.needs):
            self.classifier.record_images(Role.TUNED, self.splits.validation)
            self.classifier.record_images(Role.FITTED_OUTLIER, *self.outliers)
        return fit_data


def plan_detector_fitting(
    config: RunConfig,
    inputs: RunInputs,
    requested: Mapping[str, Detector],
    trained: Mapping[str, Detector] | None = None,
    can_reuse: bool = True,
    candidates: Sequence[Detector] = (),
) -> tuple[RunInputs, DetectorFitter]:
    """Decide which detectors to reuse or fit, and check that they can be fitted. No network pass runs yet.

    `trained` holds the detectors that the job trains first, and `candidates` those that tuning will fit. The returned
    inputs differ from `inputs` if held-out images have to serve as training images.
    """
    data, classifier, trained = inputs.data, inputs.classifier, trained or {}
    gradient_users = [name for name, detector in requested.items() if detector.requires_gradient]
    if any(candidate.requires_gradient for candidate in candidates) or config.analysis:
        gradient_users = gradient_users or ["analysis=" if config.analysis else "tune.grid"]
    require_input_gradient(classifier, gradient_users)
    fittable = [detector for detector in (*requested.values(), *candidates) if isinstance(detector, FittedDetector)]
    for each in fittable:
        each.attach(classifier)
    outliers = _load_outliers(data) if any(detector.needs.validation for detector in fittable) else []
    can_reuse = can_reuse and not trained and bool(config.run and read_config(Path(config.run)).limit == config.limit)
    can_reuse = can_reuse and not classifier.training_record.has_copies(data.ood_sets["test"], Role.FITTED_OUTLIER)
    if config.split == "val":  # with no training split, a stored detector was fitted to half of these images
        trained_hashes = classifier.training_record.select_roles(Role.TRAINED).image_hashes
        can_reuse = can_reuse and not np.isin(data.splits.validation.image_hashes, trained_hashes).any()
    guard_names = _select_guard_names(requested, config.guard.detector)

    detectors, unfitted_names, guard_notes = {}, [], []
    for name, detector in requested.items():
        stored = inputs.stored_detectors.get(name)
        if name in trained:
            detectors[name] = trained[name]
        elif not (detector.ready or isinstance(detector, FittedDetector)):
            detectors[name] = stored or detector
            require_ready({name: detectors[name]})
        elif (
            can_reuse
            and isinstance(stored, FittedDetector)
            and stored.is_reusable(detector, outliers, data.get_sets("test"))
        ):
            detectors[name] = stored
        elif (
            getattr(detector, "is_optional", False) and name != guard_names[-1] and not _has_enough_images(data.splits)
        ):
            log.info(f"There are too few images to fit {name}, so it is omitted.")
            if name == guard_names[0]:
                guard_notes.append(f"The guard uses {guard_names[-1]}, because there are too few images to fit {name}.")
            guard_names = guard_names[-1:]
        else:
            detector.attach(classifier)
            detectors[name] = detector
            unfitted_names.append(name)

    pending = [d for d in (*map(detectors.get, unfitted_names), *candidates) if isinstance(d, FittedDetector)]
    if pending and not _has_enough_images(data.splits):
        sizes = data.splits.get_sizes()
        raise OodlabError(
            f"Cannot fit {type(pending[0]).__name__}: it requires at least 2 training and 2 validation images, "
            f"got train={sizes['train']} and validation={sizes['validation']}. Try 'detectors=[msp,odin]'."
        )
    if pending:
        inputs = replace(inputs, data=(data := data.copy_with_splits(_select_fitting_splits(config, inputs))))
    for each in pending:
        each.download_weights()
    if inputs.writes_guard and not detectors[guard_names[0]].savable:
        raise OodlabError(f"{guard_names[0]} cannot be saved in a guard. Set guard.detector= or guard.accept=null.")
    for name in find_fitted_to_validation(detectors) if config.split == "val" else ():
        log.info(f"{name} is fitted to the validation sets, so its metrics on them are optimistic, and select nothing.")
    needs = [detector.needs for detector in pending]
    return inputs, DetectorFitter(
        detectors,
        unfitted_names,
        guard_names,
        needs,
        classifier,
        data.splits,
        outliers,
        inputs.scoring_options,
        guard_notes,
    )


def find_fitted_to_validation(detectors: Mapping[str, Detector]) -> list[str]:
    return [name for name, each in detectors.items() if isinstance(each, FittedDetector) and each.needs.validation]


def _select_fitting_splits(config: RunConfig, inputs: RunInputs) -> Splits:
    """Return splits whose training images cover every class that a user's held-out images have."""
    original = splits = inputs.data.splits
    if not splits.get_sizes()["train"]:
        splits = move_validation_half_to_training(splits)
    elif config.limit:  # `limit` may have removed a class, and a classifier may be about to train on these images
        return splits
    if config.data.name in USER_DATASETS and splits.unread is None:
        min_calibration_size = compute_min_calibration_size(config.guard.accept) if config.guard.accept else 0
        splits = move_missing_classes_to_training(splits, min_calibration_size)
        if len(splits.calibration) + len(splits.test) < len(original.calibration) + len(original.test):
            # A later job on this run must exclude the moved images from calibration and test too.
            own_splits = replace(splits, validation=original.validation)
            inputs.classifier.training_record = inputs.classifier.training_record.replace_own_splits(own_splits)
    return splits


def _load_outliers(data: OodDataModule) -> list[ImageSet]:
    """Return the OOD validation sets: a user's in full, and a prefix of a built-in one, which can be very large."""
    suite = data.suite
    builtin_names = {entry for entry in suite.validation if suite.recipes.get(entry, entry) in OOD_SET_BUILDERS}
    return [
        images.take_first(MAX_BUILTIN_OUTLIER_COUNT if images.name in builtin_names else None)
        for images in data.load_fitting_outliers()
    ]


def _select_guard_names(detectors: Mapping[str, Detector], chosen: str | None) -> list[str]:
    if chosen or DEFAULT_GUARD_DETECTOR not in detectors:
        return [chosen or next(iter(detectors))]
    fallbacks = [name for name, detector in detectors.items() if not isinstance(detector, FittedDetector)]
    return [DEFAULT_GUARD_DETECTOR, *fallbacks[:1]]


def _has_enough_images(splits: Splits) -> bool:
    sizes = splits.get_sizes()
    return min(sizes["train"], sizes["validation"]) >= 2 if sizes["train"] else sizes["validation"] >= 4
