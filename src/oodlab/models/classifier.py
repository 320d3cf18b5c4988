"""The classifier: a network together with its preprocessing, class names and readout."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from oodlab.data.image_set import ImageSet
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.training_record import Role, TrainingRecord
from oodlab.errors import OodlabError, summarize_error
from oodlab.models.architectures import Architecture
from oodlab.models.code_digest import compute_code_digest
from oodlab.models.heads import HeadLayer, find_heads, get_head_blocks, get_head_width, replace_head, widen_head
from oodlab.models.readout import (
    ForcedGradientMode,
    Readout,
    average_positions,
    expand_single_logit,
    find_output_key,
    flatten_samples,
    pad_batch,
    remove_padding,
    select_output,
)
from oodlab.models.stages import (
    PATCH_SUFFIX,
    SUMMARY_SUFFIX,
    find_main_stages,
    summarize_activations,
    summarize_patches,
)
from oodlab.models.unwrapping import unwrap_network

# These functions branch on shapes, which are unknown during tracing.
for name in ("average_positions", "expand_single_logit", "flatten_samples", "pad_batch", "remove_padding"):
    fx.wrap(name)
fx.wrap("summarize_activations")


class Classifier(nn.Module):
    """Maps pixels (N, channels, H, W) in [0, 1] to logits (N, C), and exposes features (N, D) and inner layers.

    Args:
        network: Maps normalized images to C logits, or to one logit if C is 2.
        preprocessing: The input size, and the mean and std that `forward` normalizes with.
        classes: The C class names, in the order of the logits.
        architecture: How to rebuild `network` when a saved model is loaded.
        head_name: The layer whose input is the features. By default it is detected.
        features_name: A layer whose output is the features instead.
        resize_head: Replace heads of another width than C by untrained ones.
        readout: A saved model's readout, which takes precedence over detection. `network` is then not unwrapped.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        classes: Sequence[str],
        architecture: Architecture,
        head_name: str | None = None,
        features_name: str | None = None,
        resize_head: bool = False,
        readout: Readout | None = None,
    ) -> None:
        super().__init__()
        self.network = network if readout else unwrap_network(network)
        self.preprocessing = preprocessing
        self.classes = list(classes)
        self.architecture = architecture
        self.training_record = TrainingRecord()
        self.register_buffer("mean", torch.tensor(preprocessing.mean).float().view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(preprocessing.std).float().view(-1, 1, 1), persistent=False)
        self.pads_batch = False
        pixels = self.create_example_pixels()
        with use_eval_mode(self), _translate_input_errors(pixels, "its input"):
            output = self._call_network(pixels)
            output_key = readout.output_key if readout else find_output_key(output, len(classes))
            width = flatten_samples(select_output(output, output_key)).shape[1]
            self.readout = Readout(features=features_name, output_key=output_key)
            is_single_logit = width == 1 and len(classes) == 2
            must_resize = resize_head and width != len(classes) and not is_single_logit
            if must_resize or not readout:
                self._detect_heads(pixels, head_name, must_resize)
        self.readout = readout or self.readout
        if self.readout.replaces_head:
            replace_head(self.network, self.readout.heads[0], len(classes))
        self.check_input(pixels)
        try:
            self.check_input(pixels[:1])
        except OodlabError:  # typically a `squeeze()` that removes the batch dimension
            self.pads_batch = True

    def forward(self, pixels: Tensor) -> Tensor:
        if self.pads_batch:
            return remove_padding(self._compute_logits(pad_batch(pixels)), pixels)
        return self._compute_logits(pixels)

    def compute_raw_output(self, pixels: Tensor) -> Tensor:
        """Return the output (N, K) that the readout selects, before a single logit is expanded to two."""
        if not self.readout.logits:
            return flatten_samples(select_output(self._run_network(pixels), self.readout.output_key))
        layer, outputs = self.get_layer(self.readout.logits), []
        with layer.register_forward_hook(lambda module, inputs, output: outputs.append(output.clone())):
            self._run_network(pixels)
        return self._convert_to_vectors(layer, outputs[-1])

    def extract_activations(self, pixels: Tensor, layers: Sequence[str] = ()) -> dict[str, Tensor]:
        """Return "logits" (N, C), "features" (N, D) and each of `layers`: NAME, NAME:summary or NAME:patches."""
        activations: dict[str, Tensor] = {}
        head_inputs: dict[nn.Module, Tensor] = {}

        def record_output(key: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
            if key.endswith(PATCH_SUFFIX):
                activations[key] = summarize_patches(self.network, output)
            else:  # the clone protects against a later in-place operation
                activations[key] = summarize_activations(output) if key.endswith(SUMMARY_SUFFIX) else output.clone()

        def record_input(module: nn.Module, inputs: Any, output: Tensor) -> None:
            head_inputs[module] = inputs[0]

        with ExitStack() as hooks:
            for name in layers:
                layer = self.get_layer(name.removesuffix(SUMMARY_SUFFIX).removesuffix(PATCH_SUFFIX))
                hooks.enter_context(layer.register_forward_hook(partial(record_output, name)))
            if self.readout.features:
                layer = self.get_layer(self.readout.features)
                hooks.enter_context(layer.register_forward_hook(partial(record_output, "features")))
            else:
                for block in get_head_blocks(self.network, self.readout.heads):
                    hooks.enter_context(block.register_forward_hook(record_input))
            activations["logits"] = self._compute_logits(pad_batch(pixels) if self.pads_batch else pixels)
        if head_inputs:
            distinct = {id(tensor): self._convert_to_vectors(block, tensor) for block, tensor in head_inputs.items()}
            activations["features"] = torch.cat(list(distinct.values()), 1)
        activations["features"] = activations.get("features", activations["logits"][:, :0]).flatten(1)
        if self.pads_batch:
            return {name: remove_padding(tensor, pixels) for name, tensor in activations.items()}
        return activations

    @property
    def head_name(self) -> str | None:
        return next(iter(self.readout.heads), None)

    @property
    def head(self) -> nn.Module:
        return self.get_layer(self.require_head())

    def require_head(self) -> str:
        """Return the first head's name."""
        if self.head_name is None:
            raise OodlabError("No head was detected in the network. Name its last linear layer with model.head=.")
        return self.head_name

    def match_head_width(self, state: Mapping[str, Tensor], prefix: str = "") -> None:
        """Give a binary classifier's heads the width, 1 or 2, that they have in the state dict to be loaded."""
        for name in self.readout.heads if len(self.classes) == 2 else ():
            head, weight = self.get_layer(name), state.get(f"{prefix}{name}.weight")
            if weight is not None and isinstance(head, HeadLayer) and {get_head_width(head), len(weight)} == {1, 2}:
                replace_head(self.network, name, len(weight))

    def add_classes(self, names: Sequence[str]) -> None:
        """Append untrained logits. The others keep their indices and weights, unless they were a single logit."""
        is_single_logit = get_head_width(cast(HeadLayer, self.head)) < len(self.classes)
        self.classes += names
        for name in self.readout.heads:
            (replace_head if is_single_logit else widen_head)(self.network, name, len(self.classes))
        self.check_input(self.create_example_pixels())

    def require_features(self) -> None:
        if not (self.readout.heads or self.readout.features):
            raise OodlabError(
                "This detector reads features, and no head was detected. Set model.head= or model.features=."
            )

    def find_stages(self) -> list[str]:
        with use_eval_mode(self):
            return find_main_stages(self.network, self.create_example_pixels(), self.readout.heads)

    def get_layer(self, name: str) -> nn.Module:
        try:
            return self.network.get_submodule(name)
        except AttributeError:
            children = ", ".join(child for child, _ in self.network.named_children())
            raise OodlabError(f"The network has no layer '{name}'. Its top-level layers are: {children}.") from None

    def create_example_pixels(self) -> Tensor:
        """Return a constant batch of two noise images."""
        pixels = torch.rand(2, *self.preprocessing.shape, generator=torch.Generator().manual_seed(0))
        return pixels.to(self.mean.device)

    def extract_example_activations(self, layers: Sequence[str] = ()) -> dict[str, Tensor]:
        with use_eval_mode(self):
            return self.extract_activations(self.create_example_pixels(), layers)

    def check_input(self, pixels: Tensor, input_name: str = "its input") -> None:
        """Raise unless the network maps `pixels` to one logit per class. `input_name` is for the message."""
        with use_eval_mode(self), _translate_input_errors(pixels, input_name):
            activations = self.extract_activations(pixels)
            if any(len(tensor) != len(pixels) for tensor in activations.values()):
                raise ValueError("the first dimension of its logits or features is not the batch size")
        if (output_count := activations["logits"].shape[1]) != len(self.classes):
            raise OodlabError(
                f"The network returns {output_count} outputs per image for {input_name}, "
                f"but there are {len(self.classes)} classes."
            )

    def record_images(self, role: Role, *sets: ImageSet) -> None:
        """Add `sets` to `training_record`, which is saved with the weights and keeps them out of later tests."""
        self.training_record = self.training_record.add_images(role, *sets)

    def compute_digest(self) -> str:
        """Return a hash of the weights, attributes and code. The example logits cover other inputs, such as files."""
        logits = self.extract_example_activations()["logits"].round(decimals=2).tolist()
        with use_eval_mode(self):
            return compute_code_digest((self, logits))

    def _detect_heads(self, pixels: Tensor, head_name: str | None, must_resize: bool) -> None:
        """Heads that run in parallel with `head_name` are resized with it, but do not contribute features."""
        heads, pooled = find_heads(self.network, partial(self.compute_raw_output, pixels))
        if head_name and head_name not in heads:
            self.get_layer(head_name)  # raises if there is no such layer
            heads, pooled = [head_name], False
        for name in heads if must_resize else ():
            replace_head(self.network, name, len(self.classes))
        self.readout = replace(self.readout, heads=[head_name] if head_name else heads, pooled=pooled)

    def _compute_logits(self, pixels: Tensor) -> Tensor:
        return expand_single_logit(self.compute_raw_output(pixels), len(self.classes))

    def _run_network(self, pixels: Tensor) -> Any:
        if self.readout.forces_gradient and pixels.requires_grad:
            with ForcedGradientMode():
                return self._call_network(pixels)
        return self._call_network(pixels)

    def _call_network(self, pixels: Tensor) -> Any:
        inputs = (pixels - self.mean) / self.std
        inputs = inputs.flip(1) if self.preprocessing.bgr else inputs
        # Contiguous strides, because a network that calls view() fails on any others.
        return self.network(inputs.clone(memory_format=torch.contiguous_format))

    def _convert_to_vectors(self, head: nn.Module, batch: Tensor) -> Tensor:
        return average_positions(batch, isinstance(head, nn.Conv2d)) if self.readout.pooled else flatten_samples(batch)


@contextmanager
def _translate_input_errors(pixels: Tensor, input_name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, AssertionError, LookupError, TypeError, AttributeError) as error:
        shape = "×".join(map(str, pixels.shape[1:]))
        raise OodlabError(
            f"The network does not fit {input_name}, of shape {shape}: {summarize_error(error)}"
        ) from error


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Disable gradients and set eval mode. Each layer's own mode is restored on exit."""
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def hash_weights(module: nn.Module, excluded_layer: str | None = None) -> str:
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        if name.rpartition(".")[0] != excluded_layer:
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
