import torch
from torch import Tensor

from oodlab.data.image_set import ImageSet
from oodlab.models.classifier import Classifier
from oodlab.models.fusion.training_mode import use_winograd
from oodlab.schema import InstantiateFunction
from oodlab.training.base_module import TrainingModule
from oodlab.training.batch_datasets import Transform, transform_images
from oodlab.training.losses import compute_classification_loss
from oodlab.training.recipe import Recipe
from oodlab.training.samplers import sample_with_replacement


class ClassifierModule(TrainingModule):
    """Trains a classifier end to end on batches of pixels (N × C × H × W) and labels (N).

    Args:
        classifier: The classifier, which is trained in place.
        recipe, instantiate: See `TrainingModule`.
        outliers: Images for Outlier Exposure, which are appended to each batch.
        transform: The user's per-image transform. The loader applies it to ID images, and this module to outliers.
    """

    title, recipe_key = "classifier", "model.recipe"

    def __init__(
        self,
        classifier: Classifier,
        recipe: Recipe,
        instantiate: InstantiateFunction | None = None,
        outliers: ImageSet | None = None,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(recipe, instantiate)
        self.classifier, self.outliers = classifier, outliers
        self._transform_outliers = lambda pixels: transform_images(pixels, transform)

    def build_inputs(self, pixels: Tensor) -> Tensor:
        """Return the augmented batch, then any outliers. In separate passes, batch norm would distinguish them."""
        pixels = self.recipe.augment_batch(pixels, allow_flip=not self.recipe.alternate_flips)
        if not self.outliers:
            return pixels
        outliers = sample_with_replacement(self.outliers, self.recipe.outlier_count or len(pixels)).read_pixels()
        return torch.cat([pixels, self.recipe.augment_batch(self._transform_outliers(outliers).to(pixels.device))])

    def compute_loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        inputs = self.build_inputs(pixels)
        with use_winograd(self.classifier):
            logits = self.classifier(inputs)
        return compute_classification_loss(logits, labels, self.recipe, self.criterion)

    def compute_validation_metrics(self, pixels: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.classifier(pixels)
        return {
            "loss": compute_classification_loss(logits, labels, self.recipe, self.criterion),
            "accuracy": 100 * (logits.argmax(1) == labels).float().mean(),
        }
