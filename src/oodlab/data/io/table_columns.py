"""Identifies the path, label and split columns of a label table."""

import logging
import re
from collections.abc import Sequence

from oodlab.data.io.split_names import get_split_kind, resolve_split
from oodlab.data.io.text import normalize_name
from oodlab.errors import OodlabError

log = logging.getLogger(__name__)

# For each role, heading patterns in order of precedence. Headings are compared without case and punctuation.
_HEADING_PATTERNS = {
    "path": [
        "path",
        r"(image|img|photo|picture|file)(file)?(name|path)?s?|(relative|rel|full)?paths?",
        r"fname|(image|img|photo|picture|file)(id|index)",
        r"id(code)?",
    ],
    "label": [
        "label",
        r"(label|class|category|target)(name)?s?|classes|categories|species",
        r"breed|diagnosis|dx|(label|class|category)(id|idx|index)",
    ],
    "mark": ["mark"],
    "split": ["split", r"(data)?(split|set)(name|type)?|subset|partition"],
}
# These headings have other meanings too, so the column is a split column only if its values are split names.
_POSSIBLE_SPLIT_HEADING = re.compile(r"usage|use|phase|k?fold|mode|stage|role|type|.*(split|train(val)?test).*")
_BOOLEANS = dict.fromkeys(["1", "1.0", "true", "yes", "y", "t"], True) | dict.fromkeys(
    ["0", "0.0", "false", "no", "n", "f", ""], False
)


def match_headings(header: Sequence[str], role: str) -> list[int]:
    """Return the indices of the columns whose headings match the first matching pattern of `role`."""
    headings = [_normalize_heading(cell) for cell in header]
    for pattern in _HEADING_PATTERNS[role]:
        if matches := [column for column, heading in enumerate(headings) if re.fullmatch(pattern, heading)]:
            return matches
    return []


def find_column(header: Sequence[str], role: str) -> int:
    return _require_single_column(header, match_headings(header, role), role)


def find_group_column(header: Sequence[str], group_column: str) -> int:
    headings = [normalize_name(cell) for cell in header]
    if normalize_name(group_column) not in headings:
        raise OodlabError(f"data.group={group_column} is not a column. The columns are {', '.join(header)}.")
    return headings.index(normalize_name(group_column))


def read_split_cells(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str] | None:
    """Return each row's split as written, or None if the table assigns no splits."""
    reserved = {find_column(header, "path"), find_column(header, "label")}
    values = {column: {row[column] for row in rows} for column in range(len(header)) if column not in reserved}
    named = match_headings(header, "split")
    detected = [column for column in values if _holds_split_names(header[column], values[column], column in named)]
    if matches := [column for column in named if column in detected] or detected:
        distinct = {tuple(get_split_kind(row[column]) for row in rows): column for column in matches}
        column = _require_single_column(header, list(distinct.values()), "split")
        return [row[column] for row in rows]
    if (cells := _read_split_flags(header, rows, values)) is not None:
        return cells
    if named:  # the caller reports the first invalid value
        return [row[named[0]] for row in rows]
    for column in values:
        if re.fullmatch("k?fold", _normalize_heading(header[column])):
            log.info(f"The column {header[column]!r} names no train, val or test split, so it is not used.")
    return None


def parse_split_cells(cells: set[str]) -> dict[str, str]:
    """Map each valid cell to "train", "val" or "test"."""
    kinds = {cell: kind for cell in cells if (kind := get_split_kind(cell)) and kind != "unlabeled"}
    return {cell: resolve_split(kind, kinds.values()) for cell, kind in kinds.items()}


def _holds_split_names(heading: str, values: set[str], has_split_heading: bool) -> bool:
    splits = parse_split_cells(values)
    split_count, has_other_values = len(set(splits.values())), bool(values - splits.keys() - {""})
    if has_split_heading:
        return split_count > 0
    if _POSSIBLE_SPLIT_HEADING.fullmatch(_normalize_heading(heading)):
        return split_count > 1 or (split_count == 1 and not has_other_values)
    return split_count > 1 and not has_other_values


def _read_split_flags(
    header: Sequence[str], rows: Sequence[Sequence[str]], values: dict[int, set[str]]
) -> list[str] | None:
    """Read Boolean columns such as fastai's `is_valid`. A row with no flag set belongs to the unflagged split."""
    columns = {}
    for column in values:
        kind = get_split_kind(_normalize_heading(header[column]).removeprefix("is"))
        if kind and kind != "unlabeled" and any(values[column]) and all(v.lower() in _BOOLEANS for v in values[column]):
            columns[column] = kind
    if not columns:
        return None
    default = "train" if "train" not in columns.values() else "test" if "test" not in columns.values() else "val"
    cells = [
        "+".join(kind for column, kind in columns.items() if _BOOLEANS[row[column].lower()]) or default for row in rows
    ]
    heading = header[next(iter(columns))]
    if len(columns) == 1 and _normalize_heading(heading).endswith("valid") and 2 * cells.count("val") > len(cells):
        raise OodlabError(
            f"{heading!r} is true in most rows, so it may mean a valid image or the validation split. "
            "Rename it to 'is_val' for the split, or to any other heading to ignore it."
        )
    return cells


def _require_single_column(header: Sequence[str], columns: Sequence[int], role: str) -> int:
    if len(columns) > 1:
        names = " and ".join(repr(header[column]) for column in columns)
        raise OodlabError(f"the {role} could be in the columns {names}. Name exactly one of them {role!r}.")
    return columns[0]


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", normalize_name(heading))
