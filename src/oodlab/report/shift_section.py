"""The shift suite's results as tables, a figure and a sentence."""

from collections.abc import Sequence

import pandas as pd

from oodlab.evaluation.shift_metrics import aggregate_by_grade
from oodlab.report.plotting import ReportFigure, create_subplots, get_color
from oodlab.report.tables import Table, format_number

MAX_DETECTOR_COLUMN_COUNT = 4
CELL_LEGEND = "rejected / error among the accepted"


def build_shift_tables(shift_results: pd.DataFrame, detectors: Sequence[str], threshold_note: str) -> list[Table]:
    """Return a table of all detectors with corruptions pooled, and one of the first `detectors` per corruption."""
    pooled = aggregate_by_grade(shift_results)
    grades = {f"Grade {grade}": rows for grade, rows in pooled.groupby("grade")}
    summary = {"Detector": ["(none)", *pooled["detector"].unique()]} | {
        title: [_format_rate_pair(0, 100 - rows["accuracy"].iloc[0]), *_format_rate_pairs(rows)]
        for title, rows in grades.items()
    }
    labeled_results = shift_results.assign(
        corruption=shift_results["corruption"].where(shift_results["grade"] > 0, "(clean)")
    )
    rows_by_detector = dict(
        list(labeled_results.drop_duplicates(["detector", "corruption", "grade"]).groupby("detector"))
    )
    first_rows = rows_by_detector[detectors[0]]
    detail = {
        "Corruption": first_rows["corruption"].tolist(),
        "Grade": first_rows["grade"].tolist(),
        "Accuracy": first_rows["accuracy"].map(format_number).tolist(),
    } | {name: _format_rate_pairs(rows_by_detector[name]) for name in detectors[:MAX_DETECTOR_COLUMN_COUNT]}
    pooled_note = f"In percent, with the corruptions pooled. Grade 0 is clean. {threshold_note}"
    return [
        Table(f"Shift by grade: {CELL_LEGEND}", pd.DataFrame(summary), 1, pooled_note),
        Table(
            f"Shift by corruption: {CELL_LEGEND}", pd.DataFrame(detail), 2, "In percent. shift.csv has every detector."
        ),
    ]


def describe_shift(shift_results: pd.DataFrame, detector: str) -> str:
    clean, *_, worst = aggregate_by_grade(shift_results[shift_results["detector"] == detector]).itertuples()
    finding = f"Corruptions of grade {worst.grade} change accuracy from {clean.accuracy:.1f}% to {worst.accuracy:.1f}%."
    if pd.notna(worst.rejection_rate):
        error_clause = (
            f", and {worst.error_among_accepted:.1f}% of the accepted images are misclassified"
            if worst.accepted
            else ""
        )
        finding += f" {detector} rejects {worst.rejection_rate:.1f}% of those images{error_clause}."
    return finding


def plot_shift(shift_results: pd.DataFrame, detectors: Sequence[str]) -> ReportFigure:
    caption = "Black is the error without rejection. A good detector stays below it by rejecting more images."
    figure, corruptions = ReportFigure("shift", "Shift", caption), shift_results.groupby("corruption", sort=False)
    with create_subplots(figure, 2 * len(corruptions), size=(2.6, 2.2), max_column_count=len(corruptions)) as axes:
        rejection_axes, error_axes = axes[: len(corruptions)], axes[len(corruptions) :]
        for rejection_panel, error_panel, (corruption, rows) in zip(
            rejection_axes, error_axes, corruptions, strict=True
        ):
            for index, detector in enumerate(detectors):
                detector_rows = rows[rows["detector"] == detector]
                for panel, rate in ((rejection_panel, "rejection_rate"), (error_panel, "error_among_accepted")):
                    panel.plot(detector_rows["grade"], detector_rows[rate], "o-", color=get_color(index), gid=detector)
            error_panel.plot(
                detector_rows["grade"], 100 - detector_rows["accuracy"], "--", color="black", gid="no detector"
            )
            rejection_panel.set(title=corruption, xticks=detector_rows["grade"], ylim=(-3, 103))
            error_panel.set(xlabel="Grade", xticks=detector_rows["grade"], ylim=(-3, 103))
        rejection_axes[0].set_ylabel("Rejected, %")
        error_axes[0].set_ylabel("Error if accepted, %")
    return figure


def _format_rate_pairs(rows: pd.DataFrame) -> list[str]:
    return list(map(_format_rate_pair, rows["rejection_rate"], rows["error_among_accepted"], strict=False))


def _format_rate_pair(rejected: float, error: float) -> str:
    return f"{format_number(rejected)} / {format_number(error):>4}"
