"""The figures of the ODIN paper's analysis."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from oodlab.evaluation.odin_analysis import HIGH_TEMPERATURE, LOW_TEMPERATURE, OdinAnalysis
from oodlab.report.plotting import ReportFigure, create_subplots
from oodlab.report.score_figures import get_set_style, plot_histograms

METRIC_LABELS = {"fpr95": "FPR95, %", "detection_error": "Detection error, %"}
SUBPLOT_SIZE = (4.9, 2.8)
MIN_IMAGES_PER_BIN = 5


def plot_odin_figures(analysis: OdinAnalysis) -> list[ReportFigure]:
    grid_points, images = analysis
    sample_note = f"The first {images['set'].value_counts().max():,} images of each set."

    temperature = ReportFigure("odin_temperature", "ODIN: the effect of T", f"At ε = 0. {sample_note}")
    with create_subplots(temperature, 2, SUBPLOT_SIZE) as axes:
        for panel, metric in zip(axes, METRIC_LABELS, strict=True):
            _plot_metric_by_setting(panel, grid_points[grid_points["epsilon"] == 0], "temperature", metric)
            ticks = sorted(grid_points["temperature"].unique())
            panel.set(xlabel="T", xscale="log")
            panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            panel.minorticks_off()

    epsilon = ReportFigure("odin_epsilon", "ODIN: the effect of ε", sample_note)
    with create_subplots(epsilon, 4, SUBPLOT_SIZE, max_column_count=2) as axes:
        layout = [
            (panel_temperature, metric)
            for panel_temperature in (LOW_TEMPERATURE, HIGH_TEMPERATURE)
            for metric in METRIC_LABELS
        ]
        for panel, (panel_temperature, metric) in zip(axes, layout, strict=True):
            _plot_metric_by_setting(
                panel, grid_points[grid_points["temperature"] == panel_temperature], "epsilon", metric
            )
            panel.set(title=f"T = {panel_temperature:g}", xlabel="ε")

    gaps = ReportFigure(
        "odin_u1_u2",
        "ODIN: why temperature helps",
        "U1 and U2 are the mean and mean square of the gaps below the top logit. The score grows with U1 − U2/2T, "
        "so where ID images have the larger U2 at equal U1, a small T works against them.",
    )
    _plot_statistic(gaps, images, histogram=("u1", "U1"), condition=("u1", "U1"), mean=("u2", "Mean U2"))
    gradient = ReportFigure(
        "odin_gradient",
        "ODIN: why the perturbation helps",
        f"The perturbation raises log S by about ε‖∇ log S‖₁, so it favors the set with the larger norm. "
        f"T = {HIGH_TEMPERATURE:g}.",
    )
    norm = ("gradient_norm", "‖∇ log S‖₁")
    _plot_statistic(gradient, images, histogram=norm, condition=("softmax", "S"), mean=(norm[0], f"Mean {norm[1]}"))
    return [temperature, epsilon, gaps, gradient]


def _plot_metric_by_setting(panel: Axes, grid_points: pd.DataFrame, setting: str, metric: str) -> None:
    for index, (name, rows) in enumerate(grid_points.groupby("set", sort=False), start=1):
        rows = rows.sort_values(setting)
        panel.plot(rows[setting], rows[metric], marker="o", **get_set_style(str(name), index))
    panel.set(ylabel=METRIC_LABELS[metric])


def _plot_statistic(
    figure: ReportFigure,
    images: pd.DataFrame,
    histogram: tuple[str, str],
    condition: tuple[str, str],
    mean: tuple[str, str],
) -> None:
    """Plot the histograms of `histogram`, and the mean of `mean` given `condition`. Each is (column, axis label)."""
    with create_subplots(figure, 2, SUBPLOT_SIZE) as (left, right):
        plot_histograms(left, images[histogram[0]], images["set"])
        left.set(xlabel=histogram[1])
        bins = np.digitize(images[condition[0]], np.histogram_bin_edges(images[condition[0]], 24))
        for index, (name, rows) in enumerate(images.assign(bin=bins).groupby("set", sort=False)):
            binned = rows.groupby("bin")[[condition[0], mean[0]]]
            means = binned.mean()[binned.size() >= MIN_IMAGES_PER_BIN]
            right.plot(means[condition[0]], means[mean[0]], marker="o", **get_set_style(str(name), index))
        right.set(xlabel=condition[1], ylabel=mean[1])
        right.locator_params("x", nbins=5)
