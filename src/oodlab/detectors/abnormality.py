import torch
from torch import Tensor, nn

from oodlab.detectors.base import Detector, Evidence
from oodlab.errors import OodlabError, require_in_range
from oodlab.models.classifier import Classifier
from oodlab.models.networks.abnormality import (
    ConvDecoder,
    DenseDecoder,
    build_red_inputs,
    build_red_layers,
    compute_squared_residual,
)


class Abnormality(Detector):
    """The abnormality module (Hendrycks & Gimpel 2017, arXiv:1610.02136, section 4): red(f(x), h, (x − decoder(h))²).

    A decoder reconstructs the image from the hidden activations h. The paper's "red layers" then classify the image as
    normal or abnormal. The score is their logit, because its sigmoid saturates and produces ties.
    Maps pixels (N, channels, H, W), logits (N, C) and h, a vector or a feature map per image, to scores (N,).

    Args:
        layer: The name of the layer that outputs h.
        summarise: Sort the logits and pool the residual, which generalizes better to unseen OOD sets.
        dropout: The dropout probability in the red layers.
    """

    trained: Tensor
    decoder: nn.Module
    red: nn.Module

    def __init__(self, layer: str = "", summarise: bool = False, dropout: float = 0.0) -> None:
        super().__init__()
        require_in_range("abnormality.dropout", dropout, 0, below=1)
        self.layer, self.summarise, self.dropout = layer, summarise, dropout
        self.register_buffer("trained", torch.tensor(False))

    @property
    def layers(self) -> tuple[str, ...]:
        return (self.layer,)

    @property
    def ready(self) -> bool:
        return bool(self.trained)

    def attach(self, classifier: Classifier) -> None:
        activations, shape = classifier.extract_example_activations(self.layers), classifier.preprocessing.shape
        hidden = activations[self.layer]
        if hidden.ndim not in (2, 4):
            raise OodlabError(
                f"The decoder requires a vector or a feature map, but layer '{self.layer}' outputs {hidden.ndim - 1} "
                "dimensions per image."
            )
        width = hidden.shape[1]
        self.decoder = DenseDecoder(width, shape) if hidden.ndim == 2 else ConvDecoder(width, shape[0])
        inputs = self._build_red_inputs(
            Evidence(classifier.create_example_pixels(), activations["logits"], activations["features"], activations)
        )
        self.red = build_red_layers(inputs.shape[1], self.summarise, self.dropout)

    def reconstruct(self, evidence: Evidence) -> Tensor:
        return self.decoder(evidence.layers[self.layer])

    def forward(self, evidence: Evidence) -> Tensor:
        return self.red(self._build_red_inputs(evidence)).squeeze(1)

    def _build_red_inputs(self, evidence: Evidence) -> Tensor:
        hidden = evidence.layers[self.layer]
        residual = compute_squared_residual(self.reconstruct(evidence), evidence.pixels)
        return build_red_inputs(
            evidence.logits, hidden if hidden.ndim == 2 else evidence.features, residual, self.summarise
        )
