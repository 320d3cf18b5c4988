from torch import Tensor

from oodlab.detectors.base import Detector, Evidence


def compute_max_softmax(logits: Tensor, temperature: float = 1.0) -> Tensor:
    # At T = 1000 the scores span about 1e-3, where float32 would tie many of them.
    return (logits.double() / temperature).softmax(1).amax(1)


class MaxSoftmax(Detector):
    """The maximum softmax probability, maxᵢ softmax(f(x))ᵢ (Hendrycks & Gimpel 2017, arXiv:1610.02136).

    Maps logits (N, C) to scores (N,).
    """

    def forward(self, evidence: Evidence) -> Tensor:
        return compute_max_softmax(evidence.logits)
