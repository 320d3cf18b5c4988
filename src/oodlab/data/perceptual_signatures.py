"""Perceptual signatures: an image's lowest DCT coefficients, which re-encoding and resizing barely change.

These are the coefficients that pHash reduces to one bit each. Their values keep brightness, contrast and color,
and give a distance in gray levels. Signatures are stored in weights files, so their definition must not change.
"""

import math
from contextlib import AbstractContextManager
from functools import cache, lru_cache

import numpy as np
from threadpoolctl import ThreadpoolController

FREQUENCY_COUNT = 8
BLOCK_PIXEL_COUNT = 2**16  # pixels of one image that are converted to float32 at a time
RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32)

# (vertical frequency, horizontal frequency, channel): 36 luma coefficients, and 4 of each chroma channel
_COEFFICIENT_INDICES = np.transpose(
    [(row, column, 0) for row in range(FREQUENCY_COUNT) for column in range(FREQUENCY_COUNT - row)]
    + [(row, column, channel) for channel in (1, 2) for row in (0, 1) for column in (0, 1)]
)
SIGNATURE_LENGTH = _COEFFICIENT_INDICES.shape[1]
_IS_AC_COEFFICIENT = _COEFFICIENT_INDICES[:2].any(0)


def compute_signatures(images: np.ndarray) -> np.ndarray:
    """Map N × H × W (× C) images, uint8 or float in [0, 1], to N × `SIGNATURE_LENGTH` float16 signatures.

    The Euclidean distance of two signatures is the RMS difference of the low-pass filtered images, from 0 to 255.
    """
    count, height, width = images.shape[:3]
    channel_count, step = math.prod(images.shape[3:]), max(1, BLOCK_PIXEL_COUNT // width)
    rows, row_basis = images.reshape(count, height, width * channel_count), _build_cosine_basis(height)
    columns = row_basis[:, :step] @ rows[:, :step].astype(np.float32)
    for start in range(step, height, step):
        columns += row_basis[:, start : start + step] @ rows[:, start : start + step].astype(np.float32)
    spectra = _build_cosine_basis(width) @ columns.reshape(count, FREQUENCY_COUNT, width, channel_count)
    projection = _build_projection(channel_count, 1 if images.dtype == np.uint8 else 255)
    return (spectra.reshape(count, len(projection)) @ projection).astype(np.float16)


def use_single_blas_thread() -> AbstractContextManager[object]:
    """Signatures take many small matrix products, for which BLAS's own threads cost more than they save."""
    return _get_thread_controller().limit(limits=1, user_api="blas")


def create_empty_signatures(count: int) -> np.ndarray:
    """Return `count` signatures of NaN, which match no image."""
    return np.full((count, SIGNATURE_LENGTH), np.nan, np.float16)


def compute_contrast(signatures: np.ndarray) -> np.ndarray:
    """Return each low-pass filtered image's standard deviation, in gray levels."""
    return np.linalg.norm(signatures[:, _IS_AC_COEFFICIENT], axis=1)


_get_thread_controller = cache(ThreadpoolController)


@cache
def _build_projection(channel_count: int, scale: int) -> np.ndarray:
    """Return the matrix that maps a flattened gray or RGB spectrum to its selected YCbCr coefficients."""
    identity = np.eye(FREQUENCY_COUNT**2 * channel_count, dtype=np.float32)
    unit_spectra = identity.reshape(-1, FREQUENCY_COUNT, FREQUENCY_COUNT, channel_count)
    return scale * (unit_spectra.repeat(3 // channel_count, 3) @ RGB_TO_YCBCR.T)[:, *_COEFFICIENT_INDICES]


@lru_cache(1024)
def _build_cosine_basis(size: int) -> np.ndarray:
    """Orthonormal cosines on [0, 1], integrated over `size` pixels, which makes coefficients independent of it."""
    frequencies = np.pi * np.arange(1, FREQUENCY_COUNT)[:, None]
    cosines = np.sqrt(2) * np.diff(np.sin(frequencies * np.linspace(0, 1, size + 1))) / frequencies
    return np.vstack([np.full(size, 1 / size), cosines]).astype(np.float32)
