"""Builds a copy of a classifier for inference, with batch norms folded and layers frozen and fused."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from oodlab.errors import summarize_error
from oodlab.models.classifier import Classifier
from oodlab.models.fusion.dense_chain import fuse_dense_chains
from oodlab.models.fusion.graph import (
    get_called_module,
    get_exclusive_input,
    get_only_user,
    get_other_addend,
    is_relu,
    replace_nodes,
)
from oodlab.models.fusion.layers import Convolution, Linear, NormRelu
from oodlab.models.fusion.timm_layers import split_timm_layers
from oodlab.models.unwrapping import copy_module

log = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.05}


class ActivationExtractor(nn.Module):
    """`classifier.extract_activations(pixels, layers)` as a traceable module with float32 outputs."""

    def __init__(self, classifier: Classifier, layers: Sequence[str]) -> None:
        super().__init__()
        self.classifier, self.layers = classifier, layers

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {
            name: tensor.float() for name, tensor in self.classifier.extract_activations(pixels, self.layers).items()
        }


class HookTracer(fx.Tracer):
    """Also runs the forward hooks of leaf modules, on which `Classifier.extract_activations` depends."""

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = super().call_module(m, forward, args, kwargs)
        if self.is_leaf_module(m, ""):
            for hook in m._forward_hooks.values():
                hook(m, args, output)
        return output


def optimize_for_inference(
    classifier: Classifier,
    layers: Sequence[str] = (),
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> nn.Module:
    """Return a module from pixels to `classifier.extract_activations(pixels, layers)`. `classifier` is not modified.

    Falls back from a 16-bit `dtype` to float32, and then to an unfused copy, if the network cannot be
    traced or the fused outputs differ. Each fallback is logged.
    """

    def create_frozen_copy() -> ActivationExtractor:
        return ActivationExtractor(copy_module(classifier), layers).eval().requires_grad_(False).to(device)

    expected = classifier.extract_example_activations(layers)
    try:
        with torch.no_grad():
            fused = _trace_and_fuse(create_frozen_copy(), dtype)
            outputs = fused(classifier.create_example_pixels().to(device))
        if all(_is_close(outputs[name], tensor.to(device), TOLERANCES[dtype]) for name, tensor in expected.items()):
            return fused
        reason = f"the fused outputs differ by more than {TOLERANCES[dtype]:g}"
    except Exception as error:  # tracing runs user code on proxies, which can raise any exception
        reason = summarize_error(error)
    if dtype == torch.float32:
        log.debug("Layer fusion does not apply, so the network runs unfused: %s", reason)
        return create_frozen_copy()
    log.info("Layer fusion does not apply in %s, so the network runs in float32: %s", dtype, reason)
    return optimize_for_inference(classifier, layers, device=device)


def _trace_and_fuse(extractor: ActivationExtractor, dtype: torch.dtype) -> fx.GraphModule:
    split_timm_layers(extractor)
    traced = fx.GraphModule(extractor, HookTracer().trace(extractor))
    _remove_identities(traced)
    _fold_batch_norms(traced)
    _freeze_layers(traced, dtype)
    fuse_dense_chains(traced)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced.eval().requires_grad_(False)


def _remove_identities(traced: fx.GraphModule) -> None:
    """They would separate a convolution from its batch norm or ReLU."""
    for node in list(traced.graph.nodes):
        if get_called_module(node, nn.Identity) or get_called_module(node, nn.Dropout):
            node.replace_all_uses_with(node.all_input_nodes[0])
            traced.graph.erase_node(node)


def _fold_batch_norms(traced: fx.GraphModule) -> None:
    call_counts = Counter(node.target for node in traced.graph.nodes if node.op == "call_module")
    for node in list(traced.graph.nodes):
        norm, source = get_called_module(node, nn.BatchNorm2d), get_exclusive_input(node)
        conv = get_called_module(source, nn.Conv2d)
        if source and norm and conv and norm.track_running_stats and call_counts[source.target] == 1:
            traced.add_submodule(str(source.target), fuse_conv_bn_eval(conv, norm))
            node.replace_all_uses_with(source)
            traced.graph.erase_node(node)


def _freeze_layers(traced: fx.GraphModule, dtype: torch.dtype) -> None:
    """The first layer stays in float32, as ODIN's step is finer than bfloat16. So does the last, for the logits."""
    nodes = list(traced.graph.nodes)
    weighted_nodes = [
        node for node in nodes if get_called_module(node, nn.Conv2d) or get_called_module(node, nn.Linear)
    ]
    float32_nodes = weighted_nodes[:1] + weighted_nodes[-1:]
    for node in nodes:
        layer_dtype = torch.float32 if node in float32_nodes else dtype
        conv, norm = get_called_module(node, nn.Conv2d), get_called_module(node, nn.BatchNorm2d)
        if linear := get_called_module(node, nn.Linear):
            replace_nodes([node], Linear(linear, layer_dtype), node.all_input_nodes)
        elif conv and conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
            addends = [term] if conv.groups == 1 and (term := get_other_addend(node)) else []
            fused = [node, *node.users] if addends else [node]
            relu = _find_following_relu(fused[-1])
            replace_nodes(fused + relu, Convolution(conv, layer_dtype, bool(relu)), node.all_input_nodes + addends)
        elif norm and norm.affine and norm.track_running_stats and (relu := _find_following_relu(node)):
            replace_nodes([node, *relu], NormRelu(norm, dtype), node.all_input_nodes)


def _find_following_relu(node: fx.Node) -> list[fx.Node]:
    return list(node.users) if is_relu(get_only_user(node)) else []


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())
