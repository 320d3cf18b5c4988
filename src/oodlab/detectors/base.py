import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn
from torch.nn import functional as F

from oodlab.models.classifier import Classifier

STANDARD_EVIDENCE = ("logits", "features", "directions")


class GradientStep(NamedTuple):
    """The perturbation x + ε·sign(∇ₓ log S_ŷ(x; T)), which raises the predicted class's softmax at temperature T."""

    temperature: float
    epsilon: float


@dataclass(frozen=True)
class Evidence:
    """The shared pass's outputs for a batch of N images. `evidence[name]` gives a layer or one of `STANDARD_EVIDENCE`.

    Attributes:
        pixels: (N, channels, H, W), with 0 as black and 1 as white.
        logits: (N, C).
        features: (N, D), the input of the classifier's head.
        layers: The output (N, ...) of each requested layer and encoder, by name.
        stepped: The logits (N, C) after each requested gradient step.
    """

    pixels: Tensor
    logits: Tensor
    features: Tensor
    layers: Mapping[str, Tensor] = field(default_factory=dict)
    stepped: Mapping[GradientStep, Tensor] = field(default_factory=dict)

    @cached_property
    def directions(self) -> Tensor:
        """The L2-normalized features, (N, D)."""
        return F.normalize(self.features, dim=1)

    def __getitem__(self, name: str) -> Tensor:
        return getattr(self, name) if name in STANDARD_EVIDENCE else self.layers[name]

    def select_rows(self, rows: list[int]) -> Evidence:
        layers = {name: values[rows] for name, values in self.layers.items()}
        stepped = {step: logits[rows] for step, logits in self.stepped.items()}
        return Evidence(self.pixels[rows], self.logits[rows], self.features[rows], layers, stepped)


class Detector(nn.Module):
    """Base class of detectors: `forward` maps `Evidence` for N images to scores (N,), higher for ID images.

    Pixels, logits and features are always available; `layers`, `encoders` and `steps` request more. Each constructor
    parameter is a setting, and must be stored in the attribute of the same name. `oodlab tune` searches `grid`.
    """

    grid: ClassVar[Mapping[str, Sequence[Any]]] = {}
    tolerates_bfloat16: ClassVar[bool] = False  # whether a guard may use `scoring.rescoring`

    def __init__(self) -> None:
        super().__init__()

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the layers whose outputs are required in `Evidence.layers`."""
        return ()

    @property
    def encoders(self) -> Mapping[str, Classifier]:
        """Auxiliary networks to run on the pixels. Their outputs are in `Evidence.layers`, under the same keys."""
        return {}

    @property
    def steps(self) -> tuple[GradientStep, ...]:
        """The gradient steps whose logits are required in `Evidence.stepped`."""
        return ()

    @property
    def requires_gradient(self) -> bool:
        """Whether scoring differentiates the logits with respect to the pixels."""
        return bool(self.steps)

    @property
    def ready(self) -> bool:
        """False while the detector still requires fitting or training."""
        return True

    @property
    def savable(self) -> bool:
        """Whether `settings` and `state_dict()` hold its entire state, as a guard requires."""
        return True

    @property
    def exportable(self) -> bool:
        """Whether it can be part of an ONNX graph, which cannot compute gradients."""
        return not self.steps

    def attach(self, classifier: Classifier) -> None:
        """Create the state that depends on `classifier`. Called before training, fitting or loading."""

    def forward(self, evidence: Evidence) -> Tensor:
        raise NotImplementedError

    def decompose_scores(self, evidence: Evidence) -> list[tuple[str, Tensor]]:
        """Optionally return terms (N,) that sum to the scores, each with a description of what a low value means.

        Each term must be near 0 for a typical ID image. The `reason` of a verdict names the most negative ones, and
        adds up those that have the same description.
        """
        return []

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def with_settings(self, **changes: Any) -> Self:
        """Return a new, unfitted detector of the same type, with `changes` applied to its settings."""
        return type(self)(**(self.settings | changes))
