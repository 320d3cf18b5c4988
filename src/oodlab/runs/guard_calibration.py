"""Calibrates thresholds, and builds a run's guard."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from oodlab.data.image_set import ImageSet
from oodlab.detectors import Detector
from oodlab.errors import OodlabError
from oodlab.runs.config import RunConfig
from oodlab.runs.rare_class_calibration import RareClassCalibration, calibrate_rare_classes
from oodlab.runs.run_inputs import USER_DATASETS, RunInputs
from oodlab.scoring.calibration import (
    FLAG_ALL_THRESHOLD,
    Calibration,
    fit_confidence_threshold,
    require_calibration_size,
)
from oodlab.scoring.guard import Guard
from oodlab.scoring.rare_classes import OFFSET_NAME
from oodlab.scoring.recalibration.score_scale import summarize_scores
from oodlab.scoring.scorer import Scorer, Scores

log = logging.getLogger(__name__)


def calibrate_thresholds(
    scorer: Scorer, images: ImageSet, split_name: str, accept: float
) -> tuple[dict[str, float], str]:
    """Return each detector's threshold by the guard's rule, and a sentence that describes them."""
    try:
        require_calibration_size(len(images), accept)
    except OodlabError:
        note = f"{len(images)} {split_name} images are too few for a threshold that accepts {100 * accept:g}%."
        return dict.fromkeys(scorer.detectors, np.nan), note
    scores = scorer.score_set(images).by_detector
    note = f"Thresholds are set on {len(images):,} clean {split_name} images, to accept {100 * accept:g}%."
    return {name: Calibration.fit(values, accept).threshold for name, values in scores.items()}, note


def calibrate_guard(config: RunConfig, inputs: RunInputs, name: str, detector: Detector) -> tuple[Guard, Sequence[str]]:
    """Return the guard, and sentences on its rare classes.

    A guard scores in float32 on every machine, so it is calibrated in float32 whatever `precision=` is.
    """
    classifier, splits, accept = inputs.classifier, inputs.data.splits, config.guard.accept
    assert accept is not None
    scorer, images = _create_float32_scorer(inputs, {name: detector}), splits.calibration
    scores = scorer.score_set(images)
    rare = RareClassCalibration()
    if config.data.name in USER_DATASETS:  # the built-in sets are balanced, and their training files may be absent
        rare = calibrate_rare_classes(scorer, splits, scores.by_detector[name], accept)
    calibration = Calibration.fit(scores.by_detector[name] + rare.calibration_offsets, accept)
    calibration = add_confidence_threshold(calibration, config.guard.error_rate, scores, np.asarray(images.labels))
    device = inputs.scoring_options["device"]
    return Guard(classifier, name, detector, calibration, device, offsets=rare.offsets), rare.notes


def add_confidence_threshold(
    calibration: Calibration, error_rate: float | None, scores: Scores, labels: np.ndarray
) -> Calibration:
    if error_rate is None:
        return calibration
    threshold = fit_confidence_threshold(scores.confidence, scores.prediction == labels, error_rate)
    if threshold == FLAG_ALL_THRESHOLD:
        log.info(f"{len(labels)} calibration images cannot show error_rate={error_rate:g}: all will be flagged.")
    return replace(calibration, error_rate=error_rate, confidence_threshold=threshold)


def add_offset_column(scores: pd.DataFrame, guard: Guard, inputs: RunInputs) -> pd.DataFrame:
    """Return the test's score table with every column that `guard.find_accepted_rows` reads."""
    if guard.offsets is None:
        return scores
    scorer = _create_float32_scorer(inputs, {OFFSET_NAME: guard.offsets})
    return scores.assign(**Scores.concatenate([*map(scorer.score_set, inputs.data.get_sets())]).by_detector)


def add_test_ood_scores(guard: Guard, scores: pd.DataFrame, noise_set_names: Collection[str]) -> Calibration:
    """Return the guard's calibration with the scores of the real OOD test images, which affect no verdict."""
    rows = scores[(scores["label"] < 0) & ~scores["set"].isin(noise_set_names)]
    tested = {"OOD test images": summarize_scores(guard.compute_scores(rows))} if len(rows) else {}
    return replace(guard.calibration, ood_scores=tested | guard.calibration.ood_scores)


def _create_float32_scorer(inputs: RunInputs, detectors: dict[str, Detector]) -> Scorer:
    options: dict[str, Any] = inputs.scoring_options | {"precision": "float32"}
    return Scorer(inputs.classifier, detectors, **options)
