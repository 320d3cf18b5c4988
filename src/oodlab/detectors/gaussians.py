import torch
from torch import Tensor

from oodlab.detectors.fitted import FittedState

DEFAULT_RIDGE = 1e-6  # enough to invert the covariance if some features are constant


class Gaussians(FittedState):
    """K Gaussians with one covariance. Maps vectors (N, D) to the squared Mahalanobis distance to the nearest, (N,).

    `fit` takes `means` (K, D), `covariance` (D, D), and `ridge` as a fraction of the mean variance.
    """

    origin: Tensor
    whitening: Tensor
    centers: Tensor

    def fit(self, means: Tensor, covariance: Tensor, ridge: float = DEFAULT_RIDGE) -> None:
        variances, eigenvectors = torch.linalg.eigh(covariance)
        variances = variances.clamp(min=0)
        self.whitening = eigenvectors / (variances + ridge * (float(variances.mean()) or 1)).sqrt()
        self.origin = means.mean(0)
        self.centers = self.whiten_vectors(means)

    def whiten_vectors(self, vectors: Tensor) -> Tensor:
        return (vectors.double() - self.origin) @ self.whitening

    def forward(self, vectors: Tensor) -> Tensor:
        whitened = self.whiten_vectors(vectors)
        return whitened.square().sum(1) + (self.centers.square().sum(1) - 2 * whitened @ self.centers.T).amin(1)
