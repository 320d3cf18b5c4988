"""Layers with constant weights: their kernels are built once, and only the input gradient is computed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from oodlab.models.fusion.kernels import (
    Geometry,
    Kernel,
    apply_mask,
    apply_relu_,
    build_convolution_gradient_kernel,
    build_convolution_kernel,
    build_linear_kernel,
    compute_relu_mask,
)


class FrozenLayer(nn.Module):
    """Base class of inference layers with an explicit input gradient. Inputs are cast to `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self._kernel_cache: dict[str, tuple[Any, Any]] = {}

    def forward(self, *inputs: Tensor) -> Tensor:
        cast_inputs = [tensor.to(self.dtype) for tensor in inputs]
        if torch.is_grad_enabled():
            return _InputGradientFunction.apply(self, *cast_inputs)
        return self.compute_output(None, *cast_inputs)

    def compute_output(self, saved: list[Tensor] | None, x: Tensor, *others: Tensor) -> Tensor:
        """Return the output, and append to `saved` the tensors that `compute_input_gradients` needs."""
        raise NotImplementedError

    def compute_input_gradients(self, saved: list[Tensor], gradient: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
        """Return the gradient of each input. `shape` is that of the first input."""
        raise NotImplementedError

    def get_cached[T](self, build: Callable[..., T], device: torch.device, *arguments: Any) -> T:
        """Return `build(*arguments)`, cached until the device or the arguments change."""
        key, result = self._kernel_cache.get(build.__name__, (None, None))
        if key != (device, arguments):
            self._kernel_cache[build.__name__] = (device, arguments), (result := build(*arguments))
        return result


class _InputGradientFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: FrozenLayer, *inputs: Tensor) -> Tensor:
        saved: list[Tensor] = []
        output = layer.compute_output(saved, *inputs)
        ctx.layer, ctx.shape, ctx.input_count = layer, inputs[0].shape, len(inputs)
        ctx.save_for_backward(*saved)
        return output.detach()  # autograd rejects a later in-place operation on a view

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        input_gradients = ctx.layer.compute_input_gradients(list(ctx.saved_tensors), *gradients, ctx.shape)
        return None, *input_gradients[: ctx.input_count]


class NormRelu(FrozenLayer):
    """Batch norm in eval mode followed by a ReLU, on (N, C, H, W)."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.BatchNorm2d, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        assert norm.running_var is not None and norm.running_mean is not None
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        self.norm = norm  # computes in float32 for any input dtype
        self.register_buffer("scale", scale.to(dtype).view(-1, 1, 1))
        self.register_buffer("shift", (norm.bias - scale * norm.running_mean).to(dtype).view(-1, 1, 1))

    def compute_output(self, saved: list[Tensor] | None, x: Tensor, *others: Tensor) -> Tensor:
        return save_relu_mask(saved, apply_relu_(self.norm(x)))

    def compute_input_gradients(self, saved: list[Tensor], gradient: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
        return (apply_mask(gradient, saved.pop()).mul_(self.scale),)


class Convolution(FrozenLayer):
    """`conv` on (N, C, H, W), plus an optional second input of the output's shape, then a ReLU if `relu`."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype, relu: bool = False) -> None:
        super().__init__(dtype)
        assert not isinstance(conv.padding, str)
        self.register_buffer("weight", conv.weight.to(dtype))
        self.register_buffer("bias", conv.bias)
        self.geometry, self.relu = Geometry(conv.padding, conv.stride, conv.dilation, conv.groups), relu

    def compute_output(self, saved: list[Tensor] | None, x: Tensor, *others: Tensor) -> Tensor:
        output = self.get_cached(self.build_kernel, x.device, x.shape[1:])(*map(_to_channels_last, (x, *others)))
        return save_relu_mask(saved, output) if self.relu else output

    def compute_input_gradients(self, saved: list[Tensor], gradient: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
        gradient = _to_channels_last(apply_mask(gradient, saved.pop()) if self.relu else gradient)
        return self.get_cached(self.build_gradient_kernel, gradient.device, shape[1:])(gradient), gradient

    def build_kernel(self, shape: tuple[int, ...]) -> Kernel:
        return build_convolution_kernel(self.weight, self.bias, self.geometry, shape, self.relu)

    def build_gradient_kernel(self, shape: tuple[int, ...]) -> Kernel:
        return build_convolution_gradient_kernel(self.weight, self.geometry, shape)


class Linear(FrozenLayer):
    """`linear`, from (..., in_features) to (..., out_features)."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.register_buffer("weight", linear.weight.to(dtype))
        self.register_buffer("bias", linear.bias)

    def compute_output(self, saved: list[Tensor] | None, x: Tensor, *others: Tensor) -> Tensor:
        return self.get_cached(self.build_kernel, x.device)(x)

    def compute_input_gradients(self, saved: list[Tensor], gradient: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
        return (self.get_cached(self.build_gradient_kernel, gradient.device)(gradient),)

    def build_kernel(self) -> Kernel:
        return build_linear_kernel(self.weight, self.bias)

    def build_gradient_kernel(self) -> Kernel:
        return build_linear_kernel(self.weight.T)


def save_relu_mask(saved: list[Tensor] | None, activation: Tensor) -> Tensor:
    if saved is not None:
        saved.append(compute_relu_mask(activation))
    return activation


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
