"""Selects the detectors and OOD sets to plot when there are too many for one figure."""

from collections.abc import Sequence

import pandas as pd

from oodlab.data.suite import Suite
from oodlab.evaluation.results import select_overall_rows
from oodlab.report.plotting import PALETTE

MAX_UNRANKED_DETECTOR_COUNT = 2  # up to this count, no ranking table is shown
MAX_PLOTTED_DETECTOR_COUNT, MAX_PLOTTED_SET_COUNT = 6, len(PALETTE)


def rank_by_auroc(rows: pd.DataFrame, keys: Sequence[str] = ("detector",)) -> pd.DataFrame:
    """Return the overall row for each value of `keys`, sorted by descending AUROC."""
    return select_overall_rows(rows, keys).sort_values("auroc", ascending=False, kind="stable")


def select_plotted_detectors(results: pd.DataFrame, guard_detector: str) -> list[str]:
    """Return the guard's detector, MSP, then the others by descending AUROC, up to the maximum count."""
    names = results["detector"].unique().tolist()
    ranked_names = rank_by_auroc(results)["detector"].tolist() if len(names) > MAX_PLOTTED_DETECTOR_COUNT else []
    return [name for name in dict.fromkeys([guard_detector, "msp", *ranked_names, *names]) if name in names][
        :MAX_PLOTTED_DETECTOR_COUNT
    ]


def select_plotted_sets(names: Sequence[str], suite: Suite) -> list[str]:
    """Return `names` with only the median grade of each corruption."""
    grades = sorted({shift.grade for shift in suite.shifts})
    omitted_names = {shift.name for shift in suite.shifts if shift.grade != grades[len(grades) // 2]}
    return [name for name in names if name not in omitted_names]
