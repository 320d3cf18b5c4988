"""Converts verified archives to the arrays of a prepared .npz file."""

import io
import tarfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import numpy as np
from PIL import Image, ImageOps

from oodlab.progress import track_progress

Arrays = dict[str, Any]

DIGITS = list("0123456789")
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg"}
MAX_IMAGE_COUNT = 10_000


def read_mnist(images: Path, labels: Path) -> Arrays:
    from torchvision.datasets.mnist import read_image_file, read_label_file
    from torchvision.datasets.utils import extract_archive

    with TemporaryDirectory() as temporary_directory:
        return _build_labeled_arrays(
            read_image_file(extract_archive(images, temporary_directory)).numpy(),
            read_label_file(extract_archive(labels, temporary_directory)).numpy(),
            DIGITS,
        )


def read_cifar(archive: Path, *, classes: int, train: bool) -> Arrays:
    from torchvision.datasets import CIFAR10, CIFAR100

    with TemporaryDirectory() as temporary_directory, tarfile.open(archive) as tar:
        tar.extractall(temporary_directory, filter="data")
        cifar = {10: CIFAR10, 100: CIFAR100}[classes](temporary_directory, train=train)
    return _build_labeled_arrays(cifar.data, cifar.targets, cifar.classes)


def read_svhn(archive: Path) -> Arrays:
    from torchvision.datasets import SVHN

    svhn = SVHN(archive.parent, split="test")
    return _build_labeled_arrays(svhn.data.transpose(0, 2, 3, 1), svhn.labels, DIGITS)


def read_images(archive: Path, *, directory: str, mode: str = "RGB", side: int | None = None) -> Arrays:
    """Return a seeded sample of the images under `directory`, labeled by subdirectory if there are several.

    With `side`, each image is center-cropped to a square and resized with antialiasing; otherwise it is unchanged.
    """
    samples = islice(_decode_shuffled_images(archive, PurePosixPath(directory), mode, side), MAX_IMAGE_COUNT)
    subdirectories, images = zip(*track_progress(samples, f"Decoding {archive.name}", None), strict=True)
    classes, labels = np.unique(subdirectories, return_inverse=True)
    if len(classes) == 1:
        return {"images": np.stack(images)}
    return _build_labeled_arrays(np.stack(images), labels, classes.tolist())


def _decode_shuffled_images(
    archive: Path, directory: PurePosixPath, mode: str, side: int | None
) -> Iterator[tuple[str, np.ndarray]]:
    files = dict(track_progress(_read_image_members(archive, directory), f"Reading {archive.name}", None))
    paths = sorted(files)
    # Unlike default_rng, RandomState guarantees the same order in every NumPy release.
    for index in np.random.RandomState(0).permutation(len(paths)):
        path = paths[index]
        try:
            image = Image.open(io.BytesIO(files[path])).convert(mode)
        except OSError:  # notMNIST was published with a few corrupt files
            continue
        if side:
            image = ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)
        yield path.parent.relative_to(directory).as_posix(), np.asarray(image)


def _read_image_members(archive: Path, directory: PurePosixPath) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Yield members in archive order: a backward seek in a compressed tar restarts decompression."""

    def is_selected(name: str) -> bool:
        path = PurePosixPath(name)
        return path.is_relative_to(directory) and path.suffix.lower() in IMAGE_SUFFIXES

    if archive.suffix == ".zip":
        with ZipFile(archive) as zip_file:
            for name in filter(is_selected, zip_file.namelist()):
                yield PurePosixPath(name), zip_file.read(name)
    else:
        with tarfile.open(archive) as tar:
            for member in tar:
                if is_selected(member.name) and (file := tar.extractfile(member)):
                    yield PurePosixPath(member.name), file.read()


def _build_labeled_arrays(images: np.ndarray, labels: np.ndarray | list[int], classes: list[str]) -> Arrays:
    return {
        "images": np.ascontiguousarray(images),
        "labels": np.asarray(labels, np.int64),
        "classes": np.array(classes),
    }
