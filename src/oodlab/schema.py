"""Base class and field types of the validated config sections."""

from collections.abc import Callable, Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

type Node = dict[str, Any]
"""A config node with a `_target_` key, as `hydra.utils.instantiate` takes it."""

Count = Annotated[int, Field(strict=True, ge=1)]
NonNegativeInt = Annotated[int, Field(strict=True, ge=0)]
PositiveNumber = Annotated[float, Field(strict=True, gt=0)]
NonNegativeNumber = Annotated[float, Field(strict=True, ge=0)]
Fraction = Annotated[float, Field(strict=True, gt=0, lt=1)]


class ConfigSection(BaseModel):
    """An immutable config section that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def is_node(value: object) -> bool:
    return isinstance(value, dict) and "_target_" in value


def accept_node_or(names: Collection[str | None]) -> AfterValidator:
    """Return a validator that accepts a `_target_` node or one of the short `names`."""

    def validate_component(value: Any) -> Any:
        if not (is_node(value) or value in list(names)):
            choices = ", ".join("null" if name is None else name for name in names)
            raise ValueError(f"Input should be a node with _target_, or one of: {choices}")
        return value

    return AfterValidator(validate_component)


type InstantiateFunction = Callable[..., Any]
"""`instantiate(key, node, *arguments, **defaults)`; see `oodlab.runs.instantiator.Instantiator`."""
