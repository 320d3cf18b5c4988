"""Tells OOD images among the new ones from a shift: a shift moves every image, and contamination adds a tail."""

import numpy as np
from scipy.stats import hypergeom, norm

from oodlab.scoring.recalibration.score_scale import ScoreScale

NARROW_TAILS, ALL_TAILS = (0, 0.01, 0.02), (0, 0.01, 0.02, 0.05, 0.1)  # fractions of the reference values
SIGNIFICANCE_LEVEL = 0.003  # for each of the tails
EXTREME_RATIO = 4 / 3  # of the lowest reference value, in standard deviations
WIDENING_PER_SHIFT = 1.0  # a shift that was not removed affects some images much more than others
GROUP_FRACTION, MIN_GROUP_FRACTION = 0.4, 0.3  # the assumed size of a low group, and the size that confirms it


def find_evident_ood(reference_values: np.ndarray, values: np.ndarray, is_aligned: bool) -> np.ndarray:
    """Return the mask of the `values` to exclude. Hard ID images can overfill the wider tails."""
    return _find_excess(reference_values, values, is_aligned, NARROW_TAILS)


def find_possible_ood(reference_values: np.ndarray, values: np.ndarray, is_aligned: bool) -> np.ndarray:
    """Return the mask of the `values` to review: an excess tail, or a low group so large that it moves the median."""
    is_low, count = _find_excess(reference_values, values, is_aligned, ALL_TAILS, GROUP_FRACTION), len(values)
    # Of n ID images, about 0.13 n are low, with a standard deviation of at most 0.5 √n.
    is_group = is_low.sum() >= max(MIN_GROUP_FRACTION * count, 0.13 * count + 3 * 0.5 * count**0.5)
    return is_low if is_group else _find_excess(reference_values, values, is_aligned, ALL_TAILS)


def _find_excess(
    reference_values: np.ndarray,
    values: np.ndarray,
    is_aligned: bool,
    tails: tuple[float, ...],
    ignored_fraction: float = 0,
) -> np.ndarray:
    """Return the mask of the `values` that look OOD. Both arrays are higher for ID images, as scores are.

    `values` are centered and scaled by their upper half, which OOD images barely affect. Fisher's exact test then
    compares the counts in several lower tails of `reference_values`. Only the excess over the expected count is
    suspected, so that the ID images keep their own tail. Two or more extreme values need no test. The lowest
    `ignored_fraction` of `values` is left out of the centering and scaling.
    """
    scale = ScoreScale(reference_values)
    z_values, references = scale.standardize_scores(values), np.sort(scale.standardize_scores(reference_values))
    median, upper = np.quantile(z_values, ignored_fraction + (1 - ignored_fraction) * np.array([0.5, 0.9]))
    min_deviation = 1 if is_aligned else 1 + WIDENING_PER_SHIFT * max(-median, 0)
    z_values = (z_values - median) / max(min_deviation, (upper - median) / norm.ppf(0.9))

    reference_counts = (np.array(tails) * len(references)).astype(int)
    counts = (z_values[:, None] < references[reference_counts]).sum(0)
    p_values = hypergeom.sf(counts - 1, len(references) + len(values), counts + reference_counts, len(values))
    tail_fractions = (reference_counts + 1) / (len(references) + 1)
    excess_counts = ((counts - tail_fractions * len(values)) / (1 - tail_fractions)).round()
    excess_count = excess_counts[p_values.argmin()] if p_values.min() < SIGNIFICANCE_LEVEL else 0
    extreme_count = (z_values < EXTREME_RATIO * min(references[0], -3)).sum()
    return values.argsort(stable=True).argsort() < max(excess_count, extreme_count if extreme_count > 1 else 0)
