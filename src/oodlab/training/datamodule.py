"""The splits and OOD sets of a run, checked for leakage, and their loaders."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from oodlab import distributed
from oodlab.data.cross_fit_splits import OUT_OF_FOLD, CrossFitSplits
from oodlab.data.image_set import ImageSet
from oodlab.data.ood_sets import OodSetRequest
from oodlab.data.overlap import exclude_test_images
from oodlab.data.splits import Splits
from oodlab.data.suite import Suite
from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier
from oodlab.training.batch_datasets import (
    DeviceBatchDataset,
    LabeledBatchDataset,
    TestBatchDataset,
    Transform,
    create_loader,
)
from oodlab.training.recipe import Recipe
from oodlab.training.samplers import BatchRequest, Epoch, ShuffledBatchSampler, derive_seed, seed_generators


@dataclass(frozen=True)
class TrainingBatches:
    """How one phase's batches are built.

    With `normalizer`, the data module also augments and normalizes them, for a user's `LightningModule`.
    """

    images: ImageSet
    recipe: Recipe
    transform: Transform | None = None
    normalizer: Classifier | None = None


class OodDataModule(LightningDataModule):
    """Holds a run's splits and OOD sets, and returns loaders of pixels in [0, 1], shaped N × C × H × W.

    Args:
        splits: The ID splits, already cut to `limit`.
        suite: The names of the OOD sets, and their protocol.
        request: How OOD sets are loaded: preprocessing, data directory and sizes.
        test_ood: The loaded OOD test sets.
        split: "test" or "val": which images `test_dataloader` returns.
        load_validation_ood: Whether the OOD validation sets are required even if `split` is "test".
        chunk_size: Images per test batch.
        worker_count: Worker processes of the training loader.
        unlimited_splits: The ID splits before `limit`. Outliers must not overlap their calibration and test images.
    """

    trainer: Any
    title: str
    seed: int
    batches: TrainingBatches
    first_epoch = 0

    def __init__(
        self,
        splits: Splits,
        suite: Suite,
        request: OodSetRequest,
        test_ood: list[ImageSet],
        split: str = "test",
        load_validation_ood: bool = False,
        chunk_size: int = 512,
        worker_count: int = 0,
        unlimited_splits: Splits | None = None,
    ) -> None:
        super().__init__()
        self.splits, self.suite, self.request, self.split = splits, suite, request, split
        self.chunk_size, self.worker_count = chunk_size, worker_count
        self.ood_sets = {"test": test_ood, "val": []}
        self._protected_sets = [(unlimited_splits or splits).calibration, (unlimited_splits or splits).test, *test_ood]
        if not suite.validation and (load_validation_ood or (split == "val" and not suite.shifts)):
            raise OodlabError(f"The suite '{suite.name}' has no validation set. Name one with ood.validation=.")
        if load_validation_ood or split == "val":
            validation_ood = suite.load_sets(suite.validation, request)
            self.ood_sets["val"] = exclude_test_images(validation_ood, self._protected_sets, "Validating on")
        self.ood_sets[split] = [*self.ood_sets[split], *(shift.apply_to(self.get_sets()[0]) for shift in suite.shifts)]

    @property
    def id_source(self) -> str:
        """`split`, or `OUT_OF_FOLD` if its ID images are training images."""
        is_fitted = isinstance(self.splits, CrossFitSplits) and not (
            self.split == "test" and self.splits.has_test_split
        )
        return OUT_OF_FOLD if is_fitted else self.split

    def get_sets(self, split: str | None = None) -> list[ImageSet]:
        """Return the ID images of `split`, followed by its OOD sets."""
        split = split or self.split
        return [self.splits.test if split == "test" else self.splits.validation, *self.ood_sets[split]]

    def get_unreadable_files(self) -> dict[str, str]:
        """Return the reason for each file that was omitted from a loaded split or a tested set."""
        sets = (*self.splits.get_loaded_splits().values(), *self.get_sets())
        return {path: reason for images in sets for path, reason in images.unreadable.items()}

    def load_fitting_outliers(self) -> list[ImageSet]:
        """Return the OOD validation sets for a detector to fit to. One that is also named as a test set is omitted."""
        entries = [entry for entry in self.suite.validation if entry not in self.suite.test]
        return self.ood_sets["val"] or exclude_test_images(
            self.suite.load_sets(entries, self.request), self._protected_sets, "Fitting to the validation set"
        )

    def load_training_outliers(self, entry: str | None) -> ImageSet | None:
        """Return the built-in set, directory or .npz file that `entry` names, for use in training batches."""
        if not entry:
            return None
        protected_sets = [*self._protected_sets, *(self.get_sets() if self.split == "val" else ())]
        (outliers,) = exclude_test_images(self.suite.load_sets([entry], self.request), protected_sets, "Training on")
        if (shape := tuple(outliers.read_pixels(slice(1)).shape[1:])) != self.request.preprocessing.shape:
            raise OodlabError(
                f"Cannot batch '{outliers.name}' with the training images: its images have shape {shape}."
            )
        return outliers

    def copy_with_splits(self, splits: Splits) -> Self:
        changed = copy.copy(self)
        changed.splits = splits
        return changed

    def copy_for_phase(self, title: str, seed: int, batches: TrainingBatches) -> Self:
        """Return a copy whose training and validation loaders serve the phase `title`."""
        changed = copy.copy(self)
        changed.title, changed.seed, changed.batches = title, seed, batches
        return changed

    def get_epoch(self) -> Epoch:
        number = max(self.first_epoch, self.trainer.fit_loop.epoch_progress.current.processed)
        return Epoch(number, derive_seed(self.seed, number, *self.title.encode()))

    def seed_epoch(self) -> None:
        """Seed the global generators, which augmentation and dropout use, for the current epoch."""
        seed_generators(self.get_epoch().seed)
        torch.randperm(len(self.batches.images))  # skip the random numbers that determine the sample order
        if distributed.get_world_size() > 1:
            seed_generators(int(torch.randint(2**62, ())) + distributed.get_rank())

    def train_dataloader(self) -> Any:
        images, recipe = self.batches.images, self.batches.recipe
        sampler = ShuffledBatchSampler(len(images), recipe.batch_size, self.get_epoch)
        device, alternate_flips = self.trainer.strategy.root_device, recipe.flip and recipe.alternate_flips
        if not self.batches.transform and DeviceBatchDataset.is_applicable(images, device):
            return create_loader(DeviceBatchDataset(images, device, alternate_flips), sampler)
        dataset = LabeledBatchDataset(images, self.batches.transform, alternate_flips)
        return create_loader(dataset, sampler, self.worker_count)

    def val_dataloader(self) -> Any:
        """Under DDP every rank validates on all images, so the metrics need no padding."""
        chunks = self.splits.validation.iterate_chunks(self.batches.recipe.batch_size)
        return create_loader(LabeledBatchDataset(self.splits.validation), [BatchRequest(np.asarray(c)) for c in chunks])

    def test_dataloader(self) -> DataLoader:
        return create_loader(TestBatchDataset(self.get_sets(), self.chunk_size))

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.trainer.testing or (classifier := self.batches.normalizer) is None:
            return batch
        (pixels, labels), recipe = batch, self.batches.recipe
        if self.trainer.training:
            pixels = recipe.augment_batch(pixels, allow_flip=not recipe.alternate_flips)
        return normalize_pixels(pixels, classifier), labels


def normalize_pixels(pixels: torch.Tensor, classifier: Classifier) -> torch.Tensor:
    """Return what `classifier` passes to its network for these pixels."""
    return ((pixels - classifier.mean.to(pixels.device)) / classifier.std.to(pixels.device)).contiguous()
