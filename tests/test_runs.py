"""The commands, from arguments to files."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import wandb
import yaml
from builders import read_results, read_scores, read_wandb_runs
from conftest import ROOT
from PIL import Image
from sklearn.metrics import roc_auc_score

from oodlab import Guard
from oodlab.data.labeled_dataset import open_digits
from oodlab.data.preprocessing import Preprocessing
from oodlab.scoring.saved_model import load_model
from oodlab.training.callbacks import format_duration
from oodlab.training.classifier import ClassifierModule

QUICK = ("trainer.max_epochs=2", "limit=200", "ood.test=[uniform]")


def read_weights_hash(run):
    return json.loads((run / "manifest.json").read_text())["weights"]["sha256"]


def test_demo_results_match_scikit_learn(demo_run):
    assert read_results(demo_run, "misclassification")["test_error"].max() < 6
    table, rows = read_scores(demo_run), read_results(demo_run)
    for name in ("letters", "photo_patches", "uniform", "gaussian"):
        pair = table[table["set"].isin(["id", name])]
        for detector in ("msp", "odin"):
            assert rows.loc[(detector, name), "auroc"] == pytest.approx(
                100 * roc_auc_score(pair["set"] == "id", pair[detector])
            )


def test_demo_guard_rejects_most_ood_images(demo_run):
    guard, table = Guard.load(demo_run), read_scores(demo_run).query("set != 'id'")
    is_accepted = table[guard.detector_name] >= guard.calibration.threshold
    assert guard.detector_name == "auto"
    assert is_accepted.mean() <= 0.15 and is_accepted[table["set"] == "uniform"].mean() <= 0.05


def test_default_validation_set_can_be_tested(run_command, demo_run, tmp_path):
    run = run_command("evaluate", f"run={demo_run}", "ood.test=[symbols]", out=tmp_path)
    assert not Guard.load(run).detector.outlier_hashes.equal(Guard.load(demo_run).detector.outlier_hashes)
    assert ("auto", "symbols") in read_results(run).index


def test_script_prints_accuracy_first_without_warnings(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "train.py", *QUICK], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.split()[:2] == ["ID", "accuracy"], done.stderr
    assert "Warning" not in done.stderr
    assert len(list(tmp_path.glob("outputs/*/results.csv"))) == 1


@pytest.mark.parametrize(
    "source", ["run={}", "weights={}/checkpoints/classifier.ckpt", "weights={}/model/model.safetensors"]
)
def test_evaluate_reproduces_training_scores(run_command, demo_run, tmp_path, source):
    again = run_command(
        "evaluate", source.format(demo_run), "cache.max_gb=0", "trainer.precision=bf16-mixed", out=tmp_path
    )
    pd.testing.assert_frame_equal(read_scores(again), read_scores(demo_run))


def test_evaluate_inherits_split_and_settings(run_command, tmp_path):
    run = run_command("train", *QUICK, "seed=3", "detectors.odin.temperature=10", out=tmp_path / "a")
    again = run_command(
        "evaluate", f"run={run}", "seed=4", "detectors=[odin]", "detectors.odin.epsilon=0", out=tmp_path / "b"
    )
    assert read_scores(again)["id"].equals(read_scores(run)["id"])
    detectors = yaml.safe_load((again / "config.yaml").read_text())["detectors"]
    assert detectors == {"odin": {"_target_": "oodlab.detectors.Odin", "temperature": 10, "epsilon": 0}}


def test_training_images_are_excluded_for_run_weights(run_command, demo_run, tmp_path):
    weights = demo_run / "checkpoints/classifier.ckpt"
    run_command("evaluate", f"weights={weights}", "data.split_seed=1", "ood.test=[]", out=tmp_path)
    tested = set(read_scores(tmp_path)["id"].astype(int))
    assert len(tested) > 100 and tested.isdisjoint(
        open_digits(0).split(Preprocessing.from_values(8, 0, 1, 1)).train.ids
    )


def test_files_and_arrays_score_identically(run_command, demo_run, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(5, 20, 30, 3), dtype=np.uint8)
    np.savez(tmp_path / "=array.npz", images=images)
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "broken.png").write_text("no")
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / "files" / f"{index}.png")
    sets = f"ood.test=['{tmp_path}/=array.npz','{tmp_path}/files']"
    run = run_command("evaluate", f"run={demo_run}", sets, out=tmp_path / "run")
    by_set = read_scores(run).groupby("set")["odin"].apply(list)
    assert by_set["=array"] == pytest.approx(by_set["files"])
    assert ("msp", "'=array") in read_results(run).index
    assert list(json.loads((run / "manifest.json").read_text())["unreadable"]) == [f"{tmp_path}/files/broken.png"]


def test_ood_images_use_id_normalization(run_command, tmp_path):
    run = run_command("train", *QUICK, "model.mean=0.3", "model.std=0.4", out=tmp_path / "run")
    images = np.random.default_rng(0).integers(200, 256, size=(6, 8, 8, 1), dtype=np.uint8)
    np.savez(tmp_path / "bright.npz", images=images)
    tested = run_command("evaluate", f"run={run}", f"ood.test=['{tmp_path}/bright.npz']", out=tmp_path / "tested")
    logits = load_model(run / "model").classifier.network((torch.tensor(images).permute(0, 3, 1, 2) / 255 - 0.3) / 0.4)
    expected = logits.softmax(1).amax(1).tolist()
    assert read_scores(tested).query("set == 'bright'")["msp"].tolist() == pytest.approx(expected, abs=1e-5)


def test_seed_zero_is_reproducible(run_command, tmp_path):
    runs = []
    for earlier in (10, 11):
        torch.manual_seed(earlier)
        runs.append(run_command("train", *QUICK, "seed=0", "cache.max_gb=0", out=tmp_path / str(earlier)))
    assert read_weights_hash(runs[0]) == read_weights_hash(runs[1]) and read_scores(runs[0]).equals(
        read_scores(runs[1])
    )


def test_resume_equals_uninterrupted_run(run_command, run_failing_command, run_interrupted, tmp_path):
    arguments = ("train", "trainer.max_epochs=4", "ood.test=[uniform]")
    reference_run = run_command(*arguments, out=tmp_path / "reference_run")
    run_interrupted(ClassifierModule, *arguments, out=tmp_path / "cut")
    assert "resume=" in run_failing_command(*arguments, "seed=1", out=tmp_path / "cut")
    run_command("train", f"resume={tmp_path / 'cut'}", "trainer=cpu", out=tmp_path / "unused")
    assert read_weights_hash(tmp_path / "cut") == read_weights_hash(reference_run)
    assert read_weights_hash(run_command(*arguments, "seed=1", out=tmp_path / "other")) != read_weights_hash(
        reference_run
    )


def test_finished_run_is_extended_in_new_directory(run_command, tmp_path):
    first = run_command("train", *QUICK, out=tmp_path / "first")
    longer = run_command("train", f"resume={first}", "trainer.max_epochs=3", out=tmp_path / "longer")
    assert [torch.load(run / "checkpoints" / "classifier.ckpt")["epoch"] for run in (first, longer)] == [1, 2]


def test_schedule_scales_to_epoch_count(run_command, tmp_path):
    run_command("train", "trainer.max_epochs=3", "trainer.log_every_n_steps=1", "ood.test=[uniform]", out=tmp_path)
    rates = pd.read_csv(next(tmp_path.glob("logs/*/metrics.csv")))["classifier/lr"].dropna()
    assert rates.tolist() == pytest.approx([1e-3] * 14 + [1e-4] * 7)


@pytest.mark.parametrize(
    "model", ["model=densenet model.options.depth=10", "model=wrn_40_4 model.options.depth=10 model.options.widen=1"]
)
def test_convolutional_networks_learn(run_command, tmp_path, model):
    quick = (
        "trainer.max_epochs=5",
        "model.recipe.batch_size=16",
        "model.recipe.crop_padding=0",
        "limit=400",
        "+trainer.gradient_clip_val=5",
    )
    run_command("train", *model.split(), *quick, "ood.test=[letters]", "detectors=[msp]", out=tmp_path)
    assert read_results(tmp_path, "misclassification")["test_error"].max() < 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train model=nope", "densenet"),
        ("train detectors=[nope]", "detectors/nope"),
        ("train modle=mlp", "Did you mean 'model'"),
        ("train model.recipe.lrr=1", "Did you mean 'model.recipe.lr'"),
        ("train detectors.odin.epsilom=1", "Did you mean 'detectors.odin.epsilon'"),
        ("train +guard.acept=0.9", "Did you mean 'guard.accept'"),
        ("train +loss._target_=torch.nn.MultiMarginLoss", "Did you mean 'model.recipe.loss'"),
        ("train +trainer.max_epoch=1", "max_epochs"),
        ("train +callbacks.x._target_=nothing.Here", "Cannot instantiate callbacks.x"),
        ("train +callbacks.x._target_=torch.nn.ReLU", "must be a Callback"),
        ("train +logger.project=a", "Unknown key 'logger.project'"),
        ("train resume={run} model.recipe.lr=0.5", "model.recipe.lr cannot be changed on resume"),
        ("train ood.test=[nope]", "Unknown OOD set 'nope'"),
        ("train detectors.odin.temperature=0", "temperature must be a finite number above 0"),
        ("train detectors.odin.temperature=hot", "temperature must be"),
        ("train detectors.odin.epsilon=-0.1", "epsilon must be"),
        ("train detectors.odin.epsilon=nan", "epsilon must be"),
        ("train +detectors.odin.color=1", "color"),
        ("train split=dev", "Invalid split='dev'"),
        ("train limit=0", "Invalid limit=0"),
        ("train trainer.max_epochs=0", "max_epochs must be"),
        ("train trainer.accelerator=abacus", "abacus"),
        ("train trainer.precision=7", "7"),
        ("train model=densenet model.size=8", "does not fit"),
        ("train model.recipe.lr=1e30", "diverged"),
        ("train data.path=photos", "data=folder"),
        ("evaluate run={run} model.size=16", "cannot be changed"),
        ("train resume={run} model.options.widths=[8]", "cannot be changed"),
        ("evaluate", "nothing to evaluate"),
        ("evaluate weights=missing.pth", "no weights file"),
        ("evaluate run=missing", "not a run directory"),
        ("evaluate model=resnet18 weights={run}/checkpoints/classifier.ckpt", "do not fit"),
        ("evaluate run={run} detectors.odin.epsilon=1e300", "not finite"),
    ],
)
def test_invalid_input_gives_one_message(run_failing_command, demo_run, tmp_path, arguments, message):
    assert message in run_failing_command(*arguments.format(run=demo_run).split(), out=tmp_path / "run")
    assert not (tmp_path / "run" / "results.csv").exists()


def test_unavailable_set_fails_before_training(run_failing_command, tmp_path, monkeypatch):
    def raise_download_error(archive, directory):
        raise OSError("no network")

    monkeypatch.setattr("oodlab.data.builtin.sources.fetch_archive", raise_download_error)
    message = run_failing_command("train", "ood.test=[isun]", f"data_dir={tmp_path}", out=tmp_path / "run")
    assert f"{tmp_path}/isun/test.npz" in message and not (tmp_path / "run").exists()


def test_existing_results_are_not_overwritten(run_failing_command, demo_run, tmp_path):
    before = {path: path.read_bytes() for path in demo_run.rglob("*") if path.is_file()}
    assert "earlier results" in run_failing_command("train", out=demo_run)
    assert before == {path: path.read_bytes() for path in demo_run.rglob("*") if path.is_file()}
    (tmp_path / "config.yaml").write_text("mine: true")
    assert "earlier results" in run_failing_command("train", out=tmp_path)


def test_chance_accuracy_is_reported(run_command, tmp_path, capsys):
    run_command("train", *QUICK, "model.recipe.lr=1e-9", out=tmp_path)
    assert "near chance" in capsys.readouterr().out


def test_wandb_receives_config_curves_and_metrics(run_command, run_failing_command, tmp_path, monkeypatch, request):
    request.addfinalizer(wandb.teardown)  # it would keep this test's environment for the reference_run process
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    arguments = ("train", *QUICK, "logger=wandb", "logger.mode=offline")
    (run,) = read_wandb_runs(run_command(*arguments, out=tmp_path / "good"))
    assert run["config"]["detectors"]["odin"]["temperature"] == 1000 and run["exit_code"] == 0
    assert sum("classifier/loss" in row for row in run["history"]) == 2
    assert run["last"]["ood/odin/uniform/auroc"] == pytest.approx(
        read_results(tmp_path / "good").loc[("odin", "uniform"), "auroc"]
    )
    run_failing_command(*arguments, "model.recipe.lr=1e30", out=tmp_path / "bad")
    assert read_wandb_runs(tmp_path / "bad")[0]["exit_code"] == 1 and "WANDB_MODE" not in os.environ
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


def test_format_duration():
    assert [format_duration(s) for s in (45, 600, 9000, 200_000)] == [
        "45 seconds",
        "10.0 minutes",
        "2.5 hours",
        "2.3 days",
    ]


@pytest.mark.parametrize(
    ("data", "error", "msp", "odin"), [("cifar10", 4.77, 95.4, 99.2), ("cifar100", 22.6, 80.0, 93.5)]
)
def test_odin_weights_reproduce_published_metrics(run_command, real_data, tmp_path, data, error, msp, odin):
    weights = f"weights={real_data}/weights/densenet_{data}.safetensors"
    sets = ("ood=odin_rebuilt", "ood.test=[tinyimagenet_crop]", "limit=300")
    run_command("evaluate", f"experiment=odin_{data}", weights, *sets, f"data_dir={real_data}", out=tmp_path)
    assert read_results(tmp_path, "misclassification")["test_error"].iloc[0] == pytest.approx(error, rel=0.5)
    auroc = read_results(tmp_path).xs("tinyimagenet_crop", level="set")["auroc"]
    assert (100 - auroc).tolist() == pytest.approx([100 - msp, 100 - odin], rel=0.35, abs=0.7)
