"""The out-of-fold scores of a cross-fitted run, and what the test stage derives from them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from torch import Tensor

from oodlab.data.class_names import format_name_list
from oodlab.data.cross_fit_splits import OUT_OF_FOLD
from oodlab.data.image_set import ImageSet
from oodlab.detectors import Detector
from oodlab.detectors.kernel_ensemble.detector import CrossFit
from oodlab.evaluation.guard_metrics import GuardSummary, OutOfFoldRate
from oodlab.runs.config import GuardConfig, RunConfig
from oodlab.runs.guard_calibration import add_confidence_threshold
from oodlab.runs.run_inputs import RunInputs
from oodlab.scoring.calibration import Calibration, compute_min_calibration_size
from oodlab.scoring.guard import Guard
from oodlab.scoring.recalibration.score_scale import summarize_scores, transfer_scores
from oodlab.scoring.scorer import Scores

THRESHOLD_CONFIDENCE = 0.75  # the probability that a guard's true ID acceptance rate reaches `guard.accept`
MIN_CLASS_GROUP_COUNT = 6  # a class with fewer is calibrated mostly by the other classes


@dataclass(frozen=True)
class OutOfFold:
    """`scores` has a row for each of the training `images`. `fits` has each `KernelEnsemble`'s results, by name."""

    images: ImageSet
    scores: Scores
    fits: Mapping[str, CrossFit]
    data_issues: pd.DataFrame
    vectors: Tensor  # (N, D), for the guard's `NeighborIndex`

    @property
    def first_fit(self) -> CrossFit:
        return next(iter(self.fits.values()))

    def calibrate_guard(
        self, config: RunConfig, inputs: RunInputs, name: str, detector: Detector
    ) -> tuple[Guard, list[str]]:
        """Return the guard, and notes on rare classes."""
        classifier, calibration = inputs.classifier, self._fit_calibration(config.guard, name)
        group_counts, notes = self.first_fit.group_counts.tolist(), []
        max_rare_count = min(MIN_CLASS_GROUP_COUNT - 1, max(group_counts) // 2)  # equal classes can share a calibration
        named_counts = zip(classifier.classes, group_counts, strict=True)
        if rare_classes := [f"“{label}” ({count})" for label, count in named_counts if count <= max_rare_count]:
            notes.append(
                f"These classes have too few distinct images or groups to calibrate: {format_name_list(rare_classes)}. "
                "The guard rejects their images more often than stated, so add images of them."
            )
        return Guard(classifier, name, detector, calibration, inputs.scoring_options["device"]), notes

    def _fit_calibration(self, config: GuardConfig, detector_name: str) -> Calibration:
        """Use one copy of each image, except blank frames, gross outliers and classes that have one group."""
        assert config.accept is not None and self.images.labels is not None
        labels, fit = self.images.labels, self.first_fit
        rows = np.unique(self.images.duplicate_ids, return_index=True)[1]
        rows = rows[~fit.is_excluded.numpy()[rows] & (fit.group_counts.numpy()[labels[rows]] > 1)]
        calibration = Calibration.fit(self.scores.by_detector[detector_name][rows], config.accept, THRESHOLD_CONFIDENCE)
        if detector_name in self.fits and (episodes := self.fits[detector_name].episode_scores):
            target = np.array(calibration.scores)
            parts = [transfer_scores(ood.numpy(), id_scores.numpy(), target) for id_scores, ood in episodes]
            calibration = replace(calibration, ood_scores={"held-out classes": summarize_scores(np.concatenate(parts))})
        return add_confidence_threshold(calibration, config.error_rate, self.scores.select_rows(rows), labels[rows])

    def complete_summary(self, summary: GuardSummary, threshold: float, is_tested: bool) -> GuardSummary:
        """Add what only cross-fitting provides. `is_tested` says that the summary's ID images are `images`."""
        estimate = self._estimate_ood_acceptance(summary.detector, summary.target_acceptance)
        summary = replace(summary, held_out_class_acceptance=estimate)
        if not is_tested:
            return summary
        has_content = ~self.first_fit.is_blank.numpy()
        is_accepted = self.scores.by_detector[summary.detector][has_content] >= threshold
        rate = OutOfFoldRate.from_groups(is_accepted, self.images.group_ids[has_content])
        return replace(summary, id_acceptance=rate, id_source=OUT_OF_FOLD)

    def _estimate_ood_acceptance(self, detector_name: str, accept: float) -> float | None:
        """Return the mean over episodes of the held-out classes' acceptance rate, under the guard's threshold rule."""
        rates = []
        for id_scores, ood_scores in self.fits[detector_name].episode_scores if detector_name in self.fits else ():
            threshold = float(id_scores.min())
            if len(id_scores) >= compute_min_calibration_size(accept):
                threshold = Calibration.fit(id_scores.numpy(), accept, THRESHOLD_CONFIDENCE).threshold
            rates.append((ood_scores >= threshold).float().mean().item())
        return float(np.mean(rates)) if rates else None
