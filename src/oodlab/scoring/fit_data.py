"""The single pass over the training images that provides the inputs of every detector's `fit`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from oodlab.data.image_set import ImageSet
from oodlab.detectors.base import STANDARD_EVIDENCE, Evidence
from oodlab.detectors.fitted import FitData, FittedDetector, Needs
from oodlab.detectors.moments import Moments
from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier
from oodlab.scoring.precision import use_full_precision
from oodlab.scoring.shared_pass import SharedPass

CPU = torch.device("cpu")


def collect_fit_data(
    needs: Sequence[Needs],
    classifier: Classifier,
    training: ImageSet,
    validation: ImageSet | None = None,
    outliers: Sequence[ImageSet] = (),
    **pass_settings: Any,
) -> FitData:
    """Return the union of `needs`. Samples are a prefix of `training`; `pass_settings` are passed to `SharedPass`."""
    sample_sizes: dict[str, int] = {}
    for need in needs:
        sample_sizes |= {name: max(need.sample_size, sample_sizes.get(name, 0)) for name in need.sample}
    moment_names = {name for need in needs for name in need.moments}
    sampled = training.take_first(max(need.sample_size for need in needs))
    required_images = training if moment_names else training.take_first(max(sample_sizes.values(), default=0))

    @cache
    def get_shared_pass(layers: frozenset[str], *encoders: tuple[str, Classifier]) -> SharedPass:
        return SharedPass(classifier, layers, evidence_device=CPU, encoders=dict(encoders), **pass_settings)

    def extract_evidence(
        images: ImageSet, layers: Sequence[str], encoders: Mapping[str, Classifier] | None = None
    ) -> Iterator[Evidence]:
        return get_shared_pass(frozenset(layers), *(encoders or {}).items()).iterate_evidence(
            images, f"Fitting to {images.name}", True
        )

    layers = [name for name in (*moment_names, *sample_sizes) if name not in STANDARD_EVIDENCE]
    batches = get_shared_pass(frozenset(layers)).iterate_evidence(
        required_images, "Reading the training images' features"
    )
    moments, sample = _accumulate_evidence(
        batches, required_images, moment_names, sample_sizes, len(classifier.classes)
    )
    sample["labels"] = torch.from_numpy(sampled.labels)
    return FitData(classifier, moments, sample, sampled, extract_evidence, validation, outliers)


def fit_detectors(detectors: Iterable[FittedDetector], fit_data: FitData) -> None:
    """Fit `detectors`, which must be attached to `fit_data.classifier`, on the CPU."""
    with use_full_precision(CPU):
        for detector in detectors:
            detector.cpu().eval().fit(fit_data)


def _accumulate_evidence(
    batches: Iterable[Evidence],
    images: ImageSet,
    moment_names: set[str],
    sample_sizes: Mapping[str, int],
    class_count: int,
) -> tuple[dict[str, Moments], dict[str, Tensor]]:
    moments: dict[str, Moments] = {}
    sample: dict[str, Tensor] = {}
    labels, start, first_logits, logits_vary = torch.from_numpy(images.labels), 0, None, False
    for evidence in batches:
        stop = start + len(evidence.logits)
        if first_logits is None:
            first_logits = evidence.logits[0]
            moments = {name: Moments(class_count, evidence[name].shape[1]) for name in moment_names}
            sample = {
                name: torch.empty(min(size, len(images)), *evidence[name].shape[1:])
                for name, size in sample_sizes.items()
            }
        logits_vary = logits_vary or not torch.allclose(evidence.logits, first_logits, 1e-6, 0)
        for name, accumulator in moments.items():
            accumulator.add_batch(evidence[name], labels[start:stop])
        for name, rows in sample.items():
            rows[start:stop] = evidence[name][: len(rows[start:stop])]
        start = stop
    if len(images) and not logits_vary:
        raise OodlabError("Cannot fit detectors: the classifier's logits are the same for every training image.")
    return moments, sample
