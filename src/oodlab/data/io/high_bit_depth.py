"""Decoders for the TIFF, PNG and PPM files that Pillow rejects, rescales or truncates to 8 bits."""

import math
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from PIL import ImageFile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from oodlab.data.io.decoded_image import DecodedImage
from oodlab.data.pixel_values import UnreadableImageError

ALPHA_SAMPLES = ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))


def find_tiff_frames(tiff: tifffile.TiffFile) -> list[Any]:
    """Return the pages that are not masks, thumbnails or pyramid levels."""
    pages: list[Any] = list(tiff.pages)
    first, *others = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages

    def is_downscaled_copy(page: Any) -> bool:  # many writers do not set the reduced-resolution flag
        scale = page.imagewidth / first.imagewidth
        return scale < 0.6 and abs(page.imagelength - scale * first.imagelength) <= 1 + page.imagelength / 50

    return [first, *(page for page in others if not is_downscaled_copy(page))]


def decode_tiff_page(page: Any) -> DecodedImage | None:
    """Return None for a `tifffile.TiffPage` that Pillow decodes without loss."""
    if page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
        return None
    has_alpha = page.extrasamples in ALPHA_SAMPLES
    band_count = page.samplesperpixel - has_alpha
    if page.dtype in (np.uint8, np.bool_) and band_count == (3 if page.photometric == PHOTOMETRIC.RGB else 1):
        return None
    if band_count not in (1, 3, 4) or page.dtype.kind not in "uif":
        raise UnreadableImageError(f"has {band_count} bands of {page.dtype}; 1, 3 or 4 real-valued bands are supported")
    if np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:  # tifffile would pad it
        raise UnreadableImageError("truncated or damaged")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # planar bands × H × W × interleaved bands
    values = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    max_value = 1.0 if values.dtype.kind == "f" else 2 ** (page.bitspersample - (values.dtype.kind == "i")) - 1
    alpha = None
    if has_alpha:
        values, alpha = _split_alpha(values, max_value, page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,))
    if page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
        values = max_value - values
    is_packed = values.dtype.kind == "u" and page.bitspersample < 8 * values.itemsize
    return DecodedImage(values, page.iccprofile, alpha, (0, max_value) if is_packed else None)


def decode_wide_samples(image: ImageFile.ImageFile, file: IO[bytes]) -> DecodedImage | None:
    """Decode the 16-bit color PNG or the binary PPM above 8 bits that Pillow opened as `image`, or return None."""
    if image.format not in ("PNG", "PPM"):
        return None
    tile: Any = image.tile[0]
    if image.format == "PNG" and tile.args.endswith(";16B") and image.mode != "I;16":
        file.seek(0)
        values, alpha = imagecodecs.png_decode(file.read()), None
        if values.shape[2] in (2, 4):
            values, alpha = _split_alpha(values, 65535)
        return DecodedImage(values, image.info.get("icc_profile"), alpha)
    if tile.codec_name == "ppm" and (max_value := tile.args[1]) > 255:
        shape = (image.height, image.width, len(image.getbands()))
        file.seek(tile.offset)
        values = np.frombuffer(file.read(2 * math.prod(shape)), ">u2").reshape(shape)
        return DecodedImage(values, declared_range=(0, max_value) if max_value < 65535 else None)
    return None


def _split_alpha(
    values: np.ndarray, max_value: float, is_premultiplied: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the color bands, and the last band as opacity from 0 to 1, or None if the image is opaque."""
    color, alpha = values[..., :-1], (values[..., -1:] / np.float32(max_value)).clip(0, 1).astype(np.float32)
    if alpha.min() == 1:
        return color, None
    if is_premultiplied:
        color = np.minimum(color / np.where(alpha > 0, alpha, 1), max_value).astype(values.dtype)
    return color, alpha
