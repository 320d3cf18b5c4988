"""Presents a `GuardSummary`: the headline sentences, and the report's section on the guard."""

from collections.abc import Mapping, Sequence

import pandas as pd

from oodlab.evaluation.guard_metrics import GuardSummary, OodRates, OutOfFoldRate, Rate
from oodlab.report.confusion_matrix import plot_confusion_matrix
from oodlab.report.galleries import Gallery
from oodlab.report.html_page import Section
from oodlab.report.tables import UNDEFINED, Table

OOD_HEADINGS = ["Images", "Accepted, %", "Most often accepted as"]


def describe_guard(summary: GuardSummary) -> list[str]:
    """Return the headline, which gives the ID and OOD acceptance rates, followed by its supporting sentences."""
    id_clause = f"The guard accepts {_describe_rate(summary.id_acceptance, f'ID {summary.id_source} images')}"
    if isinstance(summary.id_acceptance, OutOfFoldRate):
        id_clause = f"The guard accepts an expected {_format_rate(summary.id_acceptance, '%')} of new ID images"
    if summary.ood_acceptance is not None:
        sentences = [f"{id_clause} and {_describe_rate(summary.ood_acceptance, 'OOD images')}."]
        if len(summary.ood_sets) > 1:
            name, rates = max(summary.ood_sets.items(), key=lambda item: item[1].acceptance.value)
            if rates.acceptance.successes:
                sentences.append(f"The hardest OOD set is “{name}”, with {rates.acceptance.value:.1%} accepted.")
    else:
        sentences = [f"{id_clause}, and was not tested on real OOD images."]
        if summary.held_out_class_acceptance is not None:
            sentences.append(
                f"As an estimate, it accepts {summary.held_out_class_acceptance:.0%} of the images of an unknown "
                "class. The estimate comes from holding out each known class in turn, and can be far too low if "
                "unknown classes resemble the known ones."
            )
    method = (
        f"Its detector is {summary.detector}, calibrated on {summary.calibration_image_count:,} images to accept "
        f"{100 * summary.target_acceptance:g}% of ID images. Brackets are 95% intervals."
    )
    if summary.noise_sets:
        method += " Noise sets are not counted as OOD."
    return [*sentences, method, *summary.notes]


def build_guard_section(summary: GuardSummary, galleries: Sequence[Gallery] = ()) -> Section:
    has_several_classes = len(summary.class_names) > 1
    tables = [_build_ood_set_table(summary), _build_unknown_class_table(summary)]
    if has_several_classes:
        tables.insert(0, _build_class_table(summary))
    else:  # the last column could only name the one class
        tables = [table._replace(data=table.data.iloc[:, :-1]) for table in tables]
    return Section(
        "The guard at its saved threshold",
        ["It should accept in-distribution (ID) images, and reject out-of-distribution (OOD) images."],
        tables=[table for table in tables if len(table.data)],
        figures=[plot_confusion_matrix(summary.confusion, summary.class_names)] if has_several_classes else [],
        galleries=galleries,
    )


def _build_class_table(summary: GuardSummary) -> Table:
    tested_classes = {name: rates for name, rates in summary.classes.items() if rates.acceptance.image_count}
    rows = [
        (name, f"{rates.acceptance.image_count:,}", _format_rate(rates.acceptance), _format_rate(rates.accuracy))
        for name, rates in sorted(tested_classes.items(), key=lambda item: item[1].acceptance.value)
    ]
    rows += [(name, "0", UNDEFINED, UNDEFINED) for name in summary.classes if name not in tested_classes]
    note = "Lowest acceptance first; higher is better. Accuracy counts all images of the class, accepted or not."
    return Table(
        "ID images by class", pd.DataFrame(rows, columns=["Class", "Images", "Accepted, %", "Accuracy, %"]), 1, note
    )


def _build_ood_set_table(summary: GuardSummary) -> Table:
    rows = [(name, *_format_ood_rates(rates)) for name, rates in _sort_by_acceptance(summary.ood_sets)]
    rows += [(f"{name} (noise)", *_format_ood_rates(rates)) for name, rates in summary.noise_sets.items()]
    note = "Highest acceptance first; lower is better." if summary.ood_sets else "No real OOD images were tested."
    if summary.noise_sets:
        note += " Rejecting noise is only a sanity check."
    return Table("OOD images by set", pd.DataFrame(rows, columns=["OOD set", *OOD_HEADINGS]), 1, note)


def _build_unknown_class_table(summary: GuardSummary) -> Table:
    rows = [
        (name, set_name, *_format_ood_rates(rates))
        for (set_name, name), rates in _sort_by_acceptance(summary.unknown_classes)
    ]
    note = "Highest acceptance first. A class is a label in data.unknown_classes, or a subdirectory of an OOD set."
    return Table("OOD images by class", pd.DataFrame(rows, columns=["Class", "OOD set", *OOD_HEADINGS]), 2, note)


def _sort_by_acceptance[Key](rates: Mapping[Key, OodRates]) -> list[tuple[Key, OodRates]]:
    return sorted(rates.items(), key=lambda item: -item[1].acceptance.value)


def _format_ood_rates(rates: OodRates) -> tuple[str, str, str]:
    top_prediction = "" if rates.top_prediction is None else f"“{rates.top_prediction}”"
    return f"{rates.acceptance.image_count:,}", _format_rate(rates.acceptance), top_prediction


def _format_rate(rate: Rate, unit: str = "") -> str:
    low, high = rate.interval
    return f"{100 * rate.value:.1f}{unit} [{100 * low:.1f}, {100 * high:.1f}]"


def _describe_rate(rate: Rate, noun: str) -> str:
    return f"{_format_rate(rate, '%')} of {rate.image_count:,} {noun}"
