"""Exact detection metrics, computed from counts. Rates are fractions, and NaN if either class is empty."""

import numpy as np
import torch
from torchmetrics.functional.classification import binary_calibration_error

DETECTION_METRICS = (
    "auroc",
    "aupr_in",
    "aupr_out",
    "fpr95",
    "detection_error",
    "detection_error_95",
    "fpr95_ood_positive",
    "aupr_in_base",
    "aupr_out_base",
)
HIGHER_IS_BETTER = ("auroc", "aupr_in", "aupr_out")
CALIBRATION_BIN_COUNT = 15


class ThresholdCurve:
    """Cumulative true and false positive counts at every distinct score, by descending threshold.

    Args:
        positive_counts: The number of positives with each distinct score, shape (T,), highest score first.
        negative_counts: The same for negatives.
    """

    def __init__(self, positive_counts: np.ndarray, negative_counts: np.ndarray) -> None:
        self.positive_counts, self.negative_counts = positive_counts, negative_counts
        self.true_positives, self.false_positives = positive_counts.cumsum(), negative_counts.cumsum()

    @classmethod
    def from_scores(cls, positive: np.ndarray, negative: np.ndarray) -> ThresholdCurve:
        thresholds, threshold_indices = np.unique(-np.concatenate([positive, negative]), return_inverse=True)
        indices_by_class = np.split(threshold_indices, [len(positive)])
        return cls(*(np.bincount(indices, minlength=len(thresholds)) for indices in indices_by_class))

    def swap_classes(self) -> ThresholdCurve:
        """Return the curve with negatives as positives and negated scores."""
        return ThresholdCurve(self.negative_counts[::-1], self.positive_counts[::-1])

    @property
    def tpr(self) -> np.ndarray:
        return self.true_positives / self.true_positives[-1]

    @property
    def fpr(self) -> np.ndarray:
        return self.false_positives / self.false_positives[-1]

    @property
    def precision(self) -> np.ndarray:
        return self.true_positives / (self.true_positives + self.false_positives)

    @property
    def coverage(self) -> np.ndarray:
        return (self.true_positives + self.false_positives) / (self.true_positives[-1] + self.false_positives[-1])

    @property
    def tpr95_index(self) -> int:
        """The index of the highest threshold that accepts at least 95% of the positives."""
        return int(np.searchsorted(20 * self.true_positives, 19 * self.true_positives[-1]))

    def compute_auroc(self) -> float:
        doubled_u_statistic = (self.negative_counts * (2 * self.true_positives - self.positive_counts)).sum()
        return float(doubled_u_statistic / (2 * self.true_positives[-1] * self.false_positives[-1]))

    def compute_fpr95(self) -> float:
        return float(self.false_positives[self.tpr95_index] / self.false_positives[-1])

    def compute_average_precision(self) -> float:
        return float((self.positive_counts * self.precision).sum() / self.true_positives[-1])


def compute_detection_metrics(positive_scores: np.ndarray, negative_scores: np.ndarray) -> dict[str, float]:
    """Return `DETECTION_METRICS`. The positives are ID (or correctly classified) images and should score higher."""
    if not (len(positive_scores) and len(negative_scores)):
        return dict.fromkeys(DETECTION_METRICS, np.nan)
    curve = ThresholdCurve.from_scores(positive_scores, negative_scores)
    swapped_curve = curve.swap_classes()
    detection_errors = (1 - curve.tpr + curve.fpr) / 2
    positive_fraction = len(positive_scores) / (len(positive_scores) + len(negative_scores))
    return {
        "auroc": curve.compute_auroc(),
        "aupr_in": curve.compute_average_precision(),
        "aupr_out": swapped_curve.compute_average_precision(),
        "fpr95": curve.compute_fpr95(),
        "detection_error": float(detection_errors.min()),
        "detection_error_95": float(detection_errors[curve.tpr95_index]),
        "fpr95_ood_positive": swapped_curve.compute_fpr95(),
        "aupr_in_base": positive_fraction,
        "aupr_out_base": 1 - positive_fraction,
    }


def compute_aurc(scores: np.ndarray, correct: np.ndarray) -> float:
    """Return the area under the risk-coverage curve: the mean error rate at each image's score as the threshold."""
    curve = ThresholdCurve.from_scores(scores[correct], scores[~correct])
    return float(((curve.positive_counts + curve.negative_counts) * (1 - curve.precision)).sum() / len(scores))


def compute_calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Return the expected calibration error (ECE) over `CALIBRATION_BIN_COUNT` equal-width bins."""
    # torchmetrics would put a confidence of exactly 1 in a separate bin.
    clamped_confidence = torch.tensor(confidence, dtype=torch.float64).clamp(max=1 - 1e-12)
    return float(binary_calibration_error(clamped_confidence, torch.tensor(correct).long(), CALIBRATION_BIN_COUNT))
