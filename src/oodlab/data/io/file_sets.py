"""Builds an `ImageSet` from files: resident up to `MAX_RESIDENT_BYTES`, otherwise streamed from disk."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from oodlab.data.image_set import MAX_RESIDENT_BYTES, ImageSet, hash_images
from oodlab.data.io.arrays import log_unreadable_images, sample_indices
from oodlab.data.io.decoded_image import DecodedImage
from oodlab.data.io.decoding import read_image
from oodlab.data.perceptual_signatures import compute_signatures, create_empty_signatures, use_single_blas_thread
from oodlab.data.pixel_values import UnreadableImageError, ValueRangeError, cast_pixels
from oodlab.data.preprocessing import Preprocessing
from oodlab.errors import OodlabError
from oodlab.progress import track_progress


def create_decoding_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(8, os.cpu_count() or 1))


def read_image_files(
    name: str, paths: Sequence[Path], preprocessing: Preprocessing, labels: np.ndarray | None = None
) -> ImageSet:
    """Decode every file once, so that unreadable files are logged and excluded before training or scoring."""
    dtype = preprocessing.pixel_dtype
    is_resident = len(paths) * math.prod(preprocessing.shape) * np.dtype(dtype).itemsize <= MAX_RESIDENT_BYTES
    resident_images = np.zeros((len(paths) if is_resident else 0, *preprocessing.size, preprocessing.channels), dtype)
    image_hashes, signatures = np.zeros(len(paths), np.uint64), create_empty_signatures(len(paths))
    unreadable: dict[str, str] = {}
    range_errors: list[str] = []

    def decode_file(row: int) -> bool:
        try:
            decoded = _read_file(paths[row], preprocessing)
            image = decoded.convert_to_pixels(preprocessing)
        except UnreadableImageError as reason:
            unreadable[format_path(paths[row])] = str(reason)
            if isinstance(reason, ValueRangeError):
                range_errors.append(f"{format_path(paths[row])}: {reason}")
            return False
        image_hashes[row], signatures[row] = compute_fingerprint(decoded, image)
        if is_resident:
            resident_images[row] = cast_pixels(preprocessing.resize_image(image), dtype)
        return True

    rows = np.arange(len(paths))
    with use_single_blas_thread(), create_decoding_pool() as pool:
        outcomes = chain.from_iterable(pool.map(decode_file, rows[start : start + 256]) for start in rows[::256])
        is_readable = np.fromiter(track_progress(outcomes, f"Reading {name}", len(paths)), bool)
    if 2 * len(range_errors) > is_readable.sum() and len(range_errors) > 1:  # the set's format, not a stray file
        raise OodlabError(
            f"Cannot scale {len(range_errors):,} files of '{name}'. {min(range_errors)} (model.value_range)."
        )
    unreadable = dict(sorted(unreadable.items()))
    log_unreadable_images(name, unreadable)
    if unreadable and not is_readable.any():
        raise OodlabError(f"The set '{name}' holds no readable images.")
    ids = np.array([format_path(path) for path in paths], object)
    read: Callable[[np.ndarray], np.ndarray] = (
        resident_images.__getitem__ if is_resident else partial(_stream_files, paths, preprocessing)
    )
    return ImageSet(name, read, rows, ids, image_hashes, labels, unreadable, signatures).select_subset(is_readable)


def compute_fingerprint(decoded: DecodedImage, image: Image.Image | np.ndarray) -> tuple[np.uint64, np.ndarray]:
    """Return the hash and the signature. `image` is the result of `decoded.convert_to_pixels`."""
    pixels = np.asarray(image)
    image_hashes = hash_images([pixels if image is decoded.values else decoded.convert_for_hashing()])
    return image_hashes[0], compute_signatures(pixels[None])[0]


def _stream_files(paths: Sequence[Path], preprocessing: Preprocessing, rows: np.ndarray) -> np.ndarray:
    def load_file(row: int) -> np.ndarray:
        try:
            image = _read_file(paths[row], preprocessing).convert_to_pixels(preprocessing)
            return cast_pixels(preprocessing.resize_image(image), preprocessing.pixel_dtype)
        except UnreadableImageError as reason:
            raise OodlabError(f"{paths[row]} has changed since the run began: {reason}.") from reason

    with create_decoding_pool() as pool:
        return np.stack(list(pool.map(load_file, rows)))


def _read_file(path: Path, preprocessing: Preprocessing) -> DecodedImage:
    return read_image(path, preprocessing.min_decoded_side, preprocessing.legacy_decoding)


def sample_file_values(paths: Sequence[Path], count: int, ids: np.ndarray | None) -> Iterator[np.ndarray]:
    """Yield the stored values of at most `count` readable files, out of `ids` or else all `paths`."""
    candidates = paths if ids is None else sorted(ids)
    for index in sample_indices(len(candidates), count):
        with suppress(UnreadableImageError):
            yield np.asarray(read_image(Path(candidates[index]), min_side=1).values)


def format_path(path: Path) -> str:
    """Return `path` as valid UTF-8 text, with undecodable bytes escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")
