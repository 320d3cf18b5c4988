"""The abnormality module's phases: the decoder, with the classifier or on a frozen one, then the red layers."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from oodlab.data.image_set import ImageSet
from oodlab.detectors import Abnormality, Evidence
from oodlab.models.classifier import Classifier
from oodlab.models.networks.abnormality import compute_squared_residual, resize_maps
from oodlab.schema import InstantiateFunction
from oodlab.scoring.shared_pass import SharedPass
from oodlab.training.base_module import TrainingModule
from oodlab.training.batch_datasets import Transform
from oodlab.training.classifier import ClassifierModule
from oodlab.training.losses import compute_classification_loss
from oodlab.training.recipe import Recipe

RECONSTRUCTION_WEIGHT = 0.1


class BlueLayersModule(ClassifierModule):
    """Trains the classifier together with `detector`'s decoder. The other arguments are `ClassifierModule`'s."""

    def __init__(
        self,
        detector: Abnormality,
        classifier: Classifier,
        recipe: Recipe,
        instantiate: InstantiateFunction | None = None,
        outliers: ImageSet | None = None,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(classifier, recipe, instantiate, outliers, transform)
        self.decoder, self.layer = detector.decoder, detector.layer

    def compute_loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        pixels, id_rows = self.build_inputs(pixels), slice(len(labels))
        activations = self.classifier.extract_activations(pixels, [self.layer])
        # The decoder must not learn to reconstruct outliers.
        error = compute_squared_residual(self.decoder(activations[self.layer][id_rows]), pixels[id_rows]).mean()
        classification = compute_classification_loss(activations["logits"], labels, self.recipe, self.criterion)
        return (1 - RECONSTRUCTION_WEIGHT) * classification + RECONSTRUCTION_WEIGHT * error


class FrozenClassifierModule(TrainingModule):
    """A phase that reads `classifier`'s activations. The classifier is no submodule and runs as a frozen copy, so
    neither the optimizer nor `train()` can change its weights or buffers."""

    def __init__(
        self, detector: Abnormality, classifier: Classifier, recipe: Recipe, instantiate: InstantiateFunction | None
    ) -> None:
        super().__init__(recipe, instantiate)
        self.layer = detector.layer
        self._get_classifier = lambda: classifier

    @cached_property
    def _shared_pass(self) -> SharedPass:
        return SharedPass(self._get_classifier(), [self.layer], self.device, evidence_device=self.device)

    def extract_evidence(self, pixels: Tensor) -> Evidence:
        return self._shared_pass(self.recipe.augment_batch(pixels) if self.training else pixels)


class DecoderModule(FrozenClassifierModule):
    """Trains the decoder to reconstruct pixels (N × C × H × W). A user's loss receives (reconstruction, pixels)."""

    title, recipe_key, validation_metrics = "decoder", "abnormality.decoder", ("loss",)

    def __init__(
        self,
        detector: Abnormality,
        classifier: Classifier,
        recipe: Recipe,
        instantiate: InstantiateFunction | None = None,
    ) -> None:
        super().__init__(detector, classifier, recipe, instantiate)
        self.decoder = detector.decoder

    def compute_loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        evidence = self.extract_evidence(pixels)
        reconstruction = self.decoder(evidence.layers[self.layer])
        if self.criterion is None:
            return compute_squared_residual(reconstruction, evidence.pixels).mean()
        return self.criterion(reconstruction, resize_maps(evidence.pixels, reconstruction.shape[2:]))

    def compute_validation_metrics(self, pixels: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": self.compute_loss(pixels, labels)}


class RedLayersModule(FrozenClassifierModule):
    """Trains the red layers on pixels and `is_normal` (N, 0 or 1). A user's loss receives (logits, is_normal)."""

    title, recipe_key = "red layers", "abnormality.red"

    def __init__(
        self,
        detector: Abnormality,
        classifier: Classifier,
        recipe: Recipe,
        instantiate: InstantiateFunction | None = None,
    ) -> None:
        super().__init__(detector, classifier, recipe, instantiate)
        self.detector = detector
        self.criterion = self.criterion or F.binary_cross_entropy_with_logits

    def setup(self, stage: str) -> None:
        self.detector.decoder.requires_grad_(False)
        self.detector.trained = torch.ones_like(self.detector.trained)

    def compute_loss(self, pixels: Tensor, is_normal: Tensor) -> Tensor:
        return self.criterion(self.detector(self.extract_evidence(pixels)), is_normal)

    def compute_validation_metrics(self, pixels: Tensor, is_normal: Tensor) -> dict[str, Tensor]:
        logits = self.detector(self.extract_evidence(pixels))
        accuracy = 100 * ((logits > 0) == is_normal.bool()).float().mean()
        return {"loss": self.criterion(logits, is_normal), "accuracy": accuracy}
