"""The score components that `Auto` combines. Each gives one value per image, higher for ID images."""

import torch
from torch import Tensor
from torch.nn import functional as F

from oodlab.detectors.fitted import FittedState
from oodlab.detectors.gaussians import Gaussians
from oodlab.detectors.moments import Moments
from oodlab.detectors.neighbor_search import find_top_inner_products

ScoreComponents = dict[str, Tensor]
HIDDEN_UNIT_COUNT, HALF_BATCH_SIZE, STEP_COUNT = 64, 64, 300  # of `OutlierClassifier`
COMPONENT_DESCRIPTIONS = {
    **dict.fromkeys(("log_odds", "max_logit", "normalized_max_logit"), "low classifier confidence"),
    **dict.fromkeys(
        ("neighbors", "late_mahalanobis", "encoder_mahalanobis", "encoder_neighbor"), "atypical object or shape"
    ),
    "early_mahalanobis": "atypical texture or color",
    "discriminant": "resembles the real or synthetic OOD examples",
    "example_discriminant": "resembles the OOD examples",
    "texture_classifier": "resembles a synthetic texture",
    "abnormality": "flagged by the abnormality module",
    "encoder_agreement": "atypical of the predicted class",
}


def compute_logit_components(logits: Tensor) -> ScoreComponents:
    """Return the predicted class's log odds, its centered logit, and that logit after L2 normalization."""
    centered = logits.double() - logits.double().mean(1, keepdim=True)
    descending = centered.topk(centered.shape[1]).values
    max_logit = descending[:, 0]
    return {
        "log_odds": max_logit - descending[:, 1:].logsumexp(1),
        "max_logit": max_logit,
        "normalized_max_logit": F.normalize(descending, dim=1)[:, 0],
    }


class Standardizer(FittedState):
    """Scales each column of (N, D) to mean 0 and a standard deviation near 1. Near-constant columns stay small."""

    mean: Tensor
    std: Tensor

    def fit(self, vectors: Tensor) -> Tensor:
        """Fit to `vectors`, and return them standardized."""
        std, self.mean = torch.std_mean(vectors, 0, correction=0)
        self.std = std + 0.05 * (float(std.mean()) or 1)
        return self(vectors)

    def forward(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean) / self.std


class MahalanobisScore(FittedState):
    """Maps vectors (N, D) to the negative log of the squared Mahalanobis distance to the nearest class, (N,).

    Args:
        ridge: Regularizes the covariance, as a fraction of the mean variance.
    """

    def __init__(self, ridge: float) -> None:
        super().__init__()
        self.ridge, self.classes = ridge, Gaussians()

    def fit(self, vectors: Tensor, labels: Tensor) -> None:
        moments = Moments.from_vectors(vectors, labels)
        self.classes.fit(moments.class_means, moments.within_class_covariance, self.ridge)

    def forward(self, vectors: Tensor) -> Tensor:
        return -self.classes(vectors).clamp(min=1e-6).log()

    def compute_directions(self, vectors: Tensor) -> Tensor:
        """Return `vectors` whitened by the within-class covariance, and L2-normalized."""
        return F.normalize(self.classes.whiten_vectors(vectors), dim=1).float()


class NeighborScore(FittedState):
    """Maps unit vectors (N, D) to their mean cosine similarity to the nearest training vectors, (N,)."""

    bank: Tensor
    neighbor_weights: Tensor

    def fit(self, directions: Tensor, labels: Tensor, max_neighbor_count: int = 10) -> None:
        """The neighbor count is also limited to an eighth of the mean class size."""
        neighbor_count = min(max(1, len(labels) // len(labels.unique()) // 8), max_neighbor_count)
        self.bank, self.neighbor_weights = directions, torch.ones(neighbor_count) / neighbor_count

    def forward(self, directions: Tensor) -> Tensor:
        similarities = find_top_inner_products(directions, self.bank, len(self.neighbor_weights))
        return (similarities * self.neighbor_weights).sum(1)


class LinearDiscriminant(FittedState):
    """Fisher's discriminant between the training images and outliers. Maps vectors (N, D) to (N,)."""

    weights: Tensor

    def fit(self, id_vectors: Tensor, outlier_means: Tensor) -> None:
        """`id_vectors` is (M, D), and `outlier_means` has one row per outlier set."""
        moments = Moments.from_vectors(id_vectors, torch.zeros(len(id_vectors), dtype=torch.int64))
        covariance = moments.covariance
        ridge = (float(covariance.diag().mean()) or 1) * torch.eye(id_vectors.shape[1])
        self.weights = torch.linalg.solve(covariance + ridge, moments.mean - outlier_means.mean(0))

    def forward(self, vectors: Tensor) -> Tensor:
        return (vectors.double() * self.weights).sum(1)


class OutlierClassifier(FittedState):
    """A one-hidden-layer network trained to tell training images from outliers. Maps vectors (N, D) to logits (N,)."""

    hidden_weights: Tensor
    hidden_bias: Tensor
    output_weights: Tensor

    def fit(self, id_vectors: Tensor, outlier_vectors: Tensor) -> None:
        """Train on balanced batches with a linearly decaying learning rate. The result is deterministic."""
        generator, input_count = torch.Generator().manual_seed(0), id_vectors.shape[1]
        self.hidden_weights = (
            torch.randn(HIDDEN_UNIT_COUNT, input_count, generator=generator) / (3 * input_count) ** 0.5
        )
        self.hidden_bias = torch.zeros(HIDDEN_UNIT_COUNT)
        self.output_weights = torch.randn(HIDDEN_UNIT_COUNT, generator=generator) / (3 * HIDDEN_UNIT_COUNT) ** 0.5
        parameters = [buffer.requires_grad_() for buffer in self.buffers()]
        optimizer = torch.optim.AdamW(parameters, weight_decay=0.1, fused=True)
        targets = torch.tensor([1.0, 0.0]).repeat_interleave(HALF_BATCH_SIZE)
        for step in range(STEP_COUNT):
            halves = [
                vectors[torch.randint(len(vectors), (HALF_BATCH_SIZE,), generator=generator)]
                for vectors in (id_vectors, outlier_vectors)
            ]
            with torch.enable_grad():
                F.binary_cross_entropy_with_logits(self(torch.cat(halves)), targets).backward()
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / STEP_COUNT)
            optimizer.step()
            optimizer.zero_grad()
        for parameter in parameters:
            parameter.requires_grad_(False)

    def forward(self, vectors: Tensor) -> Tensor:
        # With ReLU, a rounding difference in the inputs can flip a unit, and training amplifies that.
        return (F.silu(F.linear(vectors, self.hidden_weights, self.hidden_bias)) * self.output_weights).sum(1)
