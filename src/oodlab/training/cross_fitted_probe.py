"""A linear probe in closed form, cheap enough to fit once per fold: linear discriminant analysis with shrinkage."""

from typing import NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional as F

from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier
from oodlab.models.submodules import install_linear_head

SHRINKAGES = (0.1, 1.0, 10.0)  # added to the within-class covariance, in units of its mean eigenvalue
MAX_SELECTION_COUNT = 5000  # images that select the shrinkage and the temperature
ABSENT_CLASS_LOGIT = -1e4


class ClassStatistics(NamedTuple):
    counts: Tensor  # (C,)
    sums: Tensor  # (C, D)
    scatter: Tensor  # (D, D), the sum of outer products


def cross_fit_probe(classifier: Classifier, features: Tensor, labels: Tensor, folds: Tensor, is_used: Tensor) -> Tensor:
    """Set the classifier's head from the rows `is_used` of `features` (N, D), and return out-of-fold logits (N, C).

    Classes have equal priors. The shrinkage and the temperature minimize the out-of-fold loss, which calibrates the
    confidence.
    """
    head, class_count = install_linear_head(classifier), len(classifier.classes)
    if head.bias is None:
        raise OodlabError(
            f"Cannot cross-fit the head '{classifier.head_name}': it has no bias. Set model.cross_fit=false."
        )
    center = features.mean(0).double()
    fold_masks = [folds == fold for fold in folds.unique()]
    parts = [
        _sum_statistics(features[mask & is_used] - center, labels[mask & is_used], class_count) for mask in fold_masks
    ]
    total = ClassStatistics(*(torch.stack(values).sum(0) for values in zip(*parts, strict=True)))

    logits = torch.empty(len(SHRINKAGES), len(labels), class_count)
    for mask, part in zip(fold_masks, parts, strict=True):
        remainder = ClassStatistics(*map(torch.sub, total, part, strict=True))
        for index, (weight, bias) in enumerate(_solve_discriminants(remainder)):
            logits[index, mask] = F.linear(features[mask] - center, weight, bias).float()
    has_own_class = logits[0, torch.arange(len(labels)), labels] > ABSENT_CLASS_LOGIT
    rows = (is_used & has_own_class).nonzero()[:MAX_SELECTION_COUNT, 0]
    fits = [_fit_logit_scale(candidate[rows], labels[rows]) for candidate in logits]
    best_index = fits.index(min(fits))

    (weight, bias), scale = _solve_discriminants(total)[best_index], fits[best_index][1]
    with torch.no_grad():
        head.weight.copy_(scale * weight.view(head.weight.shape))
        head.bias.copy_(scale * (bias - weight @ center))
    return scale * logits[best_index]


def _sum_statistics(features: Tensor, labels: Tensor, class_count: int) -> ClassStatistics:
    indicators = F.one_hot(labels, class_count).double()
    return ClassStatistics(indicators.sum(0), indicators.T @ features, features.T @ features)


def _solve_discriminants(statistics: ClassStatistics) -> list[tuple[Tensor, Tensor]]:
    """Return the weight (C, D) and bias (C,) for each of `SHRINKAGES`."""
    counts = statistics.counts.clamp(min=1)
    means = statistics.sums / counts[:, None]
    eigenvalues, eigenvectors = torch.linalg.eigh((statistics.scatter - means.T @ statistics.sums) / counts.sum())
    solutions = []
    for shrinkage in SHRINKAGES:
        variances = eigenvalues + shrinkage * eigenvalues.mean() + 1e-9
        weight = (means @ eigenvectors / variances) @ eigenvectors.T
        # Sampling noise inflates the norm of a small class's mean, which would bias predictions against it.
        bias = ((eigenvalues / variances).sum() / counts - (weight * means).sum(1)) / 2
        solutions.append((weight, bias.where(statistics.counts > 0.5, ABSENT_CLASS_LOGIT)))
    return solutions


def _fit_logit_scale(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the lowest loss and its inverse temperature. Smoothing as in Platt scaling keeps that finite."""
    is_present = logits > ABSENT_CLASS_LOGIT
    smoothing = 1 / (len(labels) + 2)
    targets = (1 - smoothing) * F.one_hot(labels, logits.shape[1]) + smoothing * is_present / is_present.sum(1, True)

    def compute_loss(log_scale: float) -> float:
        return float(F.cross_entropy(10**log_scale * logits, targets))

    result = minimize_scalar(compute_loss, bounds=(-5, 1), options={"xatol": 0.01})
    return float(result.fun), float(10**result.x)
