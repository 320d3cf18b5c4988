"""Acceptance rates of a guard at its saved threshold: overall, per class and per OOD set."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import beta, binomtest

from oodlab.data.image_set import ImageSet
from oodlab.evaluation.results import is_correct, select_id_rows


class Rate(NamedTuple):
    """A proportion: `successes` of `image_count` images."""

    successes: int
    image_count: int

    @classmethod
    def from_mask(cls, mask: pd.Series | np.ndarray) -> Rate:
        return cls(int(mask.sum()), len(mask))

    @property
    def value(self) -> float:
        return self.successes / self.image_count if self.image_count else np.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval, which unlike the bootstrap's has a nonzero width at 0% and 100%."""
        return binomtest(*self).proportion_ci(method="wilson") if self.image_count else (0.0, 1.0)


class OutOfFoldRate(Rate):
    """The acceptance rate that new ID images can expect, from the out-of-fold scores that set the threshold.

    The threshold fixes the count of accepted scores, so it is no binomial sample. The rate above an order statistic
    follows a beta distribution instead, whose sample size here is the number of independent groups.
    """

    group_count: int

    @classmethod
    def from_groups(cls, is_accepted: np.ndarray, group_ids: np.ndarray) -> OutOfFoldRate:
        rate = cls(int(is_accepted.sum()), len(is_accepted))
        rate.group_count = len(np.unique(group_ids))
        return rate

    @property
    def value(self) -> float:
        return self.successes / (self.image_count + 1)

    @property
    def interval(self) -> tuple[float, float]:
        return beta.interval(0.95, self.value * (self.group_count + 1), (1 - self.value) * (self.group_count + 1))


class ClassRates(NamedTuple):
    acceptance: Rate
    accuracy: Rate


class OodRates(NamedTuple):
    """The guard's decisions, shape (N,), and the class most often predicted for the accepted images, if any."""

    is_accepted: np.ndarray
    top_prediction: str | None

    @property
    def acceptance(self) -> Rate:
        return Rate.from_mask(self.is_accepted)


@dataclass(frozen=True)
class GuardSummary:
    """What a guard accepts at its saved threshold, measured on images that it was not fitted to.

    Attributes:
        detector: The name of the guard's detector.
        target_acceptance: `guard.accept`.
        calibration_image_count: The number of images that set the threshold.
        class_names: The classifier's classes.
        id_acceptance: Over all ID images.
        accepted_accuracy: The classification accuracy on the accepted ID images.
        classes: By class name, including classes with no ID image.
        ood_sets, noise_sets: By set name.
        unknown_classes: By (set name, class name), for the OOD images whose class is known.
        confusion: ID image counts, indexed by (label, prediction). Zero counts are omitted.
        notes: Sentences on a substituted detector and on rare classes.
        id_source: How the ID images were kept out of fitting, as an adjective: "test" or "out-of-fold".
        held_out_class_acceptance: An estimate of `ood_acceptance` in [0, 1], from holding out each class in turn.
    """

    detector: str
    target_acceptance: float
    calibration_image_count: int
    class_names: Sequence[str]
    id_acceptance: Rate
    accepted_accuracy: Rate
    classes: Mapping[str, ClassRates]
    ood_sets: Mapping[str, OodRates]
    noise_sets: Mapping[str, OodRates]
    unknown_classes: Mapping[tuple[str, str], OodRates]
    confusion: pd.Series
    notes: Sequence[str] = ()
    id_source: str = "test"
    held_out_class_acceptance: float | None = None

    @property
    def ood_acceptance(self) -> Rate | None:
        """Over the images of all OOD sets except noise. None if there are none."""
        masks = [rates.is_accepted for rates in self.ood_sets.values()]
        return Rate.from_mask(np.concatenate(masks)) if masks else None

    @property
    def misclassification_counts(self) -> pd.Series:
        """The off-diagonal entries of `confusion`, in descending order."""
        labels, predictions = (self.confusion.index.get_level_values(level) for level in ("label", "prediction"))
        return self.confusion[labels != predictions].sort_values(ascending=False, kind="stable")


def compute_guard_summary(
    scores: pd.DataFrame,
    is_accepted: np.ndarray,
    *,
    detector: str,
    target_acceptance: float,
    calibration_image_count: int,
    class_names: Sequence[str],
    ood_sets: Sequence[ImageSet] = (),
    noise_set_names: Collection[str] = (),
) -> GuardSummary:
    """Summarize the guard's decisions.

    Args:
        scores: The score table. It has the rows of each of `ood_sets`, in the order of the set's images.
        is_accepted: The guard's decision for each row of `scores`, shape (N,).
        ood_sets: The sets to report. Corrupted ID images have a label, and are not counted as OOD.
        noise_set_names: The sets that are reported separately, and excluded from `ood_acceptance`.
    """

    def compute_ood_rates(rows: pd.DataFrame) -> OodRates:
        predictions = rows.loc[rows["accepted"], "prediction"]
        top_prediction = class_names[predictions.mode()[0]] if len(predictions) else None
        return OodRates(rows["accepted"].to_numpy(), top_prediction)

    decisions = scores[["set", "label", "prediction"]].assign(accepted=is_accepted, correct=is_correct(scores))
    id_rows = select_id_rows(decisions)
    classes = dict.fromkeys(class_names, ClassRates(Rate(0, 0), Rate(0, 0)))
    for label, rows in id_rows.groupby("label"):
        classes[class_names[label]] = ClassRates(Rate.from_mask(rows["accepted"]), Rate.from_mask(rows["correct"]))

    real_sets: dict[str, OodRates] = {}
    noise_sets: dict[str, OodRates] = {}
    unknown_classes = {}
    for images in ood_sets:
        rows = decisions[decisions["set"] == images.name]
        if (rows["label"] < 0).any():
            (noise_sets if images.name in noise_set_names else real_sets)[images.name] = compute_ood_rates(rows)
            if (unknown_class_names := get_unknown_class_names(images)) is not None:
                for name, class_rows in rows.groupby(unknown_class_names):
                    unknown_classes[images.name, str(name)] = compute_ood_rates(class_rows)

    return GuardSummary(
        detector=detector,
        target_acceptance=target_acceptance,
        calibration_image_count=calibration_image_count,
        class_names=class_names,
        id_acceptance=Rate.from_mask(id_rows["accepted"]),
        accepted_accuracy=Rate.from_mask(id_rows.loc[id_rows["accepted"], "correct"]),
        classes=classes,
        ood_sets=real_sets,
        noise_sets=noise_sets,
        unknown_classes=unknown_classes,
        confusion=id_rows.groupby(["label", "prediction"]).size(),
    )


def get_unknown_class_names(images: ImageSet) -> np.ndarray | None:
    """Return each OOD image's class name, shape (N,): its original label, or else its top-level subdirectory."""
    if images.class_name_by_id:
        return np.array([images.class_name_by_id[image_id] for image_id in images.ids], object)
    if np.issubdtype(images.ids.dtype, np.number):
        return None
    directories = [PurePath(path).parent.parts for path in images.ids]
    if len(distinct_directories := set(directories)) < 2:
        return None
    levels = zip_longest(*distinct_directories)
    depth = next(depth for depth, names in enumerate(levels) if len(set(names)) > 1)
    return np.array([parts[depth] if len(parts) > depth else "." for parts in directories], object)
