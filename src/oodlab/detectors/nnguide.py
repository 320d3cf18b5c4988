from typing import ClassVar

from torch import Tensor

from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import FitData, Needs
from oodlab.detectors.knn import KNN


class NNGuide(KNN):
    """NNGuide (Park, Jung & Teoh 2023, arXiv:2309.14888): E(x) times the mean of the k largest E(xᵢ)·cos(z, zᵢ).

    E is the energy score, and xᵢ are training images. Maps logits (N, C) and features (N, D) to scores (N,).

    Args:
        k: The number of neighbors. None means the paper's 10, limited as in `KNN`.
        bank_size: The maximum number of training images.
    """

    grid: ClassVar = {"k": [1, 10, 50, 200]}
    default_k: ClassVar = 10

    @property
    def needs(self) -> Needs:
        return Needs(sample=("directions", "logits"), sample_size=self.bank_size)

    def fit(self, fit_data: FitData) -> None:
        super().fit(fit_data)
        self.bank = self.bank * fit_data.sample["logits"][: self.bank_size].logsumexp(1, keepdim=True)

    def forward(self, evidence: Evidence) -> Tensor:
        return evidence.logits.double().logsumexp(1) * self.find_top_similarities(evidence).mean(1)
