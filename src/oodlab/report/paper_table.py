"""The table of a paper: methods as rows, OOD sets as column groups, with the best and its statistical ties marked."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from oodlab.data.suite import AVERAGE, FAR, NEAR
from oodlab.evaluation.metrics import HIGHER_IS_BETTER
from oodlab.evaluation.significance import SIGNIFICANCE_LEVEL, compare_with_best
from oodlab.report.run_comparison import OOD_HEADINGS, Comparison

MAXIMIZED_METRICS = (*HIGHER_IS_BETTER, "accuracy")
ID_COLUMN = ("ID", "accuracy")
BEST, NOT_SIGNIFICANT, SIGNIFICANT, UNTESTED = "best", "not significant", "significant", "untested"
SYMBOLS = {NOT_SIGNIFICANT: "†", UNTESTED: "‡"}
ROW_KEYS = ["recipe", "detector"]

type Method = tuple[str, str]
type Column = tuple[str, str]


class Cell(NamedTuple):
    """`p_value` is that of the difference from the column's best, and `verdict` one of `BEST` to `UNTESTED`."""

    mean: float
    std: float
    p_value: float
    verdict: str


class PaperTable(NamedTuple):
    """A method is a recipe and a detector, and a column a set and a metric.

    Attributes:
        sections: The columns, grouped as they should stay together: the near sets with their mean, and so on.
        cells: A method has no cell for a set that one of its replicates was not tested on.
    """

    test: str
    caption: str
    seed_counts: dict[Method, int]
    sections: list[list[Column]]
    cells: dict[tuple[Method, Column], Cell]

    @property
    def columns(self) -> list[Column]:
        return [column for section in self.sections for column in section]

    def get_symbol(self, cell: Cell) -> str:
        """If every method has one seed, the caption says so instead."""
        return SYMBOLS.get(cell.verdict, "") if max(self.seed_counts.values()) > 1 else ""


def build_paper_table(comparison: Comparison, metrics: Sequence[str]) -> PaperTable:
    rows = comparison.rows.assign(accuracy=100 - comparison.rows["test_error"])
    ood_rows, id_rows = rows.query("task == 'ood' and kind != 'pooled'"), rows.query("task == 'misclassification'")
    seed_counts: dict = rows.groupby(ROW_KEYS, sort=False)["replicate"].nunique().to_dict()
    sections = [[(name, metric) for name in names for metric in metrics] for names in _order_sets(ood_rows)]
    cells: dict[tuple[Method, Column], Cell] = {}
    for column in (column for section in sections for column in section):
        cells |= _compare_cells(ood_rows[ood_rows["set"] == column[0]], column, seed_counts)
    cells |= _compare_cells(id_rows, ID_COLUMN, seed_counts)
    table = PaperTable(comparison.test, "", seed_counts, [*sections, [ID_COLUMN]], cells)
    return table._replace(caption=" ".join([*_describe_table(table), *comparison.notes]))


def format_heading(metric: str) -> str:
    return f"{OOD_HEADINGS.get(metric, 'Accuracy')} {'↑' if metric in MAXIMIZED_METRICS else '↓'}"


def _order_sets(rows: pd.DataFrame) -> list[list[str]]:
    sets, means = (rows[rows["kind"] == kind].drop_duplicates("set") for kind in ("set", "mean"))
    sections = [
        [*sets["set"][sets["difficulty"] == difficulty], *means["set"][means["set"] == mean_name]]
        for difficulty, mean_name in ((NEAR, NEAR), (FAR, FAR), ("", AVERAGE))
    ]
    return [names for names in sections if names]


def _compare_cells(
    rows: pd.DataFrame, column: Column, seed_counts: dict[Method, int]
) -> dict[tuple[Method, Column], Cell]:
    metric, cells, samples = column[1], {}, {}
    for method, each in rows.dropna(subset=metric).groupby(ROW_KEYS, sort=False):
        if len(each) == seed_counts[method]:
            sample = each.drop_duplicates("network" if column == ID_COLUMN else "replicate").set_index("network")[
                metric
            ]
            cells[method, column] = Cell(sample.mean(), sample.std(), float("nan"), "")
            if not each["is_in_sample"].any():
                samples[method] = sample
    if column == ID_COLUMN:  # the detectors of one recipe share its accuracy, so they are one comparison
        keys = {method: tuple(sorted(sample.index)) for method, sample in samples.items()}
    else:
        keys = {method: method for method in samples}
    distinct = {keys[method]: sample for method, sample in samples.items()}
    if len(distinct) < 2:
        return cells

    means = [sample.mean() for sample in distinct.values()]
    best_mean = max(means) if metric in MAXIMIZED_METRICS else min(means)
    p_values = dict(zip(distinct, compare_with_best(list(distinct.values()), means.index(best_mean)), strict=True))
    for method in samples:
        cell, p_value = cells[method, column], p_values[keys[method]]
        if f"{cell.mean:.2f}" == f"{best_mean:.2f}":
            verdict = BEST
        else:
            verdict = UNTESTED if pd.isna(p_value) else SIGNIFICANT if p_value < SIGNIFICANCE_LEVEL else NOT_SIGNIFICANT
        cells[method, column] = cell._replace(p_value=p_value, verdict=verdict)
    return cells


def _describe_table(table: PaperTable) -> list[str]:
    counts, verdicts = sorted(set(table.seed_counts.values())), {cell.verdict for cell in table.cells.values()}
    sentences = [f"OOD detection on {table.test}, in percent."]
    if counts == [1]:
        sentences.append("Each method has one seed, so no difference is tested.")
    else:
        sentences.append(f"Mean ± standard deviation over {counts[0] if len(counts) == 1 else 'n'} seeds.")
    if BEST in verdicts:
        sentences.append("The best mean is bold.")
    if verdicts & {SIGNIFICANT, NOT_SIGNIFICANT}:
        sentences.append(
            f"† marks no significant difference from it (t-test over seeds at the {SIGNIFICANCE_LEVEL:.0%} level, "
            "Bonferroni-corrected per column)."
        )
    if UNTESTED in verdicts and counts != [1]:
        sentences.append("‡ marks an untested difference: this method or the best has one seed.")
    return sentences
