"""Runs a guard's network in bfloat16, and again in float32 near a threshold, so verdicts do not depend on the CPU."""

import logging

import numpy as np
import torch
from torch import Tensor

from oodlab.detectors import Evidence
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.devices import select_dtype
from oodlab.scoring.scorer import Scorer
from oodlab.scoring.shared_pass import SharedPass

log = logging.getLogger(__name__)

MIN_PARAMETER_COUNT = 10**7  # a smaller network gains too little
SCORE_MARGIN = 0.15  # standard deviations of the ID scores; with DINOv2 the error is below 0.02
CONFIDENCE_MARGIN = 0.05


class RescoringPass:
    """Maps pixels (N, channels, H, W) to the `Evidence` for `scorer`, whose detectors' scores sum to the guard's.

    `fast_pass` is None, and everything runs in float32, unless the CPU, the network and the detectors suit bfloat16.
    It also becomes None once a rescored image shows an error of half the margin.
    """

    def __init__(self, scorer: Scorer) -> None:
        exact, self.scorer = scorer.shared_pass, scorer
        is_suitable = (
            exact.device.type == "cpu"
            and select_dtype("bfloat16", exact.device) == torch.bfloat16
            and all(detector.tolerates_bfloat16 for detector in scorer.detectors.values())
            and sum(parameter.numel() for parameter in exact.classifier.parameters()) >= MIN_PARAMETER_COUNT
        )
        arguments = (exact.classifier, exact.layers, exact.device, None, exact.batch_size)
        self.fast_pass = SharedPass(*arguments, precision="bfloat16") if is_suitable else None

    def __call__(self, pixels: Tensor, calibration: Calibration) -> Evidence:
        if self.fast_pass is None:
            return self.scorer.shared_pass(pixels, self.scorer.steps)
        evidence = self.fast_pass(pixels)
        distances = self._compute_distances(evidence, calibration)
        if not (rows := np.flatnonzero((abs(distances) < 1).any(1)).tolist()):
            return evidence
        exact = self.scorer.shared_pass(pixels[rows])
        if abs(self._compute_distances(exact, calibration) - distances[rows]).max() < 0.5:
            for name in ("logits", "features", *evidence.layers):
                evidence[name][rows] = exact[name]
            return Evidence(evidence.pixels, evidence.logits, evidence.features, evidence.layers)
        log.info("bfloat16 changes this guard's scores too much, so it runs in float32.")
        self.fast_pass = None
        return self(pixels, calibration)

    def _compute_distances(self, evidence: Evidence, calibration: Calibration) -> np.ndarray:
        """Return the signed distance (N, thresholds) from each threshold, in units of its margin."""
        _, confidences, scores_by_detector = self.scorer.score_evidence(evidence)
        margin = SCORE_MARGIN * max(float(np.std(calibration.scores)), 1e-9)
        distances = [(sum(scores_by_detector.values()) - calibration.threshold) / margin]
        if calibration.confidence_threshold is not None:
            distances.append((confidences - calibration.confidence_threshold) / CONFIDENCE_MARGIN)
        return np.stack(distances, 1)
