"""The red layers' data: clean images, distorted images and optional real outliers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from oodlab import distributed
from oodlab.data.image_set import ImageSet
from oodlab.data.transforms.distortions import DISTORTIONS
from oodlab.errors import OodlabError, require_choice, require_number, summarize_error
from oodlab.training.abnormality import RedLayersModule
from oodlab.training.batch_datasets import Batch, Transform, create_loader, transform_images
from oodlab.training.samplers import derive_seed, sample_with_replacement, seed_generators, use_seed

VALIDATION_BATCH_COUNT = 4


@dataclass(frozen=True)
class Mix:
    """The number of images of each kind per batch. A distortion's entry holds its `count` and its parameters.

    Checkpoints store its `repr`, so the class and field names are part of the checkpoint format.
    """

    clean: int
    distortions: dict[str, dict[str, Any]]
    outliers: int = 0

    def __post_init__(self) -> None:
        for name, parameters in self.distortions.items():
            require_choice("distortion", name, DISTORTIONS)
            require_number(f"abnormality.distortions.{name}.count", parameters.get("count"), 0, whole=True)
        if not self.abnormal_count:
            raise OodlabError("The red layers need abnormal images: set a distortion's count, or abnormality.outliers.")

    @property
    def abnormal_count(self) -> int:
        return self.outliers + sum(parameters["count"] for parameters in self.distortions.values())


@dataclass(frozen=True)
class AbnormalBatchDataset(Dataset[Batch]):
    """Each item is a new random batch of pixels and `is_normal`, drawn from torch's global generator.

    Half of the clean images come from `held_out`, which the decoder was not trained on.
    """

    mix: Mix
    train: ImageSet
    held_out: ImageSet
    outliers: ImageSet | None
    step_count: int
    transform: Transform | None = None

    def __len__(self) -> int:
        return self.step_count

    def __getitem__(self, step: int) -> Batch:
        pixels, is_normal = self.sample_batch()
        rows = distributed.get_rank_slice()
        return transform_images(pixels[rows], self.transform), is_normal[rows]

    def sample_batch(self) -> Batch:
        mix, held_out_count = self.mix, self.mix.clean // 2
        parts: list[Tensor] = [
            sample_with_replacement(self.train, mix.clean - held_out_count).read_pixels(),
            sample_with_replacement(self.held_out, held_out_count).read_pixels(),
        ]
        for name, entry in mix.distortions.items():
            parameters = dict(entry)
            if images := sample_with_replacement(self.train, parameters.pop("count")):
                labels = torch.from_numpy(np.asarray(images.labels))
                parts.append(DISTORTIONS[name](images.read_pixels(), labels, **parameters))
        if self.outliers and mix.outliers:
            parts.append(sample_with_replacement(self.outliers, mix.outliers).read_pixels())
        return torch.cat(parts), torch.cat([torch.ones(mix.clean), torch.zeros(mix.abnormal_count)])


class AbnormalDataModule(LightningDataModule):
    """Training batches from `dataset`, and fixed validation batches of the same mix from `validation` images."""

    trainer: Any

    def __init__(self, dataset: AbnormalBatchDataset, validation: ImageSet, seed: int) -> None:
        super().__init__()
        self.dataset, self.seed = dataset, seed
        source = AbnormalBatchDataset(dataset.mix, validation, validation, dataset.outliers, VALIDATION_BATCH_COUNT)
        try:
            with use_seed(0):
                self.validation_batches: Any = [source.sample_batch() for _ in range(len(source))]
        except (TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
            raise OodlabError(f"Invalid parameter in abnormality.distortions: {summarize_error(error)}") from error

    def seed_epoch(self) -> None:
        seed_generators(derive_seed(self.seed, self.trainer.current_epoch, *RedLayersModule.title.encode()))

    def train_dataloader(self) -> DataLoader:
        return create_loader(self.dataset)

    def val_dataloader(self) -> DataLoader:
        return create_loader(self.validation_batches)
