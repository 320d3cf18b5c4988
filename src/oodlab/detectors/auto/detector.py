import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oodlab.data.image_set import ImageSet
from oodlab.data.transforms.distortions import synthesize_outliers
from oodlab.detectors.abnormality import Abnormality
from oodlab.detectors.adaptive import Adaptation, AdaptationInputs, AdaptiveDetector
from oodlab.detectors.auto.encoder import EncoderScores
from oodlab.detectors.auto.example_discriminant import ExampleDiscriminant
from oodlab.detectors.auto.score_components import (
    COMPONENT_DESCRIPTIONS,
    LinearDiscriminant,
    MahalanobisScore,
    NeighborScore,
    OutlierClassifier,
    ScoreComponents,
    Standardizer,
    compute_logit_components,
)
from oodlab.detectors.auto.synthetic_textures import synthesize_textures
from oodlab.detectors.auto.weight_fitting import fit_weights
from oodlab.detectors.base import Detector, Evidence
from oodlab.detectors.fitted import FitData, Needs
from oodlab.errors import OodlabError, require_number
from oodlab.models.classifier import Classifier
from oodlab.models.stages import SUMMARY_SUFFIX, summarize_activations

PENALTY_THRESHOLD = 2.5  # standard deviations below the ID mean
SYNTHETIC_OUTLIER_COUNT, SYNTHETIC_TEXTURE_COUNT = 1200, 1024
EXAMPLE_COMPONENT_VALUES = {"component_means": 0, "component_scales": 1, "weights": 0.5, "penalty_weights": 1}


Activations = Evidence | dict[str, Tensor]


class Auto(AdaptiveDetector):
    """A weighted sum of score components that fail on different images: Σᵢ wᵢ·sᵢ + vᵢ·min(0, sᵢ + 2.5).

    sᵢ is component i, standardized on the ID validation images. The second term penalizes an extreme component, so
    that a confident classifier cannot compensate for it. The method is oodlab's own; docs/detectors.md lists the
    components. Maps logits (N, C), features (N, D) and the summaries of two layers to scores (N,).

    Args:
        bank_size: The maximum number of training images to fit to.
        early: The layer for low-level statistics. None selects the stage at a third of the network's depth.
        late: The layer for the neighbor search. None selects the last stage.
        encoder: The timm name of an auxiliary encoder, which adds three components.
        encoder_size: Its input side. None means 168 for inputs up to that size, else 224.
        abnormality: The settings of the abnormality module in use, as set by `use_trained_detectors`.
        has_added_examples: Whether `adapt_to_images` has added the component for OOD examples.
    """

    is_optional = True

    component_means: Tensor
    component_scales: Tensor
    weights: Tensor
    penalty_weights: Tensor
    outlier_hashes: Tensor

    def __init__(
        self,
        bank_size: int = 10_000,
        early: str | None = None,
        late: str | None = None,
        encoder: str | None = None,
        encoder_size: int | None = None,
        abnormality: dict[str, Any] | None = None,
        has_added_examples: bool = False,
    ) -> None:
        super().__init__()
        require_number("auto's bank_size", bank_size, 2, whole=True)
        require_number("auto's encoder_size", 224 if encoder_size is None else encoder_size, 16, whole=True)
        self.bank_size, self.early, self.late = bank_size, early, late
        self.encoder, self.encoder_size, self.abnormality = encoder, encoder_size, abnormality
        self.early_standardizer, self.late_standardizer = Standardizer(), Standardizer()
        self.feature_standardizer, self.logit_standardizer = Standardizer(), Standardizer()
        self.early_mahalanobis, self.late_mahalanobis = MahalanobisScore(ridge=0.1), MahalanobisScore(ridge=0.3)
        self.neighbors, self.discriminant = NeighborScore(), LinearDiscriminant()
        self.texture_classifier: OutlierClassifier | None = OutlierClassifier()  # None in a fit stored by 0.2.0
        self.abnormality_module = None if abnormality is None else Abnormality(**abnormality)
        self.encoder_scores: EncoderScores | None = None
        self.has_added_examples = has_added_examples
        self.example_discriminant = ExampleDiscriminant() if has_added_examples else None

    @property
    def layers(self) -> tuple[str, ...]:
        stages = tuple(f"{layer}{SUMMARY_SUFFIX}" for layer in (self.early, self.late) if layer)
        return stages + (self.abnormality_module.layers if self.abnormality_module else ())

    @property
    def encoders(self) -> Mapping[str, Classifier]:
        return {self.encoder_scores.key: self.encoder_scores.encoder} if self.encoder_scores else {}

    @property
    def needs(self) -> Needs:
        return Needs(sample=("logits", "directions", *self._summary_names), sample_size=self.bank_size, validation=True)

    def attach(self, classifier: Classifier) -> None:
        if not (self.early and self.late) and (stages := classifier.find_stages()):
            self.early, self.late = self.early or stages[0], self.late or stages[-1]
        if self.abnormality_module:
            self.abnormality_module.attach(classifier)
        classifier.extract_example_activations(self.layers)
        if self.encoder and not self.encoder_scores:
            self.encoder_size = self.encoder_size or (168 if max(classifier.preprocessing.size) <= 168 else 224)
            self.encoder_scores = EncoderScores(self.encoder, self.encoder_size, classifier.preprocessing.size)

    def download_weights(self) -> None:
        if self.encoder_scores:
            self.encoder_scores.download_weights()

    def use_trained_detectors(self, detectors: Sequence[Detector]) -> None:
        """Use the score of the abnormality module in `detectors`, if there is one, as a component of the next fit."""
        self.abnormality_module = next((detector for detector in detectors if isinstance(detector, Abnormality)), None)
        self.abnormality = self.abnormality_module.settings if self.abnormality_module else None

    @property
    def fitted_class_count(self) -> int:
        return len(self.late_mahalanobis.classes.centers)

    def is_reusable(self, requested: Detector, outliers: Sequence[ImageSet], test_sets: Sequence[ImageSet]) -> bool:
        """The fit must also have used `outliers`, unless that is empty, and no image of `test_sets`."""
        if not isinstance(requested, Auto):
            return False
        if not super().is_reusable(requested.with_settings(abnormality=self.abnormality), outliers, test_sets):
            return False
        fitted_hashes = self.outlier_hashes.cpu()
        if outliers and not torch.equal(_concatenate_hashes(outliers), fitted_hashes):
            return False
        return not (test_sets and torch.isin(_concatenate_hashes(test_sets), fitted_hashes).any())

    def fit(self, fit_data: FitData) -> None:
        if fit_data.validation is None or len(fit_data.validation) < 2:
            raise OodlabError("Cannot fit detector 'auto': it requires at least 2 ID validation images.")
        self.has_added_examples, self.example_discriminant = False, None
        sample = {name: rows[: self.bank_size] for name, rows in fit_data.sample.items()}
        labels, (early, late) = sample["labels"], (sample[name] for name in self._summary_names)
        self.early_mahalanobis.fit(self.early_standardizer.fit(early), labels)
        self.late_mahalanobis.fit(late := self.late_standardizer.fit(late), labels)
        self.neighbors.fit(self.late_mahalanobis.compute_directions(late), labels)
        if self.encoder_scores:
            self.encoder_scores.download_weights()
            batches = fit_data.extract_evidence(fit_data.sampled.take_first(self.bank_size), self.layers, self.encoders)
            embeddings = torch.cat([evidence[self.encoder_scores.key] for evidence in batches])
            self.encoder_scores.fit(embeddings, labels, len(fit_data.classifier.classes))
        self._fit_outlier_components(fit_data, sample)

        batches = fit_data.extract_evidence(fit_data.validation, self.layers, self.encoders)
        components = [self._compute_components(evidence) for evidence in batches]
        values = torch.cat([_stack_components(batch) for batch in components])
        self.component_means, self.component_scales, self.weights, self.penalty_weights = fit_weights(
            list(components[0]), values, len(fit_data.classifier.classes)
        )

    def forward(self, evidence: Evidence) -> Tensor:
        return self._compute_terms(_stack_components(self._compute_components(evidence))).sum(1)

    def decompose_scores(self, evidence: Evidence) -> list[tuple[str, Tensor]]:
        components = self._compute_components(evidence)
        descriptions = [COMPONENT_DESCRIPTIONS[name] for name in components]
        return list(zip(descriptions, self._compute_terms(_stack_components(components)).T, strict=True))

    def select_adaptation_inputs(self, evidence: Evidence) -> AdaptationInputs:
        return [_stack_components(self._compute_components(evidence)), self._build_discriminant_inputs(evidence)]

    def adapt_to_images(self, id_inputs: AdaptationInputs, example_inputs: AdaptationInputs) -> Adaptation:
        """Add or refit the last component, `ExampleDiscriminant`. Without any examples, nothing changes."""
        detector, parts = self, [id_inputs[0], example_inputs[0]]
        if self.example_discriminant or len(example_inputs[0]):
            detector = copy.deepcopy(self)
            if detector.example_discriminant is None:
                detector.has_added_examples, detector.example_discriminant = True, ExampleDiscriminant()
                for name, value in EXAMPLE_COMPONENT_VALUES.items():
                    setattr(detector, name, F.pad(getattr(self, name), (0, 1), value=value))
            columns = detector.example_discriminant.fit(id_inputs[1], example_inputs[1])
            other_count = len(detector.weights) - 1
            parts = [
                torch.column_stack([part[:, :other_count], column]) for part, column in zip(parts, columns, strict=True)
            ]
        return Adaptation(detector, *(detector._compute_terms(values).sum(1) for values in parts))

    def _compute_terms(self, values: Tensor) -> Tensor:
        standardized = (values - self.component_means) * self.component_scales
        penalties = (standardized + PENALTY_THRESHOLD).clamp(max=0)
        return standardized * self.weights + penalties * self.penalty_weights

    @property
    def _summary_names(self) -> tuple[str, ...]:
        """The evidence names of the early and late summaries. A network with no inner layer uses its logits."""
        return tuple(f"{layer}{SUMMARY_SUFFIX}" if layer else "logits" for layer in (self.early, self.late))

    def _compute_components(self, evidence: Evidence) -> ScoreComponents:
        early = self.early_standardizer(evidence[self._summary_names[0]])
        late = self.late_standardizer(evidence[self._summary_names[1]])
        discriminant_inputs = self._build_discriminant_inputs(evidence)
        components = compute_logit_components(evidence.logits) | {
            "neighbors": self.neighbors(self.late_mahalanobis.compute_directions(late)),
            "early_mahalanobis": self.early_mahalanobis(early),
            "late_mahalanobis": self.late_mahalanobis(late),
            "discriminant": self.discriminant(discriminant_inputs),
        }
        if self.texture_classifier:
            components["texture_classifier"] = self.texture_classifier(discriminant_inputs)
        components |= {"abnormality": self.abnormality_module(evidence)} if self.abnormality_module else {}
        components |= self.encoder_scores(evidence) if self.encoder_scores else {}
        if self.example_discriminant:
            components["example_discriminant"] = self.example_discriminant(discriminant_inputs)
        return components

    def _build_discriminant_inputs(self, activations: Activations) -> Tensor:
        late = self.late_standardizer(activations[self._summary_names[1]])
        features = self.feature_standardizer(_select_features(activations))
        return torch.cat([late, features, self.logit_standardizer(_select_top_logits(activations))], 1)

    def _fit_outlier_components(self, fit_data: FitData, sample: dict[str, Tensor]) -> None:
        def iterate_inputs(images: ImageSet) -> Iterator[Tensor]:
            return map(self._build_discriminant_inputs, fit_data.extract_evidence(images, self.layers))

        def compute_mean_inputs(images: ImageSet) -> Tensor:
            return reduce(torch.add, (batch.double().sum(0) for batch in iterate_inputs(images))) / len(images)

        self.feature_standardizer.fit(_select_features(sample))
        self.logit_standardizer.fit(_select_top_logits(sample))
        id_inputs, id_images = self._build_discriminant_inputs(sample), fit_data.sampled.take_first(self.bank_size)
        outliers = fit_data.outliers or [synthesize_outliers(id_images.take_first(SYNTHETIC_OUTLIER_COUNT))]
        self.outlier_hashes = _concatenate_hashes(outliers)
        self.discriminant.fit(id_inputs, torch.stack([compute_mean_inputs(images) for images in outliers]))
        textures = synthesize_textures(id_images.take_first(SYNTHETIC_TEXTURE_COUNT))
        self.texture_classifier = OutlierClassifier()
        self.texture_classifier.fit(id_inputs, torch.cat([*iterate_inputs(textures)]))


def _select_features(activations: Activations) -> Tensor:
    has_features = activations["directions"].shape[1] > 0
    return summarize_activations(activations["directions" if has_features else "logits"])


def _select_top_logits(activations: Activations) -> Tensor:
    logits = activations["logits"]
    return (logits - logits.mean(1, keepdim=True)).topk(min(10, logits.shape[1])).values


def _concatenate_hashes(image_sets: Sequence[ImageSet]) -> Tensor:
    return torch.from_numpy(np.concatenate([images.image_hashes for images in image_sets]).view(np.int64))


def _stack_components(components: ScoreComponents) -> Tensor:
    return torch.stack([component.double() for component in components.values()], 1)
