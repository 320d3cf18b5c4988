"""The tree of directories that contain images, and what a directory's name indicates about its role."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from oodlab.data.io.file_sets import format_path
from oodlab.data.io.image_files import find_images
from oodlab.data.io.split_names import get_split_kind, is_annotation_name
from oodlab.data.io.text import normalize_name

_CONTAINER_NAME = re.compile(r"(all|raw|jpeg)?[\W_]?(images?|imgs?|photos|pictures|data(set)?|files)", re.I)
_AUXILIARY_NAME = re.compile(r"docs?|samples?|examples?|previews?|figures|assets|extras?|misc|unknown|unsorted", re.I)
_BATCH_NAME = re.compile(
    r"(batch|part|shard|chunk|fold|session|run|day|cam(era)?|video|seq(uence)?)[\W_]?\d+"
    r"|(19|20)\d\d([\W_]?[01]\d([\W_]?[0-3]\d)?)?",
    re.I,
)


@dataclass(eq=False)
class ImageDirectory:
    """A directory with the image `files` directly in it, and the `children` that contain images at any depth."""

    path: Path
    files: list[Path] = field(default_factory=list)
    children: list[ImageDirectory] = field(default_factory=list)

    @property
    def name(self) -> str:
        path = self.path if self.path.name not in ("", "..") else self.path.resolve()
        return unicodedata.normalize("NFC", format_path(Path(path.name)))

    @property
    def is_container(self) -> bool:
        """Whether the name says only that the directory holds images, as "images" does."""
        return bool(_CONTAINER_NAME.fullmatch(self.name))

    @property
    def is_auxiliary(self) -> bool:
        """Whether the name is usual for images that accompany a data set, as "masks" and "docs" are."""
        return is_annotation_name(self.name) or bool(_AUXILIARY_NAME.fullmatch(self.name))

    @property
    def is_batch(self) -> bool:
        return is_batch_name(self.name)

    def iterate_files(self, include_annotations: bool = False) -> Iterator[Path]:
        """Yield the images at any depth. A directory such as masks/ beside images/ holds annotations."""
        yield from self.files
        keeps_all = include_annotations or not any(child.is_container for child in self.children)
        for child in self.children:
            if keeps_all or not is_annotation_name(child.name):
                yield from child.iterate_files(include_annotations)

    def count_files(self) -> int:
        return len(self.files) + sum(child.count_files() for child in self.children)


def is_batch_name(name: str) -> bool:
    """Return whether `name` is a date or a numbered batch, as "2024-05" and "part_1" are."""
    return bool(_BATCH_NAME.fullmatch(name))


def scan_directory(root: Path) -> ImageDirectory:
    directories = {root: ImageDirectory(root)}

    def get_directory(path: Path) -> ImageDirectory:
        if path not in directories:
            directories[path] = ImageDirectory(path)
            get_directory(path.parent).children.append(directories[path])
        return directories[path]

    for file in find_images(root):
        get_directory(file.parent).files.append(file)
    return directories[root]


def list_classes(
    directory: ImageDirectory, known_names: Collection[str] = (), is_split: bool = False
) -> list[ImageDirectory]:
    """Return the class directories that `directory` would have as a split, below any wrapping levels.

    `known_names` are classes of the other splits, which are never wrappers.
    """
    children = directory.children
    if len(children) == 1:
        child = children[0]
        if normalize_name(child.name) in known_names and not (child.name == directory.name and list_classes(child)):
            return children
        is_wrapper = child.is_container or child.is_batch or child.is_auxiliary or child.name == directory.name
        if classes := list_classes(child, known_names, is_split):
            return classes
        return [] if is_wrapper or get_split_kind(child.name) else children
    if all(child.is_batch for child in children) and not collect_names(children) & set(known_names):
        classes = [child for batch in children for child in list_classes(batch, known_names, is_split)]
        return classes or (children if is_split else [])
    if sum(child.is_container for child in children) == 1 and all(c.is_container or c.is_auxiliary for c in children):
        return list_classes(next(child for child in children if child.is_container), known_names, is_split)
    return children


def collect_names(directories: Iterable[ImageDirectory]) -> set[str]:
    return {normalize_name(directory.name) for directory in directories}


def collect_class_names(directories: Iterable[ImageDirectory]) -> set[str]:
    return collect_names(child for directory in directories for child in list_classes(directory))


def have_common_classes(first: Iterable[ImageDirectory], second: Iterable[ImageDirectory]) -> bool:
    return bool(collect_class_names(first) & collect_class_names(second))
