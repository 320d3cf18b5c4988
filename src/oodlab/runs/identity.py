"""The identity of a run: which network was trained and how, which detectors scored it, and on which images.

Sweeps, `tune` and `report` all compare runs through this module. Replicates are distinct trainings of one recipe.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from oodlab.data.splits import ID_SET
from oodlab.runs.config import RunConfig
from oodlab.runs.lineage import Training, read_lineage
from oodlab.runs.manifest import read_manifest
from oodlab.runs.recipe_settings import Settings, describe_model
from oodlab.runs.run_directory import read_config, read_results


@dataclass(frozen=True)
class EvaluatedImages:
    """The images that a run's metrics come from. `id_set` and the values of `ood_sets` are digests of content."""

    split: str
    limit: int | None
    id_images: str
    id_set: str
    ood_sets: dict[str, str]


@dataclass(frozen=True)
class RunIdentity:
    """A finished run. `training`, `detectors` and `module_seeds` are those of its `Lineage`."""

    directory: Path
    config: RunConfig
    test: EvaluatedImages
    training: Training
    detectors: dict[str, Settings]
    module_seeds: dict[str, int]


def read_identity(directory: Path) -> RunIdentity:
    config = read_config(directory)
    return RunIdentity(directory, config, _read_evaluated_images(directory, config), **vars(read_lineage(directory)))


def group_by_recipe(runs: Iterable[RunIdentity]) -> list[list[RunIdentity]]:
    """Group runs whose classifiers have one recipe and the same training images, wherever those are stored.

    Trainings whose split follows their seed, as it did in version 0.2.0, are one group although their images differ.
    """
    families = defaultdict(list)
    for run in _identify_copied_weights(list(runs)):
        families[serialize_settings(run.training.recipe, "data.split_seed")].append(run)
    groups = defaultdict(list)
    for family_key, family in families.items():
        is_resampled = has_resampled_splits(family)
        for run in family:
            recipe, images = run.training.recipe, run.training.images
            content_key = (serialize_settings(recipe, "data."), images) if images else serialize_settings(recipe)
            groups[family_key if is_resampled else content_key].append(run)
    return [part for group in groups.values() for part in _separate_repeated_seeds(group)]


def has_resampled_splits(runs: Sequence[RunIdentity]) -> bool:
    """Return whether the trainings have several seeds, each of which also drew its split."""
    seeds = {(run.training.seed, run.training.recipe.get("data.split_seed", 0)) for run in runs}
    return len(seeds) > 1 and all(seed == split_seed for seed, split_seed in seeds)


def select_replicates(runs: Iterable[RunIdentity]) -> list[RunIdentity]:
    """Return the first run of each distinct training."""
    replicates: dict[str, RunIdentity] = {}
    for run in runs:
        replicates.setdefault(run.training.weights, run)
    return list(replicates.values())


def serialize_settings(settings: Settings, *excluded_prefixes: str) -> str:
    """Return a key that is equal for equal settings. A prefix also excludes the keys of the initial weights."""
    kept = {
        key: float(value) if type(value) is int else value
        for key, value in settings.items()
        if not key.replace("initial.", "").startswith(excluded_prefixes)
    }
    return json.dumps(kept, sort_keys=True)


def _identify_copied_weights(runs: list[RunIdentity]) -> list[RunIdentity]:
    """Give outside weights the training of the run among `runs` that produced them."""
    keys = [(run.training.weights, serialize_settings(describe_model(run.config), "model.weights_")) for run in runs]
    known = {key: run.training for key, run in zip(keys, runs, strict=True) if run.training.seed is not None}
    return [
        replace(run, training=known[key]) if run.training.seed is None and key in known else run
        for key, run in zip(keys, runs, strict=True)
    ]


def _separate_repeated_seeds(runs: list[RunIdentity]) -> list[list[RunIdentity]]:
    """If one seed gave two networks, the user's code or the hardware differed, so they are not replicates."""
    indices: dict[object, dict[str, int]] = defaultdict(dict)
    parts = defaultdict(list)
    for run in runs:
        training = run.training
        networks = indices[training.weights if training.seed is None else (training.seed, training.initial_weights)]
        parts[networks.setdefault(training.weights, len(networks))].append(run)
    return list(parts.values())


def _read_evaluated_images(directory: Path, config: RunConfig) -> EvaluatedImages:
    """Without a manifest, the names of the sets stand in for their content."""
    digests = {name: entry["sha256"] for name, entry in read_manifest(directory).get("sets", {}).items()}
    if not digests:
        names = read_results(directory).query("task == 'ood' and kind == 'set'")["set"]
        digests = {ID_SET: serialize_settings(config.data.model_dump())} | dict(zip(names, names, strict=True))
    (_, id_set), *ood_sets = digests.items()
    return EvaluatedImages(config.split, config.limit, config.ood.id_images, id_set, dict(ood_sets))
