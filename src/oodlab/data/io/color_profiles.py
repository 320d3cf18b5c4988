"""Converts images with an embedded ICC profile to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms


def convert_to_srgb(image: Image.Image, transform: ImageCms.ImageCmsTransform | None) -> Image.Image:
    """Apply the result of `build_srgb_transform`. An "L" image stays "L"; any other becomes "RGB"."""
    converted = transform.apply(image) if transform else image
    mode = "L" if image.mode == "L" else "RGB"
    return converted if converted.mode == mode else converted.convert(mode)


@lru_cache(32)
def build_srgb_transform(icc_profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `icc_profile` is missing, invalid for `mode`, or equal to sRGB within one level of 255.

    Most profiles are sRGB under another name. Such an image costs one cache lookup, and keeps its exact pixels.
    """
    if not icc_profile:
        return None
    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        transform = ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    color_grid = np.stack(np.meshgrid(*[np.arange(0, 256, 15, dtype=np.uint8)] * 3), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(color_grid).convert(mode)
    error = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(error).max() > 1 else None
