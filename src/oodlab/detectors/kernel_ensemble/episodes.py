"""Episodes hold out known classes in turn as OOD. They fit the weights, and estimate the OOD acceptance rate."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oodlab.detectors.kernel_ensemble.gaussian_process import (
    COMPONENT_NAMES,
    Embeddings,
    GaussianProcesses,
    select_rows,
)
from oodlab.detectors.kernel_ensemble.heads import (
    compute_moments,
    fit_heads,
    fit_offsets,
    fit_weights,
    select_best_class,
)

MAX_EPISODE_COUNT = 8
ONE_CLASS_FEATURE_WEIGHT = 12.0  # of the first embedding, relative to each of the others


class Episode(NamedTuple):
    """The references' standardized components under a model that was fitted without some classes."""

    components: Tensor  # (R, remaining classes, K); out-of-fold for the remaining classes
    best_rows: Tensor  # (R, K), at the best class under uniform weights
    labels: Tensor  # (R,); −1 for the held-out classes
    is_id: Tensor  # (R,), the calibratable images of the remaining classes


class ReferenceFit(NamedTuple):
    """What the heads are fitted to. All components are out-of-fold."""

    episodes: Sequence[Episode]
    labels: Tensor  # (R,)
    is_calibratable: Tensor  # (R,), whether the reference's class has more than one group
    components: Tensor  # (R, C, K)
    ood_components: Tensor | None  # (OOD examples, C, K)
    embedding_count: int

    def fit_heads(self, row_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and offsets from the references in `row_mask`."""
        weights = fit_episode_weights(self.episodes, row_mask, self.embedding_count)
        id_rows = row_mask & self.is_calibratable
        id_rows = id_rows if id_rows.any() else self.is_calibratable
        return fit_heads(weights, self.components[id_rows], self.labels[id_rows], self.ood_components)


def run_episodes(references: Embeddings, labels: Tensor, groups: Tensor, is_calibratable: Tensor) -> Iterator[Episode]:
    """Hold out each class once. There is no episode with one class."""
    class_count = int(labels.max()) + 1
    class_order = torch.randperm(class_count, generator=torch.Generator().manual_seed(0))
    episode_indices = (class_order % MAX_EPISODE_COUNT)[labels]
    for index in episode_indices.unique():
        is_kept, episode_labels = episode_indices != index, torch.full_like(labels, -1)
        if not (is_id := is_kept & is_calibratable).any():
            continue
        episode_labels[is_kept] = labels[is_kept].unique(return_inverse=True)[1]
        processes = GaussianProcesses(len(references))
        kept_components = processes.fit(select_rows(references, is_kept), episode_labels[is_kept], groups[is_kept])
        components = torch.empty(len(labels), *kept_components.shape[1:])
        components[is_kept], components[~is_kept] = kept_components, processes(select_rows(references, ~is_kept))
        mean, std = compute_moments(components[is_id])
        components = (components - mean) / std
        yield Episode(components, select_best_class(components, torch.ones(len(mean))), episode_labels, is_id)


def fit_episode_weights(episodes: Sequence[Episode], row_mask: Tensor, embedding_count: int) -> Tensor:
    """Return weights (4E,) from the episodes' rows in `row_mask`. Without episodes, return the one-class weights."""
    if not episodes:
        weights = torch.tensor([name in ("certainty", "prediction") for name in COMPONENT_NAMES]).float()
        weights = torch.cat([ONE_CLASS_FEATURE_WEIGHT * weights, weights.repeat(embedding_count - 1)])
        return weights / weights.sum()
    id_rows = torch.cat([episode.best_rows[row_mask & episode.is_id] for episode in episodes])
    ood_rows = torch.cat([episode.best_rows[row_mask & (episode.labels < 0)] for episode in episodes])
    return fit_weights(id_rows, ood_rows, torch.ones(id_rows.shape[1]) / id_rows.shape[1])


def score_episodes(episodes: Sequence[Episode], embedding_count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each episode's ID and OOD scores, with weights from the other episodes and without its held-out classes."""
    for episode in episodes:
        others = [other for other in episodes if other is not episode]
        class_scores = episode.components @ fit_episode_weights(others, episode.labels >= 0, embedding_count)
        offsets, _ = fit_offsets(class_scores[episode.is_id], episode.labels[episode.is_id])
        scores = (class_scores - offsets).amax(1)
        yield scores[episode.is_id], scores[episode.labels < 0]
