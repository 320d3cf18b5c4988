"""Optimizers and learning-rate schedules, from a recipe's short names or `_target_` nodes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn, optim

from oodlab.errors import OodlabError
from oodlab.training.muon import Muon
from oodlab.training.recipe import Recipe

type OptimizerFactory = Callable[[list[dict[str, Any]]], optim.Optimizer]

LR_FACTORS: dict[str, Callable[[Recipe, float], float]] = {
    "steps": lambda recipe, progress: 0.1 ** sum(progress >= fraction for fraction in recipe.drops_at),
    "cosine": lambda recipe, progress: (1 + math.cos(math.pi * min(progress, 1))) / 2,
    "linear": lambda recipe, progress: 1 - min(progress, 1),
}


def get_builtin_optimizer(recipe: Recipe, fused: bool) -> OptimizerFactory:
    common: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, "fused": fused}
    factories: dict[str, OptimizerFactory] = {
        "sgd": partial(optim.SGD, momentum=recipe.momentum, nesterov=recipe.nesterov, **common),
        "adam": partial(optim.Adam, **common),
        "adamw": partial(optim.AdamW, **common),
        "muon": partial(Muon, lr=recipe.lr, momentum=recipe.momentum),
    }
    return factories[recipe.optimizer]


def build_builtin_scheduler(
    recipe: Recipe, optimizer: optim.Optimizer, step_count: float
) -> optim.lr_scheduler.LambdaLR:
    return optim.lr_scheduler.LambdaLR(optimizer, lambda step: LR_FACTORS[recipe.schedule](recipe, step / step_count))


def build_parameter_groups(module: nn.Module, recipe: Recipe) -> list[dict[str, Any]]:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if recipe.optimizer == "muon":
        return _build_muon_groups(module, parameters, recipe)
    if recipe.decayed == "all":
        return [{"params": parameters}]
    hidden_weights = set([parameter for parameter in parameters if parameter.ndim > 1][:-1])
    return [
        {"params": [p for p in parameters if p in hidden_weights]},
        {"params": [p for p in parameters if p not in hidden_weights], "weight_decay": 0.0},
    ]


def _build_muon_groups(module: nn.Module, parameters: list[nn.Parameter], recipe: Recipe) -> list[dict[str, Any]]:
    filters = {layer.weight for layer in module.modules() if isinstance(layer, nn.Conv2d)}
    norms = {p for layer in module.modules() if isinstance(layer, nn.BatchNorm2d) for p in layer.parameters()}
    if not filters:
        raise OodlabError("optimizer=muon requires Conv2d layers, and this network has none.")
    norm_lr = recipe.muon_norm_lr or recipe.lr
    norm_decay = recipe.weight_decay * recipe.lr / norm_lr  # the same decay per step as the other parameters
    return [
        {"params": [p for p in parameters if p not in filters | norms], "weight_decay": recipe.weight_decay},
        {"params": [p for p in parameters if p in norms], "lr": norm_lr, "weight_decay": norm_decay},
        {"params": [p for p in parameters if p in filters], "lr": recipe.muon_lr, "orthogonal": True},
    ]
