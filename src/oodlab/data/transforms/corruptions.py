"""Domain shift: ID images under graded corruptions, after Hendrycks & Dietterich 2019 (arXiv:1903.12261).

The strengths differ from the paper's, so that the same grades apply to every image size.
"""

import io
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from oodlab.data.builtin.synthetic import create_generator
from oodlab.data.image_set import ImageSet
from oodlab.data.perceptual_signatures import create_empty_signatures
from oodlab.data.preprocessing import convert_to_pil

GRADES = (1, 2, 3, 4, 5)


def _add_noise(image: Image.Image, sigma: float, seed: int) -> np.ndarray:
    pixels = np.asarray(image, np.float32)
    return _round_to_uint8(pixels + 255 * sigma * np.random.default_rng(seed).standard_normal(pixels.shape, np.float32))


def _apply_blur(image: Image.Image, sigma_at_32: float, seed: int) -> np.ndarray:
    """σ scales with √side: linear scaling would be too weak for small images and too strong for large ones."""
    return np.asarray(image.filter(ImageFilter.GaussianBlur(sigma_at_32 * math.sqrt(min(image.size) / 32))))


def _compress_jpeg(image: Image.Image, quality: float, seed: int) -> np.ndarray:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer, formats=["JPEG"]))


def _reduce_contrast(image: Image.Image, factor: float, seed: int) -> np.ndarray:
    pixels = np.asarray(image, np.float32)
    return _round_to_uint8(factor * pixels + (1 - factor) * pixels.mean())


def _round_to_uint8(pixels: np.ndarray) -> np.ndarray:
    return np.rint(pixels).clip(0, 255).astype(np.uint8)


CORRUPTIONS: dict[str, tuple[Callable[[Image.Image, float, int], np.ndarray], tuple[float, ...]]] = {
    "noise": (_add_noise, (0.03, 0.06, 0.1, 0.18, 0.3)),
    "blur": (_apply_blur, (0.5, 0.75, 1, 1.5, 2)),
    "jpeg": (_compress_jpeg, (70, 45, 25, 12, 5)),
    "contrast": (_reduce_contrast, (0.7, 0.5, 0.3, 0.15, 0.07)),
}


class Corruption(NamedTuple):
    """A key of `CORRUPTIONS` and a severity from `GRADES`."""

    corruption: str
    grade: int

    @property
    def name(self) -> str:
        return f"{self.corruption}_{self.grade}"

    def apply_to(self, clean_set: ImageSet) -> ImageSet:
        """Return `clean_set` with the same labels, corrupted lazily. Each image's hash seeds its noise."""
        image_hashes = clean_set.image_hashes ^ create_generator(self.name).integers(2**64, dtype=np.uint64)
        read = partial(self._read_corrupted, clean_set)
        rows, signatures = np.arange(len(clean_set)), create_empty_signatures(len(clean_set))
        return replace(
            clean_set, name=self.name, read=read, rows=rows, image_hashes=image_hashes, signatures=signatures
        )

    def _read_corrupted(self, clean_set: ImageSet, rows: np.ndarray) -> np.ndarray:
        corrupt, strengths = CORRUPTIONS[self.corruption]
        images = clean_set.read(clean_set.rows[rows])
        pairs = zip(map(convert_to_pil, images), clean_set.image_hashes[rows].tolist(), strict=True)
        corrupted = [corrupt(image, strengths[self.grade - 1], seed) for image, seed in pairs]
        return np.stack(corrupted).reshape(images.shape)
