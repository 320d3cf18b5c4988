"""Describes how logits and features are read from a network, and implements the tensor operations for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Readout:
    """Where a `Classifier` reads its network. Stored in `model.json`; each default is version 0.2.0's behavior.

    Attributes:
        heads: The layers that produce the logits. Their inputs are the features. A distilled network has two.
        features: A layer whose output replaces the heads' inputs as the features.
        logits: A layer whose output replaces the network's return value, for example to skip a final softmax.
        output_key: The index or key of the logits, if the network returns several values.
        pooled: A head is applied at every position, so its input and output are averaged over positions.
        replaces_head: The head is a plain linear layer, whatever type the architecture builds.
        forces_gradient: `detach()` and `no_grad()` in the network are ignored if the pixels require a gradient.
    """

    heads: Sequence[str] = ()
    features: str | None = None
    logits: str | None = None
    output_key: int | str | None = None
    pooled: bool = False
    replaces_head: bool = False
    forces_gradient: bool = False


class ForcedGradientMode(TorchFunctionMode):
    """Records every operation for autograd, also inside `torch.no_grad()` and across `detach()`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.detach, torch.detach):
            return args[0]
        with torch.enable_grad():
            return func(*args, **kwargs or {})


def select_output(output: Any, key: int | str | None) -> Any:
    """Return `output[key]`. Without `key`: `output` itself, its member named "logits", or its first element."""
    if key is not None:
        return output[key]
    if isinstance(output, Tensor | fx.Proxy):
        return output
    if isinstance(output, Mapping):
        return output["logits"]
    return output.logits if hasattr(output, "logits") else output[0]


def find_output_key(output: Any, class_count: int) -> int | str | None:
    """Return the key of the only tensor with `class_count` values per image, if `select_output` needs one."""
    if not isinstance(output, tuple | list | Mapping) or hasattr(output, "logits"):
        return None
    members = dict(output) if isinstance(output, Mapping) else dict(enumerate(output))
    keys = [
        key for key, value in members.items() if isinstance(value, Tensor) and value.shape[1:].numel() == class_count
    ]
    return keys[0] if len(keys) == 1 and "logits" not in members else None


# The remaining functions branch on shapes, so their callers register them with `fx.wrap`.


def flatten_samples(batch: Tensor) -> Tensor:
    """(N, ...) or (N,) to (N, K)."""
    return batch.flatten(1) if batch.ndim > 1 else batch[:, None]


def average_positions(batch: Tensor, channels_first: bool) -> Tensor:
    """(N, C, ...) or (N, ..., C) to (N, C)."""
    if batch.ndim == 2:
        return batch
    return batch.flatten(2).mean(2) if channels_first else batch.flatten(1, -2).mean(1)


def expand_single_logit(logits: Tensor, class_count: int) -> Tensor:
    """Map a binary classifier's logit z (N, 1) to [−z/2, z/2], whose softmax is [1 − σ(z), σ(z)].

    With [0, z], max_logit and energy would give the lowest scores to the most confident images of class 0.
    """
    return torch.cat([-logits, logits], 1) / 2 if class_count == 2 and logits.shape[1] == 1 else logits


def pad_batch(batch: Tensor) -> Tensor:
    """Repeat a single sample, so that `squeeze()` keeps the batch dimension. An exported graph always pads."""
    return torch.cat([batch, batch[:1]]) if torch.compiler.is_exporting() or len(batch) == 1 else batch


def remove_padding(output: Tensor, batch: Tensor) -> Tensor:
    """Return the rows of `output` that belong to `batch`, the argument of `pad_batch`."""
    return output[:-1] if torch.compiler.is_exporting() or len(batch) == 1 else output
