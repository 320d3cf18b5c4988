"""The GELU network of Hendrycks & Gimpel 2017 (arXiv:1610.02136)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def build_unit_norm_linear(in_features: int, out_features: int, variance: float = 1.0) -> nn.Linear:
    """Return a linear layer whose weight rows are random unit vectors divided by √`variance`."""
    layer = nn.Linear(in_features, out_features)
    with torch.no_grad():
        layer.weight.copy_(F.normalize(torch.randn(out_features, in_features), dim=1) / variance**0.5)
        layer.bias.zero_()
    return layer


def build_gelu_layers(widths: Sequence[int], variances: Sequence[float] | None = None) -> nn.Sequential:
    layers = zip(pairwise(widths), variances or [1.0] * len(widths), strict=False)
    return nn.Sequential(*(nn.Sequential(build_unit_norm_linear(*shape, v), nn.GELU("tanh")) for shape, v in layers))


class MLP(nn.Module):
    """Maps images (N, ...) of `inputs` values each to logits (N, `classes`), through hidden layers of `widths`.

    `scaled_init` applies the paper's variance correction to the initial weights.
    """

    def __init__(self, classes: int, inputs: int, widths: Sequence[int] = (256, 256, 256), scaled_init: bool = True):
        super().__init__()
        outer_variance, inner_variance = (1.425, 0.85) if scaled_init else (1.0, 1.0)
        self.hidden = build_gelu_layers([inputs, *widths], [outer_variance] + [inner_variance] * len(widths))
        self.fc = build_unit_norm_linear(widths[-1], classes, outer_variance)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.hidden(x.flatten(1)))
