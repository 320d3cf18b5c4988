"""A user's `LightningDataModule` as a source of splits: its batches, read once as pixels."""

import copy
import logging
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.utils.data import DistributedSampler

from oodlab import distributed
from oodlab.data.groups import group_duplicates
from oodlab.data.io.arrays import ImageArrays
from oodlab.data.io.sample_fields import IMAGE_KEYS, LABEL_KEYS
from oodlab.data.labeled_dataset import LabeledDataset
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.splits import ID_SET, Splits, split_as_given
from oodlab.errors import OodlabError
from oodlab.progress import track_progress
from oodlab.training.samplers import use_seed

log = logging.getLogger(__name__)

MAX_SPLIT_BYTES = 2**32
RANGE_TOLERANCE = 0.02

type Normalization = tuple[Any, Any]


class UserDataReader:
    """Reads the batches of `module` once, as un-normalized pixels for the detectors, the calibration and the test.

    Args:
        module: The user's data module. Its batches are (images, labels) or dictionaries, with images N × C × H × W.
        split_seed: Seeds the module's `setup`, and the division of its validation split.
        data_normalization: `data.mean` and `data.std`, or None.
        model_normalization: `model.mean` and `model.std`, or None. They apply if the images have negative values.
        limit: The number of training images per epoch, or None for all.
    """

    mean: Any
    std: Any

    def __init__(
        self,
        module: Any,
        split_seed: int,
        data_normalization: Normalization | None,
        model_normalization: Normalization | None,
        limit: int | None = None,
    ) -> None:
        self.module, self.split_seed, self.limit = module, split_seed, limit
        # The module may read its trainer. This one reports a single process, since oodlab shards the batches itself.
        module.trainer = self._single_process_trainer = Trainer(accelerator="cpu", devices=1, barebones=True)
        distributed.run_on_rank_zero(module.prepare_data)()
        distributed.wait_for_all_ranks()
        with use_seed(split_seed):
            module.setup("fit")
        with use_seed(0):
            self.validation_batches = list(track_progress(_get_loader(module, "val"), "Reading val", None, "batches"))
        self.image_shape = tuple(self._apply_hooks(self.validation_batches[0])[0].shape[1:])
        lowest = min(float(self._apply_hooks(batch)[0].min()) for batch in self.validation_batches)
        if data_normalization and lowest >= 0 and np.min(data_normalization[0]) > 0:
            raise OodlabError("data.mean and data.std are set, but the data module's images are not normalized.")
        self.mean, self.std = data_normalization or (lowest < -RANGE_TOLERANCE and model_normalization) or (0.0, 1.0)

    def open_dataset(self, detect_near_duplicates: bool) -> LabeledDataset:
        """Keep the module's splits. Its validation split is divided into validation and calibration."""
        module = self.module
        with use_seed(0):
            parts = {"val": self._read_split("val", self.validation_batches)}
            parts["train"] = self._read_split("train", self.create_train_loader())
            classes = getattr(module, "classes", None) or _find_dataset_classes(_get_loader(module, "val"))
            # A `setup` that ignores its stage splits again, so it gets a copy of the module and the same seed.
            with use_seed(self.split_seed):
                (test_module := copy.copy(module)).setup("test")
            if (test_loader := _get_loader(test_module, "test", required=False)) is not None:
                parts["test"] = self._read_split("test", test_loader)
        shapes = {name: images.shape[1:] for name, (images, _) in parts.items()}
        if len(set(shapes.values())) > 1:
            raise OodlabError(f"The data module's splits must have one image shape, got {shapes}.")
        labels = np.concatenate([labels for _, labels in parts.values()])
        names = [str(name) for name in classes or range(getattr(module, "num_classes", None) or labels.max() + 1)]
        if labels.min() < 0 or labels.max() >= len(names):
            raise OodlabError(f"The data module has {len(names)} classes, but labels {labels.min()} to {labels.max()}.")
        arrays = ImageArrays(_concatenate_images([images for images, _ in parts.values()]), labels, names)
        given = np.repeat(list(parts), [len(labels) for _, labels in parts.values()])

        def split_images(preprocessing: Preprocessing) -> Splits:
            images = arrays.build_image_set(ID_SET, preprocessing)
            images = group_duplicates(images) if detect_near_duplicates else images
            return split_as_given(images, given[images.rows], self.split_seed, True)

        _, height, width, channels = arrays.images.shape
        return LabeledDataset(names, channels, (height, width), split_images)

    def convert_to_pixels(self, images: Tensor) -> Tensor:
        mean, std = (
            torch.tensor(value, device=images.device).float().view(-1, 1, 1) for value in (self.mean, self.std)
        )
        if len(mean) not in (1, images.shape[1]):
            raise OodlabError(f"data.mean has {len(mean)} values, but the images have {images.shape[1]} channels.")
        return images / 255 if images.dtype == torch.uint8 else images.float() * std + mean

    def create_train_loader(self) -> Any:
        self.module.trainer = self._single_process_trainer
        loader = _get_loader(self.module, "train")
        if isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler) and sampler.num_replicas > 1:
            raise OodlabError("Remove the DistributedSampler from train_dataloader(): oodlab shards each batch itself.")
        return loader

    def _apply_hooks(self, batch: Any) -> tuple[Tensor, Tensor]:
        batch = self.module.on_before_batch_transfer(select_rows(batch, slice(None)), 0)
        batch = self.module.on_after_batch_transfer(batch, 0)
        return batch[find_key(batch, IMAGE_KEYS, 0)], get_labels(batch)

    def _read_split(self, split: str, batches: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
        arrays, labels, byte_count = [], [], 0
        for batch in track_progress(batches, f"Reading {split}", None, "batches"):
            images, batch_labels = self._apply_hooks(batch)
            if images.ndim != 4:
                raise OodlabError(f"The data module's images must be N × C × H × W, got shape {tuple(images.shape)}.")
            pixels = self.convert_to_pixels(images).permute(0, 2, 3, 1)
            low, high = float(pixels.min()), float(pixels.max())
            if split != "train" and not -RANGE_TOLERANCE <= low <= high <= 1 + RANGE_TOLERANCE:
                raise OodlabError(
                    f"With mean={self.mean} and std={self.std}, the data module's {split} images have pixels from "
                    f"{low:.3g} to {high:.3g}, not within [0, 1]. Set data.mean and data.std to its normalization."
                )
            levels = 255 * pixels.clamp(0, 1)
            is_8_bit = (levels - levels.round()).abs().max() < 1e-2
            arrays.append((levels.round().byte() if is_8_bit else levels / 255).numpy())
            labels.append(batch_labels.numpy())
            byte_count += arrays[-1].nbytes
            if byte_count > MAX_SPLIT_BYTES and split != "train":
                raise OodlabError(f"The data module's {split} split exceeds 4 GiB. Use a subset, or data=folder.")
            if byte_count > MAX_SPLIT_BYTES:
                log.info(f"Detectors are fitted to the first {sum(map(len, labels)):,} training images (4 GiB).")
                break
        return _concatenate_images(arrays), np.concatenate(labels)


def find_key(batch: Any, names: tuple[str, ...], position: int) -> Any:
    if isinstance(batch, list | tuple) and len(batch) >= 2:
        return position
    if isinstance(batch, Mapping) and (key := next((name for name in names if name in batch), None)):
        return key
    raise OodlabError(f"A batch must be (images, labels), or a dictionary with one of the keys {', '.join(names)}.")


def get_labels(batch: Any) -> Tensor:
    labels = torch.as_tensor(batch[find_key(batch, LABEL_KEYS, 1)])
    return labels.argmax(1) if labels.ndim == 2 and labels.shape[1] > 1 else labels.flatten().long()


def select_rows(value: Any, rows: Any) -> Any:
    """Return a copy of these rows of a collated batch, since users' hooks may modify their input."""
    if isinstance(value, Mapping):
        return {key: select_rows(item, rows) for key, item in value.items()}
    if isinstance(value, Tensor):
        return value[rows].clone() if value.ndim else value
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor | Mapping) for item in value):
        return [select_rows(item, rows) for item in value]
    return np.array(value, object)[rows].tolist() if isinstance(value, list | tuple) else value


def _concatenate_images(arrays: list[np.ndarray]) -> np.ndarray:
    if len({array.dtype for array in arrays}) > 1:
        arrays = [array / np.float32(255) if array.dtype == np.uint8 else array for array in arrays]
    return np.concatenate(arrays)


def _find_dataset_classes(source: Any) -> Any:
    while not isinstance(getattr(source, "classes", None), Sized) and hasattr(source, "dataset"):
        source = source.dataset
    return list(getattr(source, "classes", None) or [])


def _get_loader(module: Any, split: str, required: bool = True) -> Any:
    try:
        loader = getattr(module, f"{split}_dataloader")()
    except Exception as error:
        if type(error).__name__ != MisconfigurationException.__name__:  # either Lightning package's
            raise
        loader = None
    loader = loader[0] if isinstance(loader, list | tuple) and len(loader) == 1 else loader
    if isinstance(loader, list | tuple | Mapping) or (loader is None and required):
        raise OodlabError(f"The data module's {split}_dataloader() must return exactly one loader.")
    return loader
