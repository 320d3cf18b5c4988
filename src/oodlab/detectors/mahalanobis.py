from torch import Tensor

from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import FitData, FittedDetector, Needs
from oodlab.detectors.gaussians import Gaussians
from oodlab.errors import require_choice
from oodlab.models.classifier import Classifier


class Mahalanobis(FittedDetector):
    """−min_c (z − μ_c)ᵀ Σ⁻¹ (z − μ_c) (Lee et al. 2018, arXiv:1807.03888), on the last layer, with no gradient step.

    μ_c are the class means and Σ the shared covariance. Σ is inverted in float64 with a ridge proportional to its
    scale, so the result differs from pytorch-ood's on near-constant features. Maps features (N, D) to scores (N,).

    Args:
        normalised: L2-normalize the features first (Müller & Hein 2025, arXiv:2505.18032).
    """

    def __init__(self, normalised: bool = False) -> None:
        super().__init__()
        require_choice("value of normalised", str(normalised), ("True", "False"))
        self.normalised, self.input_name = normalised, "directions" if normalised else "features"
        self.classes = Gaussians()

    @property
    def needs(self) -> Needs:
        return Needs(moments=(self.input_name,))

    def attach(self, classifier: Classifier) -> None:
        classifier.require_features()

    def fit(self, fit_data: FitData) -> None:
        moments = fit_data.moments[self.input_name]
        self.classes.fit(moments.class_means, moments.within_class_covariance)

    def forward(self, evidence: Evidence) -> Tensor:
        return -self.classes(evidence[self.input_name])
