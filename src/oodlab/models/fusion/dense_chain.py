"""Fuses each sequence of `cat([x, conv(relu(conv1×1(relu(norm(x)))))])` in a traced network into one layer.

The fused layer writes into one preallocated tensor, instead of copying all channels at every concatenation.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from oodlab.models.fusion.graph import get_called_module, get_exclusive_input, replace_nodes
from oodlab.models.fusion.kernels import (
    Geometry,
    Kernel,
    apply_mask,
    apply_relu_,
    apply_relu_gradient_,
    build_convolution_kernel,
    build_linear_kernel,
)
from oodlab.models.fusion.layers import Convolution, FrozenLayer, NormRelu, save_relu_mask

CHUNK_BYTES, VECTOR_LENGTH = 2**22, 8
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)  # permutations


class LayerKernels(NamedTuple):
    """A dense layer's kernels for one direction. It reads channels [0, `start`) and writes [`start`, `end`)."""

    start: int
    end: int
    scale: Tensor
    shift: Tensor
    bottleneck_conv: Kernel
    growth_conv: Kernel


class FusedDenseLayer(nn.Module):
    def __init__(self, norm: NormRelu, bottleneck_conv: Convolution, growth_conv: Convolution) -> None:
        super().__init__()
        self.norm, self.bottleneck_conv, self.growth_conv = norm, bottleneck_conv, growth_conv

    def build_kernels(self, height: int, width: int, backward: bool) -> LayerKernels:
        matrix = self.bottleneck_conv.weight.flatten(1)
        bottleneck_width, start = matrix.shape
        bottleneck_conv = (
            build_linear_kernel(matrix.T)
            if backward
            else build_linear_kernel(matrix, self.bottleneck_conv.bias, relu=True)
        )
        growth_conv = (self.growth_conv.build_gradient_kernel if backward else self._build_growth_kernel)(
            (bottleneck_width, height, width)
        )
        end = start + len(self.growth_conv.weight)
        return LayerKernels(
            start, end, self.norm.scale.flatten(), self.norm.shift.flatten(), bottleneck_conv, growth_conv
        )

    def _build_growth_kernel(self, shape: tuple[int, ...]) -> Kernel:
        """oneDNN is faster if the filters fill its vectors, so zero filters are appended and their outputs dropped."""
        conv, count = self.growth_conv, len(self.growth_conv.weight)
        if conv.bias is not None or conv.geometry.groups > 1:
            return conv.build_kernel(shape)
        weight = torch.cat([conv.weight, conv.weight.new_zeros(-count % VECTOR_LENGTH, *conv.weight.shape[1:])])
        kernel = build_convolution_kernel(weight, None, conv.geometry, shape)
        return lambda x: kernel(x)[:, :count]


class DenseChain(FrozenLayer):
    """Consecutive dense `layers`: (N, C, H, W) to (N, C + growth, H, W). Internal tensors are channels-last."""

    def __init__(self, layers: list[FusedDenseLayer]) -> None:
        super().__init__(layers[0].norm.dtype)
        self.layers: Any = nn.ModuleList(layers)
        self.growth = sum(len(layer.growth_conv.weight) for layer in layers)

    def compute_output(self, saved: list[Tensor] | None, x: Tensor, *others: Tensor) -> Tensor:
        batch_size, in_channels, height, width = x.shape
        concatenated = x.new_empty(batch_size, height, width, in_channels + self.growth)
        concatenated[..., :in_channels] = x.permute(TO_CHANNELS_LAST)
        chunks = _split_into_chunks(concatenated)
        kernels = self.get_cached(self._build_forward_kernels, x.device, chunks[0].shape[1:3])
        for chunk in chunks:
            for start, end, scale, shift, bottleneck_conv, growth_conv in kernels:
                bottleneck = save_relu_mask(
                    saved, bottleneck_conv(apply_relu_(torch.addcmul(shift, chunk[..., :start], scale)))
                )
                chunk[..., start:end] = growth_conv(bottleneck.permute(TO_CHANNELS_FIRST)).permute(TO_CHANNELS_LAST)
        if saved is not None:
            saved.append(concatenated)
        return concatenated.permute(TO_CHANNELS_FIRST)

    def compute_input_gradients(self, saved: list[Tensor], gradient: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
        chunks, concatenated = (
            _split_into_chunks(saved.pop()),
            gradient.permute(TO_CHANNELS_LAST).clone(memory_format=torch.contiguous_format),
        )
        kernels = self.get_cached(self._build_backward_kernels, gradient.device, chunks[0].shape[1:3])
        for chunk, chunk_gradient in zip(chunks[::-1], _split_into_chunks(concatenated)[::-1], strict=True):
            for start, end, scale, shift, bottleneck_conv, growth_conv in kernels:
                bottleneck_gradient = growth_conv(
                    chunk_gradient[..., start:end].contiguous().permute(TO_CHANNELS_FIRST)
                ).permute(TO_CHANNELS_LAST)
                relu_gradient = bottleneck_conv(apply_mask(bottleneck_gradient, saved.pop()))
                # Recomputing the normalization is faster than saving it, which would dominate the memory use.
                normalized = torch.addcmul(shift, chunk[..., :start], scale)
                chunk_gradient[..., :start].addcmul_(apply_relu_gradient_(relu_gradient, normalized), scale)
        return (concatenated[..., : shape[1]].permute(TO_CHANNELS_FIRST),)

    def _build_forward_kernels(self, size: torch.Size) -> list[LayerKernels]:
        return [layer.build_kernels(*size, backward=False) for layer in self.layers]

    def _build_backward_kernels(self, size: torch.Size) -> list[LayerKernels]:
        return [layer.build_kernels(*size, backward=True) for layer in reversed(self.layers)]


def _split_into_chunks(batch: Tensor) -> tuple[Tensor, ...]:
    """Every layer reads all earlier channels, so on a CPU the batch is split into chunks that fit the cache."""
    return batch.split(max(1, CHUNK_BYTES // batch[0].nbytes) if batch.is_cpu else len(batch))


class _Match(NamedTuple):
    source: fx.Node
    nodes: list[fx.Node]
    layer: FusedDenseLayer


def fuse_dense_chains(traced: fx.GraphModule) -> None:
    """Rewrite `traced` in place. Its layers must already be `FrozenLayer`s."""
    chains: dict[fx.Node, list[_Match]] = {}
    for node in traced.graph.nodes:
        if match := _match_dense_layer(node):
            earlier = chains.pop(match.source, []) if len(match.source.users) == 2 else []
            chains[node] = [*earlier, match]
    for matches in reversed(chains.values()):
        nodes = [node for match in matches for node in match.nodes]
        replace_nodes(nodes, DenseChain([match.layer for match in matches]), [matches[0].source])


def _match_dense_layer(cat: fx.Node) -> _Match | None:
    operands: Any = cat.args[0] if cat.target is torch.cat and (*cat.args[1:], *cat.kwargs.values()) == (1,) else ()
    if isinstance(operands, fx.Node) or len(operands) != 2 or len(operands[1].users) != 1:
        return None
    source, growth_node = operands
    norm_node = get_exclusive_input(bottleneck_node := get_exclusive_input(growth_node))
    norm, bottleneck_conv = get_called_module(norm_node, NormRelu), get_called_module(bottleneck_node, Convolution)
    growth_conv = get_called_module(growth_node, Convolution)
    if not (norm_node and bottleneck_node and norm and bottleneck_conv and growth_conv and norm_node.args == (source,)):
        return None
    is_matrix = bottleneck_conv.weight.shape[2:] == (1, 1) and bottleneck_conv.geometry == Geometry(padding=(0, 0))
    is_fusable = (
        is_matrix
        and bottleneck_conv.relu
        and not growth_conv.relu
        and norm.dtype == bottleneck_conv.dtype == growth_conv.dtype
    )
    return (
        _Match(
            source, [norm_node, bottleneck_node, growth_node, cat], FusedDenseLayer(norm, bottleneck_conv, growth_conv)
        )
        if is_fusable
        else None
    )
