from typing import ClassVar

from torch import Tensor

from oodlab.detectors.base import Detector, Evidence, GradientStep
from oodlab.detectors.msp import compute_max_softmax
from oodlab.errors import require_number


class Odin(Detector):
    """ODIN (Liang, Li & Srikant 2018, arXiv:1706.02690): maxᵢ Sᵢ(x̃; T), where x̃ = x + ε·sign(∇ₓ log S_ŷ(x; T)).

    S(x; T) = softmax(f(x)/T), and x̃ is not clipped. Maps the logits (N, C) of x̃ to scores (N,).

    Args:
        temperature: T, above 0.
        epsilon: ε, in pixel units. With 0, no gradient is computed.
    """

    grid: ClassVar = {
        "temperature": [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000],
        "epsilon": [round(0.0002 * step, 4) for step in range(21)],
    }

    def __init__(self, temperature: float = 1000.0, epsilon: float = 0.0014) -> None:
        super().__init__()
        require_number("ODIN's temperature", temperature, 0, strictly=True)
        require_number("ODIN's epsilon", epsilon, 0)
        self.temperature, self.epsilon = float(temperature), float(epsilon)

    @property
    def steps(self) -> tuple[GradientStep, ...]:
        return (GradientStep(self.temperature, self.epsilon),) if self.epsilon else ()

    def forward(self, evidence: Evidence) -> Tensor:
        return compute_max_softmax(evidence.stepped[self.steps[0]] if self.steps else evidence.logits, self.temperature)
