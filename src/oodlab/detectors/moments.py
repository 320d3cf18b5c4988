from typing import Self

import torch
from torch import Tensor


class Moments:
    """Accumulates the class means and covariances of vectors (N, D) with labels (N,), one batch at a time, in float64.

    Args:
        class_count: One more than the largest possible label.
        feature_count: D.
    """

    def __init__(self, class_count: int, feature_count: int) -> None:
        self.counts = torch.zeros(class_count, dtype=torch.float64)
        self._origin = torch.zeros(feature_count, dtype=torch.float64)
        self._sums = torch.zeros(class_count, feature_count, dtype=torch.float64)
        self._products = torch.zeros(feature_count, feature_count, dtype=torch.float64)

    @classmethod
    def from_vectors(cls, vectors: Tensor, labels: Tensor) -> Self:
        moments = cls(int(labels.max()) + 1, vectors.shape[1])
        for batch in zip(vectors.split(4096), labels.split(4096), strict=True):
            moments.add_batch(*batch)
        return moments

    def add_batch(self, vectors: Tensor, labels: Tensor) -> None:
        if not self.count:  # relative to a data point, a constant feature has a variance of exactly 0
            self._origin = vectors[0].double()
        shifted = vectors.double() - self._origin
        self.counts += torch.bincount(labels, minlength=len(self.counts))
        self._sums.index_add_(0, labels, shifted)
        self._products.addmm_(shifted.T, shifted)

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> Tensor:
        return self._sums.sum(0) / self.count + self._origin

    @property
    def class_means(self) -> Tensor:
        """(K, D): one row for each class that has at least one vector, in label order."""
        return (self._sums / self.counts[:, None])[self.counts > 0] + self._origin

    @property
    def covariance(self) -> Tensor:
        mean = self._sums.sum(0) / self.count
        return self._products / self.count - mean.outer(mean)

    @property
    def within_class_covariance(self) -> Tensor:
        """(D, D): the pooled covariance around the class means, or `covariance` if no class has two vectors."""
        if self.counts.max() < 2:
            return self.covariance
        between_class_scatter = self._sums.T @ (self._sums / self.counts.clamp(min=1)[:, None])
        return (self._products - between_class_scatter) / self.count
