"""Maps stored values of any dtype to pixels: uint8, or float32 with 0 as black and 1 as white."""

import numpy as np

from oodlab.data.preprocessing import Preprocessing, ValueRange
from oodlab.errors import OodlabError

UNIT_RANGE, UINT8_RANGE, UINT16_RANGE = (0.0, 1.0), (0, 255), (0, 65535)
UNIT_TOLERANCE = 1e-6
MAX_14_BIT_VALUE = 2**14 - 1
NOT_FINITE_REASON = "contains NaN or infinite values"


class UnreadableImageError(OodlabError):
    """One image cannot be converted to pixels. The message is a short reason, without the path."""


class ValueRangeError(UnreadableImageError):
    """The values do not determine black and white, and the model has no `value_range`."""


def is_in_unit_range(low: float, high: float) -> bool:
    return low >= -UNIT_TOLERANCE and high <= 1 + UNIT_TOLERANCE


def select_value_range(dtype: np.dtype, low: float, high: float, preprocessing: Preprocessing) -> ValueRange:
    """Return the (black, white) values for data of `dtype` whose minimum is `low` and maximum is `high`."""
    if not np.isfinite([low, high]).all():
        raise UnreadableImageError(NOT_FINITE_REASON)
    if dtype == np.uint8:
        return UINT8_RANGE
    is_unit = dtype.kind in "bf" and is_in_unit_range(low, high)
    if dtype.kind != "b" and preprocessing.value_range:
        black, white = preprocessing.value_range
        # Where the stored values are integers, floats in (0, 1] can only be pixels that the caller scaled.
        is_scaled = is_unit and high > 0 and isinstance(white, int) and white - black >= 255
        return UNIT_RANGE if is_scaled else preprocessing.value_range
    if is_unit:
        return UNIT_RANGE
    if dtype.kind == "f":
        raise ValueRangeError(
            f"float pixels must lie in [0, 1], but run from {low:g} to {high:g}. "
            "Do not normalize them; for raw values, set value_range to [black, white]"
        )
    if low >= 0 and high <= 255:
        return UINT8_RANGE
    if low >= 0 and (255 if preprocessing.legacy_decoding else MAX_14_BIT_VALUE) < high <= 65535:
        return UINT16_RANGE
    raise ValueRangeError(
        f"integer values from {low} to {high} are neither 8-bit nor full-range 16-bit. "
        "Set value_range to [black, white], such as [0, 4095] for 12 bits"
    )


def is_padding_band(low: float, high: float) -> bool:
    """Whether a fourth band with this minimum and maximum is opaque alpha, which makes `fourth_band` irrelevant."""
    return low == high and high in (1, 255, 65535)


def count_used_bands(has_padding_band: bool, preprocessing: Preprocessing) -> int:
    """For a 4-band image, return 4 if the last band is alpha and 3 if it is dropped."""
    if has_padding_band or preprocessing.fourth_band == "ignore":
        return 3
    if preprocessing.fourth_band == "alpha" or preprocessing.legacy_decoding:
        return 4
    raise UnreadableImageError(
        "the fourth band may be alpha or data, such as near infrared. Set fourth_band to 'alpha' or 'ignore'"
    )


def scale_values(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Map `value_range` linearly to black and white, and clip. A fourth band of `values` (… × C) is alpha."""
    black, white = value_range
    if values.dtype == np.uint8:
        pixels = values
    elif values.dtype.kind in "iu" and value_range == UINT8_RANGE:
        pixels = values.clip(0, 255).astype(np.uint8)
    else:
        floats = values.astype(np.result_type(values, np.float32), copy=False)
        pixels = ((floats - black) / (white - black)).clip(0, 1).astype(np.float32, copy=False)
    if pixels.shape[-1] == 4:
        return composite_on_white(pixels[..., :3], cast_pixels(pixels[..., 3:], np.float32))
    return pixels


def composite_on_white(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return cast_pixels(pixels, np.float32) * alpha + (1 - alpha)


def cast_pixels(pixels: np.ndarray, dtype: type[np.generic]) -> np.ndarray:
    """Convert pixels between uint8 and float32."""
    if pixels.dtype == dtype:
        return pixels
    return np.rint(pixels * 255).astype(np.uint8) if dtype is np.uint8 else pixels / np.float32(255)


def convert_for_hashing(values: np.ndarray) -> np.ndarray:
    """Return one image's values in a form that depends on neither the container's dtype nor `value_range`."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind in "bf":
        return values.astype(np.float32)
    if values.min() >= 0 and values.max() <= 255:
        return values.astype(np.uint8)
    return (values / 65535).astype(np.float32)
