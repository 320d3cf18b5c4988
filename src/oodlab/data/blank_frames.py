"""Finds frames with no content, as from a covered lens or a failed export."""

import numpy as np
from torch import Tensor

from oodlab.data.image_set import ImageSet
from oodlab.data.perceptual_signatures import compute_contrast

MAX_BLANK_STD = 2.0  # in gray levels from 0 to 255, which allows for sensor noise


def is_nearly_uniform(pixels: Tensor) -> np.ndarray:
    """Map pixels (N, channels, H, W) to a mask (N,)."""
    return (255 * pixels.std((2, 3)).amax(1) < MAX_BLANK_STD).numpy()


def find_blank_frames(images: ImageSet) -> np.ndarray:
    """Return a mask (N,) of the nearly uniform images. In a class that consists mostly of such images, none is."""
    assert images.labels is not None
    is_blank = ~(compute_contrast(images.signatures.astype(np.float32)) > MAX_BLANK_STD)  # a NaN is a candidate
    for index in np.flatnonzero(is_blank):
        is_blank[index] = is_nearly_uniform(images.read_pixels(np.array([index])))[0]
    is_minority = 2 * np.bincount(images.labels, is_blank) <= np.bincount(images.labels)
    return is_blank & is_minority[images.labels]
