"""Estimates the one (black, white) range by which a high-bit-depth data set is scaled."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from oodlab.data.labeled_dataset import LabeledDataset
from oodlab.data.pixel_values import UINT16_RANGE, is_in_unit_range
from oodlab.data.preprocessing import Preprocessing, ValueRange
from oodlab.data.splits import Splits
from oodlab.errors import OodlabError

log = logging.getLogger(__name__)

PROBE_IMAGE_COUNT, SAMPLE_IMAGE_COUNT = 32, 500
MAX_SPLIT_COUNT = 3
OUTLIER_IMAGE_FRACTION = 0.01
MIN_UNIT_SPAN = 0.25  # floats in [0, 1] that span less than this are stretched


def split_with_value_range(dataset: LabeledDataset, preprocessing: Preprocessing) -> tuple[Preprocessing, Splits]:
    """Return `preprocessing` with the `value_range` of the training split, and the splits that it gives.

    Splitting compares pixels to find copies, so it needs a range already. It starts from the range of all images and
    is repeated with the training split's range until that is stable, so that held-out images do not select it.
    """
    sample_values = dataset.sample_values
    if (
        preprocessing.value_range
        or preprocessing.legacy_decoding
        or sample_values is None
        or all(values.dtype == np.uint8 for values in sample_values(PROBE_IMAGE_COUNT, None))
    ):
        return preprocessing, dataset.split(preprocessing)
    value_range = estimate_value_range(sample_values(SAMPLE_IMAGE_COUNT, None))
    for _ in range(MAX_SPLIT_COUNT):
        preprocessing = replace(preprocessing, value_range=value_range)
        splits = dataset.split(preprocessing)
        value_range = estimate_value_range(sample_values(SAMPLE_IMAGE_COUNT, splits.train.ids))
        if value_range == preprocessing.value_range:
            break
    if preprocessing.value_range:
        black, white = preprocessing.value_range
        log.info(f"Value range of the training images: {black:g} is black, {white:g} is white (model.value_range)")
    return preprocessing, splits


def check_value_range(dataset: LabeledDataset, preprocessing: Preprocessing, ids: np.ndarray) -> None:
    """The scale of external weights is unknown, so refuse the images `ids` if they have no standard range."""
    if dataset.sample_values and not (preprocessing.value_range or preprocessing.legacy_decoding):
        value_range = estimate_value_range(dataset.sample_values(PROBE_IMAGE_COUNT, ids))
        if value_range and isinstance(value_range[1], int) and value_range != UINT16_RANGE:
            raise OodlabError(
                "The images are neither 8-bit nor full-range 16-bit. State the values that the model was trained to "
                f"see as black and white, such as 'model.value_range=[{value_range[0]},{value_range[1]}]'."
            )


def estimate_value_range(images: Iterable[np.ndarray]) -> ValueRange | None:
    """Return (black, white) for H × W × C `images`, or None if they are 8-bit values or floats from 0 to 1.

    The range is that of a bit depth if the values span at least half of it, and otherwise their minimum and maximum.
    Its bounds are `int` for integer images.
    """
    extremes, is_float = [], False
    for image in images:
        if image.dtype not in (np.uint8, np.bool_) and np.isfinite(image).all():
            extremes.append(_measure_extremes(image[..., :3]))
            is_float |= image.dtype.kind == "f"
    if not extremes:
        return None
    low, high = _exclude_outliers(np.array(extremes, np.float64))
    if low == high or (low >= 0 and high <= 255 and not is_float):
        return None
    if is_in_unit_range(low, high) and high - low >= MIN_UNIT_SPAN:
        return None
    max_value = 2 ** max(8, math.ceil(high).bit_length()) - 1
    if low >= 0 and 2 * (high - low) >= max_value:
        low, high = 0, max_value
    return (float(low), float(high)) if is_float else (int(low), int(high))


def _measure_extremes(image: np.ndarray) -> tuple[float, ...]:
    """Return the minimum and maximum, then both again without isolated pixels, such as a sensor's hot pixels."""
    left, right = (image[:, :-1], image[:, 1:]) if image.shape[1] > 1 else (image, image)
    return image.min(), image.max(), np.maximum(left, right).min(), np.minimum(left, right).max()


def _exclude_outliers(extremes: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of `extremes` (N × 4) that lie within one span of the typical range."""
    low = np.quantile(extremes[:, 2], OUTLIER_IMAGE_FRACTION, method="higher")
    high = np.quantile(extremes[:, 3], 1 - OUTLIER_IMAGE_FRACTION, method="lower")
    if (span := high - low) > 0:
        extremes = extremes[(extremes >= low - span) & (extremes <= high + span)]
    return extremes.min(), extremes.max()
