import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from oodlab.data.io.decoding import read_image
from oodlab.data.io.file_sets import create_decoding_pool
from oodlab.data.pixel_values import UnreadableImageError
from oodlab.data.preprocessing import Preprocessing, convert_to_pil
from oodlab.progress import track_progress

THUMBNAIL_SIDE, JPEG_QUALITY = 192, 70


def encode_thumbnail(pixels: Image.Image | np.ndarray) -> bytes:
    """Return a JPEG of an "L" or "RGB" image or of H × W × C pixels. It has their aspect ratio and no metadata."""
    image = pixels if isinstance(pixels, Image.Image) else convert_to_pil(pixels)
    scale = min(1, THUMBNAIL_SIDE / max(image.size))
    width, height = (max(1, round(scale * side)) for side in image.size)
    thumbnail = image.resize((width, height), reducing_gap=2)
    thumbnail.info = {}
    thumbnail.save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, optimize=True)
    return buffer.getvalue()


def read_thumbnails(paths: Sequence[str], preprocessing: Preprocessing) -> list[bytes | None]:
    """Return each file's thumbnail, or None if it is unreadable."""

    def read_thumbnail(path: str) -> bytes | None:
        with suppress(UnreadableImageError):
            decoded = read_image(Path(path), THUMBNAIL_SIDE, preprocessing.legacy_decoding)
            return encode_thumbnail(decoded.convert_to_pixels(preprocessing))
        return None

    with create_decoding_pool() as pool:
        thumbnails = pool.map(read_thumbnail, paths, buffersize=32)
        return list(track_progress(thumbnails, "Reading training thumbnails", len(paths)))
