"""Finds the class name that each integer label of a torch data set stands for.

A wrapper may reorder samples, concatenate data sets with different classes, or remap labels, and its attributes do
not show which. So while a sample is read, the data sets that have class names are replaced by recording proxies.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from oodlab.data.class_names import normalize_class_name
from oodlab.data.io.sample_fields import LABEL_KEYS, Label, decode_label, get_field, split_sample
from oodlab.errors import OodlabError

_NAME_ATTRIBUTES = (
    "class_to_idx",
    "label2id",
    "idx_to_class",
    "id2label",
    "classes",
    "class_names",
    "wnids",
    "features",
)
type ClassNames = dict[int, str]


class _Origin(NamedTuple):
    """The mapping and the `classes` of the data set that produced a sample, and its label before any transform."""

    names: ClassNames
    listed_names: ClassNames
    label: str | int | None


class ClassNameTracer:
    """Maps labels to class names. Read `self.dataset` through `trace_samples`, and record each label.

    Labels that reach the caller unchanged index the names of their own data set. Labels that a wrapper, a
    `target_transform` or a `collate_fn` changed index `model_classes`, as they would in the user's loss.
    """

    def __init__(self, dataset: Any, model_classes: Sequence[str]) -> None:
        self._model_names = dict(enumerate(model_classes))
        self._model_keys = set(map(normalize_class_name, model_classes))
        self._named_datasets: list[tuple[Any, ClassNames]] = []
        self._patches: list[tuple[dict[str, Any], str, Any, Any]] = []  # attributes, key, original, replacement
        self._pending_origins: list[_Origin] = []
        self._untransformed_labels: list[Any] = []
        self._records: list[tuple[Label, _Origin | None]] = []
        self.dataset = self._instrument_dataset(dataset, ())

    def trace_samples(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Yield `samples`. The user's objects are patched only while one is being read."""
        while True:
            self._pending_origins.clear()
            for attributes, key, _, replacement in self._patches:
                attributes[key] = replacement
            try:
                sample = next(samples)
            except StopIteration:
                return
            finally:
                for attributes, key, original, _ in self._patches:
                    attributes[key] = original
            origins, count = self._pending_origins, len(split_sample(sample))
            # A wrapper that skips samples has read more than it returns. Reversed, so that `pop` is in order.
            origins[:] = origins[: -count - 1 : -1]
            yield sample

    def record_label(self, label: Label) -> None:
        self._records.append((label, self._pending_origins.pop() if self._pending_origins else None))

    def get_label_names(self) -> list[str]:
        """Return the class name of each recorded label."""
        indexed = [(label, origin) for label, origin in self._records if isinstance(label.value, int)]
        origins = [origin for _, origin in indexed if origin]
        if len(origins) < len(indexed):
            tables = [self._get_untraced_names([label.value for label, _ in indexed])] * len(indexed)
        elif any(isinstance(o.label, int) and o.label != label.value for label, o in indexed if o):
            # The user may have reordered `classes` to describe the remapped labels.
            is_listed = all(
                o.listed_names.get(int(label.value)) == o.names.get(int(o.label), "")
                for label, o in indexed
                if o and isinstance(o.label, int)
            )
            tables = [origin.listed_names if is_listed else self._model_names for origin in origins]
        else:
            tables = [origin.names for origin in origins]
        remaining = iter(tables)
        return [
            label.value if isinstance(label.value, str) else _get_name(label, next(remaining))
            for label, _ in self._records
        ]

    def _get_untraced_names(self, labels: list[Any]) -> ClassNames:
        """Return the names for a data set that has none, or for a wrapper that bypasses `__getitem__`."""
        tables = [names for _, names in self._named_datasets]
        if all(names == self._model_names for names in tables):
            return self._model_names
        if len(tables) == 1 and np.array_equal(getattr(self._named_datasets[0][0], "targets", []), labels):
            return tables[0]
        raise OodlabError(
            f"Cannot tell whether the labels of {type(self.dataset).__name__} index the model's classes or those of "
            "the data set that it wraps. Give it a `classes` attribute with the names in label order."
        )

    def _instrument_dataset(self, dataset: Any, ancestors: tuple[int, ...]) -> Any:
        """Return a proxy if `dataset` has class names. Otherwise register patches for the data sets that it wraps."""
        attributes = getattr(dataset, "__dict__", {})
        if id(dataset) in ancestors:
            return dataset
        if names := self._read_class_names(dataset):
            self._named_datasets.append((dataset, names))
            if transform := attributes.get("target_transform"):
                self._patch_target_transform(attributes, transform)
            origin = _Origin(names, self._parse_class_names("classes", attributes.get("classes")), None)
            return _RecordingProxy(dataset, lambda sample: self._record_origins(sample, origin))
        for key, value in attributes.items():
            if _is_dataset(value):
                self._patches.append(
                    (attributes, key, value, self._instrument_dataset(value, (*ancestors, id(dataset))))
                )
            elif isinstance(value, list | tuple) and value and all(map(_is_dataset, value)):
                parts = [self._instrument_dataset(part, (*ancestors, id(dataset))) for part in value]
                self._patches.append((attributes, key, value, parts))
        return dataset

    def _patch_target_transform(self, attributes: dict[str, Any], transform: Callable[[Any], Any]) -> None:
        def record_and_transform(label: Any) -> Any:
            self._untransformed_labels.append(label)
            return transform(label)

        self._patches.append((attributes, "target_transform", transform, record_and_transform))

    def _record_origins(self, sample: Any, origin: _Origin) -> None:
        try:
            labels = self._untransformed_labels or [label for _, label in split_sample(sample)]
            self._pending_origins += [origin._replace(label=decode_label(label).value) for label in labels]
        except OodlabError:  # the wrapper converts a sample format of its own
            self._pending_origins.append(origin)
        self._untransformed_labels.clear()

    def _read_class_names(self, dataset: Any) -> ClassNames:
        """Return the mapping that names the most classes of the model. `class_to_idx` wins a tie with `classes`."""
        # A static lookup, since a wrapper's `__getattr__` would report the names of the data set that it wraps.
        attributes = [name for name in _NAME_ATTRIBUTES if inspect.getattr_static(dataset, name, None) is not None]
        tables = [self._parse_class_names(name, getattr(dataset, name, None)) for name in attributes]
        return max(filter(None, tables), key=lambda names: sum(map(self._is_model_class, names.values())), default={})

    def _parse_class_names(self, attribute: str, value: Any) -> ClassNames:
        if attribute == "features":  # Hugging Face: features["label"] is a ClassLabel
            features, value = value, None
            if isinstance(features, Mapping):
                with suppress(OodlabError):
                    value = getattr(get_field(features, LABEL_KEYS, "label"), "names", None)
        if isinstance(value, Mapping):
            is_inverse = attribute in ("class_to_idx", "label2id") or not all(str(key).isdigit() for key in value)
            pairs = [(index, name) for name, index in value.items()] if is_inverse else list(value.items())
        else:
            pairs = list(enumerate(_list_names(value)))
        names: ClassNames = {}
        for index, name in pairs:
            # torchvision's ImageNet has tuples of synonyms, and its MNIST has names such as "0 - zero".
            for synonym in map(str, name if isinstance(name, tuple) else [name, *str(name).split(" - ")]):
                current = names.setdefault(int(index), synonym)
                if self._is_model_class(synonym) and not self._is_model_class(current):
                    names[int(index)] = synonym
        return names

    def _is_model_class(self, name: str) -> bool:
        return normalize_class_name(name) in self._model_keys


class _RecordingProxy:
    """Behaves as `dataset`, and passes each sample that is read to `record`."""

    def __init__(self, dataset: Any, record: Callable[[Any], None]) -> None:
        self.__dataset, self.__record = dataset, record

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__dataset)  # ChainDataset checks its parts with isinstance

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dataset, name)

    def __len__(self) -> int:
        return len(self.__dataset)

    def __getitem__(self, index: Any) -> Any:
        self.__record(sample := self.__dataset[index])
        return sample

    def __iter__(self) -> Iterator[Any]:
        for sample in self.__dataset:
            self.__record(sample)
            yield sample


def _list_names(value: Any) -> list[Any]:
    """Return a collection as a list, or [] if it only lists the indices that occur, as `labels.unique()` does."""
    value = value.tolist() if hasattr(value, "tolist") else value
    names = list(value) if isinstance(value, Collection) and not isinstance(value, str) else []
    return [] if all(isinstance(name, Integral) and 0 <= int(name) < len(names) for name in names) else names


def _is_dataset(value: Any) -> bool:
    if isinstance(value, Dataset):
        return True
    return hasattr(type(value), "__getitem__") and any(hasattr(value, name) for name in _NAME_ATTRIBUTES)


def _get_name(label: Label, names: ClassNames) -> str:
    if label.one_hot_size not in (0, len(names)):
        raise OodlabError(f"One-hot labels have shape ({label.one_hot_size},), but there are {len(names)} classes.")
    if label.value not in names:
        raise OodlabError(f"data has the label {label.value}, but the class indices are {min(names)} to {max(names)}.")
    return names[int(label.value)]
