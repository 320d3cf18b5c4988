"""Synthetic outliers with the colors and local detail of training images, but no object or layout."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oodlab.data.image_set import ImageSet

MAX_SUPERSAMPLED_SIDE = 64  # images up to this size are rendered at twice their size, which avoids aliasing


def synthesize_textures(images: ImageSet) -> ImageSet:
    """Return one texture for each of `images`. The same chunks of the same images give the same textures."""
    return replace(images, name="synthetic textures", read=partial(_read_textures, images), rows=np.arange(len(images)))


def _read_textures(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    renderers = (_randomize_phase, _render_periodic, _render_cells, _render_marbled)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rows[0]))
        batches = images.read_pixels(rows).chunk(len(renderers))
        textures = torch.cat([render(pixels) for render, pixels in zip(renderers, batches, strict=False)])
        means = textures.mean((2, 3), keepdim=True)
        textures = means + _sample_log_uniform(len(rows), 0.6, 1.6) * (textures - means)
    return textures.clamp(0, 1).permute(0, 2, 3, 1).numpy()


def _randomize_phase(pixels: Tensor) -> Tensor:
    """Keep the power spectrum of `pixels`, with its low frequencies attenuated by a random power."""
    count, _, height, width = pixels.shape
    means = pixels.mean((2, 3), keepdim=True)
    frequencies = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
    phases = torch.fft.rfft2(torch.randn(count, 1, height, width)).sgn()
    gains = (6 * frequencies).clamp(max=1.5) ** torch.rand(count, 1, 1, 1)
    return means + torch.fft.irfft2(torch.fft.rfft2(pixels - means) * phases * gains, (height, width))


def _render_periodic(pixels: Tensor) -> Tensor:
    """Repeat a small region along one or both axes: stripes, grids and tiles."""
    count = len(pixels)
    positions = _sample_positions(pixels, max_warp=0.1)
    frequencies = _sample_log_uniform(count, 3, 30) * _sample_log_uniform(count, 0.7, 1.4, axis_count=2)
    extents = _sample_log_uniform(count, 0.1, 0.5) * (torch.rand(count, 2, 1, 1) < torch.tensor([1, 0.6]).view(2, 1, 1))
    return _sample_pixels(pixels, extents * (frequencies * positions).sin(), positions)


def _render_cells(pixels: Tensor) -> Tensor:
    """Fill irregular cells with random patches of a region, from flat colors to the original scale."""
    count = len(pixels)
    positions = _sample_positions(pixels, max_warp=0.3)
    cell_offsets = (2 * torch.rand(count, 2, 32, 32) - 1) * _sample_log_uniform(count, 0.2, 0.8)
    grid = (positions * _sample_log_uniform(count, 0.1, 0.5)).permute(0, 2, 3, 1)
    return _sample_pixels(pixels, F.grid_sample(cell_offsets, grid, "nearest", "reflection", False), positions)


def _render_marbled(pixels: Tensor) -> Tensor:
    """Read a region at offsets given by anisotropic noise: blotches, fibers and veins."""
    count = len(pixels)
    positions = _sample_positions(pixels, max_warp=0.2)
    offsets = _sample_noise(positions * _sample_log_uniform(count, 0.05, 0.8, axis_count=2))
    return _sample_pixels(pixels, offsets * _sample_log_uniform(count, 0.1, 0.5), positions)


def _sample_positions(pixels: Tensor, max_warp: float) -> Tensor:
    """Return a rotated and warped coordinate grid (N, 2, H, W), which spans about −1 to 1."""
    count, _, *size = pixels.shape
    height, width = (2 * side if max(size) <= MAX_SUPERSAMPLED_SIDE else side for side in size)
    quarter_turns = torch.where(torch.rand(count) < 0.4, torch.randint(4, (count,)), 4 * torch.rand(count))
    cosines, sines, zeros = (quarter_turns * math.pi / 2).cos(), (quarter_turns * math.pi / 2).sin(), torch.zeros(count)
    rotations = torch.stack([cosines, -sines, zeros, sines, cosines, zeros], 1).view(count, 2, 3)
    positions = F.affine_grid(rotations, [count, 1, height, width], False).permute(0, 3, 1, 2)
    warp = _sample_noise(positions * _sample_log_uniform(count, 0.05, 0.3))
    return positions + max_warp * torch.rand(count, 1, 1, 1) ** 2 * warp


def _sample_noise(positions: Tensor) -> Tensor:
    """Return smooth Gaussian noise (N, 2, H, W) at `positions`, with 16 independent values per unit length."""
    values = torch.randn(len(positions), 2, 32, 32)
    return F.grid_sample(values, positions.permute(0, 2, 3, 1), "bilinear", "reflection", False)


def _sample_pixels(pixels: Tensor, offsets: Tensor, positions: Tensor) -> Tensor:
    """Read `pixels` at `offsets` from a random center, plus a random fraction of `positions` for gradual variation."""
    count = len(pixels)
    grid = torch.rand(count, 2, 1, 1) - 0.5 + offsets + 0.4 * torch.rand(count, 1, 1, 1) ** 2 * positions
    textures = F.grid_sample(pixels, grid.permute(0, 2, 3, 1), "bilinear", "reflection", False)
    return F.interpolate(textures, pixels.shape[2:], mode="bilinear", antialias=True)


def _sample_log_uniform(count: int, low: float, high: float, axis_count: int = 1) -> Tensor:
    return low * (high / low) ** torch.rand(count, axis_count, 1, 1)
