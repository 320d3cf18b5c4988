"""Builds an `ImageSet` from an array: a prepared data set, a user's .npz file, or a Python caller's images."""

import logging
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oodlab.data.image_set import MAX_RESIDENT_BYTES, ImageSet, hash_images
from oodlab.data.io.array_axes import BATCH_LAYOUTS, select_layout
from oodlab.data.io.decoded_image import MAX_PIXELS
from oodlab.data.io.npz import NpzMember, list_npz_members
from oodlab.data.io.npz_images import StoredImages, iterate_blocks
from oodlab.data.perceptual_signatures import compute_signatures
from oodlab.data.pixel_values import NOT_FINITE_REASON, convert_for_hashing
from oodlab.data.preprocessing import Preprocessing
from oodlab.errors import OodlabError, summarize_error
from oodlab.progress import track_progress

log = logging.getLogger(__name__)

MAX_IMAGE_COUNT = 20_000_000

type BlockConverter = Callable[[np.ndarray], np.ndarray]


class ImageArrays(NamedTuple):
    """Images of one size, with optional labels.

    Attributes:
        images: N × H × W × C pixels (uint8, or floats from 0 to 1), or `StoredImages` that are converted when read.
        labels: (N,) indices into `classes`.
        classes: The class names.
    """

    images: np.ndarray | StoredImages
    labels: np.ndarray | None = None
    classes: list[str] | None = None

    def build_image_set(self, name: str, preprocessing: Preprocessing, prefer_resident: bool = False) -> ImageSet:
        """Return a set that resizes lazily, or once with `prefer_resident` if the result fits in memory."""
        images, rows = self.images, np.arange(len(self.images))
        convert: BlockConverter = np.asarray
        is_finite = np.ones(len(rows), bool)
        if isinstance(images, StoredImages):
            convert, is_finite = images.build_converter(preprocessing), images.is_finite
        image_hashes, signatures = _fingerprint_images(images, convert, preprocessing, name)
        read: Callable[[np.ndarray], np.ndarray] = partial(_read_resized_rows, images, convert, preprocessing)
        resized_bytes = len(rows) * math.prod(preprocessing.shape) * np.dtype(preprocessing.pixel_dtype).itemsize
        if prefer_resident and resized_bytes <= max(MAX_RESIDENT_BYTES, images.nbytes):
            read = (preprocessing.resize_images(images) if isinstance(images, np.ndarray) else read(rows)).__getitem__
        unreadable = {f"{name}[{row}]": NOT_FINITE_REASON for row in rows[~is_finite]}
        log_unreadable_images(name, unreadable)
        image_set = ImageSet(name, read, rows, rows, image_hashes, self.labels, unreadable, signatures)
        return image_set.select_subset(is_finite)

    def sample_values(self, count: int, ids: np.ndarray | None) -> Iterator[np.ndarray]:
        """Yield the stored values of at most `count` images, out of the rows `ids` or else all rows."""
        rows = np.arange(len(self.images)) if ids is None else np.sort(ids)
        for block in iterate_blocks(self.images, rows[sample_indices(len(rows), count)]):
            yield from block


def sample_indices(total_count: int, count: int) -> np.ndarray:
    """Return a sorted, seeded sample of at most `count` indices below `total_count`."""
    return np.sort(np.random.default_rng(0).choice(total_count, min(count, total_count), replace=False))


def log_unreadable_images(name: str, unreadable: dict[str, str]) -> None:
    if unreadable:
        log.info(f"Left out of '{name}', as unreadable: {len(unreadable)} (all are listed in manifest.json)")
        for path, reason in list(unreadable.items())[:10]:
            log.info(f"  {path}: {reason}")


def _fingerprint_images(
    images: np.ndarray | StoredImages, convert: BlockConverter, preprocessing: Preprocessing, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes and the signatures. Unlike in version 0.2.0, a hash is independent of the scale."""
    signatures = []
    hashes_pixels = isinstance(images, np.ndarray) or preprocessing.legacy_decoding

    def iterate_images() -> Iterator[np.ndarray]:
        for block in iterate_blocks(images, np.arange(len(images))):
            signatures.append(compute_signatures(pixels := convert(block)))
            yield from pixels if hashes_pixels else map(convert_for_hashing, block)

    image_hashes = hash_images(track_progress(iterate_images(), f"Reading {name}", len(images)))
    return image_hashes, np.concatenate(signatures)


def _read_resized_rows(
    images: np.ndarray | StoredImages, convert: BlockConverter, preprocessing: Preprocessing, rows: np.ndarray
) -> np.ndarray:
    return np.concatenate([preprocessing.resize_images(convert(block)) for block in iterate_blocks(images, rows)])


def read_npz(path: Path, limit: int | None = None, labeled: bool = True) -> ImageArrays:
    """Read the first `limit` rows of `images`, and with `labeled` also `labels` and `classes` if present."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = list_npz_members(archive)
            if "images" not in members and len(members) != 1:
                raise OodlabError(f"{path} needs an array named 'images'; it has {', '.join(members) or 'none'}.")
            member = NpzMember(archive, members.pop("images" if "images" in members else next(iter(members))))
            layout = _validate_header(member.shape, member.dtype, path)
            labels, names = None, None
            if labeled and "labels" in members:
                classes = NpzMember(archive, members["classes"]).load_array().ravel() if "classes" in members else None
                raw_labels = NpzMember(archive, members["labels"]).load_array()
                labels, names = _encode_labels(raw_labels, classes, member.shape[0], path)
            array = member.read_first_rows(limit)
    except (zipfile.BadZipFile, zlib.error, struct.error, ValueError, EOFError, MemoryError) as error:
        raise OodlabError(f"{path} is not a readable .npz file: {summarize_error(error)}") from error
    images = StoredImages(array, layout, str(path))
    return ImageArrays(
        images[:] if images.is_resident_uint8 else images, None if labels is None else labels[:limit], names
    )


def _validate_header(shape: tuple[int, ...], dtype: np.dtype, path: Path) -> str:
    """Return the layout of the array."""
    if dtype.kind not in "buif":
        raise OodlabError(f"{path}: expected an array of real numbers, not of {dtype}.")
    if not math.prod(shape):
        raise OodlabError(f"{path} holds no images.")
    try:
        layout = select_layout(shape, BATCH_LAYOUTS, None, "Resize the images to sides of more than 4 pixels.")
    except OodlabError as error:
        raise OodlabError(f"{path}: {error}") from error
    if shape[0] > MAX_IMAGE_COUNT or shape[layout.index("H")] * shape[layout.index("W")] > MAX_PIXELS:
        limits = f"{MAX_IMAGE_COUNT:,} images of {MAX_PIXELS / 1e6:g} megapixels"
        raise OodlabError(f"{path} has the shape {shape}, which is over the limit of {limits}.")
    return layout


def _encode_labels(
    labels: np.ndarray, classes: np.ndarray | None, image_count: int, path: Path
) -> tuple[np.ndarray, list[str]]:
    if labels.size != image_count:
        raise OodlabError(
            f"{path} has {image_count} images but labels of shape {labels.shape}; expected one label per image."
        )
    labels = labels.ravel()
    if labels.dtype.kind == "f" and (labels == labels.round()).all():
        labels = labels.astype(np.int64)
    if classes is not None and labels.dtype.kind in "iu":
        if labels.min() < 0 or labels.max() >= len(classes):
            raise OodlabError(f"{path} names {len(classes)} classes but has labels {labels.min()} to {labels.max()}.")
        return labels.astype(np.int64), classes.astype(str).tolist()
    names, indices = np.unique(labels, return_inverse=True)
    return indices.astype(np.int64), names.astype(str).tolist()
