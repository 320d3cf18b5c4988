"""Reads the images and labels of torch data sets and data loaders."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, default_convert

from oodlab.data.io.dataset_class_names import ClassNameTracer
from oodlab.data.io.sample_fields import IMAGE_KEYS, decode_label, get_field, split_sample
from oodlab.errors import OodlabError


def is_dataset(source: Any) -> bool:
    """Return whether `source` is a torch data set or loader, or a Hugging Face data set."""
    return isinstance(source, Dataset | DataLoader) or hasattr(source, "features")


def iterate_dataset_images(source: Any) -> Iterator[Any]:
    """Yield the image of each sample, without its label."""
    for sample in _iterate_samples(source, source.dataset if isinstance(source, DataLoader) else source):
        if isinstance(sample, Mapping):
            yield get_field(sample, IMAGE_KEYS, "image")
        else:
            yield sample[0] if isinstance(sample, tuple | list) else sample


class LabeledSamples:
    """Reads labeled images in one pass: exhaust `iterate_images`, then call `encode_labels`.

    Args:
        source: `(images, labels)`, an iterable of samples, a data set or a data loader.
        model_classes: The model's class names. Integer labels index them unless the data set has its own names.
    """

    def __init__(self, source: Any, model_classes: Sequence[str]) -> None:
        self._source, self._model_classes = source, model_classes
        self._names: list[str] = []

    def iterate_images(self) -> Iterator[Any]:
        source = self._source
        tracer = ClassNameTracer(source.dataset if isinstance(source, DataLoader) else source, self._model_classes)

        for sample in tracer.trace_samples(_iterate_samples(source, tracer.dataset)):
            for image, label in split_sample(sample):
                tracer.record_label(decode_label(label))
                yield image
        self._names = tracer.get_label_names()

    def encode_labels(self, image_count: int) -> tuple[np.ndarray, list[str]]:
        """Return the class index of each image, shape (N,), and the names of the classes that occur."""
        if image_count != len(self._names):
            raise OodlabError(
                f"Each image needs one label, but data has {image_count} images and {len(self._names)} labels."
            )
        class_names, indices = np.unique(self._names, return_inverse=True)
        return indices.astype(np.int64), class_names.tolist()


def _iterate_samples(source: Any, dataset: Any) -> Iterator[Any]:
    """Yield the samples that `source` selects from `dataset`, which is `source` itself or the loader's data set."""
    if isinstance(source, DataLoader):
        samples = dataset if isinstance(dataset, IterableDataset) else (dataset[i] for i in _draw_indices(source))
        is_default = source.collate_fn in (default_collate, default_convert)
        yield from samples if is_default else (_collate_sample(source, s) for s in samples if s is not None)
    elif isinstance(source, tuple):
        if len(source) != 2:
            raise OodlabError(f"A tuple given as data must be (images, labels), but it has {len(source)} elements.")
        try:
            yield from zip(*source, strict=True)
        except (TypeError, ValueError) as error:
            raise OodlabError(f"data=(images, labels) requires two sequences of equal length: {error}") from error
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        yield from dataset
    elif hasattr(source, "__len__") and not isinstance(source, Mapping):
        yield from (dataset[index] for index in range(len(source)))
    else:
        raise OodlabError(
            f"data must be a path, (images, labels), a data set or a loader, not {type(source).__name__}."
        )


def _draw_indices(loader: DataLoader) -> Iterable[Any]:
    """Return the indices of one epoch, sorted and distinct, so that shuffling and oversampling change no result."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        indices = list(loader.sampler if loader.batch_sampler is None else chain.from_iterable(loader.batch_sampler))
    if all(isinstance(index, int | np.integer | torch.Tensor) and np.ndim(index) == 0 for index in indices):
        return sorted(set(map(int, indices)))
    return indices  # the data set has its own keys, or reads one batch per list of indices


def _collate_sample(loader: DataLoader, sample: Any) -> Any:
    """Apply a custom `collate_fn`, which may convert images and labels, to a batch of one sample."""
    if loader.batch_sampler is None:
        return loader.collate_fn(sample)
    batch = loader.collate_fn([sample])
    if isinstance(batch, Mapping):
        return {key: value[0] for key, value in batch.items() if isinstance(value, list | tuple) or np.ndim(value)}
    return tuple(field[0] for field in batch[:2]) if isinstance(batch, tuple | list) and len(batch) > 1 else batch[0]
