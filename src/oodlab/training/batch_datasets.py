"""Torch data sets whose items are whole batches. They pickle, so `DataLoader` workers can load them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from oodlab import distributed
from oodlab.data.image_set import ImageSet, convert_to_pixels
from oodlab.training.samplers import BatchRequest, derive_seed, use_seed

MAX_DEVICE_BYTES = 2**31

type Batch = tuple[Tensor, Tensor]
type Transform = Callable[[Tensor], Tensor]


def create_loader(dataset: Dataset, requests: Iterable[Any] | None = None, worker_count: int = 0) -> DataLoader:
    """The loader has its own generator, so starting an epoch does not advance torch's global one."""
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=requests,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        generator=torch.Generator(),
    )


def transform_images(pixels: Tensor, transform: Transform | None) -> Tensor:
    """Apply `transform` to each C × H × W image separately, so that each gets its own random parameters."""
    return pixels if transform is None else torch.stack([transform(image) for image in pixels])


@dataclass(frozen=True)
class LabeledBatchDataset(Dataset[Batch]):
    """Maps a `BatchRequest` to pixels (N × C × H × W) and labels (N).

    Args:
        images: The labeled images.
        transform: A user's per-image transform. Its randomness depends only on the request.
        alternate_flips: Whether each image is mirrored in every second epoch.
    """

    images: ImageSet
    transform: Transform | None = None
    alternate_flips: bool = False

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, request: BatchRequest) -> Batch:
        indices, epoch = request
        pixels, labels = self.read_batch(indices)
        if epoch and self.alternate_flips:
            is_mirrored = torch.from_numpy((indices + epoch.number) % 2 == 1).to(pixels.device, non_blocking=True)
            pixels = torch.where(is_mirrored.view(-1, 1, 1, 1), pixels.flip(3), pixels)
        if epoch and self.transform:
            with use_seed(derive_seed(epoch.seed, int(indices[0]))):
                pixels = transform_images(pixels, self.transform)
        return pixels, labels

    def read_batch(self, indices: np.ndarray) -> Batch:
        return self.images.read_pixels(indices), torch.from_numpy(np.asarray(self.images.labels)[indices])


class DeviceBatchDataset(LabeledBatchDataset):
    """Keeps `images` on `device` in their stored dtype, so that a step waits for no transfer. It has no transform."""

    def __init__(self, images: ImageSet, device: torch.device, alternate_flips: bool = False) -> None:
        super().__init__(images, None, alternate_flips)
        chunks = (images.read(images.rows[indices]) for indices in images.iterate_chunks(1024))
        self.values = torch.cat([torch.from_numpy(chunk).to(device) for chunk in chunks])
        self.labels = torch.from_numpy(np.asarray(images.labels)).to(device)

    @staticmethod
    def is_applicable(images: ImageSet, device: torch.device) -> bool:
        return device.type != "cpu" and 0 < len(images) * images.read(images.rows[:1]).nbytes <= MAX_DEVICE_BYTES

    def read_batch(self, indices: np.ndarray) -> Batch:
        rows = torch.from_numpy(indices).to(self.values.device, non_blocking=True)
        return convert_to_pixels(self.values[rows]), self.labels[rows]


class TestBatchDataset(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """This rank's chunks of `sets`, each as pixels, labels (−1 for OOD) and row indices into the concatenated sets.

    Ranks are padded to equal length with empty chunks. A `DistributedSampler` would repeat images instead.
    """

    __test__ = False

    def __init__(self, sets: Sequence[ImageSet], chunk_size: int) -> None:
        offsets = np.cumsum([0, *map(len, sets)])
        chunks = [
            (images, indices, offset)
            for images, offset in zip(sets, offsets, strict=False)
            for indices in images.iterate_chunks(chunk_size)
        ]
        self.chunks = chunks[distributed.get_rank_slice()]
        self.length = -(-len(chunks) // distributed.get_world_size())

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        if index >= len(self.chunks):
            return torch.empty(0), torch.empty(0, dtype=torch.int64), torch.empty(0, dtype=torch.int64)
        images, indices, offset = self.chunks[index]
        labels = np.full(len(indices), -1) if images.labels is None else images.labels[indices]
        return images.read_pixels(indices), torch.from_numpy(labels), torch.from_numpy(offset + indices)
