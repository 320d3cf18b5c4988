"""Selects the images that detectors are fitted to, so that they cover every class that the data has."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oodlab.data.image_set import ImageSet, concatenate_image_sets
from oodlab.data.splits import Splits
from oodlab.detectors import Needs

log = logging.getLogger(__name__)


def move_validation_half_to_training(splits: Splits) -> Splits:
    count = len(splits.validation) // 2
    log.info(f"With no training images, detectors are fitted to {count} of the validation images.")
    train, validation = splits.validation.take_first(count), splits.validation.select_subset(slice(count, None))
    return replace(splits, read_train=train.take_first, unread=None, validation=validation)


def move_missing_classes_to_training(splits: Splits, min_calibration_size: int) -> Splits:
    """Move one group of each class that has no training image, from the first held-out split that can spare it."""
    train = splits.train
    for name, min_size in (("validation", 2), ("calibration", min_calibration_size), ("test", 1)):
        images: ImageSet = getattr(splits, name)
        labels, first_rows = np.unique(np.asarray(images.labels), return_index=True)
        is_moved = np.isin(images.group_ids, images.group_ids[first_rows[~np.isin(labels, np.asarray(train.labels))]])
        if is_moved.any() and (~is_moved).sum() >= min_size:
            log.info(f"Detectors are also fitted to {is_moved.sum():,} {name} images, so that they see every class.")
            train = concatenate_image_sets(images.select_subset(is_moved), train)
            splits = replace(splits, read_train=train.take_first, **{name: images.select_subset(~is_moved)})  # type: ignore[arg-type]
    return splits


def read_fitting_images(splits: Splits, needs: Sequence[Needs]) -> ImageSet:
    """Return the training images in an order whose every prefix is a random sample, with every class if it is needed.

    Files that no detector needs are not decoded. Their order is stratified, and starts with one image per class.
    """
    if splits.unread is None:
        images = splits.train.select_subset(np.random.default_rng(0).permutation(len(splits.train)))
        first_rows = np.unique(np.asarray(images.labels), return_index=True)[1]
        if first_rows.max() < min((need.sample_size for need in needs if need.sample_size), default=len(images)):
            return images
        return images.select_subset(np.r_[first_rows, np.delete(np.arange(len(images)), first_rows)])
    if "train" in splits.get_loaded_splits() or any(need.moments for need in needs):
        return splits.train
    return splits.read_train(max(need.sample_size for need in needs) or 1)
