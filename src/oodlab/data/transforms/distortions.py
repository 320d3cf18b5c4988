"""Batched distortions that synthesize abnormal images from ID images.

Each maps `pixels` (N × C × H × W) and `labels` (N) to a tensor of the same shape as `pixels`. A `Range` parameter is
sampled uniformly per image. The keys of `DISTORTIONS` and the parameter names are stored config keys.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oodlab.data.image_set import ImageSet

Range = Sequence[float]


def add_noise(pixels: Tensor, labels: Tensor, sigma: Range = (0.9, 1.2), clip: bool = False) -> Tensor:
    noised = pixels + _sample_uniform(sigma, pixels) * torch.randn_like(pixels)
    return noised.clamp(0, 1) if clip else noised


def apply_blur(pixels: Tensor, labels: Tensor, sigma: Range = (4.5, 5.0)) -> Tensor:
    """Gaussian blur with `sigma` in pixels and replicate padding."""
    sigmas, radius = _sample_uniform(sigma, pixels), math.ceil(4 * max(sigma))
    offsets = torch.arange(-radius, radius + 1, device=pixels.device)
    kernels = (-0.5 * (offsets / sigmas) ** 2).softmax(-1)

    def build_blur_matrix(side: int) -> Tensor:
        source_indices = (torch.arange(side, device=pixels.device)[:, None] + offsets).clamp(0, side - 1)
        shape = (len(pixels), 1, *source_indices.shape)
        return pixels.new_zeros(*shape[:3], side).scatter_add_(3, source_indices.expand(shape), kernels.expand(shape))

    return build_blur_matrix(pixels.shape[2]) @ pixels @ build_blur_matrix(pixels.shape[3]).mT


def rotate_images(pixels: Tensor, labels: Tensor, symmetric: Sequence[int] = ()) -> Tensor:
    """Rotate by 90° or 270°."""
    rotated = torch.where(_sample_bernoulli(pixels), pixels.rot90(1, (2, 3)), pixels.rot90(3, (2, 3)))
    return _add_noise_to_symmetric(F.interpolate(rotated, pixels.shape[2:]), labels, symmetric)


def flip_vertically(pixels: Tensor, labels: Tensor, symmetric: Sequence[int] = ()) -> Tensor:
    return _add_noise_to_symmetric(pixels.flip(2), labels, symmetric)


def flip_horizontally(pixels: Tensor, labels: Tensor, symmetric: Sequence[int] = ()) -> Tensor:
    return _add_noise_to_symmetric(pixels.flip(3), labels, symmetric)


def shuffle_patches(pixels: Tensor, labels: Tensor, grids: Sequence[int] = (2, 3, 4)) -> Tensor:
    """Split into a square grid of tiles and apply a permutation with no fixed point."""
    grid = grids[int(torch.randint(len(grids), ()))]
    image_count, _, height, width = pixels.shape
    tile_size = (math.ceil(height / grid), math.ceil(width / grid))
    padded_size = (grid * tile_size[0], grid * tile_size[1])
    tiles = F.unfold(F.interpolate(pixels, padded_size, mode="bilinear"), tile_size, stride=tile_size)
    cycle = torch.rand(image_count, 1, grid * grid, device=pixels.device).argsort(2)
    source_indices = torch.empty_like(cycle).scatter_(2, cycle, cycle.roll(1, 2))
    shuffled = F.fold(tiles.gather(2, source_indices.expand_as(tiles)), padded_size, tile_size, stride=tile_size)
    return F.interpolate(shuffled, (height, width), mode="bilinear")


def blend_images(pixels: Tensor, labels: Tensor, weight: Range = (0.4, 0.6)) -> Tensor:
    """Interpolate linearly with an image of another class."""
    return pixels.lerp(_sample_other_class_images(pixels, labels), _sample_uniform(weight, pixels))


def overlay_images(pixels: Tensor, labels: Tensor) -> Tensor:
    """Take the per-pixel maximum with an image of another class."""
    return pixels.maximum(_sample_other_class_images(pixels, labels))


def warp_elastically(pixels: Tensor, labels: Tensor, strength: Range = (0.12, 0.3), knots: int = 5) -> Tensor:
    """Apply a smooth random warp. `strength` is the displacement's σ, as a fraction of half the side length."""
    image_count, _, height, width = pixels.shape
    shifts = torch.randn(image_count, 2, knots, knots, device=pixels.device) * _sample_uniform(strength, pixels)
    field = F.interpolate(shifts, (height, width), mode="bilinear", align_corners=True).permute(0, 2, 3, 1)
    identity = F.affine_grid(torch.eye(2, 3, device=pixels.device)[None], [1, 1, height, width], align_corners=False)
    return F.grid_sample(pixels, identity + field, padding_mode="reflection", align_corners=False)


def invert_pixels(pixels: Tensor, labels: Tensor) -> Tensor:
    return 1 - pixels


def splice_images(pixels: Tensor, labels: Tensor, share: Range = (0.4, 0.6)) -> Tensor:
    """Keep the top or left fraction `share`, and fill the rest from an image of another class."""
    rows, columns = (torch.linspace(0, 1, side, device=pixels.device) for side in pixels.shape[2:])
    keep_mask = torch.where(_sample_bernoulli(pixels), rows[:, None], columns) < _sample_uniform(share, pixels)
    return torch.where(keep_mask, pixels, _sample_other_class_images(pixels, labels))


def reduce_contrast(pixels: Tensor, labels: Tensor, factor: Range = (0.2, 0.6)) -> Tensor:
    """Scale each channel by `factor` about its median."""
    median = pixels.flatten(2).median(2).values[..., None, None]
    return (median + _sample_uniform(factor, pixels) * (pixels - median)).clamp(0, 1)


DISTORTIONS: dict[str, Callable[..., Tensor]] = {
    "noise": add_noise,
    "blur": apply_blur,
    "inversion": invert_pixels,
    "contrast": reduce_contrast,
    "rotation": rotate_images,
    "upside_down": flip_vertically,
    "mirror": flip_horizontally,
    "elastic": warp_elastically,
    "shuffled_patches": shuffle_patches,
    "mixture": blend_images,
    "overlay": overlay_images,
    "splice": splice_images,
}


def synthesize_outliers(images: ImageSet) -> ImageSet:
    """Return `images` with shapes distorted and textures preserved. The result is deterministic."""
    read = partial(_read_synthetic_outliers, images)
    return replace(images, name="synthetic outliers", read=read, rows=np.arange(len(images)))


def _read_synthetic_outliers(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    names, batches = ("rotation", "upside_down", "shuffled_patches", "mixture", "splice", "elastic"), []
    with torch.random.fork_rng(devices=[]):
        for name, selected_rows in zip(names, np.array_split(rows, len(names)), strict=True):
            if len(selected_rows):
                torch.default_generator.manual_seed(int(selected_rows[0]))
                originals = images.select_subset(selected_rows)
                batches.append(DISTORTIONS[name](originals.read_pixels(), torch.from_numpy(originals.labels)))
    return torch.cat(batches).permute(0, 2, 3, 1).numpy()


def _sample_uniform(bounds: Range, pixels: Tensor) -> Tensor:
    low, high = bounds
    return pixels.new_empty(len(pixels), 1, 1, 1).uniform_(low, high)


def _sample_bernoulli(pixels: Tensor) -> Tensor:
    return _sample_uniform((0, 1), pixels) < 0.5


def _add_noise_to_symmetric(distorted: Tensor, labels: Tensor, symmetric: Sequence[int]) -> Tensor:
    """Add σ = 1 noise to classes in `symmetric`, which are invariant to the distortion (a rotated digit 0)."""
    is_symmetric = torch.isin(labels, labels.new_tensor(symmetric))
    distorted[is_symmetric] = add_noise(distorted[is_symmetric], labels, (1, 1))
    return distorted


def _sample_other_class_images(pixels: Tensor, labels: Tensor) -> Tensor:
    priority = torch.rand(len(labels), len(labels), device=labels.device) + (labels[:, None] != labels)
    return pixels[priority.fill_diagonal_(-1).argmax(1)]
