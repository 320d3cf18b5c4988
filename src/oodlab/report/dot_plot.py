"""A dot plot of point estimates with intervals."""

import pandas as pd

from oodlab.report.plotting import ReportFigure, create_subplots, get_color
from oodlab.report.tables import OOD_COLUMNS


def plot_estimates(figure: ReportFigure, points: pd.DataFrame) -> ReportFigure:
    """Draw one subplot per `metric`, one row per `label` and one color per `set`, with bars from `low` to `high`."""
    row_indices, labels = pd.factorize(points["label"])
    metrics, set_count = points.assign(row_index=row_indices).groupby("metric", sort=False), points["set"].nunique()
    size = (4 + 0.035 * max(map(len, labels)), 0.9 + (0.16 + 0.04 * set_count) * len(labels))
    with create_subplots(figure, len(metrics), size) as axes:
        for panel, (metric, rows) in zip(axes, metrics, strict=True):
            for index, (name, set_rows) in enumerate(rows.groupby("set", sort=False)):
                y_positions = set_rows["row_index"] + 0.22 * (index - (set_count - 1) / 2)
                panel.hlines(y_positions, set_rows["low"], set_rows["high"], color=get_color(index))
                panel.plot(set_rows["value"], y_positions, "o", markersize=4.5, color=get_color(index), gid=name)
            panel.set_yticks(range(len(labels)), labels if panel is axes[0] else [""] * len(labels))
            panel.set(xlabel=f"{OOD_COLUMNS[str(metric)]}, %", ylim=(len(labels) - 0.4, -0.6))
    return figure
