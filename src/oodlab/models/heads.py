"""Finds, resizes and describes a network's heads: the last layers with weights before the logits."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oodlab.errors import OodlabError

HeadLayer = nn.Linear | nn.Conv2d


def find_heads(network: nn.Module, compute_output: Callable[[], Tensor]) -> tuple[list[str], bool]:
    """Return the heads' names in call order, and whether any head is applied at several positions.

    `compute_output` runs `network` and returns (N, K). A head is a linear or convolutional layer of width K whose
    output reaches that result through no other such layer. Auxiliary classifiers are therefore not heads.
    """
    layer_outputs: dict[str, Tensor] = {}

    def cut_graph(name: str, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        layer_outputs[name] = output.detach().requires_grad_()
        return layer_outputs[name].clone()  # the next layer may be in-place

    with ExitStack() as hooks, torch.enable_grad():
        for name, module in network.named_modules():
            if isinstance(module, HeadLayer):
                hooks.enter_context(module.register_forward_hook(partial(cut_graph, name)))
        try:
            output = compute_output()
        except RuntimeError:  # inference-only code, such as a call of `numpy()`
            output = torch.no_grad()(compute_output)()
        width, heads = output.shape[1], []
        candidates = [name for name in layer_outputs if get_head_width(network.get_submodule(name)) == width]
        with suppress(RuntimeError):  # there is no candidate, or the output is detached
            gradients = torch.autograd.grad(output.sum(), [layer_outputs[n] for n in candidates], allow_unused=True)
            heads = [name for name, gradient in zip(candidates, gradients, strict=True) if gradient is not None]
    is_vector = {name: layer_outputs[name].shape[1:].numel() == width for name in candidates}
    heads = heads or [name for name in candidates if is_vector[name]][-1:]
    return heads, not all(is_vector[name] for name in heads)


def get_head_width(head: Any) -> int:
    return head.out_channels if isinstance(head, nn.Conv2d) else head.out_features


def replace_head(network: nn.Module, name: str, width: int) -> None:
    """Replace the layer `name` by an untrained `nn.Linear` or `nn.Conv2d` with `width` outputs."""
    head = network.get_submodule(name)
    if not isinstance(head, HeadLayer):
        raise OodlabError(f"Cannot replace the head '{name}': it is a {type(head).__name__}, not a linear layer.")
    has_bias = head.bias is not None
    if isinstance(head, nn.Linear):
        new_head: nn.Module = nn.Linear(head.in_features, width, has_bias)
    else:
        geometry: Any = (head.kernel_size, head.stride, head.padding, head.dilation)
        new_head = nn.Conv2d(head.in_channels, width, *geometry, bias=has_bias)  # type: ignore[misc]
    network.set_submodule(name, new_head.to(head.weight.device).train(head.training))


def widen_head(network: nn.Module, name: str, width: int) -> None:
    """Add untrained outputs to the layer `name`, after its own."""
    head: Any = network.get_submodule(name)
    replace_head(network, name, width)
    for key, parameter in network.get_submodule(name).named_parameters():
        parameter.data[: get_head_width(head)] = getattr(head, key).data


def get_head_blocks(network: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    """Return the modules whose inputs are the features: the heads, each with its own batch norm if there are several.

    Parallel heads often normalize one shared vector separately, and both results would be collinear features.
    """
    blocks = []
    for name in names:
        parent_name = name.rpartition(".")[0]
        parent = network.get_submodule(parent_name)
        is_own_block = len(names) > 1 and sum(other.startswith(f"{parent_name}.") for other in names) == 1
        starts_with_norm = isinstance(next(parent.children()), nn.BatchNorm1d)
        blocks.append(parent if is_own_block and starts_with_norm else network.get_submodule(name))
    return blocks


def compute_affine_map(block: nn.Module) -> tuple[Tensor, Tensor] | None:
    """Return the weight (K, D) and bias (K,) of a result of `get_head_blocks`, or None if it has no linear layer."""
    head = next((layer for layer in block.modules() if isinstance(layer, HeadLayer)), None)
    if head is None:
        return None
    weight = head.weight.flatten(1)
    bias = weight.new_zeros(len(weight)) if head.bias is None else head.bias
    if isinstance(norm := next(block.children(), None), nn.BatchNorm1d):
        shift, shifted_scale = norm(torch.stack([torch.zeros_like(weight[0]), torch.ones_like(weight[0])]))
        return weight * (shifted_scale - shift), bias + weight @ shift
    return weight, bias
