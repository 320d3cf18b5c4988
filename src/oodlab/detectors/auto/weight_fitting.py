"""The weights of `Auto`'s score components, scaled to the ID validation images."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oodlab.errors import OodlabError

# Each component's weight and penalty weight. They are constants, because a validation split has too few images in
# the lowest 5% to fit them: docs/detectors.md gives the comparison.
COMPONENT_WEIGHTS = {
    "log_odds": (1, 0),
    "max_logit": (1, 0),
    "normalized_max_logit": (1.5, 0),
    "neighbors": (2, 0),
    "early_mahalanobis": (0.75, 1),
    "late_mahalanobis": (0, 0.5),
    "discriminant": (0.5, 1),
    "texture_classifier": (0.5, 2),
    "abnormality": (3, 1),
    "encoder_mahalanobis": (3, 0),
    "encoder_neighbor": (2, 0),
    "encoder_agreement": (3, 0),
}


class FittedWeights(NamedTuple):
    """One value per component. (values − `means`) × `scales` is standardized on the ID validation images."""

    means: Tensor
    scales: Tensor
    weights: Tensor
    penalty_weights: Tensor


def fit_weights(names: Sequence[str], id_values: Tensor, class_count: int) -> FittedWeights:
    """Return weights that give the sum of the components `id_values` (N, len(names)) a standard deviation of 1."""
    stds, means = torch.std_mean(id_values, 0)
    scales = torch.where(stds > 1e-5 * means.abs(), 1 / stds, 0)  # ignore a component that is constant up to rounding
    weights, penalty_weights = torch.tensor([COMPONENT_WEIGHTS[name] for name in names], dtype=torch.float64).T.clone()
    # With few classes, the normalized maximum logit is almost constant.
    weights[names.index("normalized_max_logit")] *= min(1, (class_count - 2) / 8) ** 2
    if not (total_std := ((id_values * scales) @ weights).std()) > 0:
        raise OodlabError("Cannot fit detector 'auto': its score is the same for every ID validation image.")
    return FittedWeights(means, scales, weights / total_std, penalty_weights)
