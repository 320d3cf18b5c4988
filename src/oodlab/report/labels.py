"""Short labels that say how several flat mappings of settings differ."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

MAX_SETTING_COUNT = 3  # beyond this, a label has only the settings that make it unique
MODEL_KEYS = ("model.architecture", "model.name", "model.target")


def describe_differences(all_settings: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Return `key=value` texts for each mapping. A key that a mapping lacks is omitted from its label.

    The arguments of a `_target_` or a model are compared only among mappings with the same target or model.
    """
    table = pd.DataFrame([{key: _format_value(key, value) for key, value in each.items()} for each in all_settings])
    table = table.loc[:, table.nunique(dropna=False) > 1].fillna("")
    scopes = {key: scope for key in table if (scope := _get_scope(key)) is not None}
    keys = sorted(table, key=lambda key: key not in scopes)
    differs, is_needed = (pd.DataFrame(False, table.index, keys) for _ in range(2))
    for index, key in enumerate(keys):
        selectors = [each for each in keys[:index] if each in scopes and key.startswith(scopes[each])]
        differs[key] = _varies_within(table, key, selectors) & (table[key] != "")
        is_needed[key] = _varies_within(table, key, keys[:index]) & (table[key] != "")

    names, labels = _shorten_keys([key for key in keys if differs[key].any()]), []
    for index, row in table.iterrows():
        is_long = differs.loc[index].sum() > MAX_SETTING_COUNT
        shown_keys = [key for key in keys if (is_needed if is_long else differs).at[index, key]]
        labels.append(
            [f"{names[key]}={row[key]}" for key in shown_keys if key not in MODEL_KEYS] + ["…"] * int(is_long)
        )
    return labels or [[] for _ in all_settings]


def make_unique(labels: Sequence[str], suffixes: Sequence[object]) -> list[str]:
    """Append its suffix to each label that occurs more than once."""
    counts = Counter(labels)
    return [
        f"{label} ({suffix})" if counts[label] > 1 else label for label, suffix in zip(labels, suffixes, strict=True)
    ]


def _get_scope(key: str) -> str | None:
    """Return the prefix of the keys whose meaning depends on `key`, if it selects a class or a model."""
    return next((key.removesuffix(suffix) for suffix in ("_target_", *MODEL_KEYS) if key.endswith(suffix)), None)


def _varies_within(table: pd.DataFrame, key: str, grouping_keys: list[str]) -> pd.Series:
    return table.groupby(grouping_keys or (lambda _: 0))[key].transform("nunique") > 1


def _format_value(key: str, value: Any) -> str:
    if key.endswith("_target_"):
        return str(value).rpartition(".")[2]
    return f"{value:.10g}" if isinstance(value, float) else str(value).replace("'", "")


def _shorten_keys(keys: Sequence[str]) -> dict[str, str]:
    """Return each key's last component, or more if that is ambiguous. The prefix of an earlier training is kept."""
    full_names = {key: key.removesuffix("._target_").replace("model.recipe.", "").replace("model.", "") for key in keys}
    short_names = {
        key: name if name.startswith(("initial.", "resumed_from.", "decoder.")) else name.rpartition(".")[2]
        for key, name in full_names.items()
    }
    counts = Counter(short_names.values())
    return {key: name if counts[name] == 1 else full_names[key] for key, name in short_names.items()}
