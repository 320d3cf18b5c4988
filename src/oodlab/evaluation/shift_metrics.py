"""Rejection and error rates on corrupted ID images at fixed thresholds, in percent."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from oodlab.data.splits import ID_SET
from oodlab.data.transforms.corruptions import Corruption
from oodlab.evaluation.results import group_by_set, is_correct


def compute_shift_results(
    scores: pd.DataFrame, shifts: Sequence[Corruption], thresholds: Mapping[str, float]
) -> pd.DataFrame:
    """Return one row per detector, corruption and grade. Grade 0 is uncorrupted. A NaN threshold gives NaN rates."""
    sets, clean_shifts = group_by_set(scores), [Corruption(shift.corruption, 0) for shift in shifts]
    rows = []
    for shift in dict.fromkeys(shift for pair in zip(clean_shifts, shifts, strict=True) for shift in pair):
        images = sets[shift.name if shift.grade else ID_SET]
        correct = is_correct(images)
        for detector, threshold in thresholds.items():
            accepted = images[detector].to_numpy() >= threshold
            counts = (np.nan, np.nan) if np.isnan(threshold) else (accepted.sum(), (accepted & ~correct).sum())
            rows.append((detector, *shift, threshold, len(images), correct.sum(), *counts))
    columns = ["detector", "corruption", "grade", "threshold", "images", "correct", "accepted", "accepted_wrong"]
    return _add_rate_columns(pd.DataFrame(rows, columns=columns))


def aggregate_by_grade(shift_results: pd.DataFrame) -> pd.DataFrame:
    """Return one row per detector and grade, with the corruptions pooled."""
    counts = shift_results.groupby(["detector", "grade"], sort=False)[
        ["images", "correct", "accepted", "accepted_wrong"]
    ]
    return _add_rate_columns(counts.sum(min_count=1).reset_index())


def _add_rate_columns(counts: pd.DataFrame) -> pd.DataFrame:
    return counts.assign(
        accuracy=100 * counts["correct"] / counts["images"],
        rejection_rate=100 * (counts["images"] - counts["accepted"]) / counts["images"],
        error_among_accepted=100 * counts["accepted_wrong"] / counts["accepted"],
    )
