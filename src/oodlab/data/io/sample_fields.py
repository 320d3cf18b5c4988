"""Extracts the image and the label of one data set sample."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from oodlab.errors import OodlabError

# Keys of dict samples, in order of precedence.
IMAGE_KEYS = ("image", "img", "images", "pixel_values", "pixels", "input", "inputs", "x", "data", "jpg", "png")
LABEL_KEYS = ("label", "labels", "target", "targets", "class", "cls", "y", "fine_label", "category", "class_id")


class Label(NamedTuple):
    """A class name or index. `one_hot_size` is the length of the vector that an index was decoded from, or 0."""

    value: str | int
    one_hot_size: int = 0


def get_field(sample: Mapping[Any, Any], keys: Sequence[str], role: str) -> Any:
    """Return the value of the first of `keys` that `sample` has, ignoring letter case."""
    actual_keys = {str(key).lower(): key for key in sample}
    for key in keys:
        if key in actual_keys:
            return sample[actual_keys[key]]
    raise OodlabError(f"A dict sample has no {role}: its keys are {list(sample)}. Name one of them {keys[0]!r}.")


def split_sample(sample: Any) -> list[tuple[Any, Any]]:
    """Return the (image, label) pair of a tuple or dict, or one pair per image if the sample is an N × … batch."""
    if isinstance(sample, Mapping):
        image, label = get_field(sample, IMAGE_KEYS, "image"), get_field(sample, LABEL_KEYS, "label")
    elif isinstance(sample, tuple | list) and len(sample) >= 2:
        image, label = sample[:2]
    else:
        raise OodlabError(f"Each sample of data must be (image, label) or a dict, not a {type(sample).__name__}.")
    is_batch = getattr(image, "ndim", 0) == 4 and np.shape(label)[:1] == image.shape[:1]
    return list(zip(image, label, strict=True)) if is_batch else [(image, label)]


def decode_label(label: Any) -> Label:
    """Decode a name, an index, an array with one element, or a one-hot vector of shape (class_count,)."""
    array = np.asarray(label.tolist() if isinstance(label, Tensor) else label).squeeze()
    if array.ndim == 0:
        value = array.item()
        if isinstance(value, str | bytes):
            return Label(value if isinstance(value, str) else value.decode())
        if isinstance(value, int | float) and float(value).is_integer():
            return Label(int(value))
    elif array.ndim == 1 and array.dtype.kind in "buif" and np.count_nonzero(array) == 1 == array.max():
        return Label(int(array.argmax()), len(array))
    raise OodlabError(
        "A label must be a class name, a class index or a one-hot vector, "
        f"but one has shape {array.shape} and value {np.array2string(array, threshold=10)}."
    )
