"""The CSV file that the review page saves: a `path` and a `mark` per image."""

import logging
from collections import Counter
from pathlib import Path

from oodlab.data.io.label_table import WORKBOOK_SUFFIXES, locate_errors, parse_table
from oodlab.data.io.path_resolver import PathResolver
from oodlab.data.io.table_columns import find_column
from oodlab.data.io.text import normalize_name
from oodlab.errors import OodlabError
from oodlab.files import escape_csv_formula

log = logging.getLogger(__name__)

MARKS = ("id", "ood", "")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)


def read_review_table(path: Path) -> list[tuple[Path, str]]:
    """Return each row's file and its mark, one of `MARKS`. Relative paths start at the directory of `path`."""
    header, header_line, rows, row_lines = parse_table(path, "mark")
    with locate_errors(path, header_line):
        path_index, mark_index = find_column(header, "path"), find_column(header, "mark")
    cells = [_unescape_formula(row[path_index]) for row in rows]
    resolver, files = PathResolver(path, cells[:20]), []
    for line, cell, row in zip(row_lines, cells, rows, strict=True):
        with locate_errors(path, line):
            if (mark := normalize_name(row[mark_index])) not in MARKS:
                raise OodlabError(f"{row[mark_index]!r} is not a mark. Write id or ood, or leave the cell empty.")
            files.append((resolver.resolve_path(cell, mark, None), mark))
    counts = Counter(mark for _, mark in files)
    log.info(f"{path}: {counts['id']:,} marked ID, {counts['ood']:,} OOD, and {counts['']:,} unmarked, taken as ID.")
    return files


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell == escape_csv_formula(cell[1:]) else cell
