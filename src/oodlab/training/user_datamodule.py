"""Training on the batches of a user's `LightningDataModule`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader

from oodlab import distributed
from oodlab.data.io.sample_fields import IMAGE_KEYS, LABEL_KEYS
from oodlab.errors import OodlabError
from oodlab.training.batch_datasets import create_loader, transform_images
from oodlab.training.classifier import ClassifierModule
from oodlab.training.datamodule import OodDataModule, TrainingBatches
from oodlab.training.samplers import use_seed
from oodlab.training.user_data_reader import UserDataReader, find_key, get_labels, select_rows


class UserOodDataModule(OodDataModule):
    """Trains on the user's own training loader, with its augmentation, sampler and batch size.

    A user's `LightningModule` receives batches in the user's own structure, normalized once by the classifier's mean
    and std. Unknown attributes, such as `num_classes`, are those of the user's data module. The decoder's phase and
    the test use the base class's loaders.
    """

    def __init__(self, source: UserDataReader, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.source = source

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.source.module, name)

    def copy_for_phase(self, title: str, seed: int, batches: TrainingBatches) -> Self:
        if title == ClassifierModule.title and self.source.image_shape != (shape := self.request.preprocessing.shape):
            raise OodlabError(
                f"The data module's images have shape {self.source.image_shape}, but the model takes {shape}. "
                "Resize them in the data module, or set model.size."
            )
        return super().copy_for_phase(title, seed, batches)

    @property
    def uses_user_batches(self) -> bool:
        return not self.trainer.testing and self.title == ClassifierModule.title

    def train_dataloader(self) -> Any:
        if not self.uses_user_batches:
            return super().train_dataloader()
        loader = ShardedLoader(self.source.create_train_loader(), self)
        self.source.module.trainer = self.trainer
        return loader

    def val_dataloader(self) -> Any:
        """Only the validation images: the calibration and test images must not select a checkpoint."""
        if not self.uses_user_batches:
            return super().val_dataloader()
        batches, start = [], 0
        for batch in self.source.validation_batches:
            rows = np.arange(start, start := start + len(get_labels(batch)))
            if len(selected := np.flatnonzero(np.isin(rows, self.splits.validation.rows))):
                batches.append(select_rows(batch, selected))
        return create_loader(batches)  # type: ignore[arg-type]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self.source.module.on_before_batch_transfer(batch, dataloader_idx) if self.uses_user_batches else batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        owner: Any = self.source.module if self.uses_user_batches else super()
        return owner.transfer_batch_to_device(batch, device, dataloader_idx)

    def teardown(self, stage: str) -> None:
        if stage == "test":
            self.source.module.teardown("fit")

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self.uses_user_batches:
            return batch
        batch = self.source.module.on_after_batch_transfer(batch, dataloader_idx)
        image_key = find_key(batch, IMAGE_KEYS, 0)
        pixels = self.source.convert_to_pixels(batch[image_key])
        pixels = transform_images(pixels, self.batches.transform if self.trainer.training else None)
        images, labels = super().on_after_batch_transfer((pixels, get_labels(batch)), dataloader_idx)
        if self.batches.normalizer is None:
            targets = torch.as_tensor(batch[find_key(batch, LABEL_KEYS, 1)])
            is_mixed = self.trainer.training and targets.is_floating_point() and targets.numel() > len(labels)
            return images, targets if is_mixed else labels  # MixUp's and CutMix's class probabilities are kept
        return {**batch, image_key: images} if isinstance(batch, Mapping) else [images, *batch[1:]]


class ShardedLoader:
    """Iterates the user's loader in an order that depends on the epoch alone, and yields this rank's rows."""

    def __init__(self, loader: Any, datamodule: UserOodDataModule) -> None:
        self.loader, self.datamodule = loader, datamodule
        limit, batch_size = datamodule.source.limit, getattr(loader, "batch_size", None)
        self.max_batch_count = -(-limit // batch_size) if limit and batch_size else None

    def __len__(self) -> int:
        """Lightning validates and steps epoch schedules at this batch, so a skipped last batch must not count."""
        loader, batch_count = self.loader, len(self.loader)
        if isinstance(loader, DataLoader) and loader.batch_size and not loader.drop_last:
            with suppress(TypeError):  # an IterableDataset's sampler has no length
                batch_count -= 0 < len(loader.sampler) % loader.batch_size < distributed.get_world_size()  # type: ignore[arg-type]
        return min(batch_count, self.max_batch_count or batch_count)

    def __iter__(self) -> Iterator[Any]:
        with use_seed(self.datamodule.get_epoch().seed):  # a sampler draws its order when the first batch is fetched
            first_batches = list(islice(batches := iter(self.loader), 1))
        for batch in islice(chain(first_batches, batches), self.max_batch_count):
            if len(get_labels(batch)) >= distributed.get_world_size():
                yield select_rows(batch, distributed.get_rank_slice())
