"""ROC, precision-recall and risk-coverage curves, and score histograms."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from oodlab.data.splits import ID_SET
from oodlab.data.suite import Suite
from oodlab.evaluation.metrics import ThresholdCurve
from oodlab.evaluation.results import get_detector_names, is_correct, select_id_rows, split_id_and_ood
from oodlab.report.plotting import ReportFigure, create_subplots, get_color

CurveCoordinates = Callable[[ThresholdCurve], tuple[np.ndarray, np.ndarray]]
MAX_POINT_COUNT = 2000


def plot_run_figures(
    scores: pd.DataFrame, suite: Suite, detectors: Sequence[str], set_names: Sequence[str]
) -> list[ReportFigure]:
    """Plot the given `detectors` and OOD sets. The first caption says if others were omitted."""
    plotted_scores = scores.loc[scores["set"].isin([ID_SET, *set_names]), ["set", "label", "prediction", *detectors]]
    figures = _plot_figures(plotted_scores, suite)
    counts = {"detectors": len(get_detector_names(scores)), "OOD sets": scores["set"].nunique() - 1}
    for (noun, count), plotted_names in zip(counts.items(), (detectors, set_names), strict=True):
        if len(plotted_names) < count:
            figures[0].caption += f" The curves and histograms show {len(plotted_names)} of the {count} {noun}."
    return figures


def _plot_figures(scores: pd.DataFrame, suite: Suite) -> list[ReportFigure]:
    id_rows, sets = split_id_and_ood(scores, suite)
    roc = ReportFigure("roc", "ROC curves", "The dotted line marks 95% TPR, at which FPR95 is measured.")
    precision = ReportFigure("precision_recall", "Precision-recall curves", "ID images are the positives.")
    curve_specs: list[tuple[ReportFigure, CurveCoordinates, tuple[str, str]]] = [
        (roc, lambda curve: (np.r_[0, curve.fpr], np.r_[0, curve.tpr]), ("OOD accepted, %", "ID accepted, %")),
        (precision, lambda curve: (curve.tpr, curve.precision), ("Recall, %", "Precision, %")),
    ]
    figures = []
    for figure, get_coordinates, (x_label, y_label) in curve_specs if sets and len(id_rows) else []:
        with create_subplots(figure, len(sets), max_column_count=4 if len(sets) % 4 == 0 else 3) as axes:
            for panel, (name, ood_rows) in zip(axes, sets.items(), strict=True):
                _plot_curves(panel, id_rows, ood_rows, get_coordinates)
                panel.set(title=name, xlabel=x_label, ylabel=y_label, xlim=(-2, 102), ylim=(-2, 102))
                if figure is roc:
                    panel.axhline(95, color="gray", linestyle=":", linewidth=1)
        figures.append(figure)
    figures.append(_plot_score_histograms(scores))
    return (
        figures
        if is_correct(all_id_rows := select_id_rows(scores)).all()
        else [*figures, _plot_risk_coverage(all_id_rows)]
    )


def plot_histograms(panel: Axes, values: pd.Series, sets: pd.Series) -> None:
    """Plot one histogram per set, in percent. Values beyond the 0.1% quantiles are clipped into the outermost bins."""
    low, high = np.quantile(values, [0.001, 0.999])
    edges = np.linspace(low, max(high, low + max(1e-9, abs(low) * 1e-6)), 41)
    for index, (name, set_values) in enumerate(values.groupby(sets, sort=False)):
        percentages = 100 * np.histogram(set_values.clip(edges[0], edges[-1]), edges)[0] / len(set_values)
        panel.plot(
            edges, np.r_[percentages, percentages[-1]], drawstyle="steps-post", **get_set_style(str(name), index)
        )
    # On a square-root scale, a set that falls into one bin does not flatten the others.
    panel.set_yscale("function", functions=(lambda y: np.sqrt(np.clip(y, 0, None)), np.square))
    panel.set(ylabel="Fraction of the set, %", ylim=(0, None))
    panel.locator_params("x", nbins=5)


def get_set_style(name: str, index: int) -> dict:
    """Return the line style of a set. The ID set has `index` 0."""
    if name == ID_SET:
        return {"color": "black", "gid": "in-distribution", "zorder": 3}
    return {"color": get_color(index - 1), "gid": name, "linewidth": 1.3}


def _plot_curves(
    panel: Axes, positives: pd.DataFrame, negatives: pd.DataFrame, get_coordinates: CurveCoordinates
) -> None:
    for index, detector in enumerate(get_detector_names(positives)):
        x, y = get_coordinates(
            ThresholdCurve.from_scores(positives[detector].to_numpy(), negatives[detector].to_numpy())
        )
        point_indices = np.linspace(0, len(x) - 1, min(len(x), MAX_POINT_COUNT)).round().astype(int)
        panel.plot(100 * x[point_indices], 100 * y[point_indices], color=get_color(index), gid=detector)


def _plot_score_histograms(scores: pd.DataFrame) -> ReportFigure:
    figure = ReportFigure(
        "scores", "Scores", "Higher means more in-distribution. The less overlap with black, the better."
    )
    detectors: Sequence[str] = get_detector_names(scores)
    with create_subplots(figure, len(detectors), size=(4.9, 2.8), max_column_count=2) as axes:
        for panel, detector in zip(axes, detectors, strict=True):
            plot_histograms(panel, scores[detector], scores["set"])
            panel.set(title=detector, xlabel="Score")
    return figure


def _plot_risk_coverage(id_rows: pd.DataFrame) -> ReportFigure:
    figure = ReportFigure(
        "risk_coverage",
        "Risk and coverage",
        "The error rate among the highest-scoring ID images, by the fraction accepted.",
    )
    with create_subplots(figure, 1, size=(4.9, 2.8)) as (panel,):
        correct = is_correct(id_rows)
        _plot_curves(panel, id_rows[correct], id_rows[~correct], lambda curve: (curve.coverage, 1 - curve.precision))
        panel.set(xlabel="Coverage, %", ylabel="Error rate, %")
    return figure
