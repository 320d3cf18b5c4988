"""One image's stored values, and their conversion to a classifier's input."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from oodlab.data.io.color_profiles import build_srgb_transform, convert_to_srgb
from oodlab.data.pixel_values import (
    UINT16_RANGE,
    UnreadableImageError,
    composite_on_white,
    convert_for_hashing,
    count_used_bands,
    is_padding_band,
    scale_values,
    select_value_range,
)
from oodlab.data.preprocessing import Preprocessing, ValueRange, convert_to_pil

MAX_PIXELS = 250_000_000


class DecodedImage(NamedTuple):
    """An upright image before color management, scaling and resizing. Files and arrays share this path.

    Attributes:
        values: An 8-bit "L" or "RGB" image, or an H × W × C array of any numeric dtype with C = 1, 3 or 4.
        icc_profile: The embedded color profile.
        alpha: Opacity from 0 to 1, H × W × 1, if a file declares it and `values` is an array.
        declared_range: The (black, white) values that a file declares. The model's `value_range` overrides it.
    """

    values: Image.Image | np.ndarray
    icc_profile: bytes | None = None
    alpha: np.ndarray | None = None
    declared_range: ValueRange | None = None

    def convert_for_hashing(self) -> np.ndarray:
        values = convert_for_hashing(np.asarray(self.values))
        return values if self.alpha is None else np.dstack([values, self.alpha])

    def convert_to_pixels(self, preprocessing: Preprocessing) -> Image.Image | np.ndarray:
        """Return sRGB pixels at the stored size, for `Preprocessing.resize_image`. Raises `UnreadableImageError`."""
        image = self._scale_values(self.values, preprocessing) if isinstance(self.values, np.ndarray) else self.values
        mode = image.mode if isinstance(image, Image.Image) else "L" if image.shape[2] == 1 else "RGB"
        if preprocessing.legacy_decoding or not (transform := build_srgb_transform(self.icc_profile, mode)):
            return image
        return convert_to_srgb(image if isinstance(image, Image.Image) else convert_to_pil(image), transform)

    def _scale_values(self, values: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
        check_image_size(*values.shape[:2])
        if values.shape[2] == 4:
            band = values[..., 3]
            values = values[..., : count_used_bands(is_padding_band(band.min(), band.max()), preprocessing)]
        pixels = scale_values(values, self._select_range(values, preprocessing))
        return pixels if self.alpha is None else composite_on_white(pixels, self.alpha)

    def _select_range(self, values: np.ndarray, preprocessing: Preprocessing) -> ValueRange:
        if not preprocessing.value_range:
            if self.declared_range:
                return self.declared_range
            if values.dtype.kind == "u" and values.itemsize == 2 and values.any() and not (values % 257).any():
                return UINT16_RANGE  # 8-bit values that were widened, however dark
        return select_value_range(values.dtype, values.min(), values.max(), preprocessing)


def check_image_size(height: int, width: int, max_pixels: int = MAX_PIXELS) -> None:
    if not height * width:
        raise UnreadableImageError(f"empty image of {height} × {width} pixels")
    if height * width > max_pixels:
        raise UnreadableImageError(format_oversized_reason(max_pixels))


def format_oversized_reason(max_pixels: int = MAX_PIXELS) -> str:
    return f"is over the limit of {max_pixels / 1e6:g} megapixels"
