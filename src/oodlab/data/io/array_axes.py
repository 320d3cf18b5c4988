"""Determines the axes of an image array from its shape. A shape with two valid readings is refused."""

import numpy as np

from oodlab.errors import OodlabError

SINGLE_IMAGE_LAYOUTS = ("HW", "HWC", "CHW")
BATCH_LAYOUTS = ("NHW", "NHWC", "NCHW")
LAYOUTS = (*SINGLE_IMAGE_LAYOUTS, *BATCH_LAYOUTS)
CHANNEL_COUNTS = (1, 3, 4)


def select_layout(
    shape: tuple[int, ...], layouts: tuple[str, ...], image_size: tuple[int, ...] | None, advice: str
) -> str:
    """Return the one of `layouts` that fits `shape`. If several do, raise an error that ends with `advice`.

    A side of at most 4 pixels is likely a channel axis. A reading with such a side is therefore used only if it has
    the expected `image_size` (None for any square), or if there is no other reading.
    """
    readings = {layout: dict(zip(layout, shape, strict=True)) for layout in layouts if len(layout) == len(shape)}
    readings = {layout: sizes for layout, sizes in readings.items() if sizes.get("C", 1) in CHANNEL_COUNTS}
    if not readings:
        raise OodlabError(
            f"Expected the layout {' or '.join('×'.join(layout) for layout in layouts)} with C = 1, 3 or 4, "
            f"but the array has the shape {shape}."
        )

    def has_plausible_size(layout: str) -> bool:
        height, width = readings[layout]["H"], readings[layout]["W"]
        return min(height, width) > max(CHANNEL_COUNTS) or (height, width) == (image_size or (width, width))

    if "HWC" in readings and "NHW" in readings and not has_plausible_size("NHW"):
        del readings["NHW"]  # one narrow or empty crop, not a batch of images that are 3 pixels wide
    candidates = list(filter(has_plausible_size, readings)) or list(readings)
    # Layouts that differ only in axes of length 1 give the same images.
    if len({"".join(axis for axis in layout if readings[layout][axis] != 1) for layout in candidates}) > 1:
        names = " or ".join("×".join(layout) for layout in candidates)
        raise OodlabError(f"An array of shape {shape} can be read as {names}. {advice}")
    return candidates[0]


def convert_to_nhwc(images: np.ndarray, layout: str) -> np.ndarray:
    """Return a view of `images` with the axes N × H × W × C."""
    axes = layout + "".join(axis for axis in "NC" if axis not in layout)
    return np.expand_dims(images, tuple(range(len(layout), 4))).transpose([axes.index(axis) for axis in "NHWC"])
