"""The base class of oodlab's training phases."""

import math
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from oodlab.errors import OodlabError
from oodlab.schema import InstantiateFunction, is_node
from oodlab.training.batch_datasets import Batch
from oodlab.training.optimizers import build_builtin_scheduler, build_parameter_groups, get_builtin_optimizer
from oodlab.training.recipe import Recipe


class TrainingModule(LightningModule):
    """Trains by a `Recipe`. A subclass implements `compute_loss` and `compute_validation_metrics`.

    Metrics are logged as `TITLE/loss`, `TITLE/lr` and `TITLE/validation_NAME`. For callbacks that apply to every
    phase, they are also available as `train/loss` and `val/NAME`.

    Args:
        recipe: The loss, optimizer and schedule.
        instantiate: Builds the recipe's `_target_` nodes. It is not needed if the recipe has none.
    """

    title: ClassVar[str]  # names the checkpoint and the metrics, and is part of each epoch's seed
    recipe_key: ClassVar[str]
    validation_metrics: ClassVar[tuple[str, ...]] = ("loss", "accuracy")

    def __init__(self, recipe: Recipe, instantiate: InstantiateFunction | Any = None) -> None:
        super().__init__()
        self.recipe, self._instantiate = recipe, instantiate
        self.criterion: Any = instantiate(f"{self.recipe_key}.loss", recipe.loss) if recipe.loss else None
        self._unlogged_losses: list[Tensor] = []
        self._epoch_losses: list[float] = []
        self._learning_rate = recipe.lr

    def compute_loss(self, pixels: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_validation_metrics(self, pixels: Tensor, targets: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def configure_optimizers(self) -> Any:
        recipe, groups = self.recipe, build_parameter_groups(self, self.recipe)
        if is_node(recipe.optimizer):
            defaults = recipe.model_dump(include={"lr", "weight_decay"})
            if recipe.optimizer["_target_"].endswith(".SGD"):
                defaults |= recipe.model_dump(include={"momentum", "nesterov"})
            optimizer = self._instantiate(f"{self.recipe_key}.optimizer", recipe.optimizer, groups, **defaults)
        else:  # Lightning cannot clip gradients for a fused optimizer in mixed precision
            optimizer = get_builtin_optimizer(recipe, fused=not self.trainer.gradient_clip_val)(groups)

        step_count = max(1, self.trainer.estimated_stepping_batches)
        if is_node(recipe.schedule):
            interval = recipe.schedule_interval
            length = step_count if interval == "step" else self.trainer.max_epochs
            scheduler = self._instantiate(f"{self.recipe_key}.schedule", recipe.schedule, optimizer, total_steps=length)
        else:
            scheduler, interval = build_builtin_scheduler(recipe, optimizer, step_count), "step"
        lr_scheduler = {"scheduler": scheduler, "interval": interval, "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": lr_scheduler}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.compute_loss(*batch)
        # log() takes as long as a small network's whole step, so it is called only on the steps that are written.
        self._unlogged_losses.append(loss.detach())
        self._learning_rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        if (interval := self.trainer.log_every_n_steps) and (self.global_step + 1) % interval == 0:  # type: ignore[attr-defined]
            self._log_mean_loss()
        return loss

    def on_train_epoch_end(self) -> None:
        if self._unlogged_losses:
            self._log_mean_loss()
        epoch_losses, self._epoch_losses = self._epoch_losses, []
        self.log("train/loss", sum(epoch_losses) / max(1, len(epoch_losses)), logger=False, sync_dist=True)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        metrics, options = self.compute_validation_metrics(*batch), {"batch_size": len(batch[0]), "sync_dist": True}
        self.log_dict({f"{self.title}/validation_{name}": value for name, value in metrics.items()}, **options)  # type: ignore[arg-type]
        self.log_dict({f"val/{name}": value for name, value in metrics.items()}, logger=False, **options)  # type: ignore[arg-type]

    def _log_mean_loss(self) -> None:
        losses, self._unlogged_losses = torch.stack(self._unlogged_losses).float().tolist(), []
        self._epoch_losses += losses
        if not math.isfinite(mean_loss := sum(losses) / len(losses)):
            raise OodlabError(
                f"Training diverged: the loss is {mean_loss} in epoch {self.current_epoch + 1}. "
                f"Lower {self.recipe_key}.lr."
            )
        self.log_dict({f"{self.title}/loss": mean_loss, f"{self.title}/lr": self._learning_rate}, rank_zero_only=True)
