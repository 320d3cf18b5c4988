"""Streams verdicts as an aligned table, CSV or JSON Lines."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TextIO

from oodlab.files import escape_control_characters, escape_csv_formula
from oodlab.scoring.guard import Explanation, Guard, Verdict

Rows = Iterator[Sequence[Any]]
WIDTH_SAMPLE_ROW_COUNT = 200
NEIGHBOR_FIELDS = ("path", "label", "similarity")


def tabulate_explanations(
    guard: Guard, explanations: Iterable[Explanation], neighbor_count: int
) -> tuple[list[str], Rows]:
    """Return the column names and the rows. An unreadable image has empty neighbor columns."""
    fields = Verdict._fields if guard.calibration.confidence_threshold is not None else Verdict._fields[:-1]
    ranks = range(1, min(neighbor_count, len(guard.neighbor_index.paths) if guard.neighbor_index else 0) + 1)
    neighbor_columns = [f"neighbor_{rank}_{field}" for rank in ranks for field in NEIGHBOR_FIELDS]

    def build_row(explanation: Explanation) -> list[Any]:
        values = [getattr(neighbor, field) for neighbor in explanation.neighbors for field in NEIGHBOR_FIELDS]
        return [*explanation.verdict[: len(fields)], *(values or [None] * len(neighbor_columns))]

    return [*fields, *neighbor_columns], map(build_row, explanations)


def write_csv(file: TextIO, columns: Sequence[str], rows: Rows) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([escape_csv_formula(value) for value in row] for row in rows)


def write_jsonl(file: TextIO, columns: Sequence[str], rows: Rows) -> None:
    for row in rows:
        print(json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False), file=file)


def write_table(file: TextIO, columns: Sequence[str], rows: Rows) -> None:
    lines: Iterable[Sequence[str]] = ([_format_cell(*pair) for pair in zip(columns, row, strict=True)] for row in rows)
    first_lines = [columns, *islice(lines, WIDTH_SAMPLE_ROW_COUNT)]
    widths = [max(map(len, column)) for column in zip(*first_lines, strict=True)]
    for line in chain(first_lines, lines):
        print("  ".join(map(str.ljust, line, widths, strict=False)).rstrip(), file=file)


def _format_cell(column: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if column == "score" else f"{value:.3f}"
    return escape_control_characters("" if value is None else str(value))


WRITERS: dict[str, Callable[[TextIO, Sequence[str], Rows], None]] = {
    "table": write_table,
    "csv": write_csv,
    "jsonl": write_jsonl,
}
