"""The trials of an optimizing sweeper, which lie on no grid."""

from collections.abc import Sequence

import pandas as pd

from oodlab.report.plotting import ReportFigure, create_subplots, get_color

LOG_SCALE_RATIO = 5  # of the largest value to the median


def plot_trials(points: pd.DataFrame, settings: Sequence[str], metric: str, best_indices: list[int]) -> ReportFigure:
    """One panel per setting, with one dot per row of `points`."""
    figure = ReportFigure("trials", f"{metric} by setting, in percent")
    with create_subplots(figure, len(settings)) as panels:
        for panel, setting in zip(panels, settings, strict=True):
            numbers = pd.to_numeric(points[setting], errors="coerce")
            values = numbers if numbers.notna().all() else points[setting]
            panel.plot(values, points[metric], "o", color=get_color(0), gid="trial")
            panel.plot(values[best_indices], points[metric][best_indices], "*", c="crimson", ms=10, gid="selected")
            is_wide = numbers.notna().all() and numbers.max() > LOG_SCALE_RATIO * numbers.median()
            panel.set(xlabel=setting, ylabel=f"{metric}, in percent")
            if is_wide and numbers.min() > 0:
                panel.set_xscale("log")
                panel.xaxis.set_major_formatter("{x:g}")
    return figure
