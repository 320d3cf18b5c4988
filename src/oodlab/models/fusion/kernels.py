"""Convolutions and matrix products with fixed weights, as plain functions. All private torch operators are here.

On a CPU they call oneDNN through the operators that `torch.compile` uses, with the weights packed once. In eager mode,
torch packs them at every call, and dispatches linear layers and small convolutions to MKL, half as fast on AMD CPUs.
On CUDA they call the cuDNN and cuBLAS kernels that include the bias and the ReLU.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from oodlab.models.fusion import winograd

Kernel = Callable[..., Tensor]
onednn = torch.ops.mkldnn
TYPICAL_BATCH_SIZE = 8  # a hint for packing weights; a kernel accepts any batch size
HAS_AVX512 = bool(torch.cpu.get_capabilities().get("avx512_f"))
# The transforms cost as much as they save at this channel count. They use MKL, which ignores AVX-512 on AMD CPUs.
MIN_WINOGRAD_CHANNEL_COUNT = 128 if HAS_AVX512 else 64


class Geometry(NamedTuple):
    """A convolution's parameters, in the order of oneDNN's arguments."""

    padding: Sequence[int]
    stride: Sequence[int] = (1, 1)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1


def build_linear_kernel(weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Kernel:
    """Return `F.linear` with fixed weights, optionally followed by a ReLU."""
    if not (_uses_onednn(weight) and (HAS_AVX512 or relu)):  # without AVX-512, MKL is a fifth faster
        bias = _cast_bias(bias, weight)
        if weight.is_cuda and weight.dtype == torch.float16 and relu and bias is not None:
            return lambda x: torch._addmm_activation(bias, x.flatten(0, -2), weight.T).unflatten(0, x.shape[:-1])
        return lambda x: _apply_activation(F.linear(x, weight, bias), relu)
    operands = (onednn._reorder_linear_weight(weight.contiguous(), 256), bias, *_get_activation_arguments(relu))
    operator = onednn._linear_pointwise.default
    return lambda x: operator(x, *operands)


def build_convolution_kernel(
    weight: Tensor, bias: Tensor | None, geometry: Geometry, shape: Sequence[int], relu: bool = False
) -> Kernel:
    """Return `F.conv2d`, for inputs of `shape` (C, H, W). Its optional second argument is added before the ReLU."""
    if not _uses_onednn(weight):
        return _build_device_convolution_kernel(weight, bias, geometry, relu)
    get_direct_kernel = cache(partial(_build_onednn_convolution_kernel, weight, bias, geometry, shape, relu))
    if not is_faster_by_winograd(weight, geometry):
        return get_direct_kernel()
    get_filters = cache(partial(winograd.transform_filters, weight))

    def apply_kernel(x: Tensor, *addends: Tensor) -> Tensor:
        if winograd.count_tiles(x) < winograd.MIN_TILE_COUNT:
            return get_direct_kernel()(x, *addends)
        return _apply_activation(
            reduce(Tensor.add_, addends, winograd.compute_convolution(x, get_filters(), bias)), relu
        )

    return apply_kernel


def _build_onednn_convolution_kernel(
    weight: Tensor, bias: Tensor | None, geometry: Geometry, shape: Sequence[int], relu: bool
) -> Kernel:
    packed = onednn._reorder_convolution_weight(weight.contiguous(), *geometry, (TYPICAL_BATCH_SIZE, *shape))
    plain_operator, add_operator = onednn._convolution_pointwise.default, onednn._convolution_pointwise.binary
    operands = (packed, bias, *geometry, *_get_activation_arguments(relu))
    add_operands = (packed, _cast_bias(bias, weight), *geometry, "add", None, "relu" if relu else None, (), None)
    return lambda x, *addends: add_operator(x, *addends, *add_operands) if addends else plain_operator(x, *operands)


def _build_device_convolution_kernel(weight: Tensor, bias: Tensor | None, geometry: Geometry, relu: bool) -> Kernel:
    weight, bias = weight.contiguous(memory_format=torch.channels_last), _cast_bias(bias, weight)
    if weight.is_cuda and weight.dtype == torch.float16 and relu and geometry.groups == 1:
        operands = (bias, geometry.stride, geometry.padding, geometry.dilation, 1)
        return lambda x, *addends: (
            torch.cudnn_convolution_add_relu(x, weight, addends[0], 1, *operands)
            if addends
            else torch.cudnn_convolution_relu(x, weight, *operands)
        )
    return lambda x, *addends: _apply_activation(sum(addends, F.conv2d(x, weight, bias, **geometry._asdict())), relu)


def build_convolution_gradient_kernel(weight: Tensor, geometry: Geometry, shape: Sequence[int]) -> Kernel:
    """Return a function from the gradient of a convolution's output to that of its input of `shape` (C, H, W)."""
    padding, stride, dilation, groups = geometry
    extents = [rate * (side - 1) for rate, side in zip(dilation, weight.shape[2:], strict=True)]
    full_padding = [extent - pad for extent, pad in zip(extents, padding, strict=True)]
    spans = [side + 2 * pad - extent - 1 for side, pad, extent in zip(shape[1:], padding, extents, strict=True)]
    step_counts, output_padding = zip(*map(divmod, spans, stride, strict=False), strict=True)
    output_shape = [len(weight), *(count + 1 for count in step_counts)]
    if max(stride) == groups == 1 and min(full_padding) >= 0:
        return build_convolution_kernel(
            weight.transpose(0, 1).flip(2, 3), None, geometry._replace(padding=full_padding), output_shape
        )
    if not _uses_onednn(weight):
        return lambda x: F.conv_transpose2d(x, weight, output_padding=output_padding, **geometry._asdict())
    spacing = (padding, output_padding, stride, dilation, groups)
    packed = onednn._reorder_convolution_transpose_weight(
        weight.contiguous(), *spacing, (TYPICAL_BATCH_SIZE, *output_shape)
    )
    return lambda x: onednn._convolution_transpose_pointwise(
        x, packed, None, *spacing, *_get_activation_arguments(False)
    )


def apply_relu_(x: Tensor) -> Tensor:
    _view_as_signed(x).relu_()
    return x


def compute_relu_mask(activation: Tensor) -> Tensor:
    """Return `activation > 0` as uint8, by which torch multiplies faster than by bool."""
    return _view_as_signed(activation).bool().view(torch.uint8)


def apply_mask(gradient: Tensor, mask: Tensor) -> Tensor:
    return _view_as_signed(gradient).mul(mask).view(gradient.dtype)


def apply_relu_gradient_(gradient: Tensor, activation: Tensor) -> Tensor:
    """Set `gradient` to 0, in place, where `activation` is not positive."""
    signed = _view_as_signed(gradient)
    torch.ops.aten.threshold_backward.grad_input(signed, _view_as_signed(activation), 0, grad_input=signed)
    return gradient


def _view_as_signed(x: Tensor) -> Tensor:
    """View bfloat16 as int16, which has the same sign and zero. torch upcasts bfloat16 for every comparison."""
    return x.view(torch.int16) if x.dtype is torch.bfloat16 else x


def _uses_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and torch.backends.mkldnn.is_available()


def is_faster_by_winograd(weight: Tensor, geometry: Geometry) -> bool:
    return (
        weight.dtype == torch.float32
        and (*weight.shape[2:], *geometry.padding, *geometry.stride, *geometry.dilation, geometry.groups)
        == (3, 3, 1, 1, 1, 1, 1, 1, 1)
        and min(weight.shape[:2]) >= MIN_WINOGRAD_CHANNEL_COUNT
    )


def _cast_bias(bias: Tensor | None, weight: Tensor) -> Tensor | None:
    """Only oneDNN's unary operators accept a float32 bias with 16-bit weights."""
    return None if bias is None else bias.to(weight.dtype)


def _get_activation_arguments(relu: bool) -> tuple[str, list[float], str]:
    return "relu" if relu else "none", [], ""


def _apply_activation(output: Tensor, relu: bool) -> Tensor:
    return output.relu_() if relu else output
