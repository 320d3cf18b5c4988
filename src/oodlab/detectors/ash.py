import torch
from torch import Tensor

from oodlab.detectors.scale import SCALE


class ASH(SCALE):
    """Activation shaping, variant ASH-S (Djurisic et al. 2023, arXiv:2209.09858): `SCALE` on pruned features.

    Maps features (N, D) to scores (N,).

    Args:
        percentile: Features below this percentile of the image's own features are set to 0.
    """

    def __init__(self, percentile: float = 90) -> None:
        super().__init__(percentile)

    def prune_features(self, features: Tensor, top_values: Tensor, top_indices: Tensor) -> Tensor:
        return torch.zeros_like(features).scatter(1, top_indices, top_values)
