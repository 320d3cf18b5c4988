import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodlab.data.perceptual_signatures import compute_signatures, create_empty_signatures

MAX_RESIDENT_BYTES = 2**29  # a set that is larger once resized is resized a batch at a time
_UNSET = np.empty(0)


@dataclass(frozen=True, eq=False)
class ImageSet:
    """A named set of N images, read one batch at a time from memory, from disk or from a generator.

    Attributes:
        read: maps B values of `rows` to a B × H × W × C array, uint8 or float in [0, 1]. It must be picklable.
        rows: (N,) each image's index in the source that `read` reads.
        ids: (N,) the path or index that identifies each image to the user.
        image_hashes: (N,) uint64 hash of each image's pixels before resizing.
        labels: (N,) class indices, or None for an unlabeled set.
        unreadable: the error message for each file that was excluded because it could not be decoded.
        signatures: (N, SIGNATURE_LENGTH) perceptual signatures before resizing. By default NaN, which matches nothing.
        duplicate_ids: (N,) uint64, equal for copies of one image. By default `image_hashes`; see `group_duplicates`.
        group_ids: (N,) uint64, equal for images that must share a split: copies, and the members of a `data.group`.
        class_name_by_id: for `data.unknown_classes`, the original class name of each value of `ids`.
    """

    name: str
    read: Callable[[np.ndarray], np.ndarray]
    rows: np.ndarray
    ids: np.ndarray
    image_hashes: np.ndarray
    labels: np.ndarray | None = None
    unreadable: Mapping[str, str] = field(default_factory=dict)
    signatures: np.ndarray = field(default_factory=_UNSET.copy)
    duplicate_ids: np.ndarray = field(default_factory=_UNSET.copy)
    group_ids: np.ndarray = field(default_factory=_UNSET.copy)
    class_name_by_id: Mapping[str | int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.signatures.size:
            object.__setattr__(self, "signatures", create_empty_signatures(len(self)))
        for name in ("duplicate_ids", "group_ids"):
            if not getattr(self, name).size:
                object.__setattr__(self, name, self.image_hashes)

    @classmethod
    def from_array(cls, name: str, images: np.ndarray, labels: np.ndarray | None = None) -> ImageSet:
        rows = np.arange(len(images))
        return cls(
            name, images.__getitem__, rows, rows, hash_images(images), labels, signatures=compute_signatures(images)
        )

    def __len__(self) -> int:
        return len(self.rows)

    def read_pixels(self, indices: np.ndarray | slice = slice(None)) -> Tensor:
        return convert_to_pixels(self.read(self.rows[indices]))

    def iterate_chunks(self, chunk_size: int) -> Iterator[np.ndarray]:
        return (np.arange(start, min(start + chunk_size, len(self))) for start in range(0, len(self), chunk_size))

    def select_subset(self, indices: np.ndarray | slice) -> ImageSet:
        return replace(
            self,
            rows=self.rows[indices],
            ids=self.ids[indices],
            image_hashes=self.image_hashes[indices],
            signatures=self.signatures[indices],
            duplicate_ids=self.duplicate_ids[indices],
            group_ids=self.group_ids[indices],
            labels=None if self.labels is None else self.labels[indices],
        )

    def take_first(self, count: int | None) -> ImageSet:
        return self.select_subset(slice(count))

    def remap_labels(self, new_labels: np.ndarray) -> ImageSet:
        return replace(self, labels=new_labels[self.labels])

    def exclude_hashes(self, image_hashes: np.ndarray) -> ImageSet:
        return self.select_subset(~np.isin(self.image_hashes, image_hashes))

    def exclude_groups(self, group_ids: np.ndarray) -> ImageSet:
        return self.select_subset(~np.isin(self.group_ids, group_ids))

    def compute_digest(self) -> str:
        labels = b"" if self.labels is None else self.labels.tobytes()
        return hashlib.sha256(self.image_hashes.tobytes() + labels).hexdigest()


def concatenate_image_sets(first: ImageSet, second: ImageSet) -> ImageSet:
    """Both sets must be labeled, and their images must have the same shape."""
    names = ("ids", "image_hashes", "labels", "signatures", "duplicate_ids", "group_ids")
    arrays: dict[str, Any] = {name: np.concatenate([getattr(first, name), getattr(second, name)]) for name in names}
    read = partial(_read_concatenated_rows, first, second)
    return replace(second, read=read, rows=np.arange(len(first) + len(second)), **arrays)


def _read_concatenated_rows(first: ImageSet, second: ImageSet, rows: np.ndarray) -> np.ndarray:
    is_first = rows < len(first)
    parts = ((first, rows[is_first]), (second, rows[~is_first] - len(first)))
    pixels = torch.cat([images.read_pixels(indices) for images, indices in parts if len(indices)])
    return pixels.permute(0, 2, 3, 1).numpy()[np.argsort(np.argsort(~is_first, kind="stable"))]


def convert_to_pixels(images: np.ndarray | Tensor) -> Tensor:
    pixels = torch.as_tensor(images).permute(0, 3, 1, 2)
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()


def stack_pixels(images: Iterable[np.ndarray], device: torch.device) -> Tensor:
    """Return H × W × C `images` as one batch of pixels. uint8 is converted on `device`, after the transfer."""
    batches = (np.stack(list(group)) for _, group in groupby(images, lambda image: image.dtype))
    return torch.cat([convert_to_pixels(torch.from_numpy(batch).to(device)) for batch in batches])


def hash_images(images: Iterable[np.ndarray]) -> np.ndarray:
    hashes = b"".join(hashlib.sha256(np.ascontiguousarray(image).data).digest()[:8] for image in images)
    return np.frombuffer(hashes, np.uint64)
