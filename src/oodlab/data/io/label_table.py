"""A CSV of image paths and labels, exported from a spreadsheet or written by hand."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from oodlab.data.io.path_resolver import PathResolver
from oodlab.data.io.table_columns import (
    find_column,
    find_group_column,
    match_headings,
    parse_split_cells,
    read_split_cells,
)
from oodlab.data.io.text import normalize_name, normalize_whitespace, read_text
from oodlab.errors import OodlabError

log = logging.getLogger(__name__)

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SAVE_AS_CSV = "Save the table as 'CSV UTF-8'."


class LabeledFile(NamedTuple):
    """An image file with its class name, its split ("train", "val" or "test") and its group, if any."""

    path: Path
    label: str
    split: str | None
    group: str | None = None


class _Table(NamedTuple):
    header: list[str]
    header_line: int
    rows: list[list[str]]
    row_lines: list[int]


def read_label_table(path: Path, group_column: str | None = None) -> list[LabeledFile]:
    """Return each listed file once, in row order. Relative paths are resolved against the directory of `path`.

    `group_column` is the heading of the column that fills `LabeledFile.group`. An empty cell gives None.
    """
    header, header_line, rows, row_lines = parse_table(path)
    with locate_errors(path, header_line):
        path_index, label_index = find_column(header, "path"), find_column(header, "label")
        group_index = None if group_column is None else find_group_column(header, group_column)
        split_cells = read_split_cells(header, rows)
    splits = parse_split_cells(set(split_cells or []))
    resolver = PathResolver(path, [row[path_index] for row in rows[:20]])
    files_by_key: dict[tuple[Path, str], tuple[int, LabeledFile]] = {}
    unlabeled_count = 0
    for index, (line, row) in enumerate(zip(row_lines, rows, strict=True)):
        cell, label = row[path_index], normalize_whitespace(row[label_index])
        split = splits.get(split_cells[index]) if split_cells else None
        if not label and split == "test":
            unlabeled_count += 1
            continue
        with locate_errors(path, line):
            if not label:
                raise OodlabError(f"{cell!r} has no label. Fill it in, or delete the row.")
            if split_cells and not split:
                raise OodlabError(
                    f"{split_cells[index]!r} is not a split. Write train, val or test, or remove that column."
                )
            group = None if group_index is None else row[group_index] or None
            file = LabeledFile(resolver.resolve_path(cell, label, split), label, split, group)
            first_line, first = files_by_key.setdefault(resolver.get_file_key(file.path), (line, file))
            for value, first_value in zip(file[1:], first[1:], strict=True):
                if value != first_value and normalize_name(str(value)) != normalize_name(str(first_value)):
                    raise OodlabError(f"{cell!r} is {value!r}, but {first_value!r} on line {first_line}. Keep one.")
    if unlabeled_count:
        log.info(f"Not used, having no label: {unlabeled_count:,} test rows of {path}")
    if not files_by_key:
        raise OodlabError(f"{path} lists no images with a label. Add a row for each, below the header.")
    return _unify_label_spelling([file for _, file in files_by_key.values()], path)


def has_column(path: Path, heading: str) -> bool:
    """Return whether the table at `path` has a column with this heading, ignoring letter case."""
    return normalize_name(heading) in map(normalize_name, parse_table(path).header)


def is_label_table(path: Path) -> bool:
    try:
        return bool(parse_table(path).rows)
    except OodlabError:
        return False


@contextmanager
def locate_errors(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except OodlabError as error:
        raise OodlabError(f"{path}, line {line}: {error}") from None


def parse_table(path: Path, value_role: str = "label") -> _Table:
    """Return the stripped cells. Blank rows and repeated headers are dropped, and short rows are padded."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise OodlabError(f"{path} is a workbook, not a CSV file. {_SAVE_AS_CSV}")
    lines = read_text(path, _SAVE_AS_CSV).split("\n")
    line = 1
    try:
        start, delimiter = _find_header(lines, value_role)
        line = start + 1
        # Strict mode keeps an unclosed quote from consuming later rows, but rejects spaces after a closing quote.
        quoted_cell = re.compile(f'(?<![^{delimiter}\n]) *+("(?:[^"]|"")*+") *+(?![^{delimiter}\n])')
        unpadded = io.StringIO(quoted_cell.sub(r"\1", "\n".join(lines[start:])))
        reader = csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True)
        header = [cell.strip() for cell in next(reader)]
        table = _Table(header, line, [], [])
        line = start + reader.line_num + 1
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
            if extra := next(filter(None, cells[len(header) :]), None):
                raise OodlabError(f"{extra!r} is beyond the last column. Put quotes around cells with {delimiter!r}.")
            if any(cells) and cells != header:
                table.rows.append(cells)
                table.row_lines.append(line)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise OodlabError(f"{path}, line {line}: {error} in {lines[line - 1][:80]!r}. Check its quotes.") from None
    except OodlabError as error:
        raise OodlabError(f"{path}, line {line}: {error}") from None
    return table


def _find_header(lines: list[str], value_role: str) -> tuple[int, str]:
    """Return the index and delimiter of the first line that names a path column and one for `value_role`."""
    for index, text in enumerate(lines[:100]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            if match_headings(cells, "path") and match_headings(cells, value_role):
                return index, delimiter
    raise OodlabError(f"expected a header, found {lines[0][:80]!r}. Name one column 'path' and another {value_role!r}.")


def _unify_label_spelling(files: list[LabeledFile], table: Path) -> list[LabeledFile]:
    counts = Counter(file.label for file in files)
    canonical_labels = {
        normalize_name(label): label for label in sorted(counts, key=lambda label: (counts[label], label))
    }
    renamed = {label: canonical for label in counts if (canonical := canonical_labels[normalize_name(label)]) != label}
    for label, canonical in renamed.items():
        log.info(f"{table}: reading the label {label!r} as {canonical!r}. If they are different classes, rename one.")
    return [file._replace(label=renamed[file.label]) if file.label in renamed else file for file in files]
