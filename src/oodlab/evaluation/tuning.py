"""Grid search over a detector's settings. All candidates are scored together, so they share the pass."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from oodlab.detectors import Detector, Evidence, GradientStep, Odin
from oodlab.detectors.msp import compute_max_softmax
from oodlab.errors import OodlabError
from oodlab.evaluation.metrics import HIGHER_IS_BETTER

Grid = Mapping[str, Sequence[Any]]
MetricsFunction = Callable[[Sequence[Detector]], pd.DataFrame]
"""Returns the metrics on the validation sets, one row per detector."""

OBJECTIVES = ("fpr95", "auroc", "aupr_in", "aupr_out", "detection_error", "detection_error_95", "fpr95_ood_positive")
EXACT_EVALUATION_COUNT, LOW_TEMPERATURE = 4, 5
KNOT_QUANTILES = (0, 0.1, 0.25, 0.5, 1)  # of the grid's ε values; the logits are least linear near ε = 0


def search_grid(
    detector: Detector, grid: Grid, compute_metrics: MetricsFunction, metric: str, exhaustive: bool
) -> pd.DataFrame:
    """Return one row per grid point: its settings, its metrics, and whether the metrics are `estimated`."""
    grid_points, candidates = build_candidates(detector, grid)
    if exhaustive or type(detector) is not Odin:
        return pd.concat([grid_points, compute_metrics(candidates)], axis=1).assign(estimated=False)
    approximations = _build_approximations(candidates)  # type: ignore[arg-type]
    table = pd.concat([grid_points, compute_metrics(approximations)], axis=1)
    table["estimated"] = [not approximation.is_exact for approximation in approximations]
    top_indices = rank_grid_points(table[table["estimated"]], metric).index[:EXACT_EVALUATION_COUNT]
    if len(top_indices):
        exact_metrics = compute_metrics([candidates[index] for index in top_indices])
        exact_metrics = exact_metrics.set_index(top_indices).assign(estimated=False)
        table.loc[top_indices, exact_metrics.columns] = exact_metrics
    return table


def build_candidates(detector: Detector, grid: Grid) -> tuple[pd.DataFrame, list[Detector]]:
    """Return the grid points as a table, and a new, unfitted detector for each."""
    for name, values in grid.items():
        if name not in detector.settings:
            raise OodlabError(f"{type(detector).__name__} has no setting '{name}' to search.")
        if not (isinstance(values, list | tuple) and values):
            raise OodlabError(f"The grid values of '{name}' must be a list with at least one element, got {values!r}.")
    points = [dict(zip(grid, values, strict=True)) for values in product(*map(dict.fromkeys, grid.values()))]
    return pd.DataFrame(points, dtype=object), [detector.with_settings(**point) for point in points]


def rank_grid_points(grid_points: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Sort by `metric`, best first. AUROC breaks ties, which are common in FPR95."""
    keys = list(dict.fromkeys([metric, "auroc"]))
    return grid_points.sort_values(keys, ascending=[key not in HIGHER_IS_BETTER for key in keys], kind="stable")


def describe_edge_optima(grid_points: pd.DataFrame, best_settings: Mapping[str, Any]) -> list[str]:
    """Return a message for each nonzero numeric setting whose best value is the grid's minimum or maximum."""
    messages = []
    for name, value in best_settings.items():
        grid_values = pd.to_numeric(grid_points[name], errors="coerce")
        is_numeric_range = grid_values.notna().all() and grid_values.nunique() > 1
        if is_numeric_range and float(value) != 0 and float(value) in (grid_values.min(), grid_values.max()):
            messages.append(f"{name}={value} is on the edge of the grid; a better value may lie beyond it.")
    return messages


class ApproximateOdin(Detector):
    """Approximates ODIN from gradient steps that many grid points share.

    Args:
        odin: The detector to approximate.
        gradient_temperature: The temperature whose gradient signs replace those at `odin.temperature`.
        epsilon_knots: The values of ε at which the network is run. Logits are interpolated between two of them.
    """

    def __init__(self, odin: Odin, gradient_temperature: float, epsilon_knots: Sequence[float]) -> None:
        super().__init__()
        self.temperature = odin.temperature
        low = max(knot for knot in epsilon_knots if knot <= odin.epsilon)
        high = min(knot for knot in epsilon_knots if knot >= odin.epsilon)
        self.endpoints = (GradientStep(gradient_temperature, low), GradientStep(gradient_temperature, high))
        self.weight = (odin.epsilon - low) / (high - low) if high > low else 0.0
        self.is_exact = low == high and (gradient_temperature == odin.temperature or not odin.epsilon)

    @property
    def steps(self) -> tuple[GradientStep, ...]:
        return tuple(step for step in self.endpoints if step.epsilon)

    def forward(self, evidence: Evidence) -> Tensor:
        low, high = (evidence.stepped[step] if step.epsilon else evidence.logits for step in self.endpoints)
        return compute_max_softmax(torch.lerp(low, high, self.weight), self.temperature)


def _build_approximations(candidates: Sequence[Odin]) -> list[ApproximateOdin]:
    temperatures = sorted({odin.temperature for odin in candidates})
    epsilons = sorted({0.0, *(odin.epsilon for odin in candidates)})
    knots = np.quantile(epsilons, KNOT_QUANTILES, method="nearest").tolist()

    def find_nearest(options: Sequence[float], temperature: float) -> float:
        return min(options, key=lambda option: abs(1 / option - 1 / temperature))  # the gradient is smooth in 1/T

    gradient_temperatures = [find_nearest(temperatures, LOW_TEMPERATURE), temperatures[-1]]
    return [ApproximateOdin(odin, find_nearest(gradient_temperatures, odin.temperature), knots) for odin in candidates]
