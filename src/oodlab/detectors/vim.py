from typing import ClassVar

import torch
from torch import Tensor

from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import DEFAULT_SAMPLE_SIZE, FitData, FittedDetector, Needs
from oodlab.errors import require_in_range
from oodlab.models.classifier import Classifier
from oodlab.models.submodules import copy_linear_head


class ViM(FittedDetector):
    """Virtual-logit matching (Wang et al. 2022, arXiv:2203.10807): log Σᵢ exp fᵢ(x) − α·‖r‖.

    r is the residual of z − o outside the principal subspace of the training features, where o = −W⁺b gives logits
    of 0. α matches the mean of α·‖r‖ to that of the maximum logit. Maps logits (N, C) and features (N, D) to (N,).

    Args:
        share: The dimension of the principal subspace, as a fraction of the training features' rank.
    """

    grid: ClassVar = {"share": [0.05, 0.1, 0.25, 0.5, 0.75]}
    origin: Tensor
    minor_axes: Tensor
    alpha: Tensor

    def __init__(self, share: float = 0.5) -> None:
        super().__init__()
        require_in_range("ViM's share", share, 0, below=1)
        self.share = share

    @property
    def needs(self) -> Needs:
        return Needs(moments=("features",), sample=("features", "logits"), sample_size=DEFAULT_SAMPLE_SIZE)

    def attach(self, classifier: Classifier) -> None:
        head = copy_linear_head(classifier).double()
        self.origin = -torch.linalg.pinv(head.weight, rtol=1e-6) @ head.bias

    def fit(self, fit_data: FitData) -> None:
        moments = fit_data.moments["features"]
        offset = moments.mean - self.origin
        variances, eigenvectors = torch.linalg.eigh(moments.covariance + offset.outer(offset))
        # Constant features or few images reduce the rank, and a residual in the null space alone is rounding noise.
        principal_count = int(self.share * (variances > 1e-6 * variances.mean()).sum())
        self.minor_axes = eigenvectors[:, : len(eigenvectors) - principal_count]
        features, logits = (fit_data.sample[name][:DEFAULT_SAMPLE_SIZE] for name in ("features", "logits"))
        self.alpha = (
            logits.amax(1).mean()
            / torch.cat([self._compute_residual_norms(chunk) for chunk in features.split(4096)]).mean()
        )

    def forward(self, evidence: Evidence) -> Tensor:
        return evidence.logits.double().logsumexp(1) - self.alpha * self._compute_residual_norms(evidence.features)

    def _compute_residual_norms(self, features: Tensor) -> Tensor:
        return ((features.double() - self.origin) @ self.minor_axes).square().sum(1).sqrt()
