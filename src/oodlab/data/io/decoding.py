"""Decodes image files and PIL images, so that the same image gives the same values in every format."""

import math
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin
from tifffile import TiffFile

from oodlab.data.io.color_profiles import build_srgb_transform, convert_to_srgb
from oodlab.data.io.decoded_image import MAX_PIXELS, DecodedImage, check_image_size, format_oversized_reason
from oodlab.data.io.high_bit_depth import decode_tiff_page, decode_wide_samples, find_tiff_frames
from oodlab.data.pixel_values import UnreadableImageError

# Pillow warns from 89 megapixels, fewer than a phone camera has, and its limit can only be set process-wide.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
RAW_SUFFIX = re.compile(r"\.(3fr|arw|cr[23w]|dng|iiq|nef|nrw|orf|pef|raf|raw|rw2|sr[2w]|x3f)", re.I)
UNSUPPORTED_SUFFIX = re.compile(r"\.(dcm|dds|emf|eps|exr|ico|j2k|jp2|jxl|pcx|psd|qoi|svgz?|tga|wmf|xcf)", re.I)
_TRANSPOSES = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_TRANSPOSE_BY_ORIENTATION = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TRANSPOSES, 2)}


def read_image(path: Path, min_side: int | None = None, legacy_decoding: bool = False) -> DecodedImage:
    """Decode the file at `path` with `decode_file`."""
    with convert_decode_errors():
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnreadableImageError("not a file")
        with path.open("rb") as file:
            return decode_file(file, path.suffix, min_side, legacy_decoding)


def decode_file(
    file: IO[bytes],
    suffix: str = "",
    min_side: int | None = None,
    legacy_decoding: bool = False,
    max_pixels: int = MAX_PIXELS,
) -> DecodedImage:
    """Decode a seekable file that holds one frame. Raises `UnreadableImageError`.

    A large JPEG is downscaled while decoding, keeping a shorter side of at least 2 × `min_side`.
    `max_pixels` applies after that. `legacy_decoding` is the field of `Preprocessing`.
    """
    with convert_decode_errors():
        if not _read_header(file):
            raise UnreadableImageError("empty file")
        if RAW_SUFFIX.fullmatch(suffix):  # most would open as a TIFF, and give their thumbnail
            raise UnreadableImageError("camera RAW is not supported: export it as JPEG")
        if _is_tiff(file):
            return _decode_tiff(file, legacy_decoding, max_pixels)
        with _open_image(file, suffix) as image:
            check_image_size(image.height, image.width)
            _check_frame_count(count_frames(image))
            if min_side and image.format in ("JPEG", "MPO"):
                factor = math.gcd(8, *image.size)  # a size that is rounded up would change the aspect ratio
                image.draft(None, (max(2 * min_side, image.width // factor), max(2 * min_side, image.height // factor)))
            check_image_size(image.height, image.width, max_pixels)
            if not legacy_decoding and (decoded := decode_wide_samples(image, file)):
                return _orient_arrays(decoded, _read_orientation(image) if image.format == "PNG" else 1)
            return decode_pil_image(image, legacy_decoding)


def decode_pil_image(image: Image.Image, legacy_decoding: bool = False) -> DecodedImage:
    """Return an upright copy of the current frame of `image`. 8-bit transparency is composited on white."""
    with convert_decode_errors():
        check_image_size(image.height, image.width)
        image.load()  # first, because a TIFF applies its orientation as it loads
        transpose = _TRANSPOSE_BY_ORIENTATION.get(_read_orientation(image))
        image = image.copy() if transpose is None else image.transpose(transpose)
        icc_profile = image.info.get("icc_profile")
        icc_profile = icc_profile if isinstance(icc_profile, bytes) else None
        if image.mode == "CMYK":
            return DecodedImage(convert_to_srgb(image, build_srgb_transform(icc_profile, "CMYK")))
        if not image.mode.startswith(("I", "F")):
            image = _convert_to_gray_or_rgb(image)
            image.info = {}
            return DecodedImage(image, icc_profile)
        if legacy_decoding:
            return DecodedImage(_truncate_to_8_bits(image))
        values, transparent_value = np.asarray(image)[..., None], image.info.get("transparency")
        alpha = None if transparent_value is None else (values != transparent_value).astype(np.float32)
        return DecodedImage(values, icc_profile, alpha)


def count_frames(image: Image.Image) -> int:
    """Thumbnails, pyramid levels and an MPO file's extra images (previews, depth and gain maps) are not frames."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return 1
    if isinstance(image, TiffImagePlugin.TiffImageFile) and (source := image.fp or image.filename):
        with TiffFile(source, offset=0) as tiff:  # type: ignore[arg-type]
            return len(find_tiff_frames(tiff))
    return image.n_frames  # type: ignore[attr-defined]


def has_image_header(path: Path) -> bool:
    with suppress(OSError, UnreadableImageError), path.open("rb") as file, convert_decode_errors():
        return _is_tiff(file) or _open_image(file, path.suffix) is not None
    return False


@contextmanager
def convert_decode_errors() -> Iterator[None]:
    """Raise any error as an `UnreadableImageError`."""
    try:
        yield
    except UnreadableImageError:
        raise
    except FileNotFoundError as error:
        raise UnreadableImageError("missing, or a broken link") from error
    except PermissionError as error:
        raise UnreadableImageError("no permission to read it") from error
    except MemoryError as error:
        raise UnreadableImageError("too large for the available memory") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableImageError(format_oversized_reason()) from error
    except Exception as error:  # decoders raise many types, and one invalid file must not stop the others
        raise UnreadableImageError(getattr(error, "strerror", None) or "truncated or damaged") from error


def _read_header(file: IO[bytes]) -> bytes:
    file.seek(0)
    header = file.read(16)
    file.seek(0)
    return header


def _is_tiff(file: IO[bytes]) -> bool:
    return _read_header(file).startswith(tuple(TiffImagePlugin.PREFIXES))


def _open_image(file: IO[bytes], suffix: str) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError as error:
        if _read_header(file)[4:8] == b"ftyp":  # the container format of HEIC
            return _open_heic(file)
        if UNSUPPORTED_SUFFIX.fullmatch(suffix):
            raise UnreadableImageError(f"{suffix[1:].upper()} is not supported: export it as PNG") from error
        raise UnreadableImageError("not an image, or its header is truncated or damaged") from error


def _open_heic(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise UnreadableImageError("HEIC needs `pip install pillow-heif`") from error
    return HeifImageFile(file)


def _decode_tiff(file: IO[bytes], legacy_decoding: bool, max_pixels: int) -> DecodedImage:
    with TiffFile(file) as tiff:
        page, *other_pages = find_tiff_frames(tiff)
        _check_frame_count(page.imagedepth + len(other_pages))
        check_image_size(page.imagelength, page.imagewidth, max_pixels)
        if not legacy_decoding and (decoded := decode_tiff_page(page)):
            return _orient_arrays(decoded, page.tags.valueof("Orientation", 1))
    with Image.open(file, formats=["TIFF"]) as image:
        image.seek(page.index)
        return decode_pil_image(image, legacy_decoding)


def _check_frame_count(frame_count: int) -> None:
    if frame_count > 1:
        raise UnreadableImageError(f"has {frame_count} frames or pages: pass each frame as a separate image")


def _read_orientation(image: Image.Image) -> int:
    with suppress(Exception):  # damaged EXIF, on which `ImageOps.exif_transpose` would fail
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _orient_arrays(decoded: DecodedImage, orientation: int) -> DecodedImage:
    def apply_orientation(array: np.ndarray) -> np.ndarray:
        array = array.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else array
        return array[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]

    alpha = None if decoded.alpha is None else apply_orientation(decoded.alpha)
    return decoded._replace(values=apply_orientation(np.asarray(decoded.values)), alpha=alpha)


def _convert_to_gray_or_rgb(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        with_alpha = image.convert(f"{mode}A")
        image = Image.new(mode, image.size, "white")
        image.paste(with_alpha, mask=with_alpha)
    return image if image.mode == mode else image.convert(mode)


def _truncate_to_8_bits(image: Image.Image) -> Image.Image:
    """Version 0.2.0's conversion: the high byte of 16 bits, or floats from 0 to 1."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise UnreadableImageError(f"has values from {values.min():g} to {values.max():g}, outside 0 to {white}")
    gray = (np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)
