"""Quotes class names and paths in overrides. Hydra would parse `1.10` as 1.1, and interpolate `${x}` in a path."""

import re
from collections.abc import Sequence
from contextlib import suppress

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

LIST_KEYS = {"data.unknown_classes", "model.classes", "ood.test", "ood.validation", "ood.near", "ood.far"}
PATH_KEYS = {"data.path", "data_dir", "weights", "run", "resume", "model.recipe.outliers", "abnormality.outliers"}
_QUOTED = r"""\s*'(?:\\.|[^'\\])*'\s*|\s*"(?:\\.|[^"\\])*"\s*"""
_ESCAPED_CHARACTER = r"\\([\\()\[\]{}:=, \t])"  # as in Hydra's override grammar
_HYDRA_EXPRESSION = re.compile(r"null$|\{|(choice|range|glob|sort|shuffle|tag|str|extend_list)\(")
_INHERITED_SETTING = re.compile(r"detectors\.(?!(msp|odin|auto)\.)[\w-]+\.")  # of a detector that no data= composes


def prepare_overrides(arguments: Sequence[str]) -> list[str]:
    """Quote `arguments`, and let them set a stored run's detectors, which Hydra's composed config does not have."""
    keys = {argument.partition("=")[0] for argument in arguments}
    inherits_detectors = bool(keys & {"run", "resume"}) and not keys & {"detectors", "experiment"}
    return [
        "++" * bool(inherits_detectors and _INHERITED_SETTING.match(argument)) + quote_override(argument)
        for argument in arguments
    ]


def quote_override(argument: str) -> str:
    """Return `argument` with each name or path quoted, if its key takes those. Lists and sweeps are preserved."""
    key, _, value = argument.partition("=")
    if key.lstrip("+") == "data.group" and not re.fullmatch(rf"{_QUOTED}|[\w,-]*", value):  # a regular expression
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    if key.lstrip("+") not in LIST_KEYS | PATH_KEYS or _HYDRA_EXPRESSION.match(value):
        return argument
    delimiters = r",\[\]" if key.lstrip("+") in LIST_KEYS and value.startswith("[") else ","
    element = rf"(?P<quoted>{_QUOTED})|(?:{_ESCAPED_CHARACTER}|[^{delimiters}])+"
    return f"{key}={re.sub(element, _quote_element, value)}"


def _quote_element(match: re.Match[str]) -> str:
    text = match[0].strip()
    if text and not match["quoted"] and not _is_plain_string(text):
        text = QuotedString(re.sub(_ESCAPED_CHARACTER, r"\1", text), Quote.single).with_quotes()
    return re.sub(r"(?<!\\)\$\{", r"\\${", text)


def _is_plain_string(text: str) -> bool:
    with suppress(HydraException):
        return "${" not in text and OverridesParser.create().parse_override(f"key={text}").value() == text
    return False
