"""The abnormality module's networks: the decoder, which is among the paper's blue layers, and the red layers."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oodlab.models.networks.mlp import build_gelu_layers, build_unit_norm_linear

RESIDUAL_GRID_SIZE = 4


class DenseDecoder(nn.Module):
    """Reconstructs images (N, *`shape`) from hidden vectors (N, `width`)."""

    def __init__(self, width: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            build_gelu_layers([width, 128, 256, 256]),
            build_unit_norm_linear(256, math.prod(shape)),
            nn.Unflatten(1, shape),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layers(hidden)


class ConvDecoder(nn.Module):
    """Reconstructs images (N, `channels`, 32, 32) from feature maps (N, `width`, H, W) of any size."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(width, 48, 1),
            nn.GELU(),
            nn.Conv2d(48, 48, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(48, channels * 16, 3, padding=1),
            nn.PixelShuffle(4),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layers(resize_maps(hidden, (8, 8)))


def resize_maps(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return maps if maps.shape[2:] == size else F.interpolate(maps.float(), size, mode="bilinear", antialias=True)


def compute_squared_residual(reconstruction: Tensor, pixels: Tensor) -> Tensor:
    return (reconstruction - resize_maps(pixels, reconstruction.shape[2:])) ** 2


def pool_to_grid(maps: Tensor, size: int) -> Tensor:
    """`F.adaptive_avg_pool2d(maps, size)`, which MPS supports only if `size` divides both sides."""
    for dimension in (2, 3):
        side = maps.shape[dimension]
        bounds = [(index * side // size, math.ceil((index + 1) * side / size)) for index in range(size)]
        maps = torch.stack(
            [maps.narrow(dimension, start, end - start).mean(dimension) for start, end in bounds], dimension
        )
    return maps


def build_red_inputs(logits: Tensor, hidden: Tensor, residual: Tensor, summarize: bool) -> Tensor:
    """With `summarize`, logits are sorted and the residual is pooled, which generalizes better to unseen OOD sets."""
    if summarize:
        logits = logits.sort(1).values
        residual = (pool_to_grid(residual, RESIDUAL_GRID_SIZE) + 1e-4).log()
    return torch.cat([logits, hidden, residual.flatten(1)], 1)


def build_red_layers(in_features: int, summarize: bool, dropout: float) -> nn.Sequential:
    normalization = nn.BatchNorm1d(in_features) if summarize else nn.Identity()
    return nn.Sequential(
        normalization, nn.Dropout(dropout), build_gelu_layers([in_features, 512, 128]), build_unit_norm_linear(128, 1)
    )
