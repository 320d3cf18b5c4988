from typing import ClassVar

from torch import Tensor

from oodlab.detectors.base import Detector, Evidence
from oodlab.errors import require_number


class GEN(Detector):
    """The negative generalized entropy, −Σᵢ (pᵢ(1 − pᵢ))^γ (Liu, Lochman & Zach, CVPR 2023).

    pytorch-ood clamps each probability to at least 1e-7. The paper does not, and at γ = 0.1 those terms matter.
    Maps logits (N, C) to scores (N,).

    Args:
        gamma: γ, above 0.
        top: The number of most probable classes in the sum.
    """

    grid: ClassVar = {"gamma": [0.01, 0.1, 0.5, 1, 2], "top": [10, 50, 100, 1000]}

    def __init__(self, gamma: float = 0.1, top: int = 100) -> None:
        super().__init__()
        require_number("GEN's gamma", gamma, 0, strictly=True)
        require_number("GEN's top", top, 1, whole=True)
        self.gamma, self.top = float(gamma), top

    def forward(self, evidence: Evidence) -> Tensor:
        probabilities = evidence.logits.double().softmax(1).topk(min(self.top, evidence.logits.shape[1])).values
        return -((probabilities * (1 - probabilities)) ** self.gamma).sum(1)
