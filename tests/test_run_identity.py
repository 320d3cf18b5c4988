"""What `oodlab report` counts as a seed and as a comparable test, and what config.yaml and manifest.json record."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from builders import read_results

import oodlab
from oodlab.report.html_page import Page
from oodlab.report.run_comparison import compare_methods
from oodlab.runs.comparison_rows import collect_comparison_rows
from oodlab.runs.identity import group_by_recipe, read_identity, select_replicates
from oodlab.runs.manifest import format_job_command, read_git_state
from oodlab.runs.run_directory import read_config

SCORING = ("limit=64", "cache.max_gb=0", "guard.accept=null", "detectors=[odin]", "ood.test=[uniform,letters]")
TRAINING = (*SCORING, "trainer.max_epochs=2", "model.options.widths=[16,16]", "model.recipe.batch_size=8")


@pytest.fixture(scope="module", autouse=True)
def omit_run_pages():
    """Drawing a run's figures takes longer than the rest of these runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oodlab.runs.test_stage.build_run_page", lambda *_, **__: Page("", [""]))
        yield


@pytest.fixture(scope="module")
def seeds(tmp_path_factory, omit_run_pages):
    return [oodlab.run("train", *TRAINING, f"seed={seed}", out=tmp_path_factory.mktemp("seed")) for seed in (0, 1)]


def compare_runs(*runs):
    rows = collect_comparison_rows(list(map(read_identity, runs)))
    return [compare_methods(test, each) for test, each in rows.groupby("test", sort=False)]


def count_seeds(*runs):
    (comparison,) = compare_runs(*runs)
    return comparison.summary.query("set == 'uniform'").set_index(["group", "detector"])["seeds"].to_dict()


def copy_as_format_1(run, destination, **changes):
    """Version 0.2.0 recorded no lineage."""
    shutil.copytree(run, destination)
    manifest = json.loads((run / "manifest.json").read_text())
    kept = {key: manifest[key] for key in ("versions", "weights", "classes", "splits", "sets")}
    (destination / "manifest.json").write_text(json.dumps(kept | changes))
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["origin"].pop("resumed_from", None)
    (destination / "config.yaml").write_text(yaml.safe_dump(config))
    return destination


def test_evaluations_and_copies_of_a_network_are_one_replicate(seeds, tmp_path):
    evaluated = oodlab.run("evaluate", f"run={seeds[0]}", "seed=7", "cache.max_gb=0", out=tmp_path / "evaluated")
    chained = oodlab.run("evaluate", f"run={evaluated}", "seed=8", "cache.max_gb=0", out=tmp_path / "chained")
    legacy = copy_as_format_1(chained, tmp_path / "legacy")
    assert read_identity(legacy).training == read_identity(seeds[0]).training
    shutil.rmtree(evaluated)
    assert count_seeds(chained, seeds[1]) == {("mlp on digits", "odin"): 2}
    (comparison,) = compare_runs(*seeds, chained, legacy, shutil.copytree(seeds[0], tmp_path / "copy"))
    aurocs = [read_results(run).loc[("odin", "Average"), "auroc"] for run in seeds]
    ranked = comparison.rank_methods()[["seeds", "auroc", "auroc_std"]].to_numpy()
    assert ranked == pytest.approx(np.array([[2, np.mean(aurocs), np.std(aurocs, ddof=1)]]))


def test_different_trainings_are_never_averaged(seeds, tmp_path):
    overrides = {
        "steps": (*TRAINING, "seed=2", "+trainer.max_steps=3"),
        "continued": (f"run={seeds[1]}", "trainer.max_epochs=2", "seed=3", "cache.max_gb=0"),
        "extended": (f"resume={seeds[1]}", "trainer.max_epochs=3", "cache.max_gb=0"),
        "longer": (*TRAINING, "seed=4", "trainer.max_epochs=3"),
    }
    runs = [oodlab.run("train", *each, out=tmp_path / name) for name, each in overrides.items()]
    assert {
        group.removeprefix("mlp on digits, "): count for (group, _), count in count_seeds(*seeds, *runs).items()
    } == {
        "epochs=2": 2,
        "epochs=2, max_steps=3": 1,
        "initial.architecture=mlp, epochs=2": 1,
        "epochs=3, resumed_from.epochs=2": 1,
        "epochs=3": 1,
    }
    legacy = [copy_as_format_1(run, tmp_path / f"legacy{i}") for i, run in enumerate([*seeds, *runs])]
    assert sorted(count_seeds(*legacy).values()) == [1, 1, 1, 1, 2]
    edited_code = copy_as_format_1(seeds[0], tmp_path / "edited", weights={"sha256": "other"})
    assert list(count_seeds(*seeds, edited_code).values()) == [2, 1]


def test_outside_weights_are_seeds_only_if_their_recipe_is_named(seeds, tmp_path):
    def evaluate_files(name, *overrides):
        arguments = (*SCORING, "model.options.widths=[16,16]", *overrides)
        return [
            oodlab.run("evaluate", f"weights={run}/model/model.safetensors", *arguments, out=tmp_path / name / run.name)
            for run in seeds
        ]

    unnamed = evaluate_files("unnamed")
    assert list(count_seeds(*unnamed).values()) == [1, 1]
    assert list(count_seeds(*unnamed, *seeds).values()) == [2]
    assert list(count_seeds(*evaluate_files("named", "model.weights_recipe=base")).values()) == [2]


def test_separately_tuned_seeds_are_one_group(seeds, tmp_path):
    grid = ("+tune.grid.odin.temperature=[1,10]", "+tune.grid.odin.epsilon=[0]", "cache.max_gb=0")
    tuned = [oodlab.run("tune", f"run={run}", *grid, out=tmp_path / run.name) for run in seeds]
    expected = {("mlp on digits", "odin"): 2, ("mlp on digits", "odin, tuned"): 2}
    retested = oodlab.run("evaluate", f"run={tuned[0]}", "cache.max_gb=0", out=tmp_path / "retested")
    assert count_seeds(*seeds, retested, tuned[1]) == expected
    legacy = [copy_as_format_1(run, tmp_path / f"legacy{index}") for index, run in enumerate(tuned)]
    for run, temperature in zip(legacy, (1, 10), strict=True):
        config = yaml.safe_load((run / "config.yaml").read_text())
        config["detectors"]["odin"]["temperature"] = temperature
        (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert count_seeds(*seeds, *legacy) == expected


def test_seeds_tuned_by_separate_sweeps_are_one_group(seeds, run_command, tmp_path):
    def evaluate_winner(run, temperatures):
        arguments = ("split=val", f"detectors.odin.temperature={temperatures}", "cache.max_gb=0")
        sweep = run_command("evaluate", "-m", f"run={run}", *arguments, out=tmp_path / f"sweep{temperatures[0]}")
        return oodlab.run("evaluate", f"run={sweep}", "cache.max_gb=0", out=tmp_path / temperatures[0]) / "0"

    tested = [evaluate_winner(seeds[0], "1,2"), evaluate_winner(seeds[1], "3,4")]
    assert count_seeds(*tested) == {("mlp on digits", "odin, tuned"): 2}
    conflicting = shutil.copytree(tested[0], tmp_path / "conflicting")
    config = yaml.safe_load((conflicting / "config.yaml").read_text())
    config["detectors"]["odin"]["temperature"] = 9
    (conflicting / "config.yaml").write_text(yaml.safe_dump(config))
    assert ("mlp on digits", "odin, tuned, temperature=9") in count_seeds(tested[0], conflicting)


def test_rankings_cover_equal_images_only(seeds, run_command, tmp_path):
    def evaluate_run(name, *overrides):
        return oodlab.run("evaluate", f"run={seeds[0]}", "cache.max_gb=0", *overrides, out=tmp_path / name)

    subset = evaluate_run("subset", "ood.test=[uniform]", "detectors.odin.temperature=2")
    (comparison,) = compare_runs(seeds[0], subset)
    expected = sorted(read_results(run).loc[("odin", "uniform"), "auroc"] for run in (seeds[0], subset))
    assert comparison.rank_methods()["auroc"].tolist() == pytest.approx(expected[::-1])
    assert len(compare_runs(seeds[0], evaluate_run("fewer", "limit=32"))) == 2

    np.savez(path := tmp_path / "uniform.npz", images=np.zeros((4, 8, 8), np.uint8))
    same_name = evaluate_run("same_name", f"ood.test=[{path},letters]", f"ood.near=[{path}]", "detectors=[msp]")
    assert read_results(same_name).loc[("msp", "Near"), "n_out"] == 4
    assert compare_runs(seeds[0], same_name)[0].averaged_sets == ["letters"]

    run_command("report", *seeds, "--table", "paper", "--far", "uniform", "--out", out := tmp_path / "report")
    results = pd.concat(read_results(run).loc[[("odin", "uniform")]] for run in seeds)
    assert pd.read_csv(out / "paper.csv")["Far/fpr95/mean"].item() == pytest.approx(results["fpr95"].mean())
    summary = pd.read_csv(out / "summary.csv").query("set == 'uniform'")
    metrics = results.select_dtypes(float).dropna(axis=1).columns
    assert summary[metrics].iloc[0].tolist() == pytest.approx(results[metrics].mean().tolist())


def test_format_1_seeds_with_their_own_splits_are_one_group(tmp_path):
    runs = [shutil.copytree(Path(__file__).parent / "stored/format_1_sweep/0", tmp_path / name) for name in "01"]
    config = yaml.safe_load((runs[1] / "config.yaml").read_text())
    config["seed"] = config["data"]["split_seed"] = 1
    (runs[1] / "config.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(Path(__file__).parent / "stored/format_1/model/model.safetensors", runs[1] / "model")
    (group,) = group_by_recipe(map(read_identity, runs))
    assert len(select_replicates(group)) == 2 and set(count_seeds(*runs).values()) == {2}


@pytest.mark.parametrize(
    "command",
    [
        "evaluate run={run} abnormality=paper",
        "evaluate run={run} model.recipe.lr=0.5",
        "evaluate run={run} data.split_seed=5",
        "tune run={run} model.trainable=head",
        "tune run={run} detectors=[odin] detectors.odin.epsilon=0.1 +tune.grid.odin.epsilon=[0,0.2]",
        "evaluate weights={run}/model/model.safetensors model.recipe.epochs=3",
        "train run={run} detectors=[abnormality] model.recipe.lr=0.5",
        "train run={run} model.trainable=head model.recipe.lr=0.5",
        "train abnormality.clean=32",
        "train detectors=[abnormality] +detectors.abnormality.layer=hidden.0",
        "train resume={run} trainer.max_epochs=1",
        "train resume={run} model.recipe.epochs=9",
        "train resume={run} +trainer.gradient_clip_val=1",
        "train limit=64 +model.recipe.momentum=0.5",
        "train limit=64 model.recipe.outlier_weight=2",
    ],
)
def test_setting_without_effect_is_refused(seeds, tmp_path, command):
    with pytest.raises(oodlab.OodlabError, match="has no effect"):
        oodlab.run(*command.format(run=seeds[0]).split(), "cache.max_gb=0", out=tmp_path)
    assert not (tmp_path / "config.yaml").exists()


def test_evaluation_records_the_stored_recipes_and_no_trainer_setting(seeds, tmp_path):
    overrides = ("model=mlp", "model.options.widths=[16,16]", "trainer.max_epochs=9", "callbacks=[early_stopping]")
    config = read_config(oodlab.run("evaluate", f"run={seeds[0]}", *overrides, "cache.max_gb=0", out=tmp_path))
    assert config.model.recipe.batch_size == 8 and config.trainer["max_epochs"] is None and not config.callbacks


def test_manifest_records_the_command_without_secrets(seeds):
    manifest = json.loads((seeds[1] / "manifest.json").read_text())
    assert manifest["command"].startswith("oodlab train limit=64 ") and manifest["command"].endswith(" seed=1")
    assert manifest["git"] == read_git_state()
    overrides = ["+logger.api_key=abc", "+x={hf_token:abc,class_tokens:1}", "+logger.uri=https://me:abc@example.test"]
    assert format_job_command("train", overrides) == (
        "oodlab train +logger.api_key=REDACTED '+x={hf_token:REDACTED,class_tokens:1}' "
        "+logger.uri=https://REDACTED@example.test"
    )


def test_git_state_follows_the_working_directory(tmp_path, monkeypatch):
    def run_git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.test", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert read_git_state() is None
    run_git("init")
    assert read_git_state() is None
    run_git("commit", "--allow-empty", "--no-gpg-sign", "-m", "first")
    Path("results.csv").touch()
    assert read_git_state() == {"commit": run_git("rev-parse", "HEAD"), "dirty": False}
    Path("my_loss.py").touch()
    assert read_git_state()["dirty"]
    monkeypatch.setenv("PATH", "")
    assert read_git_state() is None
