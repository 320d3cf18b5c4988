"""Synthetic images. Their seeds are fixed, so that every run is tested on the same ones."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from oodlab.data.image_set import ImageSet, hash_images
from oodlab.data.preprocessing import convert_to_pil

NoiseSampler = Callable[[np.random.Generator, tuple[int, int, int]], np.ndarray]

# Neither list has a character that resembles a digit, and the lists are disjoint.
LETTERS = "ACEFHKMNRUVWXYaefhkmnrtuvwxy"
SYMBOLS = "#%&*+<=>?@£¥§¶±×÷ΓΔΛΞΠΣΨΩαλμπψω"
FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono-Oblique", "DejaVuSerif", "STIXGeneral", "STIXGeneralBolIta")


def create_generator(name: str, *extra_seeds: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(name.encode()), *extra_seeds])


def generate_noise(name: str, sample_noise: NoiseSampler, count: int, shape: tuple[int, int, int]) -> ImageSet:
    """Return `count` noise images of `shape` (H, W, C). They are regenerated on each read, so they use no memory."""
    read, rows = partial(_generate_noise_rows, name, sample_noise, shape), np.arange(count)
    image_hashes = hash_images(read([0])) + rows.astype(np.uint64)  # image 0 and the row determine each image
    return ImageSet(name, read, rows, rows, image_hashes)


def _generate_noise_rows(
    name: str, sample_noise: NoiseSampler, shape: tuple[int, int, int], rows: Iterable[int]
) -> np.ndarray:
    return np.stack([sample_noise(create_generator(name, row), shape).astype(np.float32) for row in rows])


def sample_patches(photos: Sequence[np.ndarray] | np.ndarray, count: int, side: int = 32) -> np.ndarray:
    """Return `count` square crops of random size and position, resized to (count, side, side, C)."""
    rng = create_generator("patches")

    def sample_patch(photo: np.ndarray) -> np.ndarray:
        height, width = photo.shape[:2]
        crop_side = int(min(height, width) * rng.uniform(0.3, 0.9))
        top, left = rng.integers(height - crop_side + 1), rng.integers(width - crop_side + 1)
        square = convert_to_pil(photo[top : top + crop_side, left : left + crop_side])
        return np.asarray(square.resize((side, side), Image.Resampling.BILINEAR))

    return np.stack([sample_patch(photos[index % len(photos)]) for index in range(count)])


def render_glyphs(characters: str, count: int, margin: int) -> np.ndarray:
    """Return white, slightly rotated glyphs of varying stroke width on black, shape (count, 28, 28, 1)."""
    rng = create_generator(characters)

    def render_glyph() -> np.ndarray:
        canvas = Image.new("L", (96, 96))
        character, font = characters[rng.integers(len(characters))], _load_font(FONTS[rng.integers(len(FONTS))])
        ImageDraw.Draw(canvas).text((48, 48), character, 255, font, anchor="mm", stroke_width=int(rng.integers(3)))
        if rng.random() < 0.3 and (thinned := canvas.filter(ImageFilter.MinFilter(3))).getbbox():
            canvas = thinned
        rotated = canvas.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR)
        padded = ImageOps.pad(rotated.crop(rotated.getbbox()), (28 - 2 * margin,) * 2, Image.Resampling.BILINEAR)
        return np.asarray(ImageOps.expand(padded, margin))[..., None]

    return np.stack([render_glyph() for _ in range(count)])


@cache
def _load_font(name: str) -> ImageFont.FreeTypeFont:
    from matplotlib import get_data_path

    return ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", f"{name}.ttf"), 48)
