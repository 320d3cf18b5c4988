"""Plans the training phases of a run: the classifier, the abnormality module's decoder, and its red layers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule, LightningModule

from oodlab.data.image_set import ImageSet
from oodlab.data.training_record import Role
from oodlab.detectors import Abnormality, Detector
from oodlab.errors import OodlabError, summarize_error
from oodlab.models.classifier import Classifier, hash_weights
from oodlab.runs.config import AbnormalityConfig, RunConfig
from oodlab.runs.instantiator import Instantiator
from oodlab.runs.run_directory import CHECKPOINTS
from oodlab.runs.run_inputs import RunInputs
from oodlab.training.abnormal_batches import AbnormalBatchDataset, AbnormalDataModule, Mix
from oodlab.training.abnormality import BlueLayersModule, DecoderModule, RedLayersModule
from oodlab.training.batch_datasets import Transform, transform_images
from oodlab.training.checkpoints import read_checkpoint
from oodlab.training.classifier import ClassifierModule
from oodlab.training.datamodule import TrainingBatches
from oodlab.training.lightning_compatibility import is_lightning_instance
from oodlab.training.recipe import Recipe
from oodlab.training.samplers import use_seed


@dataclass(frozen=True)
class Phase:
    """One `Trainer.fit` call.

    Attributes:
        get_dependencies: Identifies the frozen parts that the phase builds on, once the earlier phases have finished.
            A checkpoint with other dependencies is discarded.
    """

    title: str
    module: Any
    data: LightningDataModule
    epoch_count: int
    get_dependencies: Callable[[], str] = str


def uses_own_training_step(classifier: Classifier, resumed_directory: Path) -> bool:
    """0.2.0 trained a user's `LightningModule` by the recipe, so a run that it started continues that way."""
    network, path = classifier.network, resumed_directory / CHECKPOINTS / f"{ClassifierModule.title}.ckpt"
    has_training_step = is_lightning_instance(network, LightningModule) and any(
        "training_step" in vars(cls) for cls in type(network).__mro__ if cls.__name__ != "LightningModule"
    )
    if has_training_step and path.exists():
        return not any(key.startswith("classifier.network.") for key in read_checkpoint(path)["state_dict"])
    return has_training_step


def create_abnormality_detector(
    config: AbnormalityConfig | None, classifier: Classifier, stored: Detector | None
) -> tuple[Abnormality, bool]:
    """Return an untrained detector, and whether it reuses `stored`'s trained decoder."""
    if config is None or not config.layer:
        raise OodlabError("Name the layer that the decoder should read, with abnormality.layer=.")
    detector = Abnormality(config.layer, config.summarise, config.dropout)
    detector.attach(classifier)
    if isinstance(stored, Abnormality) and stored.ready and stored.layer == config.layer:
        detector.decoder = stored.decoder
        return detector, True
    return detector, False


def plan_classifier_phase(
    config: RunConfig,
    inputs: RunInputs,
    instantiate: Instantiator,
    outliers: ImageSet | None,
    joint: Abnormality | None,
    is_user_module: bool,
) -> Phase:
    """With `joint`, that detector's decoder is trained together with the classifier."""
    classifier, recipe, images = inputs.classifier, config.model.recipe, inputs.data.splits.train
    transform = _build_transform("model.recipe", recipe, instantiate, images)
    if outliers:
        classifier.record_images(Role.TRAINED, outliers)
    module: Any
    if is_user_module:
        module = classifier.network
    elif joint:
        images, _ = _split_held_out(images, config.abnormality)
        module = BlueLayersModule(joint, classifier.requires_grad_(), recipe, instantiate, outliers, transform)
    else:
        module = ClassifierModule(classifier.requires_grad_(), recipe, instantiate, outliers, transform)
    batches = TrainingBatches(images, recipe, transform, classifier if is_user_module else None)
    data = inputs.data.copy_for_phase(ClassifierModule.title, config.seed, batches)
    return Phase(ClassifierModule.title, module, data, config.trainer.get("max_epochs") or recipe.epochs)


def plan_abnormality_phases(
    config: RunConfig, inputs: RunInputs, instantiate: Instantiator, detector: Abnormality, trains_decoder: bool
) -> list[Phase]:
    """`trainer.max_epochs` only caps these phases' epochs."""
    settings = config.abnormality
    assert settings is not None
    classifier, data, images = inputs.classifier, inputs.data, inputs.data.splits.train
    train, held_out = _split_held_out(images, settings)
    if outliers := data.load_training_outliers(settings.outliers):
        classifier.record_images(Role.TRAINED, outliers)
    mix = Mix(settings.clean, settings.distortions, settings.outlier_count if outliers else 0)

    def get_epoch_count(recipe: Recipe) -> int:
        return min(recipe.epochs, config.trainer.get("max_epochs") or recipe.epochs)

    def describe_classifier() -> str:
        return hash_weights(classifier) + detector.layer

    def describe_blue_layers() -> str:
        return f"{describe_classifier()}{hash_weights(detector.decoder)} {detector.settings} {mix}"

    phases = []
    if trains_decoder:
        decoder = DecoderModule(detector, classifier, settings.decoder, instantiate)
        transform = _build_transform(decoder.recipe_key, settings.decoder, instantiate, train)
        decoder_data = data.copy_for_phase(
            decoder.title, config.seed, TrainingBatches(train, settings.decoder, transform)
        )
        phases.append(
            Phase(decoder.title, decoder, decoder_data, get_epoch_count(settings.decoder), describe_classifier)
        )
    red = RedLayersModule(detector, classifier, settings.red, instantiate)
    step_count = max(len(train) // (mix.clean + mix.abnormal_count), settings.least_steps)
    transform = _build_transform(red.recipe_key, settings.red, instantiate, train)
    dataset = AbnormalBatchDataset(mix, train, held_out, outliers, step_count, transform)
    red_data = AbnormalDataModule(dataset, data.splits.validation, config.seed)
    return [*phases, Phase(red.title, red, red_data, get_epoch_count(settings.red), describe_blue_layers)]


def _split_held_out(images: ImageSet, config: AbnormalityConfig | None) -> tuple[ImageSet, ImageSet]:
    """Return the images that train the decoder, and those that only the red layers see."""
    if config is None or len(images) < 2:
        raise OodlabError(f"The abnormality module requires at least 2 training images, got {len(images)}.")
    boundary = len(images) - int(np.clip(config.held_out, 1, max(1, len(images) // 10)))
    return images.select_subset(slice(boundary)), images.select_subset(slice(boundary, None))


def _build_transform(key: str, recipe: Recipe, instantiate: Instantiator, images: ImageSet) -> Transform | None:
    if recipe.transform is None:
        return None
    transform, pixels = instantiate(f"{key}.transform", recipe.transform), images.read_pixels(slice(16))
    try:
        with use_seed(0):
            outputs = transform_images(pixels, transform)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OodlabError(f"{key}.transform must accept a C × H × W float tensor: {summarize_error(error)}") from error
    if outputs.shape != pixels.shape or ((outputs < -0.05) | (outputs > 1.05)).float().mean() > 0.2:
        raise OodlabError(
            f"{key}.transform must return unnormalized pixels of shape {tuple(pixels.shape[1:])}, got shape "
            f"{tuple(outputs.shape[1:])} and values from {outputs.min():.3g} to {outputs.max():.3g}. "
            "model.size, model.mean and model.std resize and normalize."
        )
    return transform
