"""The measurements behind the ODIN paper's analysis (arXiv:1706.02690)."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from oodlab.data.image_set import ImageSet
from oodlab.detectors import Odin
from oodlab.detectors.msp import compute_max_softmax
from oodlab.evaluation.detector_evaluator import DetectorEvaluator
from oodlab.progress import track_progress
from oodlab.scoring.scorer import Scorer

LOW_TEMPERATURE, HIGH_TEMPERATURE = 1.0, 1000.0


class OdinAnalysis(NamedTuple):
    """The tables of the analysis. A run stores each field as `analysis/odin_FIELD.csv`.

    Attributes:
        cells: One row per grid point (T, ε) and OOD set, with the detection metrics.
        images: One row per image, with U1, U2, and the softmax score and gradient norm at T = 1000.
    """

    cells: pd.DataFrame
    images: pd.DataFrame


def analyze_odin(
    evaluator: DetectorEvaluator, temperatures: Sequence[float], epsilons: Sequence[float]
) -> OdinAnalysis:
    grid_points = [(temperature, 0.0) for temperature in temperatures]
    grid_points += product((LOW_TEMPERATURE, HIGH_TEMPERATURE), epsilons)
    detectors = [Odin(*point) for point in dict.fromkeys(grid_points)]
    metrics = evaluator.compute_metrics_by_set(detectors).reset_index()
    settings = pd.DataFrame([detectors[index].settings for index in metrics.pop("detector_index")])
    scorer = evaluator.build_scorer([])
    statistics = pd.concat(
        _compute_image_statistics(scorer, images) for images in (evaluator.id_images, *evaluator.ood_sets)
    )
    return OdinAnalysis(pd.concat([settings, metrics], axis=1), statistics.reset_index(drop=True))


def compute_logit_gap_moments(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return U1 and U2, each of shape (N,): the mean and the mean square of f_ŷ − fᵢ over the other classes."""
    gaps, other_class_count = logits.double().amax(1, keepdim=True) - logits.double(), logits.shape[1] - 1
    return gaps.sum(1) / other_class_count, gaps.square().sum(1) / other_class_count


def _compute_image_statistics(scorer: Scorer, images: ImageSet) -> pd.DataFrame:
    tables = []
    for chunk in track_progress(
        images.iterate_chunks(scorer.chunk_size), f"Gradients of {images.name}", None, "batches"
    ):
        norms = scorer.shared_pass.compute_gradient_norms(pixels := images.read_pixels(chunk), HIGH_TEMPERATURE)
        logits = scorer.shared_pass(pixels).logits.cpu()
        u1, u2 = compute_logit_gap_moments(logits)
        columns = {"u1": u1, "u2": u2, "softmax": compute_max_softmax(logits, HIGH_TEMPERATURE), "gradient_norm": norms}
        tables.append(pd.DataFrame({"set": images.name} | {name: values.numpy() for name, values in columns.items()}))
    return pd.concat(tables)
