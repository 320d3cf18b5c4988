"""Gaussian-process regression of class labels on embeddings, with closed-form leave-one-group-out predictions."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oodlab.detectors.fitted import FittedState

RIDGE_PENALTY = 0.01
MIN_RELATIVE_STD = 0.05  # of the mean over features; it bounds the weight of a nearly constant feature
BATCH_SIZE = 1024
COMPONENT_NAMES = ("certainty", "prediction", "similarity", "margin")

type Embeddings = Sequence[Tensor]  # E tensors (N, Dₑ)


def select_rows(embeddings: Embeddings, indices: Tensor) -> Embeddings:
    return [values[indices] for values in embeddings]


def split_rows(embeddings: Embeddings) -> Iterator[Embeddings]:
    """Yield batches of at most `BATCH_SIZE` rows, and none if there are no rows."""
    return (
        [values[start : start + BATCH_SIZE] for values in embeddings]
        for start in range(0, len(embeddings[0]), BATCH_SIZE)
    )


def compute_feature_scales(values: Tensor) -> Tensor:
    """Return each feature's standard deviation times √D, (D,)."""
    std = values.std(0, correction=0)
    return (std.clamp(min=MIN_RELATIVE_STD * std.mean()) + 1e-6) * values.shape[1] ** 0.5


class GaussianProcess(FittedState):
    """Regresses one-hot labels on one embedding, with the kernel exp(−|a − b|²). Maps (N, D) to components (N, C, 4).

    Features are standardized and divided by √D, so the mean squared distance between references is 2. For each class
    the components are −log of the predictive variance, the predictive mean, the cosine similarity to the class's
    nearest reference, and that similarity's margin over the other classes.
    """

    mean: Tensor
    scale: Tensor
    references: Tensor
    labels: Tensor
    groups: Tensor
    whitening: Tensor  # W, with W Wᵀ = P = (K + λI)⁻¹
    coefficients: Tensor  # P Y

    def fit(self, values: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Return the components of each reference under the model without its group. `labels` covers 0 to C − 1."""
        self.mean, self.scale = values.mean(0), compute_feature_scales(values)
        self.references, self.labels, self.groups = self.standardize_values(values), labels.clone(), groups.clone()
        kernel, similarities = self._compare_to_references(values)
        identity, targets = torch.eye(len(values)), F.one_hot(labels).float()
        cholesky = torch.linalg.cholesky(kernel + RIDGE_PENALTY * identity)
        self.whitening = torch.linalg.solve_triangular(cholesky, identity, upper=False).T.contiguous()
        self.coefficients = self.whitening @ (self.whitening.T @ targets)

        # For a group G, the covariance is P[G, G]⁻¹ − λI and the residual is P[G, G]⁻¹ coefficients[G]
        # (Rasmussen & Williams 2006, section 5.4.2, in block form).
        variances = 1 / self.whitening.square().sum(1)
        residuals = variances[:, None] * self.coefficients
        group_ids, group_sizes = groups.unique(return_counts=True)
        for group_id in group_ids[group_sizes > 1]:
            covariance = self._invert_precision_block(mask := groups == group_id)
            variances[mask], residuals[mask] = covariance.diagonal(), covariance @ self.coefficients[mask]
        similarities.masked_fill_(groups[:, None] == groups, -1)
        return self._stack_components(variances - RIDGE_PENALTY, targets - residuals, similarities)

    def forward(self, values: Tensor, excluded: Tensor | None = None) -> Tensor:
        """`excluded` (N, R) masks the references that each image is scored without."""
        kernel, similarities = self._compare_to_references(values)
        whitened = kernel @ self.whitening
        variances, predictions = 1 - whitened.square().sum(1), kernel @ self.coefficients
        if excluded is not None:
            similarities.masked_fill_(excluded, -1)
            # The masks of different groups are disjoint, so the first masked index identifies each.
            is_masked, first_indices = excluded.max(1)
            for first_index in first_indices[is_masked].unique():
                mask = excluded[rows := is_masked & (first_indices == first_index)][0]
                projections = whitened[rows] @ self.whitening[mask].T
                gains = projections @ self._invert_precision_block(mask)
                variances[rows] += (gains * projections).sum(1)
                predictions[rows] -= gains @ self.coefficients[mask]
        return self._stack_components(variances, predictions, similarities)

    def standardize_values(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale

    def get_groups(self) -> Tensor:
        """If the groups were not stored, each reference is its own."""
        return torch.arange(len(self.labels)) if self.groups is None else self.groups

    def _invert_precision_block(self, mask: Tensor) -> Tensor:
        rows = self.whitening[mask].double()
        return torch.linalg.inv(rows @ rows.T).float()

    def _compare_to_references(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the kernel and the cosine similarity, each (N, R)."""
        queries = self.standardize_values(values)
        products = queries @ self.references.T
        query_norms, reference_norms = queries.square().sum(1, keepdim=True), self.references.square().sum(1)
        exponents = (2 * products - query_norms - reference_norms).clamp(-40, 0)  # subnormal numbers are slow
        return exponents.exp(), products * (query_norms + 1e-12).rsqrt() * (reference_norms + 1e-12).rsqrt()

    def _stack_components(self, variances: Tensor, predictions: Tensor, similarities: Tensor) -> Tensor:
        labels = self.labels.expand_as(similarities)
        nearest = torch.full_like(predictions, -1).scatter_reduce(1, labels, similarities, "amax")
        top_two = nearest.topk(min(2, nearest.shape[1])).values
        margins = nearest - torch.where(nearest == top_two[:, :1], top_two[:, -1:], top_two[:, :1])
        certainties = -variances.clamp(min=1e-4).log()
        return torch.stack([certainties[:, None].expand_as(nearest), predictions, nearest, margins], 2)


class GaussianProcesses(nn.Module):
    """One `GaussianProcess` per embedding. Their components are concatenated to (N, C, 4E)."""

    def __init__(self, embedding_count: int) -> None:
        super().__init__()
        self.members: Sequence[GaussianProcess] = nn.ModuleList(GaussianProcess() for _ in range(embedding_count))  # type: ignore[assignment]

    def fit(self, embeddings: Embeddings, labels: Tensor, groups: Tensor) -> Tensor:
        pairs = zip(self.members, embeddings, strict=True)
        return torch.cat([member.fit(values, labels, groups) for member, values in pairs], 2)

    def forward(self, embeddings: Embeddings, excluded: Tensor | None = None) -> Tensor:
        pairs = zip(self.members, embeddings, strict=True)
        return torch.cat([member(values, excluded) for member, values in pairs], 2)

    def compute_norms(self, embeddings: Embeddings) -> Tensor:
        """Return the mean standardized norm (N,). It is about 1 for ID images and, unlike the kernel, unbounded."""
        return torch.stack([values.norm(dim=1) for values in self.standardize_embeddings(embeddings)]).mean(0)

    def standardize_embeddings(self, embeddings: Embeddings) -> Embeddings:
        return [member.standardize_values(values) for member, values in zip(self.members, embeddings, strict=True)]

    def restore_references(self) -> Embeddings:
        """Return the embeddings that `fit` received, plus any later shifts."""
        return [member.references * member.scale + member.mean for member in self.members]

    def shift_references(self, shifts: Embeddings) -> None:
        """Add a vector (Dₑ,) to each embedding's references. A refit to those would differ only in `mean`."""
        for member, shift in zip(self.members, shifts, strict=True):
            member.mean = member.mean + shift
