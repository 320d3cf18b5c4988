"""Ranks the training images that look mislabeled, OOD, blank or duplicated, from their out-of-fold scores."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from oodlab.data.image_set import ImageSet
from oodlab.detectors.kernel_ensemble.detector import BATCH_SIZE, CrossFit
from oodlab.detectors.kernel_ensemble.gaussian_process import compute_feature_scales
from oodlab.detectors.kernel_ensemble.references import count_class_groups, select_references

CSV_COLUMNS = ["path", "issue_type", "score"]
LISTED_FRACTION = 0.1  # of the images, if every label is right
TYPICAL_FRACTION = 0.05  # an image above this quantile for another class has a wrong label, and is not OOD
PROBE_WEIGHT, MIN_LOG_PROBABILITY = 0.5, -20
NEIGHBOR_RANK, ISOLATION_OFFSET, MAX_NEIGHBOR_COUNT = 10, 0.5, 3000


def find_data_issues(images: ImageSet, fit: CrossFit, logits: Tensor, embeddings: Sequence[Tensor]) -> pd.DataFrame:
    """Return `CSV_COLUMNS`, most likely first, with each `suggested_label` and the index of its `original` copy.

    The index is that of `images`. `score`, in standard deviations, is the larger of how badly an image fits its label
    and how isolated it is. Of an image's copies, all but the first by path are duplicates. `logits` are out-of-fold.
    """
    labels, is_excluded = np.asarray(images.labels), fit.is_excluded.numpy()
    class_scores = (fit.class_scores + PROBE_WEIGHT * logits.log_softmax(1).clamp(min=MIN_LOG_PROBABILITY)).numpy()
    own_scores, best_scores = class_scores[np.arange(len(labels)), labels], class_scores.max(1)
    isolation = _compute_isolation(images, embeddings, fit.is_excluded) - ISOLATION_OFFSET
    is_comparable = (fit.group_counts.numpy() > 1)[labels]
    scores = np.where(is_comparable, np.maximum(-own_scores, isolation), 0)
    ood_scores = np.maximum(-best_scores, isolation)
    listing_limit, typical_limit = np.quantile(ood_scores[~is_excluded], [1 - LISTED_FRACTION, 1 - TYPICAL_FRACTION])
    is_listed = is_comparable & (scores > listing_limit)

    order = np.argsort(images.ids, kind="stable")
    cluster_ids, first_indices = np.unique(images.duplicate_ids[order], return_index=True)
    originals = order[first_indices[np.searchsorted(cluster_ids, images.duplicate_ids)]]
    conditions = {
        "blank": fit.is_blank.numpy(),
        "wrong_label": is_listed & (best_scores > own_scores) & (ood_scores <= typical_limit),
        "duplicate": originals != np.arange(len(labels)),
        "ood": is_listed | is_excluded,
    }
    issues = pd.DataFrame(
        {
            "path": images.ids,
            "issue_type": np.select(list(conditions.values()), list(conditions), ""),
            "score": scores.astype(np.float64).round(3),
            "suggested_label": class_scores.argmax(1),
            "original": originals,
        }
    )
    return issues[issues["issue_type"] != ""].sort_values("score", ascending=False, kind="stable")


def _compute_isolation(images: ImageSet, embeddings: Sequence[Tensor], is_excluded: Tensor) -> np.ndarray:
    """Return the distance to the 10th nearest image as a robust z-score (N,), averaged over embeddings.

    A few OOD images of one kind are each other's nearest neighbors, so the detector alone finds them typical. The
    rank is lower for a class that has fewer neighbors to offer.
    """
    labels = torch.from_numpy(np.asarray(images.labels))
    groups = torch.from_numpy(np.unique(images.group_ids, return_inverse=True)[1])
    indices = select_references(labels, groups, ~is_excluded, max(MAX_NEIGHBOR_COUNT, int(labels.max()) + 1))
    ranks = (count_class_groups(labels[indices], groups[indices]) - 1).clamp(1, NEIGHBOR_RANK)[labels]
    z_scores = []
    for values in embeddings:
        mean, scales, parts = values[indices].mean(0), compute_feature_scales(values[indices]), []
        neighbors = (values[indices] - mean) / scales
        for rows in torch.arange(len(labels)).split(BATCH_SIZE):
            distances = torch.cdist((values[rows] - mean) / scales, neighbors)
            distances.masked_fill_(groups[rows, None] == groups[indices], distances.max())
            parts.append(distances.topk(int(ranks.max()), largest=False).values.gather(1, ranks[rows, None] - 1)[:, 0])
        deviations = (nearest := torch.cat(parts)) - nearest.median()
        z_scores.append(deviations / (1.4826 * deviations.abs().median() + 1e-3))
    return torch.stack(z_scores).mean(0).numpy()
