"""A user's labeled images: class directories, a table of paths and labels, or arrays."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from oodlab.data.class_names import log_class_counts
from oodlab.data.cross_fit_splits import split_for_cross_fitting
from oodlab.data.file_splits import LabeledFiles
from oodlab.data.groups import group_by_name, group_duplicates, log_duplicates, match_group_names
from oodlab.data.image_set import ImageSet
from oodlab.data.io.arrays import ImageArrays
from oodlab.data.io.directory_layout import read_image_directory
from oodlab.data.io.file_sets import format_path, read_image_files, sample_file_values
from oodlab.data.io.label_table import LabeledFile, has_column, read_label_table
from oodlab.data.labeled_dataset import LabeledDataset, read_labeled_npz
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.splits import ID_SET, UNKNOWN_SET, Splits, split_as_given
from oodlab.errors import OodlabError, require_choice

MAX_EAGER_FILE_COUNT = 20_000  # without near-duplicate detection, more files are decoded only as each split is used


def open_user_dataset(
    source: Path | ImageArrays,
    seed: int,
    unknown_classes: Sequence[str],
    trained_elsewhere: bool,
    all_held_out: bool = False,
    limit: int | None = None,
    layout: str | None = "auto",
    group: str | None = None,
    detect_near_duplicates: bool = True,
    cross_fit: bool = False,
) -> LabeledDataset:
    """Open a directory, a label table, an .npz file or arrays, and log the classes found.

    Args:
        seed: Seeds the splits that `source` does not give.
        unknown_classes: The classes to hold out as an OOD set.
        trained_elsewhere: Whether the model has seen the training split, which is then never held out.
        all_held_out: Whether images without a given split are all held out.
        limit: The number of images per split that the caller will use. It only avoids reading the others.
        layout: See `read_image_directory`.
        group: A column of the table, or a regular expression on the path, whose value stays in one split.
    With `cross_fit`, the splits are `CrossFitSplits`.
    """
    if isinstance(source, Path) and source.suffix.lower() == ".npz" and source.is_file():
        source = read_labeled_npz(source)
    read_images: Callable[[Preprocessing], ImageSet]
    if isinstance(source, ImageArrays):
        if group:
            raise OodlabError("data.group requires image files: arrays have neither columns nor paths.")
        _, height, width, channels = source.images.shape
        class_names, size, given_splits = source.classes or [], (height, width), np.full(len(source.images), "")
        paths, group_names, read_images = [], None, partial(source.build_image_set, ID_SET, prefer_resident=True)
        labels = np.asarray(source.labels)
    else:
        files = sorted(_list_grouped_files(source, layout, group))  # independent of a table's row order
        paths, (class_names, labels) = [file.path for file in files], _encode_labels([file.label for file in files])
        channels, size, given_splits = 3, None, np.array([file.split or "" for file in files])
        group_names = [file.group for file in files] if group else None
        read_images = partial(read_image_files, ID_SET, paths, labels=labels)

    log_class_counts(class_names, labels)
    given_splits = np.where(given_splits == "", "val", given_splits) if all_held_out else given_splits
    for name in unknown_classes:
        require_choice("class in data.unknown_classes", name, class_names)
    is_known = np.array([name not in unknown_classes for name in class_names])
    if not is_known.any():
        raise OodlabError("data.unknown_classes lists every class, which leaves none to be known.")
    new_indices = np.where(is_known, is_known.cumsum() - 1, -1)

    def build_splits(preprocessing: Preprocessing) -> Splits:
        shuffle = np.random.default_rng(seed).permutation
        if len(paths) > MAX_EAGER_FILE_COUNT and not (detect_near_duplicates or cross_fit):
            lazy_files = LabeledFiles(paths, new_indices[labels], preprocessing, limit, group_names)
            splits = lazy_files.split(given_splits, seed, trained_elsewhere)
            unknown_images = lazy_files.read(shuffle(np.flatnonzero(lazy_files.labels < 0)))
        else:
            images = group_by_name(read_images(preprocessing), group_names)
            images = group_duplicates(images) if detect_near_duplicates else images
            log_duplicates(images, class_names)
            images = images.remap_labels(new_indices)
            assert images.labels is not None
            id_images = images.select_subset(images.labels >= 0)
            split_images = split_for_cross_fitting if cross_fit else split_as_given
            splits = split_images(id_images, given_splits[id_images.rows], seed, trained_elsewhere)
            unknown_images = images.select_subset(shuffle(np.flatnonzero(images.labels < 0)))
        class_name_by_id = {
            format_path(paths[index]) if paths else index: class_names[labels[index]]
            for index in np.flatnonzero(~is_known[labels]).tolist()
        }
        unknown_images = replace(unknown_images, name=UNKNOWN_SET, class_name_by_id=class_name_by_id)
        return replace(splits, unknown=[unknown_images] if len(unknown_images) else [])

    known_classes = [name for name in class_names if name not in unknown_classes]
    sample_values = source.sample_values if isinstance(source, ImageArrays) else partial(sample_file_values, paths)
    return LabeledDataset(known_classes, channels, size, build_splits, sample_values)


def _list_grouped_files(path: Path, layout: str | None, group: str | None) -> list[LabeledFile]:
    """For a table, `group` is a regular expression only if it has a metacharacter and is not a column."""
    if not group:
        return _list_labeled_files(path, layout)
    if path.is_file() and (set(group).isdisjoint("\\([.^*+") or has_column(path, group)):
        return read_label_table(path, group)
    files = _list_labeled_files(path, layout)
    group_names = match_group_names(group, [file.path for file in files], path.parent if path.is_file() else path)
    return [file._replace(group=name) for file, name in zip(files, group_names, strict=True)]


def _list_labeled_files(path: Path, layout: str | None) -> list[LabeledFile]:
    if path.is_file():
        return read_label_table(path)
    if not path.is_dir():
        raise OodlabError(f"There is no directory or file at data.path={path}.")
    return read_image_directory(path, layout)


def _encode_labels(labels: Sequence[str]) -> tuple[list[str], np.ndarray]:
    class_names = sorted(set(labels))
    index = {name: position for position, name in enumerate(class_names)}
    return class_names, np.array([index[label] for label in labels], np.int64)
