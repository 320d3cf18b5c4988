"""Lists the image files in a directory tree."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from oodlab.data.io.decoding import RAW_SUFFIX, UNSUPPORTED_SUFFIX, has_image_header
from oodlab.errors import OodlabError

_SUPPORTED_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|mpo|a?png|bmp|gif|p[bgnp]m|webp|tiff?|avif|hei[cf]|hif)", re.I)
_IGNORED_NAME = re.compile(r"\..*|thumbs\.db|desktop\.ini|__macosx|@eadir|__pycache__|\$recycle\.bin", re.I)


def find_images(directory: Path) -> Iterator[Path]:
    """Yield every file with an image suffix or header, readable or not: files by name, then subdirectories by name."""
    return _walk_directory(directory, ancestors=())


def require_images(paths: Sequence[Path]) -> None:
    """Raise if one of `paths` does not exist, or if all are directories without images."""
    for path in paths:
        if not (path.exists() or path.is_symlink()):
            raise OodlabError(f"There is no file or directory at {path}.")
    if all(path.is_dir() and not any(find_images(path)) for path in paths):
        raise OodlabError(f"There are no images in {', '.join(map(str, paths))}.")


def list_subdirectories(directory: Path) -> list[Path]:
    return _list_entries(directory, is_directory=True)


def _walk_directory(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    yield from filter(_is_image_file, _list_entries(directory, is_directory=False))
    ancestors = (*ancestors, directory.resolve())
    for subdirectory in list_subdirectories(directory):
        target = subdirectory.resolve()
        if not any(ancestor.is_relative_to(target) for ancestor in ancestors):  # a symlink cycle
            yield from _walk_directory(subdirectory, ancestors)


def _list_entries(directory: Path, is_directory: bool) -> list[Path]:
    try:
        with os.scandir(directory) as entries:
            names = sorted(entry.name for entry in entries if _is_directory(entry) == is_directory)
    except OSError as error:
        raise OodlabError(f"Cannot read the directory {directory}: {error.strerror}.") from error
    return [directory / name for name in names if not _IGNORED_NAME.fullmatch(name)]


def _is_directory(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # a symlink to itself, or to a path without read permission
        return entry.is_dir()
    return False


def _is_image_file(path: Path) -> bool:
    if any(pattern.fullmatch(path.suffix) for pattern in (_SUPPORTED_SUFFIX, RAW_SUFFIX, UNSUPPORTED_SUFFIX)):
        return True
    return path.is_file() and has_image_header(path)
