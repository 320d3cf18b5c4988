"""Resolves the paths and image ids of a label table to files."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path

from oodlab.data.io.image_files import find_images
from oodlab.data.io.split_names import is_annotation_name, parse_split_name, resolve_split
from oodlab.data.io.text import normalize_name
from oodlab.errors import OodlabError


class PathResolver:
    """Resolves cells regardless of separator, letter case, Unicode normalization form and a missing extension.

    Args:
        table_path: The table. Relative paths start at its directory.
        sample_cells: Some of its path cells. If none of them names a file in that directory, cells are also looked
            up in the subdirectories. Otherwise a missing file is an error, even if a subdirectory has its name.
    """

    def __init__(self, table_path: Path, sample_cells: list[str]) -> None:
        self._base_directory = table_path.parent
        self._table_split = _get_split(table_path.stem)
        self._get_entry_names = cache(_index_entry_names)
        self._resolve_directory = cache(Path.resolve)
        self._searches_subdirectories = True
        with suppress(OSError, OodlabError):  # `resolve_path` reports the error with its line
            self._searches_subdirectories = not any(map(self._find_direct, sample_cells))

    def resolve_path(self, cell: str, label: str, split: str | None) -> Path:
        """Return the file of a row. `label` and `split` select among equally named files in several directories."""
        try:
            matches = self._find_direct(cell)
        except OSError as error:
            raise OodlabError(f"cannot access {cell!r}: {error.strerror}.") from error
        if not matches and self._searches_subdirectories:
            matches = self._find_in_subdirectories(_parse_cell(cell), label, split)
        if len(matches) > 1:
            raise OodlabError(f"{cell!r} could be {matches[0]} or {matches[1]}. Give its directory and extension.")
        if not matches:
            raise OodlabError(
                f"there is no file {cell!r}. Give its path from {self._base_directory.absolute()}, or in full."
            )
        return matches[0]

    def get_file_key(self, path: Path) -> tuple[Path, str]:
        """Return a key that is equal for all spellings of one path."""
        return self._resolve_directory(path.parent), path.name

    def _find_direct(self, cell: str) -> list[Path]:
        """A backslash is a separator, unless a file has it in its name, or it escapes a byte as in `format_path`."""
        if "\\" in cell and (path := self._base_directory / _unescape_bytes(cell)).is_file():
            return [path]
        path = self._base_directory / (relative_path := _parse_cell(cell))
        if not relative_path.name:
            return []
        if path.is_file() or (path := self._match_spelling(path)).is_file():
            return [path]
        names = self._get_entry_names(path.parent, by_stem=True).get(normalize_name(path.name), [])
        return _filter_preferred_paths([path.with_name(name) for name in names], lambda file: file.stem == path.name)

    def _find_in_subdirectories(self, path: Path, label: str, split: str | None) -> list[Path]:
        directories = [normalize_name(part) for part in path.parts[:-1]]
        matches = {
            file: parts
            for file, parts in self._images_by_name.get(normalize_name(path.name), [])
            if parts[len(parts) - len(directories) :] == directories
        }
        files = _filter_preferred_paths(list(matches), lambda file: normalize_name(label) in matches[file])
        return _filter_preferred_paths(
            files, lambda file: split is not None and split in map(_get_split, matches[file])
        )

    @cached_property
    def _images_by_name(self) -> dict[str, list[tuple[Path, list[str]]]]:
        """Each image and its normalized relative directories, indexed by both its name and its stem."""
        files_by_directory = defaultdict(list)
        for file in find_images(self._base_directory):
            files_by_directory[file.parent].append(file)
        parts = {d: list(map(normalize_name, d.relative_to(self._base_directory).parts)) for d in files_by_directory}
        directories = [directory for directory in parts if not any(map(is_annotation_name, parts[directory]))]
        if self._table_split:  # train.csv lists train_images/, not test_images/
            directories = _filter_preferred_paths(
                directories, lambda directory: self._table_split in map(_get_split, parts[directory])
            )
        index = defaultdict(list)
        for directory in directories:
            for file in files_by_directory[directory]:
                for name in {file.name, file.stem}:
                    index[normalize_name(name)].append((file, parts[directory]))
        return index

    def _match_spelling(self, path: Path) -> Path:
        if path == path.parent or path.exists():
            return path
        directory = self._match_spelling(path.parent)
        names = self._get_entry_names(directory).get(normalize_name(path.name), [])
        if len(names) > 1 and path.name not in names:
            raise OodlabError(
                f"{path.name!r} could be {' or '.join(map(repr, names))} in {directory}. Spell it exactly."
            )
        return directory / (names[0] if len(names) == 1 else path.name)


def _parse_cell(cell: str) -> Path:
    return Path(cell.replace("\\", "/"))


def _unescape_bytes(cell: str) -> str:
    """Python represents a file name's undecodable byte b as the surrogate U+DC00 + b."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda match: chr(0xDC00 + int(match[1], 16)), cell)


def _get_split(name: str) -> str | None:
    return resolve_split(parsed.kind, []) if (parsed := parse_split_name(name)) else None


def _filter_preferred_paths(paths: list[Path], is_preferred: Callable[[Path], bool]) -> list[Path]:
    return list(filter(is_preferred, paths)) or paths


def _index_entry_names(directory: Path, by_stem: bool = False) -> dict[str, list[str]]:
    """Return the entries of `directory` by normalized name, or with `by_stem` its images by normalized stem."""
    names = defaultdict(list)
    if directory.is_dir():
        images = takewhile(lambda file: file.parent == directory, find_images(directory))
        for path in sorted(images if by_stem else directory.iterdir()):
            names[normalize_name(path.stem if by_stem else path.name)].append(path.name)
    return names
