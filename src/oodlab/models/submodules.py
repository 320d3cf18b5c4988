"""Parts of a classifier as separate modules, for code that expects a network split into an encoder and a head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier, use_eval_mode
from oodlab.models.heads import HeadLayer, compute_affine_map, get_head_blocks, replace_head
from oodlab.models.readout import expand_single_logit, pad_batch


def copy_linear_head(classifier: Classifier) -> nn.Linear:
    """Return the map from features (N, D) to logits (N, C) as a frozen `nn.Linear`, or raise if it is not linear."""
    classifier.require_head()
    activations = classifier.extract_example_activations()  # also updates a pruned head's `weight`
    features, logits = activations["features"], activations["logits"]
    with use_eval_mode(classifier):
        affine_maps = [
            compute_affine_map(block) for block in get_head_blocks(classifier.network, classifier.readout.heads)
        ]
        if weights := [affine_map[0] for affine_map in affine_maps if affine_map]:
            # Parallel heads are averaged. They share one input, or each reads its own part of the features.
            is_shared = all(weight.shape[1] == features.shape[1] for weight in weights)
            weight = (torch.stack(weights).sum(0) if is_shared else torch.cat(weights, 1)) / len(weights)
            bias = torch.stack([affine_map[1] for affine_map in affine_maps if affine_map]).mean(0)
            weight = expand_single_logit(weight.T, len(classifier.classes)).T.contiguous()
            bias = expand_single_logit(bias[None], len(classifier.classes))[0]
            is_compatible = weight.shape == (logits.shape[1], features.shape[1])
            if is_compatible and torch.allclose(F.linear(features, weight, bias), logits, atol=1e-3):
                linear = nn.Linear(weight.shape[1], len(weight), device="meta")
                linear.load_state_dict({"weight": weight.cpu(), "bias": bias.cpu()}, assign=True)
                return linear.requires_grad_(False)
    raise OodlabError(f"The logits are not a linear function of the features, with the head '{classifier.head_name}'.")


def install_linear_head(classifier: Classifier) -> HeadLayer:
    """Make the logits the output of one new plain layer, and return that layer for a linear probe to fit.

    Whatever follows the head in the network is bypassed: a second head, a temperature, or SqueezeNet's ReLU.
    """
    name = classifier.require_head()
    if not classifier.readout.replaces_head:
        replace_head(classifier.network, name, len(classifier.classes))
        classifier.readout = replace(classifier.readout, heads=[name], logits=name, replaces_head=True)
    copy_linear_head(classifier)  # raises if `readout.features` is not the head's input
    return cast(HeadLayer, classifier.head)


class FeatureExtractor(nn.Module):
    """Maps pixels (N, channels, H, W) to the features (N, D) of `classifier`."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classifier.extract_activations(pixels)["features"]


class NetworkSegment(nn.Module):
    """Segment `index` of a chain from pixels, through the output of each layer in `names`, to the logits.

    A network cannot be split at an arbitrary layer, so segment 0 runs all of it and stores the outputs in
    `activations`, which the other segments read.
    """

    def __init__(
        self, classifier: Classifier, names: Sequence[str], index: int, activations: dict[str, Tensor]
    ) -> None:
        super().__init__()
        self.classifier, self.names, self.index, self.activations = classifier, names, index, activations

    @classmethod
    def build_chain(cls, classifier: Classifier, layers: Sequence[str]) -> list[NetworkSegment]:
        classifier.extract_example_activations(layers)
        activations: dict[str, Tensor] = {}
        return [cls(classifier, [*layers, "logits"], index, activations) for index in range(len(layers) + 1)]

    def forward(self, inputs: Tensor) -> Tensor:
        if self.index == 0:
            self.activations.update(self.classifier.extract_activations(inputs, self.names[:-1]))
        return self.activations[self.names[self.index]]


class NetworkTail(nn.Module):
    """Maps an output of `layer` to the logits (N, C) of `classifier`. No skip connection may bypass `layer`."""

    def __init__(self, classifier: Classifier, layer: str) -> None:
        super().__init__()
        self.classifier, self.layer = classifier, layer

    def forward(self, output: Tensor) -> Tensor:
        with self.classifier.get_layer(self.layer).register_forward_hook(lambda *_: pad_batch(output).clone()):
            return self.classifier(self.classifier.create_example_pixels())[: len(output)]
