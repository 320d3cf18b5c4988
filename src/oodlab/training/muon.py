"""Muon (Jordan et al. 2024) for convolutions. `torch.optim.Muon` accepts only 2-D parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_STEPS = 3
QUINTIC = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    """SGD with Nesterov momentum, except in groups marked `orthogonal`.

    In those the update is orthogonalized, `lr` is its norm relative to the weights', and the weights keep their norm.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": 0.0, "orthogonal": False})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    self._update_parameter(weights, weights.grad, group)
        return loss

    @torch.no_grad()
    def _update_parameter(self, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        gradient = gradient.add(weights, alpha=group["weight_decay"])
        velocity = self.state[weights].setdefault("velocity", torch.zeros_like(weights))
        direction = gradient.add(velocity.mul_(group["momentum"]).add_(gradient), alpha=group["momentum"])
        if group["orthogonal"]:
            matrix, norm = orthogonalize_matrix(direction.flatten(1)), weights.norm()
            weights -= matrix.view(weights.shape) * (group["lr"] * norm / min(matrix.shape) ** 0.5)
            weights *= norm / weights.norm().clamp(min=1e-12)
        else:
            weights -= group["lr"] * direction


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and all but the smallest singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T.contiguous()
    linear, cubic, quintic = QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix
