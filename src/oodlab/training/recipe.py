"""The config of one training phase: loss, optimizer, schedule and augmentation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor

from oodlab.data.transforms.augmentation import crop_and_flip
from oodlab.schema import ConfigSection, Count, NonNegativeInt, NonNegativeNumber, PositiveNumber, accept_node_or

CLASSIFICATION_LOSS_OPTIONS = ("outliers", "logit_norm", "label_smoothing")


class Recipe(ConfigSection):
    """The keys of `model.recipe`, `abnormality.decoder` and `abnormality.red`; see docs/training.md.

    `loss`, `optimizer`, `schedule` and `transform` also accept a `_target_` node. The built-in schedules depend on the
    fraction of steps completed, so they scale to any number of epochs.
    """

    epochs: Count
    batch_size: Count = 128

    optimizer: Annotated[Any, accept_node_or(("sgd", "adam", "adamw", "muon"))]
    lr: PositiveNumber
    momentum: NonNegativeNumber = 0.9
    nesterov: bool = False
    weight_decay: NonNegativeNumber = 0.0
    decayed: Literal["all", "hidden_weights"] = "all"
    muon_lr: PositiveNumber = 0.1
    muon_norm_lr: PositiveNumber | None = None

    schedule: Annotated[Any, accept_node_or(("steps", "cosine", "linear"))] = "steps"
    schedule_interval: Literal["epoch", "step"] = "epoch"
    drops_at: list[float] = Field(default_factory=list)

    transform: Annotated[Any, accept_node_or([None])] = None
    crop_padding: NonNegativeInt = 0
    crop_border: Literal["black", "edge"] = "black"
    flip: bool = False
    alternate_flips: bool = False

    loss: Annotated[Any, accept_node_or([None])] = None
    label_smoothing: Annotated[NonNegativeNumber, Field(lt=1)] = 0.0
    logit_norm: PositiveNumber | None = None
    outliers: str | None = None
    outlier_weight: NonNegativeNumber = 0.5
    outlier_count: Count | None = None

    @model_validator(mode="after")
    def check_combinations(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov=true requires momentum > 0")
        if self.optimizer == "muon" and self.decayed != "all":
            raise ValueError("optimizer=muon requires decayed=all")
        if self.loss and self.label_smoothing:
            raise ValueError("label_smoothing applies only to the built-in loss. Set it to 0, or pass it to your loss")
        return self

    def get_loss_options(self) -> dict[str, object]:
        """Return the enabled options that apply only to end-to-end training of a classifier."""
        return {name: value for name in CLASSIFICATION_LOSS_OPTIONS if (value := getattr(self, name))}

    def augment_batch(self, pixels: Tensor, allow_flip: bool = True) -> Tensor:
        return crop_and_flip(pixels, self.crop_padding, self.flip and allow_flip, self.crop_border)
