"""Loads weights files strictly, and without running code from them."""

import argparse
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from oodlab.errors import OodlabError, summarize_error
from oodlab.files import require_format
from oodlab.models.checkpoint_state_dict import StateDict, is_in_layers, select_state
from oodlab.models.classifier import Classifier
from oodlab.models.submodules import install_linear_head

CHECKPOINT_FORMAT = 1
LINEAR_PROBE_KEY = "oodlab_linear_probe"  # safetensors metadata: the head was fitted after `install_linear_head`
COUNTER_PATTERN = re.compile(r"num_batches_tracked$|^n_averaged$")
AUXILIARY_HEADS = ("aux1", "aux2", "AuxLogits")  # of GoogLeNet and Inception, which skip them in eval mode


def read_tensors(path: Path) -> Any:
    """Return the content of a safetensors or `torch.save` file."""
    if not path.is_file():
        raise OodlabError(f"There is no weights file at {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm's and torchvision's scripts save `args`
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise OodlabError(
            f"{path} is corrupt, or contains Python objects whose loading could run code. If you trust it, load it "
            "yourself and save only the weights: torch.save(model.state_dict(), 'weights.pth')."
        ) from error
    except (SafetensorError, RuntimeError, EOFError, KeyError, IndexError, ValueError, OSError) as error:
        raise OodlabError(f"{path} is not a readable weights file: {summarize_error(error)}") from error
    if isinstance(content, Mapping):
        require_format(content.get("oodlab_format", 1), CHECKPOINT_FORMAT, path)
    return content


def load_weights(network: nn.Module, path: Path) -> None:
    load_partial_state(network, select_state(read_tensors(path), network, path), path)


def load_classifier_weights(classifier: Classifier, path: Path, key: str | None, trains_head: bool) -> None:
    """`key` is as in `select_state`. With `trains_head`, a head that the file does not fit stays as initialized."""
    content, new_heads = read_tensors(path), classifier.readout.heads if trains_head else ()
    if not trains_head and path.suffix.lower() == ".safetensors":
        with safe_open(path, "pt") as file:
            if LINEAR_PROBE_KEY in (file.metadata() or {}):
                install_linear_head(classifier)
    state = select_state(content, classifier.network, path, key, new_heads)
    if not trains_head:
        classifier.match_head_width(state)
    elif classifier.architecture.name == "timm":
        state = _adapt_to_input_size(state, classifier.network)
    load_partial_state(classifier.network, state, path, new_heads)


def load_partial_state(network: nn.Module, state: StateDict, source: Path | str, new_heads: Sequence[str] = ()) -> None:
    """Like `load_state_strictly`, but `new_heads` and training-only tensors may be absent or have another shape."""
    optional_layers = [*new_heads, *(AUXILIARY_HEADS if hasattr(network, "aux_logits") else ())]

    def is_optional(name: str) -> bool:
        return bool(COUNTER_PATTERN.search(name)) or is_in_layers(name, optional_layers)

    expected = network.state_dict()
    state = {name: tensor for name, tensor in state.items() if name in expected or not is_optional(name)}
    for name, initial in expected.items():
        if is_optional(name) and (name not in state or state[name].shape != initial.shape):
            state[name] = initial
    load_state_strictly(network, state, source)


def load_state_strictly(module: nn.Module, state: Mapping[str, Tensor], source: Path | str) -> None:
    """Load `state`, or raise an error that names its missing, unexpected, misshapen and NaN tensors."""
    expected = module.state_dict()
    differences = {
        "missing": [name for name in expected if name not in state],
        "unexpected": [name for name in state if name not in expected],
        "of another shape": [
            f"{name} is {list(state[name].shape)} in the file, {list(tensor.shape)} in the model"
            for name, tensor in expected.items()
            if name in state and state[name].shape != tensor.shape
        ],
        "not finite": [name for name, tensor in state.items() if tensor.isnan().any()],
    }
    mismatches = [
        f"{len(items)} {kind} ({'; '.join(items[:2])}{'; …' if items[2:] else ''})"
        for kind, items in differences.items()
        if items
    ]
    if mismatches:
        raise OodlabError(f"The weights in {source} do not fit this model and data. Tensors: {', '.join(mismatches)}.")
    expected.update(state)  # keeps the layers' version metadata, which MNASNet and spectral norm require
    module.load_state_dict(expected)
    for layer in module.modules():  # LeViT computes this from its weights in the first eval pass, and keeps it
        getattr(layer, "attention_bias_cache", {}).clear()


def _adapt_to_input_size(state: StateDict, network: nn.Module) -> StateDict:
    """Resample a timm ViT's position embeddings to `model.size`, as timm does for weights that it downloads."""
    from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn

    stored, expected = state.get("pos_embed"), getattr(network, "pos_embed", None)
    is_resized = stored is not None and expected is not None and stored.shape != expected.shape
    if is_resized and isinstance(network, VisionTransformer):
        return checkpoint_filter_fn(state, network)
    return state
