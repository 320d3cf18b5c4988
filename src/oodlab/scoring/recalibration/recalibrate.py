"""Builds the new guard, and compares it with the old one."""

import copy
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from oodlab.data.class_names import format_name_list
from oodlab.data.io.array_axes import LAYOUTS
from oodlab.data.training_record import Role, TrainingRecord
from oodlab.detectors.adaptive import AdaptiveDetector
from oodlab.errors import OodlabError, require_choice
from oodlab.files import escape_control_characters
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.guard import Guard
from oodlab.scoring.precision import use_full_precision
from oodlab.scoring.recalibration.new_images import NewImages
from oodlab.scoring.recalibration.score_scale import estimate_shifted_ood_scores, summarize_scores, transfer_scores
from oodlab.scoring.recalibration.selection import ImageSelector

log = logging.getLogger(__name__)

EXAMPLES = "OOD examples"
MIN_IMAGES_PER_CLASS = 5  # with fewer on average, a class can be absent by chance


class AcceptanceRates(NamedTuple):
    """The fractions that are accepted of one kind of image."""

    original: float | None  # by the old guard, on images like those of its own calibration
    before: float  # by the old guard, on images like the new ones
    after: float  # by the new guard, on images like the new ones


class Recalibration(NamedTuple):
    """`estimated_rates` has an entry for each of the old guard's `Calibration.ood_scores`."""

    guard: Guard
    id_rates: AcceptanceRates
    estimated_rates: Mapping[str, AcceptanceRates]
    example_rates: AcceptanceRates | None
    suspect_names: list[str]
    has_learned_examples: bool  # in this recalibration or an earlier one


def recalibrate_guard(
    guard: Guard,
    images: Any,
    ood: Any = None,
    accept: float | None = None,
    adapt: bool = True,
    layout: str | None = None,
    confirmed_paths: Collection[str] = (),
) -> Recalibration:
    """The arguments are those of `Guard.recalibrate_threshold` and `ImageSelector.select_images`."""
    old = guard.calibration
    accept = old.accept if accept is None else accept
    if not 0 < accept < 1:
        raise OodlabError(f"accept must be a fraction above 0 and below 1, such as 0.95, not {accept}.")
    if layout is not None:
        require_choice("layout", layout, LAYOUTS)
    adaptive = copy.deepcopy(guard.detector).cpu() if isinstance(guard.detector, AdaptiveDetector) else None
    if ood is not None and not adaptive:
        log.warning(
            f"The detector '{guard.detector_name}' cannot learn from OOD examples, so they only measure the guard. "
            "A guard with the detector 'auto' learns from them."
        )
    elif ood is not None and not adapt:
        log.warning("Only the threshold changes, so the OOD examples only measure the guard.")
    if not len(guard.classifier.training_record.rows):
        log.warning(
            "This guard has no record of its training images. Calibrating on those would reject too many others."
        )

    with use_full_precision(torch.device("cpu")):
        selector = ImageSelector(guard, adaptive, accept)
        new, examples, suspects = selector.select_images(images, ood, confirmed_paths, layout, adapt)
        classifier, detector = copy.copy(guard.classifier), guard.detector
        aligned_scores, scores, example_scores = new.scores, new.scores, examples.scores
        if adaptive and adapt:
            aligned = adaptive.adapt_to_images(new.inputs, examples.select_rows(np.arange(0)).inputs)
            detector, *values = adaptive.adapt_to_images(new.inputs, examples.inputs) if len(examples) else aligned
            aligned_scores, scores = (each.numpy() + new.offsets for each in (aligned.id_scores, values[0]))
            example_scores = values[1].numpy() + examples.offsets
            classifier.training_record = classifier.training_record.merge(
                TrainingRecord.from_hashes(Role.ADAPTED, new.image_hashes[: len(new) * (detector is not adaptive)]),
                TrainingRecord.from_hashes(Role.FITTED_OUTLIER, examples.image_hashes),
            )

    fitted = Calibration.fit(scores, accept, old.confidence_level)
    old_scores, ood_scores, estimated_rates = np.array(old.scores), {}, {}

    def compute_rates(original: np.ndarray | None, before: np.ndarray, after: np.ndarray) -> AcceptanceRates:
        original_rate = None if original is None else old.compute_acceptance(original)
        return AcceptanceRates(original_rate, old.compute_acceptance(before), fitted.compute_acceptance(after))

    for source, stored in old.ood_scores.items():
        before, after = (
            estimate_shifted_ood_scores(np.array(stored), old_scores, s) for s in (new.scores, aligned_scores)
        )
        after = transfer_scores(after, aligned_scores, scores)
        ood_scores[source], estimated_rates[source] = after.tolist(), compute_rates(np.array(stored), before, after)
    if len(examples):
        ood_scores[EXAMPLES] = summarize_scores(np.r_[ood_scores.get(EXAMPLES, []), example_scores])

    calibration = replace(old, accept=accept, threshold=fitted.threshold, scores=fitted.scores, ood_scores=ood_scores)
    _log_limitations(guard, new)
    shared_pass = guard.scorer.shared_pass
    options = shared_pass.device, shared_pass.batch_size, guard.offsets, guard.neighbor_index
    new_guard = Guard(classifier, guard.detector_name, detector, calibration, *options)
    new_guard.rescoring_pass.fast_pass = guard.rescoring_pass.fast_pass and new_guard.rescoring_pass.fast_pass
    return Recalibration(
        new_guard,
        AcceptanceRates(old.expected_acceptance, old.compute_acceptance(new.scores), fitted.expected_acceptance),
        estimated_rates,
        compute_rates(None, examples.scores, example_scores) if len(examples) else None,
        suspects.names.tolist(),
        EXAMPLES in ood_scores and len(classifier.training_record.select_roles(Role.FITTED_OUTLIER).rows) > 0,
    )


def _log_limitations(guard: Guard, new: NewImages) -> None:
    classes, calibration = guard.classifier.classes, guard.calibration
    absent = [escape_control_characters(classes[index]) for index in np.setdiff1d(range(len(classes)), new.predictions)]
    if absent and len(new) >= MIN_IMAGES_PER_CLASS * len(classes):
        log.warning(
            f"No image looks like these classes, so the new guard may reject more of their images than stated: "
            f"{format_name_list(absent)}. Calibrate on images of every class that will occur."
        )
    if calibration.confidence_threshold is not None:
        flagged_fraction = np.mean(new.confidences < calibration.confidence_threshold)
        log.warning(
            f"likely_wrong is unchanged, and flags {flagged_fraction:.0%} of these images. Its error rate of "
            f"{calibration.error_rate:g} takes labels to calibrate, and may not hold after a change of camera."
        )
