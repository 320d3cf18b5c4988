"""Evaluates candidate detectors outside Lightning, for tuning and for the ODIN analysis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from oodlab.data.image_set import ImageSet
from oodlab.detectors import Detector, FittedDetector
from oodlab.errors import OodlabError
from oodlab.evaluation.metrics import compute_detection_metrics
from oodlab.evaluation.tuning import OBJECTIVES
from oodlab.models.classifier import Classifier
from oodlab.scoring.cache import Cache
from oodlab.scoring.scorer import Scorer


@dataclass(frozen=True)
class DetectorEvaluator:
    """Computes detection metrics for many detectors on the same images, in one shared pass.

    Args:
        classifier: The classifier that all detectors read.
        id_images: The positives.
        ood_sets: The negatives. Metrics are computed per set.
        correct_only: Whether to exclude misclassified ID images.
        device, cache, batch_size, precision: Passed to `Scorer`.
    """

    classifier: Classifier
    id_images: ImageSet
    ood_sets: Sequence[ImageSet]
    correct_only: bool = False
    device: torch.device | None = None
    cache: Cache | None = None
    batch_size: int | None = None
    precision: str = "float32"

    def build_scorer(self, detectors: Sequence[Detector]) -> Scorer:
        for detector in detectors:
            if not detector.ready:
                raise OodlabError(
                    f"{type(detector).__name__} must be trained for each grid point. Use a multirun: train.py -m."
                )
            if not isinstance(detector, FittedDetector):
                detector.attach(self.classifier)
        candidates = {
            f"{type(detector).__name__}, candidate {index + 1}": detector for index, detector in enumerate(detectors)
        }
        return Scorer(self.classifier, candidates, self.device, self.cache, self.batch_size, self.precision)

    def compute_metrics_by_set(self, detectors: Sequence[Detector]) -> pd.DataFrame:
        """Return metrics in percent, indexed by `detector_index` and the OOD set's name."""
        scorer, rows = self.build_scorer(detectors), {}
        id_scores = scorer.score_set(self.id_images)
        is_included = np.full(len(self.id_images), True)
        if self.correct_only:
            is_included = id_scores.prediction == self.id_images.labels
        if not is_included.any():
            raise OodlabError("Cannot compute metrics with ood.id_images=correct: no ID image is classified correctly.")
        for images in self.ood_sets:
            for index, (name, ood_scores) in enumerate(scorer.score_set(images).by_detector.items()):
                rows[index, images.name] = compute_detection_metrics(
                    id_scores.by_detector[name][is_included], ood_scores
                )
        return 100 * pd.DataFrame.from_dict(rows, "index")[list(OBJECTIVES)].rename_axis(["detector_index", "set"])

    def compute_mean_metrics(self, detectors: Sequence[Detector]) -> pd.DataFrame:
        """Return one row per detector, with its metrics averaged over the OOD sets."""
        return self.compute_metrics_by_set(detectors).groupby("detector_index").mean().reset_index(drop=True)
