from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import FitData, FittedDetector, Needs
from oodlab.errors import require_in_range
from oodlab.models.classifier import Classifier
from oodlab.models.submodules import copy_linear_head

SAMPLE_SIZE = 10_000  # images; their millions of activations are enough to estimate one percentile


class ReAct(FittedDetector):
    """Rectified activations (Sun, Guo & Li 2021, arXiv:2111.12797): the energy score of min(z, c).

    Maps features (N, D) to scores (N,).

    Args:
        percentile: c is this percentile of all feature values of the training images.
    """

    grid: ClassVar = {"percentile": [85, 90, 95, 99]}
    clip_threshold: Tensor

    def __init__(self, percentile: float = 90) -> None:
        super().__init__()
        require_in_range("ReAct's percentile", percentile, 1, below=100)
        self.percentile = percentile

    @property
    def needs(self) -> Needs:
        return Needs(sample=("features",), sample_size=SAMPLE_SIZE)

    def attach(self, classifier: Classifier) -> None:
        self.head = copy_linear_head(classifier).double()

    def fit(self, fit_data: FitData) -> None:
        self.clip_threshold = torch.tensor(
            np.percentile(fit_data.sample["features"][:SAMPLE_SIZE], self.percentile)
        ).float()

    def forward(self, evidence: Evidence) -> Tensor:
        return self.head(evidence.features.minimum(self.clip_threshold).double()).logsumexp(1)
