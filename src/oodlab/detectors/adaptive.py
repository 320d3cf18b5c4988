"""Detectors that `oodlab calibrate` can adapt to new images, using only their stored state."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import FittedDetector

type AdaptationInputs = Sequence[Tensor]  # tensors (N, D) on the CPU, with one row per image


class Adaptation(NamedTuple):
    """A new detector. Each score (N,) comes from a fit without that image, so the ID scores can set a threshold."""

    detector: FittedDetector
    id_scores: Tensor
    example_scores: Tensor


class Comparison(NamedTuple):
    """N new images beside the training images, after a shift was removed that OOD images among them do not affect."""

    scores: Tensor  # (N,)
    distances: Tensor  # (N,), to the nearest training image
    training_distances: Tensor  # of each training image to the nearest outside its group
    is_copy: Tensor  # (N,), whether the image is too near a training image to be another one
    shift: float  # its length in the features, relative to the training images' distance from their mean


class AdaptiveDetector(FittedDetector):
    """A fitted detector that can learn from unlabeled ID images and OOD examples without its training data."""

    def select_adaptation_inputs(self, evidence: Evidence) -> AdaptationInputs:
        """Return the part of `evidence` that the other two methods require."""
        raise NotImplementedError

    def adapt_to_images(self, id_inputs: AdaptationInputs, example_inputs: AdaptationInputs) -> Adaptation:
        """The images must be distinct, and new to the detector. Earlier examples are kept, and `self` is unchanged."""
        raise NotImplementedError

    def compare_to_training(self, id_inputs: AdaptationInputs) -> Comparison | None:
        """Return None if the detector holds no training embeddings to compare with."""
        return None
