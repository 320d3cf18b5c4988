from torch import Tensor

from oodlab.detectors.base import Detector, Evidence


class MaxLogit(Detector):
    """The maximum logit, maxᵢ fᵢ(x) (Hendrycks et al. 2022, arXiv:1911.11132).

    Maps logits (N, C) to scores (N,).
    """

    def forward(self, evidence: Evidence) -> Tensor:
        return evidence.logits.amax(1)
