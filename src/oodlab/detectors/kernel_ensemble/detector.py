import copy
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oodlab.data.blank_frames import find_blank_frames
from oodlab.data.groups import group_duplicates
from oodlab.data.image_set import ImageSet
from oodlab.detectors.adaptive import Adaptation, AdaptiveDetector, Comparison
from oodlab.detectors.base import Detector, Evidence
from oodlab.detectors.fitted import DEFAULT_SAMPLE_SIZE, FitData, Needs
from oodlab.detectors.kernel_ensemble.alignment import align_embeddings, compare_to_references
from oodlab.detectors.kernel_ensemble.descriptions import NORM_PENALTY_DESCRIPTION, describe_components
from oodlab.detectors.kernel_ensemble.episodes import ReferenceFit, run_episodes, score_episodes
from oodlab.detectors.kernel_ensemble.gaussian_process import (
    BATCH_SIZE,
    Embeddings,
    GaussianProcesses,
    select_rows,
    split_rows,
)
from oodlab.detectors.kernel_ensemble.heads import (
    append_ood_components,
    combine_components,
    compute_class_means,
    decompose_best_score,
)
from oodlab.detectors.kernel_ensemble.ood_examples import Examples, append_stored_examples, fit_examples
from oodlab.detectors.kernel_ensemble.references import (
    assign_folds,
    count_class_groups,
    find_gross_outliers,
    select_references,
)
from oodlab.errors import OodlabError, require_number
from oodlab.models.classifier import Classifier
from oodlab.models.stages import SUMMARY_SUFFIX, find_patch_layers

MIN_REFERENCES_PER_CLASS = 3
NORM_LIMIT_RATIO, NORM_PENALTY = 1.25, 10.0


class CrossFit(NamedTuple):
    """The out-of-fold results of `KernelEnsemble.cross_fit` for N training images."""

    class_scores: Tensor  # (N, C), each from a fit without the image's group
    folds: Tensor  # (N,)
    is_blank: Tensor  # (N,)
    is_excluded: Tensor  # (N,), the blank frames and gross outliers, which nothing is fitted to
    group_counts: Tensor  # (C,), the groups of each class that were fitted to
    episode_scores: list[tuple[Tensor, Tensor]]  # the ID scores and held-out-class scores of each episode


class KernelEnsemble(AdaptiveDetector):
    """Compares an image with reference training images in several embeddings: maxᶜ (w·sᶜ − bᶜ).

    sᶜ holds four components of one Gaussian process per embedding. The non-negative weights w are fitted by holding
    out classes as OOD, and bᶜ is class c's mean out-of-fold score. The unit is one standard deviation of ID scores.
    OOD examples add a binary Gaussian process and a second head, and the lower head counts. The method is oodlab's
    own, for a frozen backbone; docs/own-images.md describes it. Maps features (N, D) and `stages` to scores (N,).

    Args:
        reference_count: The maximum number of reference images. Time grows with its cube, and size with its square.
        stages: The evidence names of the embeddings after the features. None selects them from the network.
        ood_example_count: The number of OOD examples in use, as set by `fit`.
    """

    tolerates_bfloat16 = True

    weights: Tensor
    offsets: Tensor
    class_means: Tensor  # (C, K), from `compute_class_means`; refit it together with `offsets`
    norm_limit: Tensor
    outlier_checksum: Tensor

    def __init__(
        self, reference_count: int = 3000, stages: Sequence[str] | None = None, ood_example_count: int = 0
    ) -> None:
        super().__init__()
        require_number("reference_count", reference_count, 2, whole=True)
        self.reference_count, self.stages, self.ood_example_count = reference_count, stages, ood_example_count
        self._create_processes()

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(self.stages or ())

    @property
    def embedding_names(self) -> tuple[str, ...]:
        return ("features", *self.layers)

    @property
    def needs(self) -> Needs:
        return Needs(sample=self.embedding_names, sample_size=DEFAULT_SAMPLE_SIZE, validation=True)

    @property
    def fitted_class_count(self) -> int:
        return len(self.offsets)

    def attach(self, classifier: Classifier) -> None:
        classifier.require_features()
        if self.stages is None:
            stages = find_patch_layers(classifier.network)
            self.stages = stages or [f"{name}{SUMMARY_SUFFIX}" for name in classifier.find_stages()]
            self._create_processes()

    def is_reusable(self, requested: Detector, outliers: Sequence[ImageSet], test_sets: Sequence[ImageSet]) -> bool:
        """The fit must also have used `outliers`, unless that is empty."""
        return (
            isinstance(requested, KernelEnsemble)
            and (not outliers or _compute_checksum(outliers).equal(self.outlier_checksum.cpu()))
            and super().is_reusable(
                requested.with_settings(ood_example_count=self.ood_example_count), outliers, test_sets
            )
        )

    def forward(self, evidence: Evidence) -> Tensor:
        return self._score_embeddings(self._select_embeddings(evidence))

    def decompose_scores(self, evidence: Evidence) -> list[tuple[str, Tensor]]:
        if self.class_means is None:  # stored without them
            return []
        embeddings = self._select_embeddings(evidence)
        terms = decompose_best_score(self._compute_components(embeddings), self.weights, self.offsets, self.class_means)
        descriptions = describe_components(len(self.layers), self.ood_processes is not None)
        penalties = self._compute_penalties(embeddings)
        return [*zip(descriptions, terms.T, strict=True), (NORM_PENALTY_DESCRIPTION, -penalties)]

    def fit(self, fit_data: FitData) -> None:
        self.cross_fit(fit_data)

    def cross_fit(self, fit_data: FitData) -> CrossFit:
        """Fit to `fit_data.sample`, and score each of its images with a fit that omits the image's group."""
        embeddings = [fit_data.sample[name] for name in self.embedding_names]
        images = fit_data.sampled.take_first(min(map(len, embeddings)))
        embeddings = [values[: len(images)] for values in embeddings]
        labels = fit_data.sample["labels"][: len(images)].unique(return_inverse=True)[1]
        groups = torch.from_numpy(np.unique(images.group_ids, return_inverse=True)[1])
        is_blank, folds = torch.from_numpy(find_blank_frames(images)), assign_folds(labels, groups)
        is_excluded = find_gross_outliers(embeddings, labels, is_blank)
        group_counts = count_class_groups(labels[~is_excluded], groups[~is_excluded])
        max_count = max(self.reference_count, MIN_REFERENCES_PER_CLASS * len(group_counts))
        indices = select_references(labels, groups, ~is_excluded, max_count)
        self.outlier_checksum = _compute_checksum(fit_data.outliers)
        examples = self._extract_examples(fit_data) if sum(map(len, fit_data.outliers)) else None
        reference_fit = self._fit_references(
            select_rows(embeddings, indices), labels[indices], groups[indices], examples
        )
        class_scores, is_reference = torch.empty(len(labels), len(group_counts)), torch.zeros_like(is_blank)
        is_reference[indices] = True
        for fold in folds.unique():
            heads, in_fold = reference_fit.fit_heads(folds[indices] != fold), folds[indices] == fold
            class_scores[indices[in_fold]] = combine_components(reference_fit.components[in_fold], *heads)
            for batch in filter(len, ((folds == fold) & ~is_reference).nonzero()[:, 0].split(BATCH_SIZE)):
                queries = select_rows(embeddings, batch)
                query_components = self._compute_components(queries, groups[batch, None] == groups[indices])
                class_scores[batch] = combine_components(query_components, *heads)
                class_scores[batch] -= self._compute_penalties(queries)[:, None]
        episode_scores = list(score_episodes(reference_fit.episodes, len(embeddings)))
        return CrossFit(class_scores, folds, is_blank, is_excluded, group_counts, episode_scores)

    def select_adaptation_inputs(self, evidence: Evidence) -> Embeddings:
        return self._select_embeddings(evidence)

    def compare_to_training(self, id_inputs: Embeddings) -> Comparison:
        return compare_to_references(self.processes, id_inputs, self._score_embeddings)

    def adapt_to_images(self, id_inputs: Embeddings, example_inputs: Embeddings) -> Adaptation:
        """Move the references by the ID images' common shift. New examples repeat the fit, on the moved references."""
        detector, alignment = copy.deepcopy(self), align_embeddings(self.processes, id_inputs)
        for processes in filter(None, (detector.processes, detector.ood_processes)):
            processes.shift_references(alignment.shifts)
        example_scores = torch.empty(0)
        if example_count := len(example_inputs[0]):
            member = detector.processes.members[0]
            examples = append_stored_examples(example_inputs, detector.ood_processes)
            fit = detector._fit_references(
                detector.processes.restore_references(), member.labels, member.get_groups(), examples
            )
            assert fit.ood_components is not None
            example_scores = detector._combine_scores(fit.ood_components[:example_count], example_inputs)
        queries = [values + shift for values, shift in zip(alignment.embeddings, alignment.shifts, strict=True)]
        id_scores = torch.cat([*map(detector._score_embeddings, split_rows(queries))])
        return Adaptation(detector, id_scores.double(), example_scores.double())

    def _create_processes(self) -> None:
        self.processes = GaussianProcesses(len(self.embedding_names))
        self.ood_processes = GaussianProcesses(len(self.embedding_names)) if self.ood_example_count else None

    def _extract_examples(self, fit_data: FitData) -> Examples:
        batches = (batch for images in fit_data.outliers for batch in fit_data.extract_evidence(images, self.layers))
        embeddings = [torch.cat(parts) for parts in zip(*map(self._select_embeddings, batches), strict=True)]
        group_ids = np.concatenate([group_duplicates(images).group_ids for images in fit_data.outliers])
        groups = -1 - torch.from_numpy(np.unique(group_ids, return_inverse=True)[1])
        order = groups.argsort(stable=True)  # by hash, so independent of the files' names
        return Examples(select_rows(embeddings, order), groups[order])

    def _fit_references(
        self, references: Embeddings, labels: Tensor, groups: Tensor, examples: Examples | None
    ) -> ReferenceFit:
        """Set all fitted state except `outlier_checksum`."""
        if not (is_calibratable := (count_class_groups(labels, groups) > 1)[labels]).any():
            raise OodlabError("Cannot fit detector 'auto': no class has 2 distinct images, or 2 groups of data.group.")
        episodes = list(run_episodes(references, labels, groups, is_calibratable))
        self.ood_example_count = len(examples.groups) if examples else 0
        self._create_processes()
        components, ood_components = self.processes.fit(references, labels, groups), None
        self.norm_limit = NORM_LIMIT_RATIO * self.processes.compute_norms(references).max()
        if examples and self.ood_processes:
            components, ood_components = fit_examples(
                self.processes, self.ood_processes, references, components, examples
            )
        fit = ReferenceFit(episodes, labels, is_calibratable, components, ood_components, len(references))
        self.weights, self.offsets = fit.fit_heads(torch.ones_like(is_calibratable))
        self.class_means = compute_class_means(components[is_calibratable], labels[is_calibratable])
        return fit

    def _score_embeddings(self, embeddings: Embeddings) -> Tensor:
        return self._combine_scores(self._compute_components(embeddings), embeddings)

    def _combine_scores(self, components: Tensor, embeddings: Embeddings) -> Tensor:
        return combine_components(components, self.weights, self.offsets).amax(1) - self._compute_penalties(embeddings)

    def _select_embeddings(self, evidence: Evidence) -> Embeddings:
        return [evidence[name] for name in self.embedding_names]

    def _compute_components(self, embeddings: Embeddings, excluded: Tensor | None = None) -> Tensor:
        components = self.processes(embeddings, excluded)
        if self.ood_processes is None:
            return components
        if excluded is not None:
            excluded = F.pad(excluded, (0, len(self.ood_processes.members[0].labels) - excluded.shape[1]))
        return append_ood_components(components, self.ood_processes(embeddings, excluded))

    def _compute_penalties(self, embeddings: Embeddings) -> Tensor:
        """Kernel components saturate far from the references, so the norm keeps such images below any threshold."""
        return NORM_PENALTY * (self.processes.compute_norms(embeddings) - self.norm_limit).relu()


def _compute_checksum(sets: Iterable[ImageSet]) -> Tensor:
    return torch.tensor(sum(int(images.image_hashes.sum()) for images in sets) % 2**63)
