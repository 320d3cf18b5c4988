"""Resizing, compared with timm's evaluation transforms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform

from oodlab.data.preprocessing import Preprocessing
from oodlab.errors import OodlabError

MEAN = (0.2, 0.5, 0.7)
CROP_MODES = st.sampled_from(["center", "squash", "border"])
CROP_FRACTIONS = st.sampled_from([0.875, 1.0, 1.15])


def create_image(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def build_preprocessing(crop_mode, crop_fraction, **fields):
    modes = {"squash": crop_mode == "squash", "border": crop_mode == "border"}
    return Preprocessing.from_values(32, MEAN, 1, crop_fraction=crop_fraction, **modes, **fields)


@given(st.integers(20, 200), st.integers(20, 200), CROP_MODES, CROP_FRACTIONS)
def test_crop_modes_match_timm(height, width, crop_mode, crop_fraction):
    image = Image.fromarray(create_image(height, width))
    transform = create_transform(32, mean=MEAN, crop_mode=crop_mode, crop_pct=crop_fraction, normalize=False)
    actual = build_preprocessing(crop_mode, crop_fraction).resize_image(image)
    np.testing.assert_allclose(actual.astype(int), transform(image).permute(1, 2, 0), atol=1)


@given(st.integers(20, 200), st.integers(20, 200), CROP_MODES, CROP_FRACTIONS, st.sampled_from([1, 3]))
def test_float_resizing_matches_uint8_and_keeps_precision(height, width, crop_mode, crop_fraction, channels):
    image = create_image(height, width)[..., :channels]
    preprocessing = build_preprocessing(crop_mode, crop_fraction, value_range=(0, 4095))
    actual = preprocessing.resize_image(image / np.float32(255))
    np.testing.assert_allclose(255 * actual, preprocessing.resize_image(image), atol=1.01)
    assert preprocessing.resize_image(np.full((40, 40, 1), 1 / 4095, np.float32))[16, 16] == pytest.approx(1 / 4095)


@pytest.mark.parametrize("value_range", [4095, [5, 5], [9, 0], [0, np.inf], [0, 1, 2], "auto", ["0", "1"], [[0], 1]])
def test_invalid_value_range_is_refused(value_range):
    with pytest.raises(OodlabError, match=r"value_range must be \[black, white\]"):
        Preprocessing.from_values(8, 0, 1, value_range=value_range)
