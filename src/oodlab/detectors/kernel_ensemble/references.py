"""Decides how each training image is used: as a reference, for calibration, and in which fold."""

import torch
from torch import Tensor

from oodlab.detectors.kernel_ensemble.gaussian_process import Embeddings

FOLD_COUNT = 10
GROSS_OUTLIER_RATIO = 2.5  # real images reach 1.7, and noise starts at 3.3
MAX_OUTLIER_FRACTION, MAX_OUTLIER_COUNT = 0.1, 3  # of one class; above both, the images are a second mode of it


def find_gross_outliers(embeddings: Embeddings, labels: Tensor, is_blank: Tensor) -> Tensor:
    """Return a mask (N,) of the blank images, and of the few that are far from their class's median."""
    ratios = torch.zeros(len(labels))
    class_indices = [((labels == label) & ~is_blank).nonzero()[:, 0] for label in labels[~is_blank].unique()]
    for values in embeddings:
        scale, distances, radii = values.std(0) + 1e-6, torch.zeros(len(labels)), torch.zeros(len(labels))
        for indices in class_indices:
            distances[indices] = ((values[indices] - values[indices].median(0).values) / scale).norm(dim=1)
            radii[indices] = distances[indices].median()
        ratios += distances / radii.clamp(min=distances[~is_blank].median() + 1e-6) / len(embeddings)
    is_far = ratios > GROSS_OUTLIER_RATIO
    class_sizes, far_counts = labels.bincount(), labels.bincount(is_far.float())
    max_counts = (MAX_OUTLIER_FRACTION * class_sizes).clamp(min=MAX_OUTLIER_COUNT).minimum((class_sizes - 1) / 2)
    return is_blank | (is_far & (far_counts <= max_counts)[labels])


def select_references(labels: Tensor, groups: Tensor, is_usable: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` indices, balanced over classes and, within a class, over groups."""

    def count_predecessors(keys: Tensor) -> Tensor:
        sorted_keys, order = keys.sort(stable=True)
        return (torch.arange(len(keys)) - torch.searchsorted(sorted_keys, sorted_keys))[order.argsort()]

    indices = is_usable.nonzero()[:, 0]
    for keys in (groups, labels):
        indices = indices[count_predecessors(keys[indices]).argsort(stable=True)]
    return indices[:max_count].sort().values


def count_class_groups(labels: Tensor, groups: Tensor) -> Tensor:
    """Return the number of groups (C,) in each class. With one, an image's out-of-fold score is an OOD score."""
    return torch.stack([labels, groups]).unique(dim=1)[0].bincount()


def assign_folds(labels: Tensor, groups: Tensor) -> Tensor:
    """Return each image's fold (N,). Groups are assigned in turn, in class order, which stratifies the folds."""
    ordered_groups = dict.fromkeys(groups[labels.argsort(stable=True)].tolist())
    fold_by_group = {group: index % FOLD_COUNT for index, group in enumerate(ordered_groups)}
    return torch.tensor([fold_by_group[group] for group in groups.tolist()])
