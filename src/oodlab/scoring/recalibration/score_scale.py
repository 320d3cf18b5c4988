"""A scale on which any detector's ID scores are about standard normal, so that one rule serves all detectors."""

import numpy as np
from scipy.stats import norm

QUANTILE_LEVELS = (0.05, 0.16, 0.5, 0.84)
EXTRAPOLATION_LENGTH = 1e6  # in standard deviations
OOD_SHIFT_FRACTION = 0.3  # how far a change of camera moves OOD scores, relative to ID scores
MAX_STORED_SCORE_COUNT = 200


class ScoreScale:
    """Maps quantiles of `id_scores` to those of N(0, 1), linearly in between and below the lowest."""

    def __init__(self, id_scores: np.ndarray) -> None:
        lowest_level = 1 / (len(id_scores) + 1)
        levels = np.unique(np.clip([0, *QUANTILE_LEVELS, 1], min(lowest_level, 0.16), max(1 - lowest_level, 0.84)))
        scores, z_values = np.quantile(id_scores.astype(float), levels, method="weibull"), norm.ppf(levels)
        scores += 1e-12 * (1 + np.abs(scores).max()) * np.arange(len(scores))  # ties must not make a knot ambiguous
        slope = (np.interp(0, z_values, scores) - scores[0]) / -z_values[0]
        self._scores = np.r_[scores[0] - slope * EXTRAPOLATION_LENGTH, scores]
        self._z_values = np.r_[z_values[0] - EXTRAPOLATION_LENGTH, z_values]

    def standardize_scores(self, scores: np.ndarray) -> np.ndarray:
        return np.interp(scores, self._scores, self._z_values)

    def restore_scores(self, z_values: np.ndarray) -> np.ndarray:
        return np.interp(z_values, self._z_values, self._scores)

    def measure_shift(self, id_scores: np.ndarray) -> float:
        """Return the standardized median of other ID images. It is negative if they score lower."""
        return float(np.median(self.standardize_scores(id_scores)))


def transfer_scores(scores: np.ndarray, source_id_scores: np.ndarray, target_id_scores: np.ndarray) -> np.ndarray:
    """Return the scores that lie in `target_id_scores` as `scores` lie in `source_id_scores`."""
    return ScoreScale(target_id_scores).restore_scores(ScoreScale(source_id_scores).standardize_scores(scores))


def estimate_shifted_ood_scores(ood_scores: np.ndarray, id_scores: np.ndarray, new_id_scores: np.ndarray) -> np.ndarray:
    """Return what `ood_scores` become under the change that turned `id_scores` into `new_id_scores`.

    OOD images have less resemblance to the training images to lose, so their scores fall less than ID scores do.
    """
    scale = ScoreScale(id_scores)
    shift = OOD_SHIFT_FRACTION * scale.measure_shift(new_id_scores)
    return scale.restore_scores(scale.standardize_scores(ood_scores) + shift)


def summarize_scores(scores: np.ndarray) -> list[float]:
    """Return at most `MAX_STORED_SCORE_COUNT` evenly spaced order statistics."""
    count = min(len(scores), MAX_STORED_SCORE_COUNT)
    return np.quantile(scores, (np.arange(count) + 0.5) / count, method="inverted_cdf").tolist()
