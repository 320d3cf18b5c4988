"""Matches a data set's classes to a model's by name. Matching by index would silently permute the labels."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from oodlab.data.io.text import normalize_name
from oodlab.errors import OodlabError

log = logging.getLogger(__name__)


def map_class_indices(data_classes: Sequence[str], model_classes: Sequence[str]) -> np.ndarray:
    """Return the index in `model_classes` of each of `data_classes`."""
    matches = find_class_matches(data_classes, model_classes)
    if unmatched_names := [name for name, indices in zip(data_classes, matches, strict=True) if len(indices) != 1]:
        raise OodlabError(
            f"These classes of the data do not each match one of the model's: {format_name_list(unmatched_names)}. "
            f"The model has {format_name_list(model_classes)}. Rename them, list them in data.unknown_classes, or add "
            "them to the model with `oodlab train run=`."
        )
    return np.array([indices[0] for indices in matches])


def find_class_matches(data_classes: Sequence[str], model_classes: Sequence[str]) -> list[list[int]]:
    """Return the matching indices in `model_classes` for each of `data_classes`, ignoring case and "_" versus a space.

    A model's class that lists synonyms, like "church, church building", also matches its first, or else any of them.
    A single class matches a single class under any name, since it may be named after its directory.
    """
    if list(data_classes) == list(model_classes) or len(data_classes) == len(model_classes) == 1:
        return [[index] for index in range(len(data_classes))]
    by_name, by_normalized_name, by_first_synonym, by_synonym = (defaultdict(list) for _ in range(4))
    for index, name in enumerate(model_classes):
        synonyms = [normalize_class_name(synonym.strip()) for synonym in name.split(",")]
        by_name[name].append(index)
        by_normalized_name[normalize_class_name(name)].append(index)
        by_first_synonym[synonyms[0]].append(index)
        for synonym in set(synonyms):
            by_synonym[synonym].append(index)
    return [
        by_name[name] or by_normalized_name[key] or by_first_synonym[key] or by_synonym[key]
        for name, key in zip(data_classes, map(normalize_class_name, data_classes), strict=True)
    ]


def normalize_class_name(name: str) -> str:
    return normalize_name(name.replace("_", " "))


def format_name_list(names: Sequence[str], max_count: int = 10) -> str:
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def log_class_counts(class_names: Sequence[str], labels: Sequence[int] | np.ndarray) -> None:
    """Log each class with its number of images, so that a misread layout is visible before training."""
    counts = np.bincount(labels, minlength=len(class_names))
    entries = [f"{name} ({count:,})" for name, count in zip(class_names, counts, strict=True)]
    log.info(f"Classes ({len(class_names):,}): {format_name_list(entries, max_count=50)}")
