"""Caches a frozen backbone's outputs per image, so that they survive a new head, new classes and added images."""

import hashlib
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oodlab.models.classifier import Classifier, hash_weights
from oodlab.models.stages import PATCH_SUFFIX, SUMMARY_SUFFIX
from oodlab.scoring.cache import Cache

FINGERPRINT_LENGTH = 4  # values of each example output that are in the key


class EmbeddingCache:
    """Gives the outputs of `Classifier.extract_activations`, and runs the network only on images that are not cached.

    Args:
        classifier: One for which `is_applicable` holds. Its head is copied.
        layers: The embeddings to return with the features and logits.
        cache: Where the entries are stored.
        context: The device and dtype, which are part of the key.
    """

    def __init__(self, classifier: Classifier, layers: Sequence[str], cache: Cache, context: str) -> None:
        head, self.cache = cast(nn.Linear, classifier.head), cache
        self.weight, self.bias = (tensor.detach().cpu().clone() for tensor in (head.weight, head.bias))
        example = classifier.extract_example_activations(layers)
        self.names = ["features", *layers]
        fingerprint = [example[name][0, :FINGERPRINT_LENGTH].round(decimals=2).tolist() for name in self.names]
        self.key_prefix = (
            f"embeddings {torch.__version__} {context} {classifier.architecture} {classifier.preprocessing.mean} "
            f"{classifier.preprocessing.std} {hash_weights(classifier.network, classifier.head_name)} "
            f"{self.names} {fingerprint}"
        )

    @staticmethod
    def is_applicable(classifier: Classifier, layers: Sequence[str]) -> bool:
        """The logits must be a linear probe's, and the code a library's, since the key does not cover it."""
        return (
            classifier.readout.replaces_head
            and classifier.architecture.name in ("timm", "torchvision", "transformers")
            and isinstance(classifier.head, nn.Linear)
            and classifier.head.bias is not None
            and bool(layers)
            and all(name.endswith((PATCH_SUFFIX, SUMMARY_SUFFIX)) for name in layers)
        )

    def get_outputs(self, pixels: Tensor, run_network: Callable[[Tensor], dict[str, Tensor]]) -> dict[str, Tensor]:
        pixels = pixels.cpu()
        hashes = (hashlib.sha256(image.contiguous().numpy().data).hexdigest() for image in pixels)
        keys = [f"{self.key_prefix} {list(pixels.shape[1:])} {pixel_hash}" for pixel_hash in hashes]
        entries = [self.cache.get(key) or {} for key in keys]
        if missing_indices := [index for index, entry in enumerate(entries) if not entry]:
            computed = {name: values.cpu() for name, values in run_network(pixels[missing_indices]).items()}
            for row, index in enumerate(missing_indices):
                entries[index] = {name: computed[name][row].clone() for name in self.names}
                self.cache.put(keys[index], entries[index])
        outputs = {name: torch.stack([entry[name] for entry in entries]) for name in self.names}
        return outputs | {"logits": F.linear(outputs["features"], self.weight, self.bias)}
