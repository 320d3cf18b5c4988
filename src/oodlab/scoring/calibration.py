"""Thresholds from the calibration split, with finite-sample guarantees."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

import numpy as np
from scipy.special import betaincinv

from oodlab.errors import OodlabError

FLAG_ALL_THRESHOLD = 2.0  # above any probability


@dataclass(frozen=True)
class Calibration:
    """A split-conformal threshold: the k-th lowest of n calibration scores, with k = ⌊(1 − accept)(n + 1)⌋.

    A new ID image's rank among them is uniform, so it is accepted with probability 1 − k/(n + 1).

    Attributes:
        accept: The target acceptance rate of ID images.
        threshold: The lowest accepted score.
        scores: The n calibration scores, ascending.
        error_rate: The target error rate among the predictions that are not flagged, if any.
        confidence_threshold: A prediction with a lower confidence is flagged as likely wrong.
        confidence_level: If set, k is lower, so that the true rate reaches `accept` with this probability.
        ood_scores: Scores that stand for OOD images, by their source. They only estimate what a recalibration costs.
    """

    accept: float
    threshold: float
    scores: list[float]
    error_rate: float | None = None
    confidence_threshold: float | None = None
    confidence_level: float | None = None
    ood_scores: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def fit(cls, scores: np.ndarray, accept: float, confidence_level: float | None = None) -> Calibration:
        require_calibration_size(len(scores), accept)
        sorted_scores = np.sort(scores).tolist()
        rank = _compute_threshold_rank(len(scores), accept, confidence_level)
        return cls(accept, sorted_scores[rank - 1], sorted_scores, confidence_level=confidence_level)

    @property
    def threshold_rank(self) -> int:
        return _compute_threshold_rank(len(self.scores), self.accept, self.confidence_level)

    @property
    def expected_acceptance(self) -> float:
        return 1 - self.threshold_rank / (len(self.scores) + 1)

    def compute_acceptance(self, scores: np.ndarray) -> float:
        return float(np.mean(scores >= self.threshold))

    @cached_property
    def rank_p_values(self) -> np.ndarray:
        """The p-value of a score that is at least as high as 0, 1, …, n calibration scores."""
        return _compute_rank_p_values(len(self.scores), self.confidence_level)

    @cached_property
    def _sorted_scores(self) -> np.ndarray:
        return np.array(self.scores)

    def compute_p_values(self, scores: np.ndarray) -> np.ndarray:
        """Return conformal p-values, which are at most 1 − `accept` exactly for `scores` below the threshold."""
        return self.rank_p_values[np.searchsorted(self._sorted_scores, scores, side="right")]


def _compute_threshold_rank(count: int, accept: float, confidence_level: float | None) -> int:
    return int((_compute_rank_p_values(count, confidence_level) <= float(_compute_rejection_rate(accept))).sum())


def _compute_rank_p_values(count: int, confidence_level: float | None) -> np.ndarray:
    """The fraction of ID images below the k-th lowest of n scores follows Beta(k, n + 1 − k) (Wilks 1941).

    The conformal p-value is its mean, and `confidence_level` raises it to that quantile. The two lowest ranks are not
    raised, so that a single atypical image does not set the threshold.
    """
    ranks = np.arange(1, count + 2)
    p_values = ranks / (count + 1)
    if confidence_level is not None:
        p_values[2:-1] = np.maximum(p_values, betaincinv(ranks, count + 1 - ranks, confidence_level))[2:-1]
    return p_values


def compute_min_calibration_size(accept: float) -> int:
    return math.ceil(1 / _compute_rejection_rate(accept)) - 1


def require_calibration_size(count: int, accept: float) -> None:
    if count < (min_count := compute_min_calibration_size(accept)):
        raise OodlabError(
            f"A guard that accepts {100 * accept:g}% of known images needs at least {min_count} calibration images, "
            f"and there are {count}. Add images, lower guard.accept, or disable the guard with guard.accept=null."
        )


def fit_confidence_threshold(confidence: np.ndarray, correct: np.ndarray, error_rate: float) -> float:
    """Return the lowest confidence at or above which (errors + 1)/(predictions + 1) is at most `error_rate`."""
    levels, level_indices = np.unique(-confidence, return_inverse=True)
    accepted_counts, error_counts = np.bincount(level_indices).cumsum(), np.bincount(level_indices, ~correct).cumsum()
    valid_indices = np.flatnonzero((error_counts + 1) / (accepted_counts + 1) <= error_rate)
    return float(-levels[valid_indices[-1]]) if len(valid_indices) else FLAG_ALL_THRESHOLD


def _compute_rejection_rate(accept: float) -> Fraction:
    return 1 - Fraction(str(accept))  # as a float, 1 − 0.9 times 10 is slightly below 1
