"""Selects the images that calibrate a guard's rare classes, and describes the result."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from oodlab.data.class_names import format_name_list
from oodlab.data.image_set import ImageSet
from oodlab.data.splits import Splits
from oodlab.data.training_record import Role
from oodlab.scoring.rare_classes import RareClassOffsets, ScoredImages, find_rare_classes, select_vectors
from oodlab.scoring.scorer import Scorer

MAX_REFERENCE_COUNT = 50  # per class and split
MAX_BACKGROUND_COUNT = 500  # per split
MIN_GROUP_COUNT = 4  # the lowest of 4 values rejects 20% of new ones


class RareClassCalibration(NamedTuple):
    """The fitted offsets, if any; their values for the calibration images; and sentences for the report."""

    offsets: RareClassOffsets | None = None
    calibration_offsets: np.ndarray | float = 0
    notes: Sequence[str] = ()


def calibrate_rare_classes(
    scorer: Scorer, splits: Splits, calibration_scores: np.ndarray, accept: float
) -> RareClassCalibration:
    """`scorer` has only the guard's detector. A training split that is decoded lazily is used only if it is loaded."""
    classifier = scorer.shared_pass.classifier
    has_train = splits.unread is None or "train" in splits.get_loaded_splits()
    train = splits.train if has_train else splits.validation.take_first(0)
    sets = [images for images in (train, splits.validation, splits.calibration) if len(images)]
    labels = np.concatenate([np.asarray(images.labels) for images in sets])
    group_ids = np.concatenate([images.group_ids for images in sets])
    rare_labels = find_rare_classes(np.bincount(labels)).tolist()
    group_counts = {label: len(np.unique(group_ids[labels == label])) for label in rare_labels}
    group_counts |= dict.fromkeys(np.setdiff1d(np.asarray(splits.test.labels), labels).tolist(), 0)
    notes = _describe_rare_classes({classifier.classes[label]: count for label, count in group_counts.items()})
    fitted_labels = [label for label, count in group_counts.items() if count > 1]
    if not fitted_labels or np.isin(np.asarray(splits.calibration.labels), fitted_labels).all():
        return RareClassCalibration(notes=notes)

    trained_hashes = np.r_[train.image_hashes, classifier.training_record.select_roles(Role.TRAINED).image_hashes]

    def extract_vectors(images: ImageSet) -> np.ndarray:
        batches = scorer.shared_pass.iterate_evidence(images, "Calibrating rare classes")
        return torch.cat([select_vectors(evidence).cpu() for evidence in batches]).numpy()

    def describe_images(images: ImageSet, scores: np.ndarray | None = None) -> ScoredImages:
        (scores,) = scorer.score_set(images).by_detector.values() if scores is None else [scores]
        is_held_out = ~np.isin(images.image_hashes, trained_hashes)
        return ScoredImages(extract_vectors(images), scores, np.asarray(images.labels), images.group_ids, is_held_out)

    reference_sets = (_select_references(images, fitted_labels) for images in sets)
    parts = [describe_images(images) for images in reference_sets if len(images)]
    references = ScoredImages._make(map(np.concatenate, zip(*parts, strict=True)))
    common_sets = (images.select_subset(~np.isin(np.asarray(images.labels), rare_labels)) for images in sets[:-1])
    background = [extract_vectors(images.take_first(MAX_BACKGROUND_COUNT)) for images in common_sets if len(images)]
    calibration, offsets = describe_images(splits.calibration, calibration_scores), RareClassOffsets()
    vectors = np.concatenate(background or [calibration.vectors])
    return RareClassCalibration(offsets, offsets.fit(vectors, references, calibration, accept), notes)


def _select_references(images: ImageSet, labels: Sequence[int]) -> ImageSet:
    """Return up to `MAX_REFERENCE_COUNT` images of each class in `labels`, from as many groups as possible."""
    is_repeated = np.ones(len(images), bool)
    is_repeated[np.unique(images.group_ids, return_index=True)[1]] = False
    order = np.argsort(is_repeated, kind="stable")
    ordered_labels = np.asarray(images.labels)[order]
    return images.select_subset(np.concatenate([order[ordered_labels == c][:MAX_REFERENCE_COUNT] for c in labels]))


def _describe_rare_classes(group_counts: dict[str, int]) -> list[str]:
    def list_classes(has_enough: bool) -> str:
        counts = [(name, count) for name, count in group_counts.items() if (count >= MIN_GROUP_COUNT) == has_enough]
        return format_name_list([f"“{name}” ({count:,})" for name, count in counts], max_count=30)

    notes = []
    if names := list_classes(has_enough=True):
        notes.append(
            f"Rare classes, with their numbers of independent images outside the test split: {names}. They are "
            "calibrated separately, to accept about 85% of their new images. That also accepts more OOD images "
            "that resemble them."
        )
    if names := list_classes(has_enough=False):
        notes.append(
            f"These classes have fewer than {MIN_GROUP_COUNT} independent images outside the test split, so the guard "
            f"may reject most of their new images: {names}. Add images of them."
        )
    return notes
