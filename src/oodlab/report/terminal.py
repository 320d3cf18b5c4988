"""Prints result tables in the terminal."""

from collections.abc import Sequence
from itertools import batched

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from oodlab.data.suite import MEANS, Suite
from oodlab.files import escape_control_characters
from oodlab.report.plot_selection import MAX_UNRANKED_DETECTOR_COUNT, rank_by_auroc
from oodlab.report.tables import (
    NOISE_TITLE,
    Table,
    build_misclassification_table,
    build_ood_table,
    describe_accuracy,
    format_number,
)

MAX_SET_COLUMN_COUNT = 6


def print_results(results: pd.DataFrame, class_count: int, split: str, suite: Suite) -> None:
    """Print the ID accuracy, then the tables. Detectors are not ranked on noise alone."""
    if suite.id_images == "correct":  # Hendrycks & Gimpel's protocol, whose tables give every base rate
        results = results.assign(auroc_base=50)
    print("\n" + "\n".join(describe_accuracy(results, class_count, split)))
    ood_rows = results[(results["task"] == "ood") & ~results["set"].isin([shift.name for shift in suite.shifts])]
    mean_names = [name for name in MEANS if (ood_rows["set"] == name).any()]
    set_names = ood_rows.loc[ood_rows["kind"] == "set", "set"].unique().tolist()
    is_noise_only = suite.is_noise_only(set_names)
    title = f"{NOISE_TITLE if is_noise_only else 'OOD detection'} against {suite.id_subset}"
    full_table = Table(title, build_ood_table(ood_rows), 2)

    needs_ranking = full_table.is_long or ood_rows["detector"].nunique() > MAX_UNRANKED_DETECTOR_COUNT
    if mean_names and needs_ranking and not is_noise_only:
        scope = "" if set(set_names).isdisjoint(suite.noise_set_names) else " (Average includes noise)"
        print_percent_table(
            Table(f"Ranking by mean AUROC{scope}: AUROC / FPR95", _pivot_by_detector(ood_rows, mean_names), 1)
        )
    if class_count > 1:
        print_percent_table(Table("Misclassification detection", build_misclassification_table(results), 1))
    if full_table.is_long:
        for names in batched(set_names, MAX_SET_COLUMN_COUNT, strict=False):
            print_percent_table(Table(f"{title}: AUROC / FPR95", _pivot_by_detector(ood_rows, names), 1))
    elif len(ood_rows):
        print_percent_table(full_table)


def print_summary(findings: Sequence[str], recommendations: Sequence[str]) -> None:
    """Print the first finding in bold. Lines are not wrapped, so that an override can be copied."""
    console = Console(soft_wrap=True)
    if findings:
        console.print()
    for index, line in enumerate([*findings, *(f"- {recommendation}" for recommendation in recommendations)]):
        console.print(Text(escape_control_characters(line), "" if index else "bold"))


def print_percent_table(table: Table) -> None:
    print_table(f"{table.title}, in percent", table.data, table.label_column_count)


def print_table(title: str, data: pd.DataFrame, label_column_count: int) -> None:
    """Print `data`, whose first `label_column_count` columns identify a row. Values are never truncated."""
    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(data.columns):
        rich_table.add_column(
            Text(str(heading).replace(" /", "\n/")), justify="left" if index < label_column_count else "right"
        )
    previous = None
    for first, *rest in data.astype(str).itertuples(index=False):
        rich_table.add_row(
            *(Text(cell) for cell in ("" if first == previous and label_column_count > 1 else first, *rest))
        )
        previous = first
    console = Console(width=1000)
    console.print(Text(f"\n{title}", "bold"))
    console.print(rich_table)


def _pivot_by_detector(ood_rows: pd.DataFrame, set_names: Sequence[str]) -> pd.DataFrame:
    cells = [f"{format_number(row.auroc)} / {format_number(row.fpr95):>4}" for row in ood_rows.itertuples()]
    table = ood_rows.assign(cell=cells).pivot(index="detector", columns="set", values="cell")
    table = table.loc[rank_by_auroc(ood_rows)["detector"], list(set_names)]
    return table.rename_axis("Detector").reset_index(allow_duplicates=True)
