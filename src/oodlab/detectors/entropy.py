from torch import Tensor

from oodlab.detectors.base import Detector, Evidence


class Entropy(Detector):
    """The softmax's negative entropy, Σᵢ pᵢ log pᵢ (Chan, Rottmann & Gottschalk 2021, arXiv:2012.06575).

    Maps logits (N, C) to scores (N,).
    """

    def forward(self, evidence: Evidence) -> Tensor:
        log_probabilities = evidence.logits.double().log_softmax(1)
        return (log_probabilities.exp() * log_probabilities).sum(1)
