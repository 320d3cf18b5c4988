"""The schema of a run's config. The YAML files in conf/ document each key.

A key that is added later needs a default with the earlier behavior, since stored configs are read with this schema.
"""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from oodlab.data.preprocessing import Preprocessing
from oodlab.evaluation.results import IMAGE_COLUMNS
from oodlab.evaluation.tuning import OBJECTIVES
from oodlab.schema import ConfigSection, Count, Fraction, NonNegativeInt, NonNegativeNumber, PositiveNumber
from oodlab.training.recipe import Recipe

Mapping = Annotated[dict[str, Any], Field(default_factory=dict)]
Names = Annotated[list[str], Field(default_factory=list)]
type ChannelValues = float | list[float]


class DataConfig(ConfigSection):
    name: str
    path: str | None = None
    layout: Literal["auto", "classes", "splits"] | None = None  # None is the rule of version 0.2.0
    split_seed: NonNegativeInt = 0
    unknown_classes: Names
    trained_elsewhere: bool = False
    all_held_out: bool = False
    group: str | None = None
    detect_near_duplicates: bool = False  # as in 0.2.0, whose stored configs lack the key; conf/ sets it
    target: str | None = None
    options: Mapping
    mean: ChannelValues | None = None
    std: ChannelValues | None = None
    hints: Mapping

    @model_validator(mode="after")
    def check_combinations(self) -> Self:
        if self.unknown_classes and self.name != "folder":
            raise ValueError("unknown_classes requires data=folder")
        if self.group and self.name not in ("folder", "lists"):
            raise ValueError("group requires data=folder or data=lists")
        if self.path and self.name not in ("folder", "lists") and not self.name.startswith("openood_"):
            raise ValueError("path requires data=folder or image lists")
        if self.name != "custom" and (self.target or self.options or self.mean is not None):
            raise ValueError("target, options, mean and std require data=custom")
        if (self.mean is None) != (self.std is None):
            raise ValueError("set both mean and std, or neither")
        return self


class ModelConfig(ConfigSection):
    """A value of None is taken from the model's library or from the data."""

    architecture: str
    name: str | None = None
    pretrained: bool = False
    target: str | None = None
    options: Mapping
    size: int | list[int] | None = None
    mean: ChannelValues | None = None
    std: ChannelValues | None = None
    crop_fraction: float | None = None
    max_aspect_ratio: float | None = None
    interpolation: str | None = None
    squash: bool | None = None
    resize_library: str | None = None
    bgr: bool | None = None
    value_range: Annotated[list[int | float], Field(min_length=2, max_length=2)] | None = None
    fourth_band: Literal["alpha", "ignore"] | None = None
    legacy_decoding: bool = False  # set for a run that version 0.2.0 started on a user's images
    classes: list[str] | None = None
    head: str | None = None
    features: str | None = None
    weights_key: str | None = None
    weights_recipe: str | None = None
    trainable: Literal["all", "head"] = "all"
    cross_fit: bool = False
    recipe: Recipe
    hints: Mapping

    def get_preprocessing_arguments(self) -> dict[str, Any]:
        return self.model_dump(include={field.name for field in fields(Preprocessing)}, exclude_none=True)


class SuiteConfig(ConfigSection):
    name: str
    test: Names
    validation: Names
    near: Names
    far: Names
    recipes: Mapping
    id_images: Literal["all", "correct"] = "all"
    corruptions: Names
    grades: list[int] = Field(default_factory=lambda: [1, 2, 3, 4, 5])
    hints: Mapping


class AbnormalityConfig(ConfigSection):
    layer: str | None
    summarise: bool
    dropout: Any
    held_out: Count
    least_steps: Count
    clean: Annotated[Count, Field(ge=2)]
    distortions: dict[str, dict[str, Any]]
    outliers: str | None
    outlier_count: NonNegativeInt
    decoder: Recipe
    red: Recipe

    @model_validator(mode="after")
    def check_loss_options(self) -> Self:
        if options := self.decoder.get_loss_options() | self.red.get_loss_options():
            raise ValueError(f"only model.recipe takes {', '.join(options)}")
        return self


class GuardConfig(ConfigSection):
    detector: str | None = None
    accept: Fraction | None = 0.95
    error_rate: Fraction | None = None
    neighbors: bool | None = None
    thumbnails: bool = False

    @model_validator(mode="after")
    def check_combinations(self) -> Self:
        if self.thumbnails and self.neighbors is False:
            raise ValueError("thumbnails=true conflicts with neighbors=false")
        return self


class CacheConfig(ConfigSection):
    dir: str | None = None
    max_gb: NonNegativeNumber = 2


class TuneConfig(ConfigSection):
    exhaustive: bool = False
    grid: dict[str, dict[str, Any]] = Field(default_factory=dict)


class AnalysisConfig(ConfigSection):
    images: Count
    temperatures: list[PositiveNumber]
    epsilons: list[NonNegativeNumber]


class RunConfig(ConfigSection):
    """What config.yaml records. `origin.resumed_from` holds the values that were changed on resume."""

    run: str | None = None
    weights: str | None = None
    split: Literal["test", "val"] = "test"
    seed: NonNegativeInt = 0
    metric: Literal[OBJECTIVES] = "fpr95"  # type: ignore[valid-type]
    limit: Count | None = None
    batch_size: Count | None = None
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "float32"
    num_workers: NonNegativeInt = 0
    data_dir: str | None = None
    data: DataConfig
    model: ModelConfig
    ood: SuiteConfig
    detectors: dict[str, dict[str, Any]]
    abnormality: AbnormalityConfig | None = None
    guard: GuardConfig = GuardConfig()
    cache: CacheConfig = CacheConfig()
    trainer: Mapping
    callbacks: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    logger: Mapping
    tune: TuneConfig | None = None
    analysis: AnalysisConfig | None = None
    origin: Mapping

    @model_validator(mode="after")
    def check_combinations(self) -> Self:
        if self.weights and self.run:
            raise ValueError("set weights= or run=, not both")
        if self.model.weights_key and not (self.weights or self.run):
            raise ValueError("model.weights_key requires weights=FILE")
        if self.model.weights_recipe and not (self.weights or self.run):
            raise ValueError("model.weights_recipe requires weights=FILE")
        if not self.detectors:
            raise ValueError("no detector is listed. Try 'detectors=[msp,odin]'")
        if reserved := set(self.detectors) & set(IMAGE_COLUMNS):
            raise ValueError(f"a detector cannot be named {', '.join(reserved)}, which is a column of scores.parquet")
        if self.guard.detector not in (None, *self.detectors):
            raise ValueError(f"guard.detector={self.guard.detector} is not among {', '.join(self.detectors)}")
        return self
