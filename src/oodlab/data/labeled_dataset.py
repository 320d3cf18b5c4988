"""Labeled in-distribution data sets. Opening one decodes no image, and gives what a classifier needs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oodlab.data.builtin.sources import prepare_npz
from oodlab.data.image_set import ImageSet
from oodlab.data.io.arrays import ImageArrays, read_npz
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.splits import ID_SET, Splits, split_at_random
from oodlab.errors import OodlabError


@dataclass(frozen=True)
class LabeledDataset:
    """The metadata of a labeled data set, and a function that loads its splits.

    Attributes:
        classes: The class names, in label order.
        channels: 1 for grayscale images, 3 for RGB.
        size: (height, width), or None if the images have no common size.
        split: Returns the splits, with images of shape `preprocessing.shape`.
        sample_values: Maps a count, and image ids or None for all, to the stored values of a sample of those images.
    """

    classes: list[str]
    channels: int
    size: tuple[int, int] | None
    split: Callable[[Preprocessing], Splits]
    sample_values: Callable[[int, np.ndarray | None], Iterable[np.ndarray]] | None = None


def open_builtin_dataset(name: str, data_dir: Path) -> LabeledDataset:
    """The first 1,000 test images are validation and calibration, since external weights saw the training split."""
    test = read_labeled_npz(prepare_npz(name, "test", data_dir))
    if len(test.images) <= 1000:
        raise OodlabError(f"{name}/test.npz has {len(test.images)} images, but the first 1,000 are held out.")

    def build_splits(preprocessing: Preprocessing) -> Splits:
        images = test.build_image_set(ID_SET, preprocessing)
        held_out_splits = (
            images.select_subset(slice(500)),
            images.select_subset(slice(500, 1000)),
            images.select_subset(slice(1000, None)),
        )

        def read_train(count: int | None) -> ImageSet:
            return read_labeled_npz(prepare_npz(name, "train", data_dir), count).build_image_set(
                ID_SET, preprocessing, prefer_resident=True
            )

        return Splits(read_train, *held_out_splits)

    return _build_array_dataset(test, build_splits)


def open_digits(seed: int) -> LabeledDataset:
    """scikit-learn's 1,797 handwritten digits of 8 × 8 pixels (Alpaydin & Kaynak, UCI)."""
    from sklearn.datasets import load_digits

    source = load_digits()
    images = np.rint(source.images * 255 / 16).astype(np.uint8)[..., None]
    arrays = ImageArrays(images, source.target.astype(np.int64), [str(digit) for digit in range(10)])
    return _build_array_dataset(
        arrays,
        lambda preprocessing: split_at_random(
            arrays.build_image_set(ID_SET, preprocessing, prefer_resident=True), seed
        ),
    )


def read_labeled_npz(path: Path, limit: int | None = None) -> ImageArrays:
    arrays = read_npz(path, limit)
    if arrays.labels is None:
        raise OodlabError(f"{path} has no array named 'labels'.")
    return arrays


def _build_array_dataset(arrays: ImageArrays, split: Callable[[Preprocessing], Splits]) -> LabeledDataset:
    _, height, width, channels = arrays.images.shape
    return LabeledDataset(arrays.classes or [], channels, (height, width), split)
