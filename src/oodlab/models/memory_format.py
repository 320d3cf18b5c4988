"""Selects a classifier's memory format for training."""

import torch

from oodlab.models.classifier import Classifier


def use_channels_last(classifier: Classifier) -> None:
    """Convert the weights to the faster channels-last format, unless the network's code fails on it."""
    try:
        classifier.to(memory_format=torch.channels_last).extract_example_activations()
    except RuntimeError:
        classifier.to(memory_format=torch.contiguous_format)
