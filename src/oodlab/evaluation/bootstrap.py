"""Bootstrap confidence intervals. All detectors share the resamples, so their differences from MSP are paired.

A resample is represented as one count per image, so scores are sorted once and resamples are evaluated in batches.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pandas as pd

from oodlab.data.suite import Suite
from oodlab.evaluation.results import get_detector_names, get_set_groups, split_id_and_ood
from oodlab.progress import track_progress

RESAMPLE_COUNT, ID_SEED = 300, (0,)
MIN_IMAGE_COUNT = 10  # the bootstrap underestimates the variance of smaller samples
BASELINE_COLUMN = "confidence"  # MSP, whether or not it is among the detectors
METRICS = ("auroc", "fpr95")
# These bound the memory, and keep a batch of resamples of a typical set in the CPU cache.
MAX_ELEMENTS_PER_BATCH, MAX_RESAMPLES_PER_BATCH = 2**22, 32


def compute_bootstrap_intervals(scores: pd.DataFrame, suite: Suite) -> pd.DataFrame:
    """Return one row per set, detector and metric: `value` and `gain` over MSP with 95% intervals, in percent."""
    id_rows, ood_sets = split_id_and_ood(scores, suite)
    if id_rows.empty or not ood_sets:
        return pd.DataFrame()
    detectors, shifted_names = get_detector_names(scores), {shift.name for shift in suite.shifts}
    # A shifted set consists of corrupted copies of the ID images, so it uses the ID resamples.
    seeds = [ID_SEED if name in shifted_names else (1, index) for index, name in enumerate(ood_sets)]
    replicates = _compute_replicates(id_rows, list(ood_sets.values()), seeds, [BASELINE_COLUMN, *detectors])
    replicates_by_set = dict(zip(ood_sets, replicates, strict=True))
    for name, ood_rows in ood_sets.items():
        if min(len(id_rows), len(ood_rows)) < MIN_IMAGE_COUNT:
            replicates_by_set[name][..., 1:] = np.nan
    for group, members in get_set_groups(list(ood_sets), suite).items():
        replicates_by_set[group] = np.mean([replicates_by_set[name] for name in members], axis=0)
    values = np.stack(list(replicates_by_set.values()))
    gains = values[:, 1:] - values[:, :1]
    summaries = np.concatenate([_summarize_replicates(values[:, 1:]), _summarize_replicates(gains)])
    index = pd.MultiIndex.from_product(
        [list(replicates_by_set), detectors, METRICS], names=["set", "detector", "metric"]
    )
    columns = ["value", "low", "high", "gain", "gain_low", "gain_high"]
    return pd.DataFrame(summaries.reshape(len(columns), -1).T, index, columns).reset_index()


class _ScoreRanks:
    """For one detector and each OOD image, the number of ID images with a greater, and a greater or equal, score."""

    def __init__(self, id_scores: np.ndarray, scores_per_ood_set: Sequence[np.ndarray]) -> None:
        self.id_order = np.argsort(-id_scores)
        sorted_scores = -id_scores[self.id_order]
        self.ranks_per_set = [
            [sorted_scores.searchsorted(-scores, side) for side in ("left", "right")] for scores in scores_per_ood_set
        ]

    def compute_metrics(self, id_counts: np.ndarray, ood_counts: Sequence[np.ndarray]) -> np.ndarray:
        """Map counts of shape (images, resamples) to percentages of shape (sets, metrics, resamples)."""
        id_image_count = len(id_counts)
        cumulative_counts = np.zeros((id_image_count + 1, id_counts.shape[1]))
        np.cumsum(id_counts.take(self.id_order, 0), 0, out=cumulative_counts[1:])
        metrics = []
        for set_ranks, counts in zip(self.ranks_per_set, ood_counts, strict=True):
            greater, greater_or_equal = (cumulative_counts.take(ranks, 0) for ranks in set_ranks)
            # An OOD image is accepted at 95% TPR if fewer than 95% of the ID images have a greater score.
            is_accepted = greater < -(-19 * id_image_count // 20)
            greater_pairs, greater_or_equal_pairs, accepted_count = (
                np.einsum("ir,ir->r", values, counts) for values in (greater, greater_or_equal, is_accepted)
            )
            u_statistic = (greater_pairs + greater_or_equal_pairs) / 2
            metrics.append(np.array([u_statistic / id_image_count, accepted_count]) / len(counts))
        return 100 * np.array(metrics)


def _compute_replicates(
    id_rows: pd.DataFrame, ood_sets: Sequence[pd.DataFrame], seeds: Sequence[Sequence[int]], columns: Sequence[str]
) -> np.ndarray:
    """Return the metrics of every resample, with shape (sets, columns, metrics, resamples)."""
    score_ranks = [
        _ScoreRanks(id_rows[column].to_numpy(), [rows[column].to_numpy() for rows in ood_sets]) for column in columns
    ]
    # All sets share the ID resamples, because a mean over sets shares the ID images.
    generators = [
        _generate_resamples(len(id_rows), ID_SEED),
        *map(_generate_resamples, map(len, ood_sets), seeds, strict=False),
    ]
    image_count = sum(map(len, (id_rows, *ood_sets)))
    batch_size = int(np.clip(MAX_ELEMENTS_PER_BATCH // image_count, 1, MAX_RESAMPLES_PER_BATCH))
    batch_starts, batches = range(0, RESAMPLE_COUNT + 1, batch_size), []
    for _ in track_progress(batch_starts, "Intervals", len(batch_starts), "steps"):
        id_counts, *ood_counts = (
            np.stack(list(islice(generator, batch_size)), 1, dtype=float) for generator in generators
        )
        batches.append(np.stack([ranks.compute_metrics(id_counts, ood_counts) for ranks in score_ranks], 1))
    return np.concatenate(batches, -1)


def _generate_resamples(image_count: int, seed: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the original sample (every count is 1), then `RESAMPLE_COUNT` resamples."""
    yield np.ones(image_count, int)
    rng = np.random.default_rng(seed)
    for _ in range(RESAMPLE_COUNT):
        yield np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)


def _summarize_replicates(values: np.ndarray) -> np.ndarray:
    """Return the point estimate and the bounds of the 95% percentile interval, stacked on a new first axis."""
    return np.array([values[..., 0], *np.percentile(values[..., 1:], [2.5, 97.5], axis=-1)])
