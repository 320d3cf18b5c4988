"""Tests whether methods differ from the best one, with the trained networks as the sample."""

import warnings

import numpy as np
import pandas as pd
from scipy import stats

SIGNIFICANCE_LEVEL = 0.05


def compute_p_value(first: pd.Series, second: pd.Series) -> float:
    """Return the two-sided p-value for equal means, or NaN if either series has one value.

    The index identifies the network. Two methods on the same networks get a paired t-test, and others Welch's t-test.
    """
    if min(len(first), len(second)) < 2:
        return np.nan
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns of zero variance
        if first.index.is_unique and sorted(first.index) == sorted(second.index):
            p_value = stats.ttest_rel(first, second[first.index]).pvalue
        else:
            p_value = stats.ttest_ind(first, second, equal_var=False).pvalue
    return 1.0 if np.isnan(p_value) else float(p_value)  # NaN means that every value is the same


def compare_with_best(samples: list[pd.Series], best_index: int) -> np.ndarray:
    """Return each sample's p-value against `samples[best_index]`, Bonferroni-corrected for the number of tests."""
    p_values = np.array([compute_p_value(sample, samples[best_index]) for sample in samples])
    p_values[best_index] = np.nan
    return np.minimum(p_values * np.isfinite(p_values).sum(), 1)
