"""Finds and removes the images that one set shares with another, as exact, re-encoded or resized copies."""

import logging
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from oodlab.data.duplicates import find_duplicate_ids
from oodlab.data.image_set import ImageSet
from oodlab.errors import OodlabError

log = logging.getLogger(__name__)


class Fingerprints(Protocol):
    """The hashes and signatures of some images: an `ImageSet`, or part of a `TrainingRecord`."""

    @property
    def image_hashes(self) -> np.ndarray: ...

    @property
    def signatures(self) -> np.ndarray: ...


def find_copies(sets: Sequence[ImageSet], references: Sequence[Fingerprints]) -> list[np.ndarray]:
    """Return, for each of `sets`, the mask of its images that have a copy in `references`."""
    sizes = [len(images) for images in sets]
    if not (sum(sizes) and any(len(reference.image_hashes) for reference in references)):
        return [np.zeros(size, bool) for size in sizes]
    parts: list[Fingerprints] = [*sets, *references]
    duplicate_ids = find_duplicate_ids(
        np.concatenate([part.image_hashes for part in parts]), np.concatenate([part.signatures for part in parts])
    )
    *ids_by_set, reference_ids = np.split(duplicate_ids, np.cumsum(sizes))
    return [np.isin(ids, reference_ids) for ids in ids_by_set]


def exclude_copies(sets: Sequence[ImageSet], references: Sequence[Fingerprints], description: str) -> list[ImageSet]:
    """Return `sets` without their copies of `references`, which `description` names. Refuse a set of mostly copies."""
    remaining = []
    for images, is_copy in zip(sets, find_copies(sets, references), strict=True):
        summary = f"{is_copy.sum():,} of its {len(images):,} images are, or are copies of, {description}"
        if is_copy.sum() > len(images) / 2:
            raise OodlabError(f"Cannot use the set '{images.name}': {summary}.")
        if is_copy.any():
            log.info(f"Reduced the set '{images.name}': {summary}, and are excluded.")
        remaining.append(images.select_subset(~is_copy))
    return remaining


def exclude_test_images(fit_sets: Sequence[ImageSet], test_sets: Sequence[ImageSet], usage: str) -> list[ImageSet]:
    """Return `fit_sets` without near copies of `test_sets`. A shared image is an error, which starts with `usage`."""
    for images in fit_sets:
        for test_set in test_sets:
            if shared_count := np.isin(images.image_hashes, test_set.image_hashes).sum():
                raise OodlabError(
                    f"{usage} '{images.name}' is refused: {shared_count} of its images are also in the test set "
                    f"'{test_set.name}', and test data must not affect the model or its settings."
                )
    return exclude_copies(fit_sets, test_sets, "test or calibration images")
