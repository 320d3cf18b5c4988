from typing import ClassVar

import torch
from torch import Tensor

from oodlab.detectors.base import Detector, Evidence
from oodlab.errors import require_in_range
from oodlab.models.classifier import Classifier
from oodlab.models.submodules import copy_linear_head


class SCALE(Detector):
    """SCALE (Xu et al. 2024, arXiv:2310.00227): the energy score of z·exp(s₁/s₂), where s₁ is the sum of z.

    Maps features (N, D) to scores (N,).

    Args:
        percentile: s₂ is the sum of the features above this percentile of the image's own features.
    """

    grid: ClassVar = {"percentile": [65, 70, 75, 80, 85, 90, 95]}

    def __init__(self, percentile: float = 85) -> None:
        super().__init__()
        require_in_range(f"{type(self).__name__}'s percentile", percentile, 1, below=100)
        self.percentile = percentile

    def attach(self, classifier: Classifier) -> None:
        self.head = copy_linear_head(classifier).double()

    def forward(self, evidence: Evidence) -> Tensor:
        features = evidence.features.double()
        feature_count = features.shape[1]
        top_values, top_indices = features.topk(max(1, feature_count - round(feature_count * self.percentile / 100)))
        total_sum, top_sum = features.sum(1, keepdim=True), top_values.sum(1, keepdim=True)
        factor = torch.where(top_sum > 0, total_sum / top_sum, torch.zeros_like(top_sum)).exp()
        return self.head(self.prune_features(features, top_values, top_indices) * factor).logsumexp(1)

    def prune_features(self, features: Tensor, top_values: Tensor, top_indices: Tensor) -> Tensor:
        return features
