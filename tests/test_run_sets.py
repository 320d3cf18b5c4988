"""`run=SWEEP_DIRECTORY`, trainings that jobs share, and Optuna."""

import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from builders import read_results, read_scores

from oodlab.runs import phase_runner
from oodlab.runs.identity import read_identity
from oodlab.runs.instantiator import Instantiator
from oodlab.runs.job import Job
from oodlab.runs.run_directory import read_config
from oodlab.runs.shared_training import share_training

pytestmark = pytest.mark.xdist_group("run_sets")

QUICK = ("trainer.max_epochs=2", "limit=40", "ood.test=[uniform]", "cache.max_gb=0")
TEMPERATURE = "detectors.odin.temperature"
GRID = ("+tune.grid.odin.temperature=[1,1000]", "+tune.grid.odin.epsilon=[0.0014]", "tune.exhaustive=true")
OPTUNA = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=3")


def read_yaml(path):
    return yaml.safe_load(path.read_text())


@pytest.fixture(scope="module")
def seeds(run_command, tmp_path_factory):
    return run_command("train", "-m", *QUICK, "detectors=[odin]", "seed=0,1", out=tmp_path_factory.mktemp("seeds"))


@pytest.fixture
def fitted_phases(monkeypatch):
    titles, fit_phase = [], phase_runner._fit_phase
    monkeypatch.setattr(phase_runner, "_fit_phase", lambda p, *rest: (titles.append(p.title), fit_phase(p, *rest))[1])
    return titles


def test_tune_and_sweep_choose_by_mean_over_seeds(run_command, run_failing_command, seeds, tmp_path, capsys):
    sweep = run_command("evaluate", "-m", f"run={seeds}", "split=val", f"{TEMPERATURE}=1,1000", out=tmp_path / "sweep")
    _, *command = shlex.split(capsys.readouterr().out.split("Test that choice with:")[1])
    means = [np.mean([read_results(sweep / job / s)["auroc"]["odin", "symbols"] for s in "01"]) for job in "01"]
    assert pd.read_csv(sweep / "sweep.csv")["auroc"].tolist() == pytest.approx(means)

    tuned = run_command("tune", f"run={seeds}", *GRID, out=tmp_path / "tuned")
    assert pd.read_csv(tuned / "1/tuning_odin.csv")["auroc"].tolist() == pytest.approx(means)
    tested = run_command(*command, out=tmp_path / "tested")
    assert all(read_scores(tested / seed).equals(read_scores(tuned / seed)) for seed in "01")
    aurocs = [read_results(tuned / seed)["auroc"]["odin", "uniform"] for seed in "01"]
    summary = pd.read_csv(tuned / "summary.csv").query("set == 'uniform'")[["seeds", "auroc", "auroc_std"]]
    assert summary.values.tolist() == [pytest.approx([2, np.mean(aurocs), np.std(aurocs, ddof=1)])]

    for arguments in (command, ["evaluate", f"run={tuned}"], ["evaluate", f"run={tested}"]):
        assert "Cannot test on 'symbols'" in run_failing_command(*arguments, "ood.test=[symbols]", out=tmp_path / "x")
    assert "earlier results" in run_failing_command("tune", f"run={seeds}", *GRID, out=tuned)


def test_tune_keeps_setting_from_command_line(run_command, seeds, tmp_path):
    run_command("tune", f"run={seeds / '0'}", f"{TEMPERATURE}=7", "+tune.grid.odin.epsilon=[0,0.01]", out=tmp_path)
    assert read_config(tmp_path).detectors["odin"]["temperature"] == 7
    assert list(read_yaml(tmp_path / "best.yaml")["detectors"]["odin"]) == ["epsilon"]


def test_stored_detector_is_swept_without_listing_it(run_command, seeds, tmp_path):
    run = run_command("evaluate", f"run={seeds / '0'}", "detectors=[msp,knn]", out=tmp_path / "run")
    sweep = run_command("evaluate", "-m", f"run={run}", "split=val", "detectors.knn.k=1,3", out=tmp_path / "sweep")
    assert [read_config(sweep / job).detectors["knn"]["k"] for job in "01"] == [1, 3]
    table = pd.read_csv(sweep / "sweep.csv").sort_values(["fpr95", "auroc"], ascending=[True, False])
    assert read_yaml(sweep / "best.yaml") == {"detectors": {"knn": {"k": table["detectors.knn.k"].iloc[0]}}}


def test_each_recipe_gets_its_own_choice(run_command, run_failing_command, seeds, tmp_path):
    runs = tmp_path / "runs"
    shutil.copytree(seeds / "0", runs / "a")
    run_command("train", *QUICK, "detectors=[odin]", "model.recipe.lr=0.01", out=runs / "b")
    tuned = run_command("tune", f"run={runs}", *GRID, out=tmp_path / "tuned")
    assert list(read_yaml(tuned / "best.yaml")) == ["runs a", "runs b"]
    first, second = (pd.read_csv(tuned / name / "tuning_odin.csv") for name in "01")
    assert not first.equals(second)
    arguments = ("evaluate", "-m", f"run={runs}", "split=val", f"{TEMPERATURE}=1,10", *OPTUNA)
    assert "holds 2 recipes" in run_failing_command(*arguments, out=tmp_path / "sweep")


def test_seeds_with_different_splits_are_not_tuned_together(run_command, run_failing_command, seeds, tmp_path):
    shutil.copytree(seeds / "0", tmp_path / "runs/0")
    run_command("train", *QUICK, "detectors=[odin]", "seed=1", "data.split_seed=1", out=tmp_path / "runs/1")
    message = run_failing_command("tune", f"run={tmp_path / 'runs'}", *GRID, out=tmp_path / "tuned")
    assert "their validation images differ" in message


def test_sweep_trains_each_network_once(run_command, tmp_path, fitted_phases):
    arguments = (*QUICK, "detectors=[odin,knn]", "detectors.knn.k=5")
    sweep = run_command("train", "-m", *arguments, "ood.test=[uniform],[letters]", f"{TEMPERATURE}=1,10", out=tmp_path)
    assert fitted_phases == ["classifier"]
    alone = run_command("train", *arguments, "ood.test=[letters]", f"{TEMPERATURE}=10", out=tmp_path / "alone")
    assert read_scores(sweep / "3").equals(read_scores(alone))
    assert read_yaml(sweep / "3/config.yaml") == read_yaml(alone / "config.yaml")
    assert read_identity(sweep / "3").training == read_identity(alone).training
    for name in ("checkpoints/classifier.ckpt", "model/model.json", "guard/model.json"):
        assert (sweep / "3" / name).exists()


def test_sweep_over_red_layers_trains_classifier_once(run_command, tmp_path, fitted_phases):
    arguments = (*QUICK, "detectors=[abnormality]", "abnormality.least_steps=2", "abnormality.red.lr=0.001,0.01")
    sweep = run_command("train", "-m", *arguments, out=tmp_path)
    assert fitted_phases == ["classifier", "red layers", "red layers"]
    first, second = (read_scores(sweep / job) for job in "01")
    assert first["confidence"].equals(second["confidence"]) and not first["abnormality"].equals(second["abnormality"])


def test_parallel_job_waits_for_training_and_continues_an_interrupted_one(seeds, tmp_path):
    config = read_config(seeds / "0")
    first, second, third = (Job("train", config, tmp_path / name, Instantiator()) for name in "012")

    def find_sources(job):
        with share_training(job, tmp_path) as shared_job:
            return shared_job.shared_stages

    with ThreadPoolExecutor(1) as executor:
        with share_training(first, tmp_path) as shared_job:
            waiting = executor.submit(find_sources, second)
            assert shared_job.shared_stages == {} and wait([waiting], timeout=0.2).not_done
            shutil.copytree(seeds / "0/checkpoints", first.output_directory / "checkpoints")
        assert waiting.result() == {"classifier": first.output_directory}
    shutil.copytree(seeds / "0", second.output_directory)
    assert find_sources(third) == dict.fromkeys(["classifier", "detectors"], second.output_directory)
    assert find_sources(replace(third, config=config.model_copy(update={"seed": 1}))) == {}


@pytest.mark.parametrize(("metric", "select"), [("auroc", max), ("fpr95", min)])
def test_optuna_optimizes_metric_past_failed_trial(run_command, seeds, tmp_path, metric, select):
    """In the wrong direction, the best value would be the failed trial's."""
    arguments = (f"run={seeds / '0'}", "split=val", f"metric={metric}", "hydra/sweeper/sampler=grid", *OPTUNA)
    sweep = run_command("evaluate", "-m", *arguments, f"{TEMPERATURE}=0,1,1000", out=tmp_path)
    values = pd.read_csv(sweep / "sweep.csv").set_index(TEMPERATURE)[metric]
    assert len(values) == 2
    optimized, best = read_yaml(sweep / "optimization_results.yaml"), read_yaml(sweep / "best.yaml")
    assert optimized["best_value"] == pytest.approx(select(values))
    assert values[best["detectors"]["odin"]["temperature"]] == select(values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "requires split=val"),
        (["split=val", "seed=0,1"], "cannot search seed"),
        (["split=val", "experiment=odin_cifar10,odin_cifar100"], "cannot search experiment"),
        (["split=val", "+hydra.sweeper.params={limit:'20,30'}"], "cannot search limit"),
        (["split=val", "hydra.sweeper.direction=maximize"], "contradicts metric=fpr95"),
    ],
)
def test_invalid_optimization_is_refused_before_any_work(run_failing_command, tmp_path, arguments, message):
    command = ("train", "-m", *OPTUNA, f"{TEMPERATURE}=interval(1,10)", *arguments)
    assert message in run_failing_command(*command, out=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()
