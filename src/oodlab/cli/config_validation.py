"""Validates a resolved config, and turns schema and override errors into short messages."""

import difflib
import re
from collections.abc import Collection, Iterator
from typing import Any, get_args

from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from oodlab.errors import OodlabError
from oodlab.runs.config import RunConfig

PACKAGE_HINT = "The first line of a config in conf/experiment or conf/data must be '# @package _global_'."


def validate_config(values: dict[str, Any], references: Collection[str]) -> RunConfig:
    """An unknown key is an error, unless one of the interpolation `references` reads it; it is then dropped."""
    try:
        return RunConfig.model_validate(values)
    except ValidationError as error:
        detail = next((each for each in error.errors() if each["type"] == "extra_forbidden"), error.errors()[0])
    key = ".".join(map(str, detail["loc"]))
    if detail["type"] != "extra_forbidden":
        subject = key if isinstance(detail["input"], dict) else f"{key}={detail['input']!r}"
        raise OodlabError(f"Invalid {subject or 'config'}: {detail['msg'].removeprefix('Value error, ')}.")
    if not any(
        f".{key}.".endswith(f"{name}.") if name.startswith(".") else f"{name}.".startswith(f"{key}.")
        for name in references
    ):
        raise OodlabError(describe_unknown_key(key))
    section: Any = values
    for name in detail["loc"][:-1]:
        section = section[name]
    del section[detail["loc"][-1]]
    return validate_config(values, references)


def describe_composition_error(error: Exception) -> str:
    """Hydra's message for an override of a missing key would suggest adding it with `+`."""
    if re.search(r"Group Default for '\w+@experiment", str(error)):
        return f"{error}\n{PACKAGE_HINT}"
    cause = error.__cause__
    if isinstance(cause, OmegaConfBaseException) and isinstance(cause, AttributeError | KeyError) and cause.full_key:
        prefix = cause.full_key.rpartition(".")[0]
        siblings = [f"{prefix}.{name}".lstrip(".") for name in cause.parent_node or ()]
        if cause.full_key not in _list_schema_keys(RunConfig):
            return f"{describe_unknown_key(cause.full_key, siblings)}\n{error}"
    return f"{error}\n{cause}" if isinstance(cause, OmegaConfBaseException) else str(error)


def describe_unknown_key(key: str, other_keys: Collection[str] = ()) -> str:
    """The nearest key has the most similar last component; of those, the most similar path."""
    if key in ("experiment", "data.data"):
        return f"Unknown key '{key}'. {PACKAGE_HINT}"

    def compute_similarity(candidate: str) -> float:
        names = difflib.SequenceMatcher(None, key.rpartition(".")[2], candidate.rpartition(".")[2]).ratio()
        return (
            2 * names
            + difflib.SequenceMatcher(None, key, candidate).ratio()
            - candidate.startswith("abnormality.") / 10
        )

    nearest = max([*other_keys, *_list_schema_keys(RunConfig)], key=compute_similarity)
    return f"Unknown key '{key}'. Did you mean '{nearest}'?"


def _list_schema_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        for annotation in (field.annotation, *get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, BaseModel):
                yield from _list_schema_keys(annotation, f"{prefix}{name}.")
