"""Expresses an image processor as `Preprocessing`, by measuring what it does to generated images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from oodlab.data.preprocessing import Preprocessing, compute_crop_fraction
from oodlab.errors import OodlabError, summarize_error

PROBE_SIZES = ((301, 200), (150, 401), (97, 90))
MAX_LEVEL_DIFFERENCE = 2.5  # of 255: a processor's PIL and torchvision backends round differently
LEVIT_CROP_FRACTION = 224 / 256  # in the code of its processor, not in its settings


def infer_preprocessing(processor: Any, channel_count: int) -> dict[str, Any]:
    """Return arguments of `Preprocessing.from_values` that reproduce `processor`, or raise with the cause."""
    name, generator = type(processor).__name__, np.random.default_rng(0)
    if channel_count not in (1, 3):
        raise OodlabError(f"The model takes {channel_count} channels, and oodlab supports 1 or 3.")
    noise_images = (Image.fromarray(generator.integers(0, 256, (40, 40, 3), np.uint8)) for _ in PROBE_SIZES)
    mode = "L" if channel_count == 1 else "RGB"
    probes = [image.resize(size).convert(mode) for image, size in zip(noise_images, PROBE_SIZES, strict=True)]
    outputs = [_apply_processor(processor, probe) for probe in probes]
    if len({output.shape for output in outputs}) > 1:
        raise OodlabError(f"{name} gives images of varying size, since it neither crops nor resizes to a fixed size.")
    normalization = _measure_normalization(processor, mode)
    for resizing in _iterate_resizings(processor, outputs[0].shape[:2]):
        arguments = resizing | normalization
        preprocessing = Preprocessing.from_values(**arguments)
        if all(_is_reproduced(preprocessing, *pair) for pair in zip(probes, outputs, strict=True)):
            return arguments
    raise OodlabError(f"{name} does more than a resize, a center crop and a normalization, so it cannot be reproduced.")


def _apply_processor(processor: Any, image: Image.Image) -> np.ndarray:
    """Return the network's input as H × W × C."""
    try:
        outputs = processor(images=image, return_tensors="pt")
    except (ValueError, TypeError, RuntimeError, NotImplementedError) as error:
        raise OodlabError(f"{type(processor).__name__} fails on an image: {summarize_error(error)}") from error
    if list(outputs) != ["pixel_values"] or outputs["pixel_values"].shape[:2] != (1, len(image.mode)):
        shapes = ", ".join(f"{key} {list(value.shape)}" for key, value in outputs.items())
        raise OodlabError(f"{type(processor).__name__} returns {shapes}, not one {image.mode} image as pixel_values.")
    return outputs["pixel_values"][0].permute(1, 2, 0).double().numpy()


def _measure_normalization(processor: Any, mode: str) -> dict[str, Any]:
    """Solve (pixel − mean) / std = output for uniform images, which covers rescaling, offsets and repeated division."""

    def measure_color(color: str) -> np.ndarray:
        output = _apply_processor(processor, Image.new(mode, PROBE_SIZES[0], color))
        return output[len(output) // 2, output.shape[1] // 2]

    black, white, red = map(measure_color, ("black", "white", "red"))
    is_bgr = bool(np.argmax((red - black) / (white - black)) == 2)
    order = slice(None, None, -1 if is_bgr else 1)
    std = 1 / (white - black)[order]
    # The outputs are float32, so more digits would be noise.
    mean, std = ([float(f"{value:.6g}") + 0 for value in values] for values in (-black[order] * std, std))
    return {"mean": mean, "std": std, "bgr": is_bgr}


def _iterate_resizings(processor: Any, size: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    """Yield each resize and crop to `size` that the settings of `processor` could mean."""
    settings = processor.to_dict()
    sides = [side for side in (*dict(settings.get("size") or {}).values(), settings.get("resize_short")) if side]
    fractions = (1, settings.get("crop_pct") or 1, LEVIT_CROP_FRACTION)
    for side in dict.fromkeys(int(side / fraction) for fraction in fractions for side in sides):
        for squash in (False, True) if 2 * side >= size[0] else ():
            yield {
                "size": list(size),
                "crop_fraction": compute_crop_fraction(size[0], side),
                "interpolation": Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR)).name.lower(),
                "squash": squash,
                "resize_library": "transformers",
            }


def _is_reproduced(preprocessing: Preprocessing, image: Image.Image, output: np.ndarray) -> bool:
    levels = 255 * ((output[..., ::-1] if preprocessing.bgr else output) * preprocessing.std + preprocessing.mean)
    return bool(np.abs(levels - preprocessing.resize_image(image)).max() <= MAX_LEVEL_DIFFERENCE)
