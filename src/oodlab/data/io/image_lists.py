"""OpenOOD's image lists (Zhang et al. 2023, arXiv:2306.09301): one line per image, `relative/path LABEL`."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oodlab.data.class_names import log_class_counts
from oodlab.data.file_splits import LabeledFiles
from oodlab.data.groups import group_duplicates, log_duplicates, match_group_names
from oodlab.data.io.file_sets import sample_file_values
from oodlab.data.io.text import read_text
from oodlab.data.labeled_dataset import LabeledDataset
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.splits import Splits, split_as_given
from oodlab.errors import OodlabError

LIST_SUFFIX = ".txt"
IMAGE_DIRECTORIES = ("", "images_classic", "images_largescale")
_LINE_PATTERN = re.compile(r"(.*\S)\s+(-?\d{1,9})")


class ImageList(NamedTuple):
    """The relative paths (`names`) and integer `labels` that `file` lists."""

    file: Path
    names: list[str]
    labels: list[int]

    @classmethod
    def read(cls, file: Path) -> ImageList:
        names, labels = [], []
        for line_number, line in enumerate(map(str.strip, read_text(file, "Save it as UTF-8.").split("\n")), start=1):
            if match := _LINE_PATTERN.fullmatch(line):
                names.append(match[1].replace("\\", "/"))
                labels.append(int(match[2]))
            elif line:
                raise OodlabError(
                    f"{file}, line {line_number}: expected a path, a space and a number, not {line[:80]!r}."
                )
        if not names:
            raise OodlabError(f"{file} lists no images.")
        return cls(file, names, labels)

    def find_image_root(self) -> Path:
        """OpenOOD keeps its lists in DATA/benchmark_imglist/NAME/, and its images in DATA/images_*/."""
        directories = list(self.file.absolute().parents)[:3]
        for root in (directory / images for directory in directories for images in IMAGE_DIRECTORIES):
            if any((root / name).is_file() for name in self.names[:20]):
                return root
        raise OodlabError(
            f"The images of {self.file}, such as {self.names[0]}, are not in its directory or the two above it, "
            f"nor in an {' or '.join(IMAGE_DIRECTORIES[1:])} there."
        )


def find_openood_list(directory: Path, benchmark: str) -> Path:
    return directory / "benchmark_imglist" / benchmark / f"train_{benchmark}{LIST_SUFFIX}"


def open_list_dataset(
    train_list: Path, seed: int, limit: int | None, group: str | None = None, detect_near_duplicates: bool = False
) -> LabeledDataset:
    """Open train*.txt, val*.txt and test*.txt as given, with val halved. `group` is a regular expression on the path.

    Without `detect_near_duplicates`, even exact copies are kept, as a published benchmark requires.
    """
    if not train_list.name.startswith("train"):
        raise OodlabError("data.path must be a list named train*.txt, with val*.txt and test*.txt beside it.")
    lists = {
        split: ImageList.read(train_list.with_name(train_list.name.replace("train", split, 1)))
        for split in ("train", "val", "test")
    }
    classes, root = _infer_class_names(lists["train"]), lists["test"].find_image_root()
    for image_list in lists.values():
        if invalid_labels := set(image_list.labels) - set(range(len(classes))):
            raise OodlabError(
                f"{image_list.file} has the label {min(invalid_labels)}; the classes are 0 to {len(classes) - 1}."
            )
    log_class_counts(classes, [label for image_list in lists.values() for label in image_list.labels])
    paths = [root / name for image_list in lists.values() for name in image_list.names]

    def build_splits(preprocessing: Preprocessing) -> Splits:
        labels = np.concatenate([image_list.labels for image_list in lists.values()])
        given_splits = np.repeat(list(lists), [len(image_list.names) for image_list in lists.values()])
        group_names = match_group_names(group, paths, root) if group else None
        files = LabeledFiles(paths, labels, preprocessing, limit, group_names)
        if not detect_near_duplicates:
            return files.split(given_splits, seed, True, keep_copies=True)
        images = group_duplicates(files.read_all(np.arange(len(paths))))
        log_duplicates(images, classes)
        return split_as_given(images, given_splits[images.rows], seed, True)

    return LabeledDataset(list(classes), 3, None, build_splits, partial(sample_file_values, paths))


def _infer_class_names(train: ImageList) -> Sequence[str]:
    """Return the class names in label order: directory names if each label has its own, otherwise the labels."""
    pairs = sorted({(label, name.rpartition("/")[0]) for name, label in zip(train.names, train.labels, strict=True)})
    names, class_count = [directory.rpartition("/")[2] for _, directory in pairs], len(set(train.labels))
    return names if len(set(names)) == len(names) == class_count else [str(label) for label in range(class_count)]
