"""The splits of a labeled set: train, validation (selects settings), calibration (the threshold) and test."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from oodlab.data.groups import describe_groups
from oodlab.data.image_set import ImageSet
from oodlab.data.overlap import exclude_copies
from oodlab.errors import OodlabError

log = logging.getLogger(__name__)

ID_SET, UNKNOWN_SET = "id", "unknown_classes"
HELD_OUT_SPLITS = ("validation", "calibration", "test")
# (fraction of the images, maximum image count) of each held-out split
SPLIT_SIZES = {"validation": (0.15, 2000), "calibration": (0.15, 2000), "test": (0.2, 10_000)}


class UndecodedSplit(Protocol):
    """The properties of a training split that are available without decoding all of it."""

    def __len__(self) -> int: ...

    def find_copies(self, sets: Sequence[ImageSet]) -> ImageSet:
        """Return the training images that may also be in `sets`."""


@dataclass(frozen=True)
class RandomDraw:
    """Draws splits of the given `sizes` from `images`. The other images form the split `remainder_name`."""

    images: ImageSet
    remainder_name: str
    sizes: dict[str, int]
    seed: int

    def draw_splits(self) -> dict[str, ImageSet]:
        splits = split_stratified(self.images, list(self.sizes.values()), self.seed)
        return dict(zip((self.remainder_name, *self.sizes), splits, strict=True))

    def complete_splits(self, split_names: np.ndarray) -> dict[str, ImageSet]:
        """Like `draw_splits`, but an image stays in the split that `split_names` names, if that is drawn here."""
        images, sizes = self.images, np.array(list(self.sizes.values()))
        is_assigned = np.isin(split_names, [self.remainder_name, *self.sizes])
        unassigned = images.select_subset(~is_assigned)
        deficits = (sizes - [(split_names == name).sum() for name in self.sizes]).clip(0)
        if len(np.setdiff1d(np.asarray(unassigned.labels), np.asarray(images.labels)[is_assigned])):
            deficits = deficits.clip(sizes * len(unassigned) // len(images))  # a new class also enters a full split
        deficits = deficits * min(len(unassigned), deficits.sum()) // max(deficits.sum(), 1)
        additions = replace(self, images=unassigned, sizes=dict(zip(self.sizes, deficits.tolist(), strict=True)))
        masks = {name: np.isin(images.rows, added.rows) for name, added in additions.draw_splits().items()}
        return {
            name: split_stratified(images.select_subset(mask | (split_names == name)), [], self.seed)[0]
            for name, mask in masks.items()
        }


@dataclass(frozen=True)
class Splits:
    """The splits of a labeled data set. `train` is loaded on first access, so an evaluation does not need it.

    Attributes:
        read_train: reads the first `count` training images, a stratified sample, or all of them for None.
        unknown: the images of `data.unknown_classes`, which serve as OOD.
        unread: stands for the training split if its files are decoded lazily.
        random_draw: how those splits were drawn that the data does not give.
    """

    read_train: Callable[[int | None], ImageSet]
    validation: ImageSet
    calibration: ImageSet
    test: ImageSet
    unknown: Sequence[ImageSet] = ()
    unread: UndecodedSplit | None = None
    random_draw: RandomDraw | None = None

    @cached_property
    def train(self) -> ImageSet:
        return self.read_train(None)

    def get_loaded_splits(self) -> dict[str, ImageSet]:
        return {name: vars(self)[name] for name in ("train", *HELD_OUT_SPLITS) if name in vars(self)}

    def get_sizes(self) -> dict[str, int]:
        train = self.train if self.unread is None else self.unread
        return {"train": len(train)} | {name: len(getattr(self, name)) for name in HELD_OUT_SPLITS}

    def map_splits(self, transform: Callable[[ImageSet], ImageSet]) -> Splits:
        """Apply `transform` to each labeled split."""
        held_out: dict[str, Any] = {name: transform(getattr(self, name)) for name in HELD_OUT_SPLITS}
        return replace(self, read_train=lambda count: transform(self.read_train(count)), random_draw=None, **held_out)

    def replace_splits(self, **splits: ImageSet) -> Splits:
        changes: dict[str, Any] = {"read_train": splits.pop("train").take_first} if "train" in splits else {}
        changes |= splits
        return replace(self, **changes)

    def exclude_id_images(self, ood_sets: Sequence[ImageSet]) -> list[ImageSet]:
        """Return `ood_sets` without their copies of the images of any split."""
        train = self.train if self.unread is None else self.unread.find_copies(ood_sets)
        return exclude_copies(ood_sets, [train, self.validation, self.calibration, self.test], "ID images of data=")


def split_at_random(images: ImageSet, seed: int) -> Splits:
    draw = RandomDraw(images, "train", _compute_split_sizes(len(images), *HELD_OUT_SPLITS), seed)
    return _build_splits(draw.draw_splits(), draw)


def split_as_given(images: ImageSet, split_names: np.ndarray, seed: int, trained_elsewhere: bool) -> Splits:
    """`split_names` is "train", "val", "test" or "" per image. Missing splits are drawn from the given ones."""
    splits = _draw_missing_splits(images, split_names, seed, trained_elsewhere)
    empty_names = [name for name in ("validation", "test") if not len(getattr(splits, name))]
    if empty_names and (cause := describe_groups(images)):
        raise OodlabError(f"No image is left for {' or '.join(empty_names)}: {cause}, and each stays in one split.")
    return splits


def _draw_missing_splits(images: ImageSet, split_names: np.ndarray, seed: int, trained_elsewhere: bool) -> Splits:
    if set(split_names) <= {"", *([] if trained_elsewhere else ["train"])}:
        return split_at_random(images, seed)
    if set(split_names) == {"train"}:
        raise OodlabError("All images are in train. If the model has not seen them, set data.trained_elsewhere=false.")
    train = images.select_subset(split_names == "train")
    val = images.select_subset(split_names == "val").exclude_groups(train.group_ids)
    test = images.select_subset(split_names == "test").exclude_groups(np.r_[train.group_ids, val.group_ids])
    if excluded_count := len(images) - len(train) - len(val) - len(test):
        reason = "each has a copy, or a member of its data.group, in an earlier split"
        if not len(val) + len(test):
            raise OodlabError(f"None of the {excluded_count:,} images in val and test can be used: {reason}.")
        log.info(f"Excluded {excluded_count:,} images from val and test: {reason}.")

    if len(val) and len(test):
        draw = RandomDraw(val, "validation", {"calibration": len(val) - len(val) // 2}, seed)
    elif len(test) and len(train) and not trained_elsewhere:
        draw = RandomDraw(train, "train", _compute_split_sizes(len(train), "validation", "calibration"), seed)
    else:
        held_out = val if len(val) else test
        draw = RandomDraw(held_out, "test", _compute_split_sizes(2 * len(held_out), "validation", "calibration"), seed)
    splits = {"train": train, "test": test} | draw.draw_splits()
    splits |= {name: split_stratified(splits[name], [], seed)[0] for name in ("train", "test")}
    return _build_splits(splits, draw)


def _build_splits(splits: dict[str, ImageSet], draw: RandomDraw) -> Splits:
    return Splits(
        splits["train"].take_first, splits["validation"], splits["calibration"], splits["test"], random_draw=draw
    )


def _compute_split_sizes(count: int, *names: str) -> dict[str, int]:
    return {name: min(round(SPLIT_SIZES[name][0] * count), SPLIT_SIZES[name][1]) for name in names}


def split_stratified(images: ImageSet, split_sizes: Sequence[int], seed: int) -> list[ImageSet]:
    """Return `[remainder, *splits]`, stratified by label, with `len(splits[i])` close to `split_sizes[i]`.

    Each group stays in one split. Each class is spread evenly over a seeded order, which is then partitioned, so
    every prefix of a split is stratified too, and the remainder has every class if `split_sizes` allows it.
    """
    sort_keys = _compute_sort_keys(images, np.random.default_rng(seed))
    order = np.argsort(sort_keys, kind="stable")
    group_starts = np.unique(sort_keys[order], return_index=True)[1]
    targets = (len(images) - np.cumsum(split_sizes[::-1], dtype=int)[::-1]).clip(0)
    starts = np.append(group_starts, len(images))
    boundaries = np.searchsorted(starts, targets, side="right") - 1  # the index of each split's first group
    if len(group_starts) > len(split_sizes) and all(split_sizes):  # a large group must not leave a split empty
        offsets = np.arange(1, len(split_sizes) + 1)
        boundaries = (
            np.maximum.accumulate((boundaries - offsets).clip(0, len(group_starts) - len(offsets) - 1)) + offsets
        )
    return [images.select_subset(indices) for indices in np.split(order, starts[boundaries])]


def _compute_sort_keys(images: ImageSet, rng: np.random.Generator) -> np.ndarray:
    """Return each image's position in [0, 1) within its class, equal within a group. A class's first group is below 0.

    Random numbers are drawn per distinct image, not per group, so that merging two groups barely moves the others.
    """
    assert images.labels is not None
    _, first_indices, distinct_indices = np.unique(images.image_hashes, return_index=True, return_inverse=True)
    labels = images.labels[first_indices]
    shuffle_keys, jitter = np.argsort(rng.permutation(len(labels))), rng.random(len(labels))

    # A group is represented by a member of its rarest class.
    by_rarity = np.argsort(np.bincount(labels)[labels], kind="stable")
    group_ids = images.group_ids[first_indices]
    unique_ids, first_members, group_sizes = np.unique(group_ids[by_rarity], return_index=True, return_counts=True)
    representatives = by_rarity[first_members]
    labels, jitter = labels[representatives], jitter[representatives]

    by_class = np.lexsort((shuffle_keys[representatives], labels))
    class_sizes = np.bincount(labels, group_sizes)
    ranks = np.empty(len(labels))
    ranks[by_class] = group_sizes[by_class].cumsum() - group_sizes[by_class]
    ranks -= (class_sizes.cumsum() - class_sizes)[labels]
    keys = np.where(ranks == 0, -1, ranks / class_sizes[labels]) + jitter * group_sizes / class_sizes[labels]
    return keys[np.searchsorted(unique_ids, group_ids)][distinct_indices]
