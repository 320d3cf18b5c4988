from torch import Tensor

from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import FitData
from oodlab.detectors.gaussians import Gaussians
from oodlab.detectors.mahalanobis import Mahalanobis


class RelativeMahalanobis(Mahalanobis):
    """The relative Mahalanobis distance (Ren et al. 2021, arXiv:2106.09022): d₀(z) − min_c d_c(z).

    d_c is the squared Mahalanobis distance to class c, and d₀ that to one Gaussian fitted to all training features.
    Maps features (N, D) to scores (N,).

    Args:
        normalised: L2-normalize the features first.
    """

    def __init__(self, normalised: bool = False) -> None:
        super().__init__(normalised)
        self.background = Gaussians()

    def fit(self, fit_data: FitData) -> None:
        super().fit(fit_data)
        moments = fit_data.moments[self.input_name]
        self.background.fit(moments.mean[None], moments.covariance)

    def forward(self, evidence: Evidence) -> Tensor:
        return self.background(evidence[self.input_name]) + super().forward(evidence)
