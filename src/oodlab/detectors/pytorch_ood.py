"""An adapter for the classification detectors of pytorch-ood."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import DEFAULT_SAMPLE_SIZE, FitData, FittedDetector, Needs
from oodlab.errors import OodlabError, require_choice, require_number, summarize_error
from oodlab.models.classifier import Classifier
from oodlab.models.submodules import FeatureExtractor, NetworkSegment, NetworkTail, copy_linear_head
from oodlab.models.unwrapping import copy_module

BATCH_SIZE = 16
INPUT_KINDS = ("logits", "features", "feature_maps", "structured")  # suffixes of the `predict_` methods


class PytorchOod(FittedDetector):
    """Adapts a pytorch-ood detector: supplies its model, encoder, head or weights, and negates its outlier scores (N,).

    A detector of logits or features runs on the shared pass. It stores those of the training sample, and is refitted
    from them after loading. A detector that is fitted on images or feature maps cannot be saved.

    Args:
        name: A class name in `pytorch_ood.detector`, whose docstring gives the formula and the paper.
        inner: The layers for a detector of feature maps. With none, it receives the features as (N, D, 1, 1).
        sample_size: The maximum number of training images.
        **options: Passed to the class's constructor.
    """

    inputs: Tensor
    labels: Tensor

    def __init__(
        self, name: str, inner: list[str] | None = None, sample_size: int = DEFAULT_SAMPLE_SIZE, **options: Any
    ):
        super().__init__()
        require_number("sample_size", sample_size, 1, whole=True)
        self.name, self.options, self.inner, self.sample_size = name, options, inner or [], sample_size
        self._detector_class = _import_detector_class(name)
        self.grid = self._detector_class.hyperparameter_space  # type: ignore[misc]
        supported_kinds = (kind for kind in INPUT_KINDS if hasattr(self._detector_class, f"predict_{kind}"))
        self._input_kind = next(supported_kinds, "pixels")
        if self._input_kind == "structured" and not self.inner:
            raise OodlabError(f"{name} reads several layers. Name them, as in 'inner=[block1,block2,block3]'.")
        reads_vectors = self._input_kind in ("logits", "features") or (
            self._input_kind == "feature_maps" and not self.inner
        )
        self._vector_name = ("logits" if self._input_kind == "logits" else "features") if reads_vectors else None
        self._is_fitted = False

    @property
    def settings(self) -> dict[str, Any]:
        parameters = inspect.signature(self._detector_class).parameters
        defaults = {name: parameters[name].default for name in self.grid}
        return {"name": self.name, "inner": self.inner, "sample_size": self.sample_size} | defaults | self.options

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(self.inner) if self._input_kind in ("feature_maps", "structured") else ()

    @property
    def needs(self) -> Needs:
        if not self._detector_class.requires_fit:
            return Needs()
        return Needs(sample=(self._vector_name,) if self._vector_name else (), sample_size=self.sample_size)

    @property
    def requires_gradient(self) -> bool:
        return self._input_kind == "pixels" and "eps" in inspect.signature(self._detector_class).parameters

    @property
    def ready(self) -> bool:
        return self._is_fitted or not self._detector_class.requires_fit or bool(len(self.labels))

    @property
    def savable(self) -> bool:
        return bool(self._vector_name) or not self._detector_class.requires_fit

    @property
    def exportable(self) -> bool:
        return False

    def attach(self, classifier: Classifier) -> None:
        classifier_copy = copy_module(classifier).eval().requires_grad_(self._input_kind == "pixels")
        factories = self._build_argument_factories(classifier_copy)
        parameter_names = [name for name in inspect.signature(self._detector_class).parameters if name in factories]
        arguments = {name: factories[name]() for name in parameter_names} | self.options
        self._detector = self._call_library(partial(self._detector_class, **arguments))
        self._is_fitted = not self._detector_class.requires_fit

    def fit(self, fit_data: FitData) -> None:
        if not self._detector_class.requires_fit:
            return
        if self._vector_name:
            self.inputs, self.labels = (
                fit_data.sample[name][: self.sample_size] for name in (self._vector_name, "labels")
            )
            self._fit_on_vectors()
            return
        images, labels = fit_data.sampled.take_first(self.sample_size), fit_data.sample["labels"][: self.sample_size]
        if self.name == "MultiMahalanobis":  # its own fit would run the network once for each layer
            means = [
                [evidence[layer].mean((2, 3)) for layer in self.inner]
                for evidence in fit_data.extract_evidence(images, self.inner)
            ]
            fit = partial(
                _move_detector(self._detector, "cpu").fit_structured,
                [*map(torch.cat, zip(*means, strict=True))],
                labels,
            )
        else:
            row_indices: Any = range(len(labels))
            loader = DataLoader(
                row_indices,
                BATCH_SIZE,
                collate_fn=lambda indices: (images.read_pixels(np.array(indices)), labels[indices]),
            )
            fit = partial(_move_detector(self._detector, "cpu").fit, loader)
        self._call_library(fit)
        self._is_fitted = True

    def forward(self, evidence: Evidence) -> Tensor:
        if not self._is_fitted:
            self._fit_on_vectors()
        _move_detector(self._detector, evidence.logits.device)
        return -self._call_library(partial(self._compute_outlier_scores, evidence)).detach().to(evidence.logits.device)

    def _compute_outlier_scores(self, evidence: Evidence) -> Tensor:
        detector, feature_maps = self._detector, [evidence.layers[name] for name in self.layers]
        if self._vector_name:
            return getattr(detector, f"predict_{self._input_kind}")(self._reshape_vectors(evidence[self._vector_name]))
        if self._input_kind == "feature_maps":
            return detector.predict_feature_maps(feature_maps[0])
        if self.name == "Gram":
            return detector.predict_structured(evidence.logits, feature_maps)
        if self.name == "MultiMahalanobis":
            return detector.predict_structured(feature_maps)
        with torch.enable_grad():
            return torch.cat([detector(batch.clone()).detach() for batch in evidence.pixels.split(BATCH_SIZE)])

    def _fit_on_vectors(self) -> None:
        fit = getattr(_move_detector(self._detector, "cpu"), f"fit_{self._input_kind}")
        self._call_library(partial(fit, self._reshape_vectors(self.inputs.cpu()), self.labels.cpu()))
        self._is_fitted = True

    def _reshape_vectors(self, vectors: Tensor) -> Tensor:
        return vectors[..., None, None] if self._input_kind == "feature_maps" else vectors

    def _build_argument_factories(self, classifier: Classifier) -> dict[str, Callable[[], Any]]:
        """Return a factory for each parameter name that pytorch-ood's constructors use."""
        segments = NetworkSegment.build_chain(classifier, self.inner)

        def build_head() -> nn.Module:
            if self._input_kind == "structured":
                return segments[-1]
            if self._input_kind != "feature_maps":
                return copy_linear_head(classifier)
            return (
                NetworkTail(classifier, self.inner[0])
                if self.inner
                else nn.Sequential(nn.Flatten(), copy_linear_head(classifier))
            )

        return {
            "model": lambda: segments[:-1] if self._input_kind == "structured" else classifier,
            "encoder": lambda: FeatureExtractor(classifier),
            "backbone": lambda: segments[0],
            "feature_layers": lambda: segments[:-1],
            "layers": lambda: [classifier.get_layer(name) for name in self.inner],
            "head": build_head,
            "w": lambda: copy_linear_head(classifier).weight,
            "b": lambda: copy_linear_head(classifier).bias,
            "num_classes": lambda: len(classifier.classes),
        }

    def _call_library(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (TypeError, ValueError, RuntimeError, AssertionError, IndexError) as error:
            raise OodlabError(f"pytorch-ood's {self.name} failed: {summarize_error(error)}") from error


def _move_detector(detector: Any, device: str | torch.device) -> Any:
    """Move `detector` and the detectors in its attributes, which pytorch-ood's `to` skips."""
    from pytorch_ood.api import Detector

    for attribute in vars(detector).values():
        if isinstance(attribute, Detector):
            _move_detector(attribute, device)
    return detector.to(device)


def _import_detector_class(name: str) -> Any:
    try:
        from pytorch_ood import api, detector
    except ImportError as error:
        raise OodlabError(f"{name} requires pytorch-ood: pip install 'oodlab[pytorch-ood]'") from error
    detector_classes = {
        key: member
        for key, member in vars(detector).items()
        if inspect.isclass(member) and issubclass(member, api.Detector)
    }
    require_choice("pytorch-ood detector", name, detector_classes)
    return detector_classes[name]
