"""Winograd convolutions, forward and backward, for training on a CPU in float32."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from oodlab.models.classifier import Classifier
from oodlab.models.fusion import winograd
from oodlab.models.fusion.kernels import Geometry, is_faster_by_winograd

MIN_TILE_COUNT = 64  # the filters are transformed three times in every step


def use_winograd(classifier: Classifier) -> AbstractContextManager:
    """A custom network is left as it is, since it may repeat its forward pass outside this context."""
    is_applicable = (
        classifier.mean.is_cpu
        and not torch.is_autocast_enabled("cpu")
        and classifier.architecture.name != "custom"
        and any(isinstance(layer, nn.Conv2d) for layer in classifier.modules())
    )
    return _WinogradMode() if is_applicable else nullcontext()


class _WinogradMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and len(args) == 7 and all(isinstance(pair, tuple) for pair in args[3:6]):
            x, weight, bias, stride, padding, dilation, groups = args
            is_faster = is_faster_by_winograd(weight, Geometry(padding, stride, dilation, groups))
            if is_faster and bias is None and winograd.count_tiles(x) >= MIN_TILE_COUNT:
                return _Convolution.apply(x, weight)
        return function(*args, **kwargs or {})


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        filters = winograd.transform_filters(weight)
        return winograd.compute_convolution(x, filters, None).detach()  # a view forbids in-place ReLU

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = context.saved_tensors
        filters = winograd.transform_filters(weight.transpose(0, 1).flip(2, 3))
        return winograd.compute_convolution(gradient, filters, None), winograd.compute_weight_gradient(x, gradient)
