"""An .npz file's image array, in memory or on disk, whose values are converted to pixels as they are read."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from oodlab.data.io.array_axes import convert_to_nhwc
from oodlab.data.io.npz import BLOCK_BYTES, DiskArray
from oodlab.data.pixel_values import (
    NOT_FINITE_REASON,
    UnreadableImageError,
    count_used_bands,
    is_padding_band,
    scale_values,
    select_value_range,
)
from oodlab.data.preprocessing import Preprocessing, ValueRange
from oodlab.errors import OodlabError


class StoredImages:
    """Indexing by rows gives stored values, N × H × W × C. The whole array shares one scale.

    Args:
        array: The values, of any real dtype.
        layout: The axes of `array`, one of `BATCH_LAYOUTS`.
        source_name: The file's name, for error messages.

    Attributes:
        shape: N × H × W × C of the converted pixels, with C = 1 or 3.
        nbytes: The memory that `array` occupies, which is 0 on disk.
        is_finite: (N,) whether an image is free of NaN and infinite values.
    """

    def __init__(self, array: np.ndarray | DiskArray, layout: str, source_name: str) -> None:
        self._array, self._layout, self._source_name = array, layout, source_name
        self.nbytes = array.nbytes if isinstance(array, np.ndarray) else 0
        _, height, width, self._band_count = convert_to_nhwc(array[:1], layout).shape
        self.shape = (len(array), height, width, min(self._band_count, 3))
        self.is_finite, self._extremes = np.ones(len(array), bool), np.array([[0] * 3, [255] * 3])
        if array.dtype != np.uint8 or self._band_count == 4:
            self._scan_values()

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return convert_to_nhwc(self._array[rows], self._layout)[..., : self._band_count]

    @property
    def is_resident_uint8(self) -> bool:
        """Whether the values are in memory and are pixels already."""
        return bool(self.nbytes) and self._array.dtype == np.uint8 and self._band_count != 4

    def build_converter(self, preprocessing: Preprocessing) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from a block of stored values to pixels."""
        try:
            band_count = count_used_bands(False, preprocessing) if self._band_count == 4 else self._band_count
            low, high = self._extremes[0, :band_count].min().item(), self._extremes[1, :band_count].max().item()
            value_range = select_value_range(self._array.dtype, low, high, preprocessing)
        except UnreadableImageError as reason:
            raise OodlabError(f"{self._source_name}: {reason}. It is a key of the model config.") from reason
        return partial(_convert_block, band_count, value_range)

    def _scan_values(self) -> None:
        """Find the finite images and their extremes (2 × C), and drop a fourth band that is opaque alpha."""
        is_finite, extremes = [], []
        for block in iterate_blocks(self, np.arange(len(self))):
            is_finite.append(np.isfinite(block).all((1, 2, 3)))
            if is_finite[-1].any():
                bands = np.unstack(block[is_finite[-1]], axis=3)
                extremes += [[band.min() for band in bands], [band.max() for band in bands]]
        if not extremes:
            raise OodlabError(f"{self._source_name}: every image {NOT_FINITE_REASON}.")
        self.is_finite, self._extremes = np.concatenate(is_finite), np.stack([np.min(extremes, 0), np.max(extremes, 0)])
        if self._band_count == 4 and is_padding_band(*self._extremes[:, 3]):
            self._band_count = 3


def iterate_blocks(images: np.ndarray | StoredImages, rows: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, BLOCK_BYTES // math.prod(images.shape[1:]))
    return (images[rows[start : start + step]] for start in range(0, len(rows), step))


def _convert_block(band_count: int, value_range: ValueRange, block: np.ndarray) -> np.ndarray:
    """NaN becomes 0, because a resident set converts the images that it excludes too."""
    return np.nan_to_num(scale_values(block[..., :band_count], value_range), copy=False)
