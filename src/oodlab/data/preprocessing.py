"""The settings that turn any image into a classifier's input, and the resizing that they describe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from oodlab.errors import OodlabError, require_choice, require_number

RESAMPLING_FILTERS = {member.name.lower(): member for member in Image.Resampling}
TORCH_RESIZE_MODES = {"nearest": "nearest-exact"} | {name: name for name in ("bilinear", "bicubic", "lanczos")}
MAX_RESIZED_AREA_RATIO = 8
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as in Pillow's conversion to "L"

type ValueRange = tuple[float, float]


@dataclass(frozen=True)
class Preprocessing:
    """Decoding, resizing and normalization settings. The fields are stored in `model.json`.

    Attributes:
        size: The (height, width) of the network's input.
        mean: One value per channel, in pixel units (0 is black, 1 is white). `Classifier` normalizes.
        std: Like `mean`.
        crop_fraction: The image is resized to `size / crop_fraction`, then center-cropped to `size`. A value above 1
            pads with black instead, like timm's `crop_pct`.
        interpolation: A key of `RESAMPLING_FILTERS`.
        squash: Resize without preserving the aspect ratio (timm's crop mode "squash").
        border: Resize to fit inside the target, and pad with `mean` (timm's crop mode "border").
        max_aspect_ratio: An image whose aspect ratio differs from that of `size` by a larger factor is resized as with
            `squash`, because the center crop would discard too much of it. None always crops.
        value_range: The stored values of (black, white) for data of any dtype but uint8. None accepts 8-bit values,
            full-range 16-bit values and floats from 0 to 1.
        fourth_band: "alpha" or "ignore", for the fourth band of an array. None refuses it, unless it is opaque alpha.
        legacy_decoding: Decode as version 0.2.0 did: ignore RGB and gray ICC profiles, keep the high byte of 16-bit
            files, read a fourth band as alpha, and crop while resampling. It is set for a model that 0.2.0 saved.
        resize_library: "pillow", as in timm and torchvision's presets, or "transformers", whose processors decode a
            JPEG at full size, resample with torch and round the crop's offset down.
        bgr: The network takes its channels in reverse order. `Classifier` reverses them after it normalizes.
    """

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    squash: bool = False
    border: bool = False
    value_range: ValueRange | None = None
    fourth_band: str | None = None
    legacy_decoding: bool = False
    max_aspect_ratio: float | None = None
    resize_library: str = "pillow"
    bgr: bool = False

    @classmethod
    def from_values(cls, size: Any, mean: Any, std: Any, channels: int = 3, **fields: Any) -> Preprocessing:
        """Accept a scalar or a list for `size`, `mean` and `std`. A list for `mean` or `std` overrides `channels`."""
        channels = max((len(values) for values in (mean, std) if np.ndim(values)), default=channels)
        mean, std, size = (np.atleast_1d(value).tolist() for value in (mean, std, size))
        return cls(
            tuple(size * 2 if len(size) == 1 else size),
            tuple(mean * channels if len(mean) == 1 else mean),
            tuple(std * channels if len(std) == 1 else std),
            **fields,
        )

    def __post_init__(self) -> None:
        if len(self.size) != 2 or len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise OodlabError("size is one number or [height, width]; mean and std have 1 or 3 values each.")
        for side in self.size:
            require_number("size", side, 1, whole=True)
        for mean, std in zip(self.mean, self.std, strict=True):
            require_number("mean", mean, 0)
            require_number("std", std, 0, strictly=True)
        require_choice("resize_library", self.resize_library, ("pillow", "transformers"))
        max_mean = 2 if self.resize_library == "transformers" else 1  # `rescale_offset` subtracts 1 besides the mean
        if max(self.mean) > max_mean or max(self.std) > 1:
            raise OodlabError("mean and std are at most 1: pixels run from 0 to 1, not to 255.")
        require_number("crop_fraction", self.crop_fraction, 0, strictly=True)
        if self.crop_fraction > min(2, *self.size):
            raise OodlabError(f"crop_fraction must be at most 2 and at most size, not {self.crop_fraction}.")
        require_choice("interpolation", self.interpolation, RESAMPLING_FILTERS)
        if self.max_aspect_ratio is not None:
            require_number("max_aspect_ratio", self.max_aspect_ratio, 1)
        if self.fourth_band is not None:
            require_choice("fourth_band", self.fourth_band, ("alpha", "ignore"))
        if self.value_range is not None:
            object.__setattr__(self, "value_range", _validate_value_range(self.value_range))

    def override_decoding(self, value_range: Sequence[float] | None, fourth_band: str | None) -> Preprocessing:
        """Replace the fields that are not None. A `value_range` ends `legacy_decoding`, which would truncate first."""
        return replace(
            self,
            value_range=self.value_range if value_range is None else _validate_value_range(value_range),
            fourth_band=fourth_band or self.fourth_band,
            legacy_decoding=self.legacy_decoding and value_range is None,
        )

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.channels, *self.size)

    @property
    def pixel_dtype(self) -> type[np.generic]:
        """The dtype of resized pixels. Data with a `value_range` keeps more than 256 levels."""
        return np.float32 if self.value_range else np.uint8

    @property
    def min_decoded_side(self) -> int | None:
        """The minimum length of the shorter side, for a decoder that can downscale. None decodes at full size."""
        return max(self.scaled_size) if self.resize_library == "pillow" else None

    @property
    def padding_color(self) -> tuple[int, ...]:
        """The 8-bit color around an image that is smaller than `size` after resizing."""
        return tuple(round(255 * mean) * self.border for mean in self.mean)

    @property
    def torch_resize_mode(self) -> str | None:
        """The mode of `F.interpolate`, if torch resamples 8-bit images in place of Pillow."""
        return TORCH_RESIZE_MODES.get(self.interpolation) if self.resize_library == "transformers" else None

    @property
    def scaled_size(self) -> tuple[int, int]:
        """The (height, width) that an image is resized to cover, or to fit inside, before the center crop."""
        return int(self.size[0] / self.crop_fraction), int(self.size[1] / self.crop_fraction)

    def resize_image(self, image: Image.Image | np.ndarray) -> np.ndarray:
        """Resize an "L" or "RGB" image, or an array of pixels, to an array of shape H × W × C."""
        if isinstance(image, np.ndarray):
            return self.resize_images(image[None])[0]
        image = image.convert("L" if self.channels == 1 else "RGB")
        resized = self._resize_and_pad(image, self.padding_color)
        return np.asarray(resized).reshape(*self.size, self.channels)

    def resize_images(self, images: np.ndarray) -> np.ndarray:
        """Resize N × H × W × C pixels, uint8 or float. `images` itself is returned if it needs no change."""
        if images.shape[1:] == (*self.size, self.channels) and self.crop_fraction == 1:
            return images
        if self.value_range and images.dtype != np.uint8:
            return np.stack([self._resize_float_image(image) for image in images])
        return np.stack([self.resize_image(convert_to_pil(image)) for image in images])

    def _resize_float_image(self, image: np.ndarray) -> np.ndarray:
        if image.shape[2] > self.channels:
            image = image @ LUMA_WEIGHTS[:, None]
        bands = np.broadcast_to(image, (*image.shape[:2], self.channels)).transpose(2, 0, 1).astype(np.float32)
        resized = [
            self._resize_and_pad(Image.fromarray(band), mean) for band, mean in zip(bands, self.mean, strict=True)
        ]
        return np.dstack([np.asarray(band) for band in resized]).clip(0, 1)

    def _resize_and_pad(self, image: Image.Image, mean_color: float | tuple[int, ...]) -> Image.Image:
        """Resize and center-crop like `resize_library`. scoring/onnx_resize.py has the same steps as a graph."""
        height, width = self.size
        resized_height, resized_width = self._compute_resized_size(image.height, image.width)
        kept_height, kept_width = min(height, resized_height), min(width, resized_width)
        round_offset = round if self.resize_library == "pillow" else math.floor
        top, left = round_offset((resized_height - kept_height) / 2), round_offset((resized_width - kept_width) / 2)
        resampling = RESAMPLING_FILTERS[self.interpolation]
        if self.legacy_decoding or resized_height * resized_width > MAX_RESIZED_AREA_RATIO * height * width:
            # Resampling only the kept region bounds the work, but can round differently by a few levels.
            box = (
                left * image.width / resized_width,
                top * image.height / resized_height,
                (left + kept_width) * image.width / resized_width,
                (top + kept_height) * image.height / resized_height,
            )
            resized = image.resize((kept_width, kept_height), resampling, box)
        else:
            if self.torch_resize_mode and image.mode != "F":
                resized = _resize_with_torch(image, (resized_height, resized_width), self.torch_resize_mode)
            else:
                resized = image.resize((resized_width, resized_height), resampling)
            resized = resized.crop((left, top, left + kept_width, top + kept_height))
        if resized.size == (width, height):
            return resized
        padded = Image.new(image.mode, (width, height), mean_color if self.border else 0)
        padded.paste(resized, ((width - kept_width) // 2, (height - kept_height) // 2))
        return padded

    def _compute_resized_size(self, height: int, width: int) -> tuple[int, int]:
        scaled_height, scaled_width = self.scaled_size
        if self.squash:
            return scaled_height, scaled_width
        if self.border:
            ratio = max(height / scaled_height, width / scaled_width)
            return max(1, round(height / ratio)), max(1, round(width / ratio))
        relative_aspect_ratio = (width * self.size[0]) / (height * self.size[1])
        if self.max_aspect_ratio and max(relative_aspect_ratio, 1 / relative_aspect_ratio) > self.max_aspect_ratio:
            return scaled_height, scaled_width
        return max(scaled_height, scaled_width * height // width), max(scaled_width, scaled_height * width // height)


def compute_crop_fraction(crop_size: int, resize_size: int) -> float:
    """Return the ratio, rounded so that `int(crop_size / ratio)` is `resize_size`."""
    ratio = crop_size / resize_size
    return ratio if int(crop_size / ratio) == resize_size else math.nextafter(ratio, 0)


def _resize_with_torch(image: Image.Image, size: tuple[int, int], mode: str) -> Image.Image:
    batch = torch.from_numpy(np.atleast_3d(np.array(image)))[None].permute(0, 3, 1, 2)
    resized = F.interpolate(batch, size, mode=mode, antialias=mode != "nearest-exact")
    return convert_to_pil(resized[0].permute(1, 2, 0).numpy())


def _validate_value_range(value_range: Any) -> ValueRange:
    match value_range.tolist() if isinstance(value_range, np.ndarray) else value_range:
        case [Real() as black, Real() as white] if -math.inf < float(black) < float(white) < math.inf:
            convert = int if isinstance(black, Integral) and isinstance(white, Integral) else float
            return convert(black), convert(white)  # type: ignore[call-overload]
    raise OodlabError(f"value_range must be [black, white] with finite black < white, not {value_range!r}.")


def convert_to_pil(image: np.ndarray) -> Image.Image:
    """Convert H × W × C pixels, uint8 or float, to an "L" or "RGB" image."""
    if image.dtype != np.uint8:
        image = np.rint(image * 255).astype(np.uint8)
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
