"""Selects the images that may set a threshold: distinct, new to the guard, and not evidently OOD."""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from oodlab.data.class_names import format_name_list
from oodlab.data.duplicates import find_duplicate_ids
from oodlab.data.training_record import USED, Role
from oodlab.detectors.adaptive import AdaptiveDetector, Comparison
from oodlab.errors import OodlabError
from oodlab.files import escape_control_characters
from oodlab.scoring.calibration import compute_min_calibration_size
from oodlab.scoring.guard import Guard
from oodlab.scoring.recalibration.contamination import find_evident_ood, find_possible_ood
from oodlab.scoring.recalibration.new_images import NewImages, score_new_images
from oodlab.scoring.recalibration.score_scale import ScoreScale

log = logging.getLogger(__name__)

# Beyond either, the images differ from the training images as much as another domain does.
MAX_EMBEDDING_SHIFT, MAX_SCORE_SHIFT = 0.8, 6.0
MIN_ACCEPTANCE = 0.1  # by a guard that cannot measure the shift of the embeddings
MAX_PASS_COUNT = 2  # many OOD images widen the distribution, which hides some of them from the first pass
TRAINED_REASON = "that the guard was trained on, or copies of those"
REVIEW_ADVICE = "Review them. Give the OOD ones with --ood, and mark the others as id in a review CSV."


class Selection(NamedTuple):
    images: NewImages
    examples: NewImages
    suspects: NewImages


class ImageSelector:
    """Applies the rules in turn, and counts the images that each one excludes.

    Args:
        detector: A copy of the guard's detector on the CPU, if it is adaptive.
        accept: The new guard's target, which determines the minimum number of images.
    """

    def __init__(self, guard: Guard, detector: AdaptiveDetector | None, accept: float) -> None:
        self.guard, self.detector, self.accept = guard, detector, accept
        self.excluded_counts: Counter[str] = Counter()

    def select_images(
        self, images: Any, ood: Any, confirmed_paths: Collection[str], layout: str | None, adapts: bool
    ) -> Selection:
        """`confirmed_paths` are known to be ID, so they are never excluded as blank or as suspected OOD images."""
        guard, record = self.guard, self.guard.classifier.training_record
        # An adaptation is estimated afresh each time, and rare classes keep calibration images as references.
        roles = USED | (0 if adapts else Role.ADAPTED) | (Role.OWN_CALIBRATION if guard.offsets else 0)
        scored, self.excluded_counts[TRAINED_REASON] = score_new_images(
            guard, images, "ID images", layout, record.select_roles(roles).image_hashes
        )
        self._require_enough_images(len(scored or ()))
        assert scored is not None
        examples = self._score_examples(ood, layout) or scored.select_rows(np.arange(0))

        both = NewImages.concatenate_rows([scored, examples])
        duplicate_ids, example_ids = np.split(find_duplicate_ids(both.image_hashes, both.signatures), [len(scored)])
        is_confirmed = np.isin(duplicate_ids, duplicate_ids[[name in confirmed_paths for name in scored.names]])
        examples = examples.select_rows(np.unique(example_ids, return_index=True)[1])
        is_rejected_blank = scored.is_uniform & (scored.scores < guard.calibration.threshold)
        rows = np.lexsort((scored.image_hashes, duplicate_ids))  # independent of the order of the input
        rows = self._exclude_rows(rows, np.isin(duplicate_ids[rows], example_ids), "that are also OOD examples")
        rows = self._exclude_rows(rows, (is_rejected_blank & ~is_confirmed)[rows], "that are blank")
        is_repeated = np.r_[False, duplicate_ids[rows[1:]] == duplicate_ids[rows[:-1]]]
        rows = self._exclude_rows(rows, is_repeated, "that are copies of other new images")
        if comparison := self._compare_to_training(scored, rows):
            rows = self._exclude_rows(rows, comparison.is_copy.numpy(), TRAINED_REASON)
            comparison = self._compare_to_training(scored, rows) if comparison.is_copy.any() else comparison
        self._warn_if_unrelated(scored.scores[rows], comparison)

        candidate_rows = rows
        is_low = self._find_suspects(scored.select_rows(rows), comparison, find_possible_ood) & ~is_confirmed[rows]
        for _ in range(MAX_PASS_COUNT):
            is_suspect = self._find_suspects(scored.select_rows(rows), comparison, find_evident_ood)
            is_suspect &= ~is_confirmed[rows]
            if not is_suspect.any():
                break
            rows = self._exclude_rows(rows, is_suspect, "that look OOD")
            comparison = self._compare_to_training(scored, rows)
        suspects = _sort_by_score(scored.select_rows(np.setdiff1d(candidate_rows, rows)))
        self._log_exclusions(suspects, _sort_by_score(scored.select_rows(np.intersect1d(candidate_rows[is_low], rows))))
        return Selection(scored.select_rows(rows), examples, suspects)

    def _log_exclusions(self, suspects: NewImages, low_group: NewImages) -> None:
        """`low_group` is not excluded, because it may be hard ID images, or a class that the shift affects most."""
        if self.excluded_counts.total():
            log.info(f"Not used for calibration: {self._describe_exclusions()}.")
        if len(suspects):
            log.warning(
                f"The images look contaminated: {len(suspects):,} are less typical than a shift explains, and are "
                f"not used: {_format_names(suspects)}. {REVIEW_ADVICE}"
            )
        if len(low_group):
            log.warning(
                f"The images may be contaminated: {len(low_group):,} that are used score much lower than the "
                f"rest, and the new guard accepts images like them: {_format_names(low_group)}. {REVIEW_ADVICE}"
            )

    def _score_examples(self, ood: Any, layout: str | None) -> NewImages | None:
        if ood is None:
            return None
        learned_hashes = self.guard.classifier.training_record.select_roles(USED).image_hashes
        examples, skipped_count = score_new_images(self.guard, ood, "OOD examples", layout, learned_hashes)
        if skipped_count:
            log.info(f"Not used as OOD examples: {skipped_count:,} that the guard was already fitted to.")
        elif examples is None:
            raise OodlabError("No OOD example could be read.")
        return examples

    def _compare_to_training(self, images: NewImages, rows: np.ndarray) -> Comparison | None:
        return self.detector.compare_to_training(images.select_rows(rows).inputs) if self.detector else None

    def _warn_if_unrelated(self, scores: np.ndarray, comparison: Comparison | None) -> None:
        score_shift = ScoreScale(np.array(self.guard.calibration.scores)).measure_shift(scores)
        if comparison.shift > MAX_EMBEDDING_SHIFT if comparison else score_shift < -MAX_SCORE_SHIFT:
            log.warning(
                "Most of the images look OOD: they differ from the training images more than a change of camera "
                "usually causes. The new guard accepts them, so check that they show the guard's classes."
            )
        elif comparison is None and self.guard.calibration.compute_acceptance(scores) < MIN_ACCEPTANCE:
            log.warning(
                "The old guard rejects nearly all of the images, and cannot tell a change of camera from another "
                "class. The new guard accepts them, so check that they show the guard's classes."
            )

    def _find_suspects(
        self, images: NewImages, comparison: Comparison | None, find_outliers: Callable[..., np.ndarray]
    ) -> np.ndarray:
        """`find_outliers` is one of the functions of `contamination`."""
        old_scores = np.array(self.guard.calibration.scores)
        if comparison is None:
            return find_outliers(old_scores, images.scores, is_aligned=False)
        closeness = (
            -values.clamp(min=1e-6).log().numpy() for values in (comparison.training_distances, comparison.distances)
        )
        is_distant = find_outliers(*closeness, is_aligned=True)
        return is_distant | find_outliers(old_scores, comparison.scores.numpy() + images.offsets, is_aligned=True)

    def _exclude_rows(self, rows: np.ndarray, is_excluded: np.ndarray, reason: str) -> np.ndarray:
        self.excluded_counts[reason] += int(is_excluded.sum())
        self._require_enough_images(len(rows) - is_excluded.sum())
        return rows[~is_excluded]

    def _require_enough_images(self, count: int) -> None:
        if count < (min_count := max(3, compute_min_calibration_size(self.accept))):
            exclusions = f" without the {self._describe_exclusions()}" if self.excluded_counts.total() else ""
            raise OodlabError(
                f"A guard that accepts {100 * self.accept:g}% of ID images needs at least {min_count} distinct new "
                f"ones, and there are {count}{exclusions}. Add images, or lower --accept."
            )

    def _describe_exclusions(self) -> str:
        return "; ".join(f"{count:,} {reason}" for reason, count in self.excluded_counts.items() if count)


def _sort_by_score(images: NewImages) -> NewImages:
    return images.select_rows(images.scores.argsort())


def _format_names(images: NewImages) -> str:
    return format_name_list([*map(escape_control_characters, images.names)])
