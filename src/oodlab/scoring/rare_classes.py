"""Score offsets for images that resemble a rare class, which a pooled threshold would mostly reject."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oodlab.detectors.base import Detector, Evidence
from oodlab.detectors.fitted import FittedState
from oodlab.scoring.calibration import Calibration

OFFSET_NAME = "rare_class_offset"  # in a saved guard, and as a column of scores.parquet
RARE_CLASS_RATIO = 3  # a rare class is smaller than the median image's class by more than this factor
RARE_REJECTION_RATE = 0.15
MIN_HELD_OUT_COUNT = 6  # the lowest of 6 values rejects 1/7 of new ones, which is below `RARE_REJECTION_RATE`
SIMILARITY_MARGIN = 0.15
MAX_COMMON_MATCH_RATE = 0.2  # an offset that most images get would only move the threshold
SCORE_MARGIN = 3  # in standard deviations of the calibration scores
MAX_COMPONENT_COUNT = 128


class ScoredImages(NamedTuple):
    """N images: `vectors` (N, D) from `select_vectors`, and arrays (N,). Copies of an image have equal `group_ids`."""

    vectors: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    group_ids: np.ndarray
    is_held_out: np.ndarray  # whether neither the network nor a detector was trained on the image


class RareClassOffsets(FittedState, Detector):
    """Maps features (N, D) to the amounts (N,) that a guard adds to its detector's scores.

    An image gets a rare class's offset if its cosine similarity to one of the class's reference images, after
    whitening, exceeds the class's minimum. The predicted label is not used, because it is seldom the rare class.
    """

    mean: Tensor  # (D,)
    components: Tensor  # (D, K) principal axes
    shrinkage: Tensor  # (K,) the fraction that whitening removes along each axis
    references: Tensor  # (M, D)
    min_similarities: Tensor  # (M,) equal within a class
    offsets: Tensor  # (M,) equal within a class

    def forward(self, evidence: Evidence) -> Tensor:
        return self._select_offsets(self._whiten(select_vectors(evidence)) @ self.references.T)

    def fit(
        self, background: np.ndarray, references: ScoredImages, calibration: ScoredImages, accept: float
    ) -> np.ndarray:
        """Return the offsets of the `calibration` images, each computed without the references of its own group.

        Args:
            background: Vectors (B, D) of the common classes, which determine the whitening.
            references: The M images of the rare classes, with at least two groups per class.
            calibration: The calibration split. It may overlap `references`, and must have images of a common class.
            accept: The guard's target acceptance rate.
        """
        self._fit_whitening(torch.from_numpy(background).double())
        self.references = self._whiten(torch.from_numpy(references.vectors))
        is_rare = np.isin(calibration.labels, references.labels)
        common_threshold = _compute_threshold(calibration.scores, is_rare, accept)
        similarities = self._compute_similarities(calibration, references.group_ids, slice(None))
        min_similarities, min_scores = np.empty(len(self.references)), np.empty(len(self.references))
        for label in np.unique(references.labels):
            rows = references.labels == label
            images = ScoredImages._make(values[rows] for values in references)
            nearest = self._compute_similarities(images, references.group_ids, rows).amax(1).numpy()
            lower_bound = np.quantile(similarities.numpy()[:, rows][~is_rare].max(1), 1 - MAX_COMMON_MATCH_RATE)
            minimum = _select_min_similarity(nearest, images, lower_bound, common_threshold, accept)
            # The increment keeps the image that sets the minimum below it, despite rounding.
            min_similarities[rows] = max(minimum, lower_bound) + 1e-4
            low_score = min(np.quantile(images.scores, 0.05), common_threshold)
            min_scores[rows] = low_score - SCORE_MARGIN * calibration.scores.std()
        self.min_similarities = torch.from_numpy(min_similarities)

        # Each offset raises its class's minimum score to the threshold that results from accepting the matches.
        is_matched = (similarities.numpy() > min_similarities) & (calibration.scores[:, None] >= min_scores)
        threshold = _compute_threshold(calibration.scores, is_matched.any(1), accept)
        self.offsets = torch.from_numpy((threshold - min_scores).clip(0))
        return self._select_offsets(similarities).numpy()

    def _fit_whitening(self, vectors: Tensor) -> None:
        """Whiten by the covariance plus its mean variance as a ridge, in a low-rank form whose size is linear in D."""
        self.mean = vectors.mean(0)
        _, singular_values, axes = torch.linalg.svd(vectors - self.mean, full_matrices=False)
        variances = singular_values.square()
        ridge = float(variances.sum()) / vectors.shape[1] or 1
        self.components = axes[:MAX_COMPONENT_COUNT].T.contiguous()
        self.shrinkage = 1 - (ridge / (variances[:MAX_COMPONENT_COUNT] + ridge)).sqrt()

    def _whiten(self, vectors: Tensor) -> Tensor:
        centered = vectors.double() - self.mean
        return F.normalize(centered - (centered @ self.components * self.shrinkage) @ self.components.T, dim=1)

    def _compute_similarities(self, images: ScoredImages, group_ids: np.ndarray, rows: np.ndarray | slice) -> Tensor:
        """Return the similarities to `references[rows]`, and -1 within a group. `group_ids` has shape (M,)."""
        similarities = self._whiten(torch.from_numpy(images.vectors)) @ self.references[rows].T
        return similarities.masked_fill(torch.from_numpy(images.group_ids[:, None] == group_ids[rows]), -1)

    def _select_offsets(self, similarities: Tensor) -> Tensor:
        return ((similarities > self.min_similarities).double() * self.offsets).amax(1)


def select_vectors(evidence: Evidence) -> Tensor:
    """Return the L2-normalized features (N, D), or the logits of a network that has no head."""
    return evidence.directions if evidence.features.shape[1] else evidence.logits


def find_rare_classes(class_sizes: np.ndarray) -> np.ndarray:
    """Return the indices of the rare classes. A class with no image is not one of them."""
    typical_size = np.median(np.repeat(class_sizes, class_sizes))
    return np.flatnonzero((class_sizes > 0) & (class_sizes * RARE_CLASS_RATIO < typical_size))


def _compute_threshold(scores: np.ndarray, is_accepted: np.ndarray, accept: float) -> float:
    """Return the threshold for `scores`, given that the rows of `is_accepted` pass it."""
    return Calibration.fit(np.where(is_accepted, scores.max(), scores), accept).threshold


def _select_min_similarity(
    nearest: np.ndarray, images: ScoredImages, lower_bound: float, common_threshold: float, accept: float
) -> float:
    """`nearest` is the similarity of each of one class's `images` to its nearest neighbor in another group.

    Training images resemble each other more than new images do, so held-out images decide wherever they exist.
    """
    held_out = nearest[images.is_held_out]
    if len(np.unique(images.group_ids[images.is_held_out])) >= MIN_HELD_OUT_COUNT:
        # An image that passes the common classes' threshold needs no offset, so it ranks above any cosine.
        held_out = np.where(images.scores[images.is_held_out] >= common_threshold, 2, held_out)
        rank = math.floor(max(RARE_REJECTION_RATE, 1 - accept) * (len(held_out) + 1))
        return np.sort(held_out)[rank - 1]
    # An atypical or mislabeled image below `lower_bound` cannot be matched, so it must not set the minimum alone.
    if not len(nearest := nearest[nearest > lower_bound]):
        return lower_bound
    held_out = held_out.clip(lower_bound)
    return min(nearest.min(), (held_out if len(held_out) else nearest).mean() - SIMILARITY_MARGIN)
