from typing import ClassVar

from torch import Tensor

from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import DEFAULT_SAMPLE_SIZE, FitData, FittedDetector, Needs
from oodlab.detectors.neighbor_search import find_top_inner_products
from oodlab.errors import require_number
from oodlab.models.classifier import Classifier


class KNN(FittedDetector):
    """Deep nearest neighbors (Sun et al. 2022, arXiv:2204.06507): −‖z − z₍ₖ₎‖, with L2-normalized features.

    z₍ₖ₎ is the k-th nearest row of the training feature bank (M, D). Maps features (N, D) to scores (N,).

    Args:
        k: The neighbor's rank. None means the paper's 50, but at most a tenth of the bank's rows per class, since
            a larger k reaches into other classes.
        bank_size: The maximum of M.
    """

    grid: ClassVar = {"k": [1, 5, 20, 50, 200, 1000]}
    default_k: ClassVar = 50
    bank: Tensor

    def __init__(self, k: int | None = None, bank_size: int = DEFAULT_SAMPLE_SIZE) -> None:
        super().__init__()
        require_number("k", 1 if k is None else k, 1, whole=True)
        require_number("bank_size", bank_size, 1, whole=True)
        self.k, self.bank_size = k, bank_size

    @property
    def needs(self) -> Needs:
        return Needs(sample=("directions",), sample_size=self.bank_size)

    def attach(self, classifier: Classifier) -> None:
        classifier.require_features()

    def fit(self, fit_data: FitData) -> None:
        self.bank = fit_data.sample["directions"][: self.bank_size]

    def forward(self, evidence: Evidence) -> Tensor:
        cosine_similarity = self.find_top_similarities(evidence)[:, -1].double()
        return -(2 - 2 * cosine_similarity).clamp(min=0).sqrt()

    def find_top_similarities(self, evidence: Evidence) -> Tensor:
        max_default_k = len(self.bank) // evidence.logits.shape[1] // 10
        return find_top_inner_products(
            evidence.directions, self.bank, self.k or max(1, min(self.default_k, max_default_k))
        )
