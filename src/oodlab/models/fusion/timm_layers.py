"""Expresses timm's composite layers with torch's own, which the tracer accepts and fusion recognizes."""

import copy
import sys
from collections import OrderedDict
from typing import Any

from torch import Tensor, fx, nn


def split_timm_layers(module: nn.Module) -> None:
    """Replace, in place, each batch norm that includes an activation, and each convolution with "SAME" padding."""
    if (timm := sys.modules.get("timm")) is None:  # no layer can be timm's, and importing it takes seconds
        return
    for name, layer in list(module.named_modules()):
        if type(layer) is timm.layers.BatchNormAct2d:
            parts = OrderedDict(norm=_copy_as(layer, nn.BatchNorm2d), drop=layer.drop, act=layer.act)
            module.set_submodule(name, nn.Sequential(parts))
        elif type(layer) is timm.layers.Conv2dSame:
            module.set_submodule(name, nn.Sequential(_SamePadding(layer), _copy_as(layer, nn.Conv2d)))


def _copy_as(layer: nn.Module, base_class: type[nn.Module]) -> nn.Module:
    converted = copy.copy(layer)
    converted.__class__ = base_class
    return converted


class _SamePadding(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.geometry = conv.kernel_size, conv.stride, conv.dilation

    def forward(self, x: Tensor) -> Tensor:
        return _pad_same(x, *self.geometry)


@fx.wrap  # it branches on shapes, which are unknown during tracing
def _pad_same(x: Tensor, *geometry: Any) -> Tensor:
    from timm.layers import pad_same

    return pad_same(x, *geometry)
