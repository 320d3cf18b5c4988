"""The heat map of a grid search or a sweep."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.patches import Rectangle

from oodlab.evaluation.metrics import HIGHER_IS_BETTER
from oodlab.report.plotting import ReportFigure, create_subplots


def plot_heat_map(
    name: str, grid_points: pd.DataFrame, settings: Sequence[str], metric: str, *best_indices: object
) -> ReportFigure:
    """The last setting is on the x axis and the others on the y axis. The grid points `best_indices` are outlined."""
    *y_settings, x_setting = settings
    labels = grid_points[list(settings)].map(lambda value: f"{value:g}" if isinstance(value, float) else str(value))
    y_indices, y_labels = pd.factorize(
        labels[y_settings].agg(", ".join, axis=1) if y_settings else pd.Series("", grid_points.index)
    )
    x_indices, x_labels = pd.factorize(labels[x_setting])
    values = np.full((len(y_labels), len(x_labels)), np.nan)
    values[y_indices, x_indices] = grid_points[metric]
    estimated = grid_points.get("estimated", pd.Series(False, grid_points.index))
    caption = " ".join(
        ["~ marks an estimate."] * bool(estimated.any()) + ["The selected point is outlined."] * bool(best_indices)
    )
    figure = ReportFigure(name, f"{metric} by setting, in percent", caption)

    with create_subplots(figure, 1, size=(max(5, 2 + 0.5 * len(x_labels)), 1.4 + 0.36 * len(y_labels))) as (panel,):
        heat_map = panel.imshow(values, cmap="viridis" if metric in HIGHER_IS_BETTER else "viridis_r", aspect="auto")
        for index, x, y in zip(grid_points.index, x_indices, y_indices, strict=True):
            is_light = sum(heat_map.to_rgba(values[y, x])[:3]) > 1.45
            text = f"{'~' * bool(estimated[index])}{values[y, x]:.1f}"
            panel.text(x, y, text, ha="center", va="center", fontsize=8, color="black" if is_light else "white")
            if index in best_indices:
                panel.add_patch(
                    Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, ec="crimson", lw=2.5, clip_on=False, zorder=3)
                )
        panel.set_xticks(range(len(x_labels)), x_labels, rotation=45, ha="right")
        panel.set_yticks(range(len(y_labels)), y_labels)
        panel.set(
            title=f"{figure.title}. {caption}", xlabel=x_setting, ylabel=", ".join(y_settings).replace(", ", ",\n")
        )
        panel.grid(False)
    return figure
