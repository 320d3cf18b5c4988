from typing import ClassVar

from torch import Tensor

from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import FitData, FittedDetector, Needs
from oodlab.errors import require_number
from oodlab.models.classifier import Classifier
from oodlab.models.submodules import copy_linear_head


class NCI(FittedDetector):
    """The neural-collapse score (Liu & Qin 2025, arXiv:2311.01479): w_ŷ·(z − μ)/‖z − μ‖ + α·‖z‖₁.

    w_ŷ is the predicted class's row of the head's weights, and μ the mean training feature.
    Maps logits (N, C) and features (N, D) to scores (N,).

    Args:
        alpha: α, the weight of the feature norm.
    """

    grid: ClassVar = {"alpha": [0, 0.0001, 0.001, 0.01, 0.1]}
    mean: Tensor

    def __init__(self, alpha: float = 0.001) -> None:
        super().__init__()
        require_number("NCI's alpha", alpha, 0)
        self.alpha = float(alpha)

    @property
    def needs(self) -> Needs:
        return Needs(moments=("features",))

    def attach(self, classifier: Classifier) -> None:
        self.head = copy_linear_head(classifier).double()

    def fit(self, fit_data: FitData) -> None:
        self.mean = fit_data.moments["features"].mean

    def forward(self, evidence: Evidence) -> Tensor:
        features = evidence.features.double()
        centered = features - self.mean
        projection = (centered * self.head.weight[evidence.logits.argmax(1)]).sum(1)
        return projection / centered.square().sum(1).sqrt().clamp(min=1e-12) + self.alpha * features.abs().sum(1)
