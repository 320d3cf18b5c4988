"""The splits of a cross-fitted run: every image outside a given test split is fitted to, and scored out-of-fold."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from oodlab.data.image_set import ImageSet
from oodlab.data.splits import Splits, split_as_given, split_stratified
from oodlab.data.training_record import TrainingRecord

log = logging.getLogger(__name__)

OUT_OF_FOLD = "out-of-fold"


@dataclass(frozen=True, kw_only=True)
class CrossFitSplits(Splits):
    """`validation` and `calibration` are the training images, so only their out-of-fold scores may be used.

    Attributes:
        has_test_split: whether `test` is held out. Otherwise it is the training images too.
        draw_held_out_splits: returns the usual splits of the same images.
    """

    has_test_split: bool
    draw_held_out_splits: Callable[[], Splits]

    def get_sizes(self) -> dict[str, int]:
        return {"train": len(self.validation), "validation": 0, "calibration": 0, "test": len(self.get_held_out_test())}

    def get_held_out_test(self) -> ImageSet:
        return self.test if self.has_test_split else self.test.take_first(0)

    def exclude_recorded_images(self, record: TrainingRecord) -> tuple[CrossFitSplits, TrainingRecord]:
        """Return splits whose held-out test has no image of `record`, and the record with that test as its own."""
        test, empty = self.get_held_out_test(), self.test.take_first(0)
        if self.has_test_split:
            test = record.exclude_from_splits(Splits(self.read_train, test, empty, test)).test
        splits = replace(self, test=test) if self.has_test_split else self
        return splits, record.replace_own_splits(Splits(self.read_train, empty, empty, test))


def split_for_cross_fitting(images: ImageSet, split_names: np.ndarray, seed: int, trained_elsewhere: bool) -> Splits:
    """The arguments are those of `split_as_given`."""
    (train,) = split_stratified(images.select_subset(split_names != "test"), [], seed)
    test = images.select_subset(split_names == "test").exclude_groups(train.group_ids)
    if excluded_count := len(images) - len(train) - len(test):
        reason = "each has a copy, or a member of its data.group, among the training images"
        log.info(f"Excluded {excluded_count:,} images from test: {reason}.")
    return CrossFitSplits(
        train.take_first,
        train,
        train,
        split_stratified(test, [], seed)[0] if len(test) else train,
        has_test_split=bool(len(test)),
        draw_held_out_splits=lambda: split_as_given(images, split_names, seed, trained_elsewhere),
    )
