"""A change of camera or lighting moves all embeddings by about the same vector, which unlabeled images reveal.

Subtracting that shift restores much of the detection. No new image becomes a reference, so an OOD image among n
has a weight of only 1/n.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from oodlab.detectors.adaptive import Comparison
from oodlab.detectors.kernel_ensemble.gaussian_process import Embeddings, GaussianProcesses, split_rows

ITERATION_COUNT = 5
ROBUST_FRACTION = 0.7  # of the images, which estimate the shift while the others may still be OOD
COMMON_COPY_FRACTION = 0.2


class Alignment(NamedTuple):
    shifts: Embeddings  # (Dₑ,) each
    embeddings: Embeddings  # each image minus the shift of the other images


def align_embeddings(processes: GaussianProcesses, embeddings: Embeddings, used_fraction: float = 1) -> Alignment:
    """The shift is the images' mean residual from their nearest class means, so it ignores the class frequencies.

    It is estimated from the `used_fraction` of the images that are nearest to a class mean.
    """
    indicators = F.one_hot(processes.members[0].labels).float()
    class_means = [(indicators / indicators.sum(0)).T @ values for values in processes.restore_references()]
    standardized_means, aligned = processes.standardize_embeddings(class_means), embeddings
    for iteration in range(ITERATION_COUNT):
        distances, labels = _compute_distances(processes.standardize_embeddings(aligned), standardized_means).min(1)
        weights = (distances <= distances.quantile(used_fraction if iteration else 1.0)).float()[:, None]
        residuals = [weights * (values - means[labels]) for values, means in zip(embeddings, class_means, strict=True)]
        aligned = [
            values - (residual.sum(0) - residual) / (weights.sum() - weights)
            for values, residual in zip(embeddings, residuals, strict=True)
        ]
    return Alignment([residual.sum(0) / weights.sum() for residual in residuals], aligned)


def compare_to_references(
    processes: GaussianProcesses, embeddings: Embeddings, compute_scores: Callable[[Embeddings], Tensor]
) -> Comparison:
    """Unlike the kernel, distances do not saturate, so they separate unrelated images from merely difficult ones."""
    references, groups = [member.references for member in processes.members], processes.members[0].get_groups()

    def find_two_nearest(distances: Tensor) -> Tensor:
        """Return the distances (N, 2) to the nearest reference, and to the nearest outside that one's group."""
        nearest, indices = distances.min(1)
        return torch.stack([nearest, distances.masked_fill(groups[indices, None] == groups, torch.inf).amin(1)], 1)

    def measure_images(queries: Embeddings) -> Tensor:
        batches = map(processes.standardize_embeddings, split_rows(queries))
        return torch.cat([find_two_nearest(_compute_distances(batch, references)) for batch in batches])

    is_same_group = groups[:, None] == groups
    training = find_two_nearest(_compute_distances(references, references).masked_fill(is_same_group, torch.inf))
    alignment = align_embeddings(processes, embeddings, ROBUST_FRACTION)
    aligned = measure_images(alignment.embeddings)
    ratios = torch.minimum(*(torch.div(*pairs.T) for pairs in (aligned, measure_images(embeddings))))
    return Comparison(
        torch.cat([*map(compute_scores, split_rows(alignment.embeddings))]),
        aligned[:, 0],
        training[:, 0],
        _find_copies(ratios, torch.div(*training.T)),
        float((alignment.shifts[0] / processes.members[0].scale).norm()),
    )


def _find_copies(ratios: Tensor, training_ratios: Tensor) -> Tensor:
    """A copy, even a blurred one, is much nearer to its original than to any other reference (Lowe's ratio test).

    If copies are common, the limit rises: a missed copy biases the threshold, and a lost image costs little.
    """
    is_copy = ratios < 0.9 * training_ratios.quantile(0.02)
    return ratios < training_ratios.quantile(0.1) if is_copy.float().mean() > COMMON_COPY_FRACTION else is_copy


def _compute_distances(queries: Embeddings, targets: Embeddings) -> Tensor:
    """Return the Euclidean distances (N, M), averaged over the embeddings."""
    return torch.stack([torch.cdist(*pair) for pair in zip(queries, targets, strict=True)]).mean(0)
