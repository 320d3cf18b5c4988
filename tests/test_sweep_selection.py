"""Which candidate a sweep selects. Most sweeps here are generated run directories, with no network behind them."""

import json
from itertools import product
from statistics import mean

import pandas as pd
import pytest
import yaml
from builders import read_results, read_scores
from hypothesis import given, settings
from hypothesis import strategies as st

from oodlab.evaluation.tuning import OBJECTIVES
from oodlab.runs import sweep as sweep_module
from oodlab.runs.run_set import read_run_list
from oodlab.runs.sweep import summarize_sweep
from oodlab.runs.sweep_records import SweepJob

EPSILON, TEMPERATURE = "detectors.odin.epsilon", "detectors.odin.temperature"


@pytest.fixture(scope="module", autouse=True)
def skip_heat_map():
    """Drawing dominates the time of a generated sweep."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweep_module, "plot_heat_map", lambda *_: type("Figure", (), {"png": b""}))
        yield


@pytest.fixture(scope="module")
def write_job(demo_run):
    template = (demo_run / "config.yaml").read_text()

    def write_job_directory(
        root, overrides, values, seed=0, lr=0.1, metric="fpr95", images="a", fitted=(), error=None, weights=None
    ):
        """`values` maps each detector to the value of all of its metrics."""
        directory = root / str(len(list(root.iterdir())))
        (directory / "checkpoints").mkdir(parents=True)
        if not weights:
            (directory / "checkpoints/classifier.ckpt").touch()
        config = yaml.load(template, yaml.CSafeLoader) | {"split": "val", "seed": seed, "metric": metric}
        config["model"]["recipe"]["lr"], config["weights"] = lr, weights
        config["detectors"]["odin"]["epsilon"] = float(overrides.get(EPSILON, 0))
        (directory / "config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))
        sets = {"id": {"sha256": images}, "symbols": {"sha256": "b"}}
        manifest = {"weights": {"sha256": f"{lr} {seed} {images}"}, "sets": sets, "fitted_to_validation": list(fitted)}
        (directory / "manifest.json").write_text(json.dumps(manifest))
        row = {"task": "ood", "set": "symbols", "kind": "set"}
        rows = [row | {"detector": name} | dict.fromkeys(OBJECTIVES, value) for name, value in values.items()]
        pd.DataFrame(rows).to_csv(directory / "results.csv", index=False)
        return SweepJob(directory, overrides, error)

    return write_job_directory


@settings(max_examples=20)
@given(st.integers(2, 3), st.integers(1, 3), st.sampled_from(["seed", "run"]), st.sampled_from(OBJECTIVES), st.data())
def test_winner_is_best_by_mean_over_all_seeds(write_job, tmp_path_factory, candidates, seeds, key, metric, data):
    root, cells = tmp_path_factory.mktemp("generated"), list(product(range(candidates), range(seeds)))
    values = {cell: data.draw(st.integers(0, 100)) for cell in cells}
    failed = data.draw(st.sets(st.sampled_from(cells), max_size=2))
    jobs = [
        write_job(
            root,
            {key: str(seed), EPSILON: str(epsilon)},
            {"odin": values[epsilon, seed]},
            seed,
            metric=metric,
            error="failed" if (epsilon, seed) in failed else None,
        )
        for epsilon, seed in data.draw(st.permutations(cells))
    ]
    finished_seeds = {seed for _, seed in set(cells) - failed}
    means = {
        epsilon: mean(values[epsilon, seed] for seed in finished_seeds)
        for epsilon in range(candidates)
        if finished_seeds and not any((epsilon, seed) in failed for seed in finished_seeds)
    }
    choices = summarize_sweep(root, jobs)
    assert len(choices) == bool(means) == (root / "best.yaml").exists()
    if means:
        best = yaml.safe_load((root / "best.yaml").read_text())
        epsilon, select = best["detectors"]["odin"]["epsilon"], max if metric.startswith("au") else min
        assert means[epsilon] == select(means.values()) and list(best) == ["detectors"]
        winners = [yaml.safe_load((run / "config.yaml").read_text()) for run in read_run_list(root)[""]]
        assert {(run["seed"], run["detectors"]["odin"]["epsilon"]) for run in winners} == {
            (seed, epsilon) for seed in finished_seeds
        }


@settings(max_examples=2)
@given(
    seeds=st.lists(st.integers(0, 99), min_size=2, max_size=2, unique=True),
    split_seed=st.integers(0, 9),
    temperatures=st.lists(st.integers(1, 1000), min_size=2, max_size=2, unique=True),
)
def test_no_test_image_selects_the_winner(run_command, tmp_path_factory, seeds, split_seed, temperatures):
    root, join = tmp_path_factory.mktemp("real"), lambda values: ",".join(map(str, values))
    arguments = (
        "trainer.max_epochs=1",
        "detectors=[odin]",
        "ood.test=[uniform]",
        "guard.accept=null",
        "cache.max_gb=0",
    )
    swept = (f"seed={join(seeds)}", f"{TEMPERATURE}={join(temperatures)}", f"data.split_seed={split_seed}")
    sweep = run_command("train", "-m", "split=val", *arguments, *swept, out=root / "sweep")
    tested = run_command("evaluate", f"run={sweep}", "cache.max_gb=0", out=root / "test")

    def read_ids(runs):
        return set().union(*(read_scores(run).query("set == 'id'")["id"] for run in runs))

    jobs, test_runs = [sweep / name for name in "0123"], [tested / name for name in "01"]
    assert read_ids(jobs).isdisjoint(read_ids(test_runs)) and len(read_ids(test_runs)) > 300
    values = [read_results(job).loc[("odin", "symbols"), "fpr95"] for job in jobs]
    means = {temperature: mean(values[index::2]) for index, temperature in enumerate(temperatures)}
    configs = [yaml.safe_load((run / "config.yaml").read_text()) for run in test_runs]
    assert [config["seed"] for config in configs] == seeds
    assert {means[config["detectors"]["odin"]["temperature"]] for config in configs} == {min(means.values())}


def test_replicates_are_not_selected(write_job, tmp_path):
    jobs = [write_job(tmp_path, {"run": str(seed)}, {"odin": 10 * seed}, seed) for seed in range(3)]
    assert summarize_sweep(tmp_path, jobs) == []
    assert pd.read_csv(tmp_path / "sweep.csv")[["fpr95", "seeds"]].values.tolist() == [[10, 3]]


def test_recipes_are_compared_by_their_mean(write_job, tmp_path):
    cells = {(0.1, 0): 0, (0.1, 1): 50, (0.2, 0): 20, (0.2, 1): 21}
    jobs = [write_job(tmp_path, {"run": f"{lr}/{s}"}, {"odin": value}, s, lr) for (lr, s), value in cells.items()]
    (choice,) = summarize_sweep(tmp_path, jobs)
    assert [run.directory.name for run in choice.runs] == ["2", "3"] and choice.point["fpr95"] == 20.5


def test_outside_weights_each_get_their_own_choice(write_job, tmp_path):
    cells = {("a", 0): 10, ("a", 1): 20, ("b", 0): 50, ("b", 1): 40}
    jobs = [
        write_job(tmp_path, {"run": run, EPSILON: str(e)}, {"odin": value}, lr=ord(run), weights=run)
        for (run, e), value in cells.items()
    ]
    assert [(choice.point["group"], choice.point[EPSILON]) for choice in summarize_sweep(tmp_path, jobs)] == [
        ("run=a", "0"),
        ("run=b", "1"),
    ]


def test_experiments_each_get_their_own_choice(write_job, tmp_path):
    cells = {("a", 0): 10, ("a", 1): 20, ("b", 0): 50, ("b", 1): 40}
    jobs = [
        write_job(tmp_path, {"experiment": name, EPSILON: str(e)}, {"odin": value, "msp": 0}, lr=ord(name))
        for (name, e), value in cells.items()
    ]
    assert [choice.point["fpr95"] for choice in summarize_sweep(tmp_path, jobs)] == [10, 40]
    assert read_run_list(tmp_path) == {"experiment=a": [tmp_path / "0"], "experiment=b": [tmp_path / "3"]}
    assert summarize_sweep(tmp_path, jobs[::2]) == []
    assert read_run_list(tmp_path) == {"": [tmp_path / "0", tmp_path / "2"]}


def test_copy_of_a_run_counts_once(write_job, tmp_path):
    cells = [("a", 0, 0, 0), ("copy", 0, 0, 0), ("b", 1, 0, 30), ("a", 0, 1, 14), ("copy", 0, 1, 14), ("b", 1, 1, 14)]
    jobs = [write_job(tmp_path, {"run": run, EPSILON: str(e)}, {"odin": value}, seed) for run, seed, e, value in cells]
    (choice,) = summarize_sweep(tmp_path, jobs)
    assert (choice.point[EPSILON], len(choice.runs)) == ("1", 2)


@pytest.mark.parametrize(
    ("overrides", "differences"),
    [
        ({"run": "other"}, {"images": "other data"}),
        ({"run": "other"}, {"lr": 0.2, "seed": 1}),
        ({"experiment": "other"}, {"images": "other data"}),
        ({"weights": "other"}, {"lr": 0.2}),
        ({"+alias_of_seed": "1"}, {"seed": 1}),
        ({"ood.test": "[other]"}, {}),
        ({"metric": "auroc"}, {"metric": "auroc"}),
    ],
)
def test_incomparable_jobs_have_no_winner(write_job, tmp_path, overrides, differences):
    jobs = [write_job(tmp_path, {}, {"odin": 10}), write_job(tmp_path, overrides, {"odin": 5}, **differences)]
    assert summarize_sweep(tmp_path, jobs) == [] and not (tmp_path / "best.yaml").exists()


@pytest.mark.parametrize(("names", "expected"), [(["mine", "odin"], [0.2]), (["mine"], [])])
def test_detector_fitted_to_validation_selects_nothing(write_job, tmp_path, names, expected):
    cells = {0.1: {"mine": 0, "odin": 30}, 0.2: {"mine": 5, "odin": 20}}
    jobs = [
        write_job(tmp_path, {"model.recipe.lr": str(lr)}, {n: values[n] for n in names}, lr=lr, fitted=["mine"])
        for lr, values in cells.items()
    ]
    assert [choice.runs[0].config.model.recipe.lr for choice in summarize_sweep(tmp_path, jobs)] == expected


def test_auto_is_neither_swept_nor_tuned(run_command, run_failing_command, demo_run, tmp_path):
    arguments = (f"run={demo_run}", "detectors=[auto]", "limit=20", "ood.test=[uniform]", "cache.max_gb=0")
    sweep = run_command("evaluate", "-m", *arguments, "split=val", "detectors.auto.bank_size=10,20", out=tmp_path / "a")
    assert (sweep / "sweep.csv").exists() and not (sweep / "best.yaml").exists()
    message = run_failing_command("tune", *arguments, "+tune.grid.auto.bank_size=[10,20]", out=tmp_path / "b")
    assert "Cannot tune auto" in message
