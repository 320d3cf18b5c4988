"""Detectors that are fitted to the training images, and the inputs of their `fit`."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from oodlab.data.image_set import ImageSet
from oodlab.detectors.base import Detector, Evidence
from oodlab.detectors.moments import Moments
from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier

DEFAULT_SAMPLE_SIZE = 50_000  # training images whose features a detector stores


@dataclass(frozen=True)
class Needs:
    """The inputs that a detector's `fit` requires, by their names in `Evidence`.

    Attributes:
        moments: Vectors whose class means and covariances are accumulated over all training images.
        sample: Tensors that are kept for a seeded sample of the training images.
        sample_size: The maximum number of images in that sample.
        validation: Whether `fit` also requires the ID and OOD validation images.
    """

    moments: tuple[str, ...] = ()
    sample: tuple[str, ...] = ()
    sample_size: int = 0
    validation: bool = False


class EvidenceExtractor(Protocol):
    """Runs the shared pass over `images`, and yields the evidence one chunk at a time, on the CPU."""

    def __call__(
        self, images: ImageSet, layers: Sequence[str], encoders: Mapping[str, Classifier] | None = None
    ) -> Iterator[Evidence]: ...


@dataclass(frozen=True)
class FitData:
    """The argument of `FittedDetector.fit`: the results of one pass over the training images, on the CPU.

    Attributes:
        classifier: The classifier that the detector is attached to.
        moments: The statistics for each name in `Needs.moments`.
        sample: A tensor (M, ...) for each name in `Needs.sample`, and "labels". Any prefix is a random sample too.
        sampled: The images of `sample`.
        extract_evidence: Runs the shared pass over other images.
        validation: The ID validation images.
        outliers: The OOD validation sets.
    """

    classifier: Classifier
    moments: Mapping[str, Moments]
    sample: Mapping[str, Tensor]
    sampled: ImageSet
    extract_evidence: EvidenceExtractor
    validation: ImageSet | None = None
    outliers: Sequence[ImageSet] = ()


class FittedState(nn.Module):
    """Registers each attribute that is annotated as `Tensor` as a buffer, which is empty until fitted or loaded."""

    def __init__(self) -> None:
        super().__init__()
        for base_class in type(self).__mro__[: type(self).__mro__.index(FittedState)]:
            for name, annotation in inspect.get_annotations(base_class, eval_str=True).items():
                if annotation is Tensor:
                    self.register_buffer(name, torch.empty(0))


class FittedDetector(FittedState, Detector):
    """Base class of detectors that use training images. `needs` declares the inputs, and `fit` sets the buffers."""

    is_optional: ClassVar[bool] = False  # True for a default detector that a run may drop if there are too few images
    is_stale = False  # True once loaded, if the user code that it was fitted with has changed or is unknown

    @property
    def needs(self) -> Needs:
        raise NotImplementedError

    def download_weights(self) -> None:
        """Download any pretrained weights that `fit` requires, so that a failure precedes the long-running work."""

    def use_trained_detectors(self, detectors: Sequence[Detector]) -> None:
        """Receive the run's other detectors before `fit`, to use any of their scores as an input."""

    def fit(self, fit_data: FitData) -> None:
        raise NotImplementedError

    def is_reusable(self, requested: Detector, outliers: Sequence[ImageSet], test_sets: Sequence[ImageSet]) -> bool:
        """Return whether this stored fit can replace fitting `requested` to `outliers`, for a test on `test_sets`."""
        is_same_detector = type(self) is type(requested) and self.settings == requested.settings
        return is_same_detector and self.ready and not self.is_stale

    @property
    def fitted_class_count(self) -> int | None:
        """The number of classes in the fit data, if the detector records it. It rejects images of other classes."""
        return None

    @property
    def ready(self) -> bool:
        return all(buffer.shape != (0,) for buffer in self.buffers())

    def __call__(self, evidence: Evidence) -> Tensor:
        if not self.ready:
            raise OodlabError(f"{type(self).__name__} has not been fitted: call fit() before scoring.")
        return super().__call__(evidence)
