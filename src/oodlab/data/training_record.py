"""The record of every image that a model was trained, fitted or tuned on. It is stored inside the weights files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodlab.data.image_set import ImageSet
from oodlab.data.overlap import exclude_copies, find_copies
from oodlab.data.perceptual_signatures import SIGNATURE_LENGTH
from oodlab.data.splits import Splits
from oodlab.errors import OodlabError

log = logging.getLogger(__name__)

RECORD_KEY = "training_record"  # in model.safetensors and in checkpoints
LEGACY_RECORD_FILE = "trained_on.npy"  # 0.2.0 kept the hashes of trained images beside the weights
ROW_DTYPE = np.dtype([("image_hash", "<u8"), ("signature", "<f2", SIGNATURE_LENGTH), ("roles", "u1")])


class Role(IntFlag):
    """How an image was used. The values are stored in files."""

    TRAINED = 1  # by the classifier or the abnormality module, or as a fitted detector's ID training image
    TUNED = 2  # to select a penalty, a checkpoint or a detector's settings
    FITTED_OUTLIER = 4  # as a fitted detector's OOD example, which refitting forgets
    # The held-out splits of the run that wrote the record. They are not matched again, so that they stay as they are.
    OWN_VALIDATION = 8
    OWN_CALIBRATION = 16
    OWN_TEST = 32
    ADAPTED = 64  # as an unlabeled ID image that `oodlab calibrate` adapted the detector to


USED = Role.TRAINED | Role.TUNED | Role.FITTED_OUTLIER
OWN_ROLES = {"validation": Role.OWN_VALIDATION, "calibration": Role.OWN_CALIBRATION, "test": Role.OWN_TEST}


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """An immutable table with one row of `ROW_DTYPE` per distinct image."""

    rows: np.ndarray = field(default_factory=lambda: np.empty(0, ROW_DTYPE))

    @classmethod
    def from_hashes(cls, role: Role, image_hashes: np.ndarray, signatures: Any = np.nan) -> TrainingRecord:
        rows = np.empty(len(image_hashes), ROW_DTYPE)
        rows["image_hash"], rows["signature"], rows["roles"] = image_hashes, signatures, role
        return cls(rows)

    @classmethod
    def from_state(cls, state: Any) -> TrainingRecord:
        """Read the record in the content of a weights file. It is empty if the file has none."""
        if not (isinstance(state, Mapping) and isinstance(tensor := state.get(RECORD_KEY), Tensor)):
            return cls()
        if tensor.dtype != torch.uint8 or tensor.shape[1:] != (ROW_DTYPE.itemsize,):
            raise OodlabError(f"The weights' {RECORD_KEY} must be uint8, shaped N × {ROW_DTYPE.itemsize}.")
        return cls(np.frombuffer(tensor.numpy().tobytes(), ROW_DTYPE))

    def to_state(self) -> dict[str, Tensor]:
        """Return the entry to add to a weights file, if any."""
        tensor = torch.from_numpy(self.rows.copy().view(np.uint8)).reshape(len(self.rows), ROW_DTYPE.itemsize)
        return {RECORD_KEY: tensor} if len(self.rows) else {}

    @property
    def image_hashes(self) -> np.ndarray:
        return self.rows["image_hash"]

    @property
    def signatures(self) -> np.ndarray:
        return self.rows["signature"]

    def select_roles(self, roles: Role) -> TrainingRecord:
        return TrainingRecord(self.rows[self.rows["roles"] & int(roles) != 0])

    def merge(self, *others: TrainingRecord) -> TrainingRecord:
        rows = np.concatenate([record.rows for record in (self, *others)])
        rows = rows[np.lexsort((np.isnan(rows["signature"][:, 0]), rows["image_hash"]))]
        starts = np.unique(rows["image_hash"], return_index=True)[1]
        merged = rows[starts]
        merged["roles"] = np.bitwise_or.reduceat(rows["roles"], starts)
        return TrainingRecord(merged)

    def add_images(self, role: Role, *sets: ImageSet) -> TrainingRecord:
        return self.merge(*(self.from_hashes(role, images.image_hashes, images.signatures) for images in sets))

    def remove_signatures(self) -> TrainingRecord:
        rows = self.rows.copy()
        rows["signature"] = np.nan
        return TrainingRecord(rows)

    def add_missing_signatures(self, *sets: ImageSet) -> TrainingRecord:
        """Guards and 0.2.0's runs record only hashes. Take the signatures of those images from `sets`."""
        recorded = (images.select_subset(np.isin(images.image_hashes, self.image_hashes)) for images in sets)
        return self.add_images(Role(0), *recorded)

    def replace_own_splits(self, splits: Splits) -> TrainingRecord:
        """`splits` must already be free of recorded images, as `exclude_from_splits` returns them."""
        rows = self.select_roles(USED).rows
        rows["roles"] &= int(USED)
        own_splits = (self.from_hashes(role, getattr(splits, name).image_hashes) for name, role in OWN_ROLES.items())
        return TrainingRecord(rows).merge(*own_splits)

    def exclude_from_splits(self, splits: Splits) -> Splits:
        """Keep recorded images, their copies and their groups out of the held-out splits.

        Validation may have images that were only tuned on. Random splits are drawn again, around the recorded images.
        """
        remaining, excluded_count = self._exclude_from_held_out(splits)
        if not excluded_count:
            return splits
        reason = "the model was trained or tuned on each, on a copy of it or on its data.group"
        error = OodlabError(f"Too few held-out images remain after excluding {excluded_count:,}: {reason}.")
        if draw := splits.random_draw:
            log.info("The images that the model was trained, tuned or tested on keep their splits.")
            redrawn = splits.replace_splits(**draw.complete_splits(self._assign_splits(draw.images)))
            remaining, excluded_count = self._exclude_from_held_out(redrawn)
        if not (len(remaining.validation) and len(remaining.test)):
            raise error
        if excluded_count:
            log.info(f"Excluded {excluded_count:,} images from the held-out splits: {reason}.")
        return remaining

    def exclude_from_ood_sets(self, sets: Sequence[ImageSet]) -> list[ImageSet]:
        references = [self.select_roles(Role.TRAINED | Role.TUNED)]
        return exclude_copies(sets, references, "images that the model was trained or tuned on")

    def has_copies(self, sets: Sequence[ImageSet], roles: Role) -> bool:
        return any(is_copy.any() for is_copy in find_copies(sets, [self.select_roles(roles)]))

    def _exclude_from_held_out(self, splits: Splits) -> tuple[Splits, int]:
        """Return the remaining splits, and the number of excluded images."""
        (validation,) = self._exclude_groups([splits.validation], Role.TRAINED, Role.OWN_VALIDATION)
        calibration, test = self._exclude_groups(
            [splits.calibration, splits.test], USED, Role.OWN_CALIBRATION | Role.OWN_TEST
        )
        remaining = splits.replace_splits(validation=validation, calibration=calibration, test=test)
        return remaining, sum(len(getattr(splits, name)) - len(getattr(remaining, name)) for name in OWN_ROLES)

    def _exclude_groups(self, sets: list[ImageSet], roles: Role, exempt_roles: Role) -> list[ImageSet]:
        exempt_hashes = self.select_roles(exempt_roles).image_hashes
        unchecked = [images.exclude_hashes(exempt_hashes) for images in sets]
        masks = find_copies(unchecked, [self.select_roles(roles)])
        group_ids = np.concatenate([images.group_ids[mask] for images, mask in zip(unchecked, masks, strict=True)])
        return [images.exclude_groups(group_ids) for images in sets]

    def _assign_splits(self, images: ImageSet) -> np.ndarray:
        """Return each image's split name, or "" if its group is not recorded. Each rule overrides the earlier ones."""
        split_names = np.full(len(images), "", object)
        for name, role in reversed(OWN_ROLES.items()):
            is_own = np.isin(images.image_hashes, self.select_roles(role).image_hashes)
            split_names[np.isin(images.group_ids, images.group_ids[is_own])] = name
        for name, roles in (("validation", Role.TUNED), ("train", Role.TRAINED | Role.FITTED_OUTLIER)):
            (is_copy,) = find_copies([images], [self.select_roles(roles)])
            split_names[np.isin(images.group_ids, images.group_ids[is_copy])] = name
        return split_names
