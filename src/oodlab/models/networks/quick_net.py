"""A shallow, wide network that learns small images in a few epochs, after Jordan 2024 (arXiv:2404.00498)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class PatchWhitening(nn.Module):
    """Whitens each 2 × 2 patch, with both signs: (N, `channels`, H, W) to (N, 8 · `channels`, H − 1, W − 1).

    The principal components of photographs' patches are close to the cosine basis, over space and over color.
    So the filters are fixed, and only their variances are taken from the data.
    """

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        basis = torch.kron(
            _compute_cosine_basis(channels), torch.kron(_compute_cosine_basis(2), _compute_cosine_basis(2))
        )
        self.register_buffer("filters", torch.cat([basis, -basis]).view(-1, channels, 2, 2))
        # The large eps avoids amplifying the lowest-variance components, which are mostly quantization noise.
        self.norm = nn.BatchNorm2d(len(self.filters), eps=5e-4, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.norm(F.conv2d(x, self.filters)))


class QuickNet(nn.Module):
    """Maps images (N, `channels`, H, W) to logits (N, `classes`), through one pooled stage per entry of `widths`."""

    def __init__(self, classes: int, channels: int = 3, widths: Sequence[int] = (64, 256, 256)) -> None:
        super().__init__()
        self.whitening = PatchWhitening(channels)
        self.stages = nn.Sequential(*(_build_stage(*pair) for pair in pairwise([len(self.whitening.filters), *widths])))
        self.fc = nn.Linear(widths[-1], classes)
        nn.init.normal_(self.fc.weight, std=1 / widths[-1])
        nn.init.zeros_(self.fc.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.stages(self.whitening(x)).amax((2, 3)))


def _build_stage(in_channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        *(_build_identity_conv(in_channels, width), nn.MaxPool2d(2), _build_bias_only_norm(width), nn.GELU()),
        *(_build_identity_conv(width, width), _build_bias_only_norm(width), nn.GELU()),
    )


def _build_identity_conv(in_channels: int, width: int) -> nn.Conv2d:
    """The first `in_channels` filters are initialized to the identity."""
    conv = nn.Conv2d(in_channels, width, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight[:in_channels])
    return conv


def _build_bias_only_norm(width: int) -> nn.BatchNorm2d:
    """Batch norm that learns its bias and keeps a scale of 1."""
    norm = nn.BatchNorm2d(width)
    del norm.weight
    norm.register_buffer("weight", torch.ones(width))
    return norm


def _compute_cosine_basis(size: int) -> Tensor:
    indices = torch.arange(size)
    return F.normalize(torch.cos(torch.pi * torch.outer(indices, indices + 0.5) / size), dim=1)
