"""The `reason` of an "unknown" verdict."""

import bisect
from collections import Counter

import torch

from oodlab.detectors import Detector, Evidence
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.precision import use_full_precision

MAX_CAUSE_COUNT, MIN_EXPLAINED_SHARE = 3, 0.75


def find_causes(detector: Detector, evidence: Evidence) -> list[str]:
    """Return, for each image, the terms that lower its score most, with their shares of all negative terms.

    The text is empty if `detector` has no decomposition, or if no term is negative.
    """
    if not _has_own_decomposition(type(detector)):
        return [""] * len(evidence.logits)
    with use_full_precision(evidence.logits.device), torch.no_grad():
        terms = detector.decompose_scores(evidence)
    deficits: list[Counter[str]] = [Counter() for _ in evidence.logits]
    for description, values in terms:
        for image_deficits, value in zip(deficits, values.tolist(), strict=True):
            image_deficits[description] -= value
    return [_format_causes(+image_deficits) for image_deficits in deficits]


def describe_low_score(detector_name: str, score: float, calibration: Calibration) -> str:
    """Return the reason that is true of every detector."""
    count = len(calibration.scores)
    higher_count = count - bisect.bisect_right(calibration.scores, score)
    return f"low {detector_name} score: below {higher_count} of the {count} ID calibration images"


def _has_own_decomposition(detector_class: type[Detector]) -> bool:
    """An inherited `decompose_scores` does not describe a subclass that overrides `forward`."""
    owner = next(base for base in detector_class.__mro__ if vars(base).keys() & {"forward", "decompose_scores"})
    return "decompose_scores" in vars(owner)


def _format_causes(deficits: Counter[str]) -> str:
    causes, explained_share = [], 0.0
    for description, deficit in deficits.most_common(MAX_CAUSE_COUNT):
        if explained_share < MIN_EXPLAINED_SHARE:
            share = deficit / deficits.total()
            causes.append(f"{description} ({share:.0%})")
            explained_share += share
    return "; ".join(causes)
