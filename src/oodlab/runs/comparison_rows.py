"""Collects the results of several runs as one row per test, method, replicate and set, by the runs' identities."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path, PurePath
from typing import Any

import pandas as pd

from oodlab.data.suite import FAR, NEAR, select_set_names
from oodlab.report.labels import describe_differences, make_unique
from oodlab.report.run_comparison import format_dataset_name, format_model_name
from oodlab.runs.identity import RunIdentity, group_by_recipe, has_resampled_splits, serialize_settings
from oodlab.runs.lineage import TUNED
from oodlab.runs.manifest import read_manifest
from oodlab.runs.recipe_settings import Settings, flatten_settings
from oodlab.runs.run_directory import read_results

type Recipes = list[list[RunIdentity]]


def collect_comparison_rows(runs: Sequence[RunIdentity]) -> pd.DataFrame:
    """Return the rows of the runs' results.csv files, with these columns added or relabeled.

    - `test` names the ID images. Only rows of one test can be compared.
    - `recipe` and `detector` name the method, and `group` is `recipe` with the data set's name.
    - `network` identifies the classifier, and `replicate` also the training of an abnormality module.
    - `set` is equal for OOD sets with equal content, and `difficulty` is "Near", "Far" or empty.
    - `run` is the directory, and `is_in_sample` marks a detector that was fitted to the scored images.
    """
    tests = _group_by_test(group_by_recipe(runs))
    first_runs = [recipes[0][0] for recipes in tests]
    names = make_unique([_format_test_name(run) for run in first_runs], [run.directory for run in first_runs])
    tables = [_collect_test_rows(recipes).assign(test=name) for name, recipes in zip(names, tests, strict=True)]
    return pd.concat(tables, ignore_index=True)


def _group_by_test(recipes: Recipes) -> list[Recipes]:
    """Runs whose split follows the seed are one test of the data set, although their ID images differ."""

    def describe_source(run: RunIdentity) -> str | None:
        data = run.config.data
        source = serialize_settings(data.model_dump(exclude={"split_seed", "hints"}))
        return source if data.split_seed == run.training.seed else None

    resampled_sources = {describe_source(run) for runs in recipes if has_resampled_splits(runs) for run in runs}
    tests: dict[object, dict[int, list[RunIdentity]]] = defaultdict(lambda: defaultdict(list))
    for index, runs in enumerate(recipes):
        follows_seed = all(map(describe_source, runs)) or has_resampled_splits(runs)
        for run in runs:
            source = describe_source(run)
            images = source if source and follows_seed and source in resampled_sources else run.test.id_set
            tests[run.test.split, run.test.limit, run.test.id_images, images][index].append(run)
    return [list(test.values()) for test in tests.values()]


def _format_test_name(run: RunIdentity) -> str:
    details = {
        "validation split": run.test.split == "val",
        f"limit={run.test.limit}": run.test.limit,
        "correctly classified ID images": run.test.id_images == "correct",
    }
    text = ", ".join(detail for detail, applies in details.items() if applies)
    return format_dataset_name(run.config.data.model_dump()) + f" ({text})" * bool(text)


def _collect_test_rows(recipes: Recipes) -> pd.DataFrame:
    runs = [run for runs in recipes for run in runs]
    set_labels, detector_labels, tables = _label_sets(runs), _label_detectors(runs), []
    for recipe_runs, (recipe, group) in zip(recipes, _label_recipes(recipes), strict=True):
        for run in recipe_runs:
            rows, suite = read_results(run.directory).query("kind != 'mean'"), run.config.ood
            difficulties = dict.fromkeys(select_set_names(suite.test, suite.far), FAR)
            difficulties |= dict.fromkeys(select_set_names(suite.test, suite.near), NEAR)
            in_sample = read_manifest(run.directory).get("fitted_to_validation", []) if run.test.split == "val" else []
            columns: dict[str, Any] = {
                "recipe": recipe,
                "group": group,
                "detector": [detector_labels[run.directory, name] for name in rows.detector],
                "network": run.training.weights,
                "replicate": [f"{run.training.weights} {run.module_seeds.get(name)}" for name in rows.detector],
                "set": [set_labels.get((name, run.test.ood_sets.get(name)), name) for name in rows["set"]],
                "difficulty": [difficulties.get(name, "") for name in rows["set"]],
                "run": str(run.directory),
                "is_in_sample": rows["detector"].isin(in_sample),
            }
            tables.append(rows.assign(**columns))
    return pd.concat(tables)


def _label_sets(runs: Sequence[RunIdentity]) -> dict[tuple[str, str | None], str]:
    """Map each name and digest to a label. A set that is derived from resampled ID splits keeps one label."""
    digests_by_name: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for run in runs:
        for name, digest in run.test.ood_sets.items():
            digests_by_name[name][run.test.id_set].add(digest)
    labels: dict[tuple[str, str | None], str] = {}
    label_by_digest: dict[str, str] = {}
    for run in runs:
        aliases = {digest: label for digest, label in label_by_digest.items() if label not in run.test.ood_sets}
        for name, digest in run.test.ood_sets.items():
            is_ambiguous = any(len(digests) > 1 for digests in digests_by_name[name].values())
            label = f"{name} ({digest[:6]})" if is_ambiguous else name
            label_by_digest.setdefault(digest, labels.setdefault((name, digest), aliases.pop(digest, label)))
    return labels


def _label_recipes(recipes: Recipes) -> list[tuple[str, str]]:
    """Return each recipe's label, without and with the name of the data set."""
    runs = [runs[0] for runs in recipes]
    has_same_images = len({run.training.images for run in runs} - {None}) == 1
    differences = describe_differences([_get_displayed_recipe(run, has_same_images) for run in runs])
    models = [format_model_name(run.config.model.model_dump()) for run in runs]
    labels = [", ".join([model, *settings]) for model, settings in zip(models, differences, strict=True)]
    labels = make_unique(labels, [run.directory for run in runs])
    return [
        (label, f"{model} on {format_dataset_name(run.config.data.model_dump())}{label.removeprefix(model)}")
        for label, model, run in zip(labels, models, runs, strict=True)
    ]


def _get_displayed_recipe(run: RunIdentity, omits_data: bool) -> Settings:
    recipe = {key: value for key, value in run.training.recipe.items() if not (omits_data and key.startswith("data."))}
    for key in [key for key in recipe if key.rpartition(".")[2] == "weights"]:
        is_own_file = run.config.weights and key in ("weights", "initial.weights")
        recipe[key] = "/".join(PurePath(run.config.weights or "").parts[-2:]) if is_own_file else recipe[key][-8:]
    return recipe


def _label_detectors(runs: Sequence[RunIdentity]) -> dict[tuple[Path, str], str]:
    """Map each run and detector name to a label.

    Tuned values are left out, unless one network was tuned to different values that nothing else tells apart.
    """
    settings_by_name: dict[str, dict[Path, Settings]] = defaultdict(dict)
    values = defaultdict(set)
    for run in runs:
        for name, settings in run.detectors.items():
            values[name, serialize_settings(settings), run.training.weights].add(
                serialize_settings(run.config.detectors[name])
            )
    ambiguous = {key[:2] for key, each in values.items() if len(each) > 1}
    for run in runs:
        for name, settings in run.detectors.items():
            is_ambiguous = (name, serialize_settings(settings)) in ambiguous
            chosen = flatten_settings(run.config.detectors[name]) | {TUNED: TUNED}
            settings_by_name[name][run.directory] = settings | (chosen if is_ambiguous else {})

    labels: dict[tuple[Path, str], str] = {}
    for name, is_tuned in product(settings_by_name, (False, True)):
        selected = {run: each for run, each in settings_by_name[name].items() if (TUNED in each.values()) == is_tuned}
        variants = {serialize_settings(each): each for each in selected.values()}
        differences = describe_differences(list(variants.values()))
        differences = [[text for text in texts if not text.endswith(f"={TUNED}")] for texts in differences]
        texts = [", ".join([name, *[TUNED] * is_tuned, *settings]) for settings in differences]
        text_by_key = dict(zip(variants, make_unique(texts, range(1, len(texts) + 1)), strict=True))
        labels |= {(run, name): text_by_key[serialize_settings(each)] for run, each in selected.items()}
    return labels
