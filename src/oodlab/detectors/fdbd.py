import torch
from torch import Tensor

from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import FitData, FittedDetector, Needs
from oodlab.models.classifier import Classifier
from oodlab.models.submodules import copy_linear_head


class FDBD(FittedDetector):
    """fDBD (Liu & Qin 2024, arXiv:2312.11536): the mean of (f_ŷ − f_c)/‖w_ŷ − w_c‖ over c ≠ ŷ, divided by ‖z − μ‖.

    Each term is the distance to a decision boundary. w_c is a row of the head's weights, and μ the mean training
    feature. Maps logits (N, C) and features (N, D) to scores (N,).
    """

    weight_distances: Tensor
    mean: Tensor

    @property
    def needs(self) -> Needs:
        return Needs(moments=("features",))

    def attach(self, classifier: Classifier) -> None:
        head = copy_linear_head(classifier).double()
        self.weight_distances = torch.cdist(head.weight, head.weight).fill_diagonal_(1).clamp(min=1e-12)

    def fit(self, fit_data: FitData) -> None:
        self.mean = fit_data.moments["features"].mean

    def forward(self, evidence: Evidence) -> Tensor:
        logits = evidence.logits.double()
        boundary_distances = (logits.amax(1, keepdim=True) - logits) / self.weight_distances[logits.argmax(1)]
        distance_to_mean = (evidence.features.double() - self.mean).square().sum(1).sqrt().clamp(min=1e-12)
        return boundary_distances.sum(1) / (logits.shape[1] - 1) / distance_to_mean
