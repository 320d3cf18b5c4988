from torch import Tensor

from oodlab.detectors.base import Detector, Evidence
from oodlab.errors import require_number


class Energy(Detector):
    """The negative free energy, T·log Σᵢ exp(fᵢ(x)/T) (Liu et al. 2020, arXiv:2010.03759).

    Maps logits (N, C) to scores (N,).

    Args:
        temperature: T, above 0.
    """

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        require_number("Energy's temperature", temperature, 0, strictly=True)
        self.temperature = float(temperature)

    def forward(self, evidence: Evidence) -> Tensor:
        return self.temperature * (evidence.logits.double() / self.temperature).logsumexp(1)
