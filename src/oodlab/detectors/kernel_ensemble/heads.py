"""The linear heads that combine score components (N, C, K) into class scores (N, C), and how they are fitted."""

import numpy as np
import scipy
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional as F

from oodlab.detectors.kernel_ensemble.gaussian_process import COMPONENT_NAMES

WEIGHT_PENALTY = 0.1
OOD_WEIGHT_PENALTY = 1.0  # divided by the number of OOD examples
ID_LOSS_WEIGHT = 4.0  # moves the decision boundary toward the high ID acceptance at which a guard operates
OFFSET_PRIOR_COUNT = 3.0


def combine_components(components: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """Return class scores (N, C): the minimum over H heads, given `weights` (K, H) and `offsets` (C, H)."""
    return (components @ weights - offsets).amin(2)


def compute_moments(components: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation (K,) of each component's maximum over classes."""
    std, mean = torch.std_mean(components.amax(1), 0, correction=0)
    return mean, torch.where(std > 1e-9, std, 1)


def select_best_class(components: Tensor, weights: Tensor) -> Tensor:
    """Return each image's components (N, K) for the class that `weights` (K,) scores highest."""
    return components[torch.arange(len(components)), (components @ weights).argmax(1)]


def fit_weights(id_rows: Tensor, ood_rows: Tensor, prior: Tensor, penalty: float = WEIGHT_PENALTY) -> Tensor:
    """Return non-negative logistic-regression weights (K,) for standardized rows, with an L2 penalty around `prior`."""
    if not (len(id_rows) and len(ood_rows)):
        return prior
    id_values, ood_values, center = (tensor.double().numpy() for tensor in (id_rows, ood_rows, prior))
    rows = np.block([[-id_values, -np.ones((len(id_values), 1))], [ood_values, np.ones((len(ood_values), 1))]])
    row_weights = np.repeat([ID_LOSS_WEIGHT / len(id_values), 1 / len(ood_values)], [len(id_values), len(ood_values)])

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits, deviation = rows @ parameters, np.append(parameters[:-1] - center, 0)
        loss = row_weights @ np.logaddexp(0, logits) + penalty * deviation @ deviation
        return loss, (row_weights * expit(logits)) @ rows + 2 * penalty * deviation

    bounds = [(0, None)] * len(center) + [(None, None)]
    result = scipy.optimize.minimize(compute_objective, np.append(center, 1), jac=True, bounds=bounds)
    weights = torch.from_numpy(result.x[:-1])
    return weights.float() if weights.any() else prior  # all zero if no component separates the rows


def append_ood_components(components: Tensor, binary_components: Tensor) -> Tensor:
    """Append, for every class, each binary process's negated prediction of the OOD class."""
    predictions = binary_components[:, 1:, COMPONENT_NAMES.index("prediction") :: len(COMPONENT_NAMES)]
    return torch.cat([components, -predictions.expand(-1, components.shape[1], -1)], 2)


def fit_heads(
    episode_weights: Tensor, components: Tensor, labels: Tensor, ood_components: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return weights (K, H) and offsets (C, H) for unstandardized components. OOD examples add a second head."""
    (mean, std), heads = compute_moments(components), [episode_weights]
    if ood_components is not None:
        added_count = len(std) - len(episode_weights)
        prior = torch.cat([episode_weights, episode_weights.sum().repeat(added_count) / added_count])
        id_rows, ood_rows = (
            (select_best_class(each, prior / std) - mean) / std for each in (components, ood_components)
        )
        penalty = WEIGHT_PENALTY + OOD_WEIGHT_PENALTY / len(ood_rows)
        heads = [F.pad(episode_weights, (0, added_count)), fit_weights(id_rows, ood_rows, prior, penalty)]
    weights = torch.stack(heads, 1) / std[:, None]
    offsets, deviations = zip(*(fit_offsets(components @ head, labels) for head in weights.T), strict=True)
    return weights / torch.stack(deviations), torch.stack(offsets, 1) / torch.stack(deviations)


def compute_class_means(components: Tensor, labels: Tensor) -> Tensor:
    """Return each class's mean components (C, K), shrunk like the offsets, so that offsets = means @ weights."""
    return torch.stack([fit_offsets(class_scores, labels)[0] for class_scores in components.unbind(2)], 1)


def decompose_best_score(components: Tensor, weights: Tensor, offsets: Tensor, class_means: Tensor) -> Tensor:
    """Return terms (N, K) that sum to the highest class score, for the class and the head that determine it."""
    class_scores, heads = (components @ weights - offsets).min(2)
    rows, classes = torch.arange(len(components), device=components.device), class_scores.argmax(1)
    return (components[rows, classes] - class_means[classes]) * weights.T[heads[rows, classes]]


def fit_offsets(class_scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's mean score (C,), shrunk toward the pooled mean, and the pooled within-class deviation.

    Subtracting the offsets calibrates each class: a rare or diverse class has lower scores than the others.
    """
    own_scores, class_count = class_scores[torch.arange(len(labels)), labels], class_scores.shape[1]
    sums, counts = labels.bincount(own_scores, class_count), labels.bincount(minlength=class_count)
    offsets = (sums + OFFSET_PRIOR_COUNT * own_scores.mean()) / (counts + OFFSET_PRIOR_COUNT)
    deviation = (own_scores - offsets[labels]).std(correction=0)
    return offsets, torch.where(deviation > 1e-6, deviation, 1)
