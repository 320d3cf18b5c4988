"""Finds a network's main stages from its call order, and summarizes a stage's output as a vector."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

SUMMARY_SUFFIX = ":summary"  # appended to a layer name, selects `summarize_activations` of its output
PATCH_SUFFIX = ":patches"  # appended to a vision transformer's block, selects `summarize_patches` of its output
MAX_CHANNEL_COUNT = 384
PROBE_BATCH_SIZE = 13  # uncommon, so that an embedding table's first dimension is not mistaken for the batch
RELATIVE_DEPTHS = (1 / 3, 2 / 3, 1)


def summarize_activations(output: Tensor) -> Tensor:
    """Return each channel's mean and log std over a feature map or tokens, (N, 2C). A vector (N, C) is returned as is.

    Channels are subsampled to at most `MAX_CHANNEL_COUNT`.
    """
    if output.ndim >= 4 and not output.shape[1] == output.shape[2] != output.shape[3]:  # the latter is N × H × W × C
        output = output.movedim(1, -1)
    output = output[..., :: math.ceil(output.shape[-1] / MAX_CHANNEL_COUNT)].float()
    if output.ndim == 2:
        return output.clone()
    positions = output.flatten(1, -2)
    mean = positions.mean(1)
    std = (positions - mean[:, None]).square().mean(1).sqrt()
    return torch.cat([mean, (std + 0.01 * std.mean(1, keepdim=True) + 1e-6).log()], 1)


def summarize_patches(network: Any, tokens: Tensor) -> Tensor:
    """Return each channel's mean and log std (N, 2D) over a block's patch tokens, after the network's final norm."""
    patches = network.norm(tokens[:, network.num_prefix_tokens :]).float()
    mean = patches.mean(1)
    return torch.cat([mean, ((patches - mean[:, None]).square().mean(1) + 1e-12).log() / 2], 1)


def find_patch_layers(network: Any) -> list[str]:
    """Return the `PATCH_SUFFIX` names of four evenly spaced blocks of a timm vision transformer, or else none."""
    if not all(hasattr(network, name) for name in ("blocks", "norm", "num_prefix_tokens")):
        return []
    indices = {math.ceil(quarter * len(network.blocks) / 4) - 1 for quarter in range(1, 5)}
    return [f"blocks.{index}{PATCH_SUFFIX}" for index in sorted(indices)]


def find_main_stages(network: nn.Module, inputs: Tensor, heads: Sequence[str]) -> list[str]:
    """Return the outermost layers that end nearest to `RELATIVE_DEPTHS`, measured in weight tensors before the head."""
    if isinstance(network, torch.jit.ScriptModule):  # TorchScript does not support hooks
        return []
    call_order: list[str] = []
    head_prefixes = tuple(f"{head}." for head in heads)
    inputs = inputs[:1].repeat(PROBE_BATCH_SIZE, 1, 1, 1)

    def record_call(name: str, module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim > 1 and len(output) == len(inputs):
            call_order.append(name)

    def count_weights(name: str) -> int:
        weights = network.get_submodule(name).named_parameters(name)
        return sum(weight.ndim > 1 and not key.startswith(head_prefixes) for key, weight in weights)

    def list_stages(name: str) -> list[str]:
        if isinstance(network.get_submodule(name), torch.jit.ScriptModule):
            return []
        children = [f"{name}.{child}".lstrip(".") for child, _ in network.get_submodule(name).named_children()]
        is_single_stage = call_order.count(name) == 1 and not any(head.startswith(f"{name}.") for head in head_prefixes)
        if name and is_single_stage and (count_weights(name) <= count_weights("") / 2 or not children):
            return [name] if count_weights(name) else []
        return [stage for child in children for stage in list_stages(child)]

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(record_call, name)))
        network(inputs)
    stages = sorted(list_stages(""), key=call_order.index)
    if not stages:
        return []
    cumulative_counts = torch.tensor([count_weights(name) for name in stages]).cumsum(0)
    indices = [int((cumulative_counts - depth * cumulative_counts[-1]).abs().argmin()) for depth in RELATIVE_DEPTHS]
    return list(dict.fromkeys(stages[index] for index in indices))
