from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

from oodlab.training.recipe import Recipe

type Criterion = Callable[[Tensor, Tensor], Tensor]


def compute_classification_loss(
    logits: Tensor, labels: Tensor, recipe: Recipe, criterion: Criterion | None = None
) -> Tensor:
    """Return `criterion` (default: cross-entropy) with the recipe's options.

    `logits` is (N + M) × classes and `labels` has N entries; the last M rows belong to outliers.
    LogitNorm (Wei et al. 2022, arXiv:2205.09310) replaces the logits z with z / (τ‖z‖).
    Outlier Exposure (Hendrycks et al. 2019, arXiv:1812.04606) adds λ times the outliers' mean cross-entropy
    to the uniform distribution.
    """
    logits = logits.float()
    if recipe.logit_norm is not None:
        logits = F.normalize(logits, dim=1, eps=1e-7) / recipe.logit_norm
    id_logits, outlier_logits = logits[: len(labels)], logits[len(labels) :]
    if criterion is None:
        loss = F.cross_entropy(id_logits, labels, label_smoothing=recipe.label_smoothing)
    else:
        loss = criterion(id_logits, labels)
    return loss - recipe.outlier_weight * outlier_logits.log_softmax(1).mean() if len(outlier_logits) else loss
