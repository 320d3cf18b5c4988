"""Finds a network's state dict in the content of a checkpoint, however its author nested and prefixed it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from oodlab.errors import OodlabError

KEY_SUBSTITUTIONS = (
    (r"(?<![^.])(module|_orig_mod)\.", ""),  # DataParallel and torch.compile
    (r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),  # torchvision's published DenseNet files
    (r"\.mlp\.linear_1\.", ".mlp.0."),  # torchvision's published ViT files
    (r"\.mlp\.linear_2\.", ".mlp.3."),
    (r"(layer\d\.\d+)\.shortcut\.(\d)\.", r"\1.downsample.\2."),  # OpenOOD's ResNet-18 for 32 × 32 images
    (r"(block\d)\.layer\.(\d+)\.", r"\1.\2."),  # the wide ResNets of OpenOOD and ODIN
    (r"\.convShortcut\.", ".shortcut."),
)

StateDict = dict[str, Tensor]


def select_state(
    content: Any, network: nn.Module, source: Path | str, key: str | None = None, new_heads: Sequence[str] = ()
) -> StateDict:
    """Find the state dict of `network` in a file's `content`, at any nesting depth and under any prefix.

    Args:
        source: The file, for messages.
        key: The nesting and prefix, joined by dots. Required if several entries match with different values.
        new_heads: Layers that the file need not contain.
    """
    names = {_normalize_key(name): name for name in network.state_dict()}
    parameters = dict(network.named_parameters())
    required = {name for name in parameters if not is_in_layers(name, new_heads)} or set(parameters)
    candidates = dict(_iterate_candidates(content, names, parameters))
    if not candidates:
        raise OodlabError(f"{source} contains no named tensors.")
    complete = {name: state for name, state in candidates.items() if required <= state.keys()}
    choices = " or ".join(f"model.weights_key={name or '.'}" for name in complete or candidates)
    if key is not None:
        if (state := candidates.get(key.strip("."))) is None:
            raise OodlabError(f"{source} has no weights under '{key}'. Set {choices}.")
    else:
        state, *others = complete.values() or [max(candidates.values(), key=lambda state: len(required & state.keys()))]
        if not all(state[name].equal(other[name]) for other in others for name in state.keys() & other.keys()):
            raise OodlabError(
                f"{source} contains several sets of weights for this network, such as plain and EMA ones. "
                f"Select one with {choices}."
            )
    # An EMA entry may hold parameters only. It then shares the buffers of the plain entry.
    buffers = {name: tensor for other in complete.values() for name, tensor in other.items()}
    return {name: buffers[name] for name, _ in network.named_buffers() if name in buffers} | state


def _normalize_key(key: str) -> str:
    for pattern, replacement in KEY_SUBSTITUTIONS:
        key = re.sub(pattern, replacement, key)
    return key


def is_in_layers(key: str, layers: Sequence[str]) -> bool:
    return key.startswith(tuple(f"{layer}." for layer in layers))


def _iterate_candidates(
    content: Any, names: Mapping[str, str], parameters: Mapping[str, Tensor], location: str = ""
) -> Iterator[tuple[str, StateDict]]:
    """Yield `(key, state)` for each prefix in each nested mapping. `names` maps normalized keys to the network's."""
    if isinstance(content, list) and re.search("ema|shadow", location):  # torch_ema and diffusers store a list
        shapes = [getattr(item, "shape", None) for item in content]
        if shapes == [parameter.shape for parameter in parameters.values()]:
            yield location.strip("."), dict(zip(parameters, content, strict=True))
    if not isinstance(content, Mapping):
        return
    tensors = {_normalize_key(str(key)): value for key, value in content.items() if isinstance(value, Tensor)}
    tensors = _apply_pruning_masks(tensors, names)
    prefixes = _find_prefixes(tensors, {name for name in names if names[name] in parameters})
    for prefix in prefixes:
        nested = tuple(other for other in prefixes if other.startswith(prefix) and other != prefix)
        keys = {
            key.removeprefix(prefix): key for key in tensors if key.startswith(prefix) and not key.startswith(nested)
        }
        yield (location + prefix).strip("."), {names.get(name, name): tensors[key] for name, key in keys.items()}
    for key, value in content.items():
        yield from _iterate_candidates(value, names, parameters, f"{location}{key}.")


def _find_prefixes(tensors: StateDict, names: set[str]) -> list[str]:
    """Return the prefixes under which `tensors` has the most of `names`, such as "model." in a Lightning checkpoint."""
    counts = Counter({"": 0} if tensors else {})
    for key in tensors:
        starts = (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        counts.update(key[:start] for start in starts if key[start:] in names)
    return [prefix for prefix, count in counts.items() if count == max(counts.values())]


def _apply_pruning_masks(tensors: StateDict, names: Mapping[str, str]) -> StateDict:
    """Merge `torch.nn.utils.prune`'s NAME_orig and NAME_mask into NAME, unless the network is pruned too."""
    if not any(name.endswith("_orig") for name in names):
        for key in [key.removesuffix("_orig") for key in tensors if key.endswith("_orig")]:
            if f"{key}_mask" in tensors:
                tensors[key] = tensors.pop(f"{key}_orig") * tensors.pop(f"{key}_mask")
    return tensors
