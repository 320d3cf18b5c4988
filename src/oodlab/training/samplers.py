"""Seeded sample order. It depends only on the seed, the phase and the epoch, so resuming and DDP do not change it."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Sampler

from oodlab import distributed
from oodlab.data.image_set import ImageSet
from oodlab.errors import OodlabError


class Epoch(NamedTuple):
    number: int
    seed: int


class BatchRequest(NamedTuple):
    indices: np.ndarray
    epoch: Epoch | None = None


def derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def seed_generators(seed: int) -> None:
    """Seed torch, and the global generators of NumPy and Python, which users' transforms may use."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the CPU generators of torch, NumPy and Python within the block, and restore their states afterward."""
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield


class ShuffledBatchSampler(Sampler[BatchRequest]):
    """Yields this rank's part of each global batch. The last incomplete batch is dropped.

    Args:
        image_count: Size of the data set.
        batch_size: Global batch size, summed over ranks.
        get_epoch: Returns the current epoch. `set_epoch` is not used, because Lightning calls it only after the
            workers have prefetched a resumed run's first batches.
    """

    def __init__(self, image_count: int, batch_size: int, get_epoch: Callable[[], Epoch]) -> None:
        self.image_count, self.batch_size, self.get_epoch = image_count, min(batch_size, image_count), get_epoch
        if self.batch_size < (world_size := distributed.get_world_size()):
            raise OodlabError(f"batch_size={self.batch_size} is smaller than the number of processes, {world_size}.")

    def __len__(self) -> int:
        return self.image_count // self.batch_size

    def __iter__(self) -> Iterator[BatchRequest]:
        epoch = self.get_epoch()
        order = torch.randperm(self.image_count, generator=torch.Generator().manual_seed(epoch.seed)).numpy()
        for batch in order[: len(self) * self.batch_size].reshape(len(self), -1):
            yield BatchRequest(batch[distributed.get_rank_slice()], epoch)


def sample_with_replacement(images: ImageSet, count: int) -> ImageSet:
    return images.select_subset(torch.randint(len(images), (count,)).numpy())
