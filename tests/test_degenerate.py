"""Degenerate data and models give a correct result or a specific error, never a plausible wrong value."""

import re

import numpy as np
import pytest
import torch
from builders import read_results, read_scores
from torch import nn

import oodlab as package
from oodlab.errors import OodlabError

RNG = np.random.default_rng(0)
LABELS = np.arange(120) % 2
IMAGES = (RNG.integers(100, size=(120, 6, 6)) + 150 * LABELS[:, None, None]).astype(np.uint8)
GRAY_OOD_SETS = {"gray": RNG.integers(100, 150, size=(20, 6, 6), dtype=np.uint8)}
TWO_CLASS_METRICS = ["auroc", "aupr_in", "aupr_out", "fpr95", "detection_error"]
TRAIN_ARGUMENTS = ("train", "data=folder", "model=mlp", "trainer.max_epochs=2", "ood.test=[uniform]", "detectors=[msp]")


def build_brightness_network(sign=1.0):
    """Accuracy is 100% for sign=1 and 0% for sign=-1. For sign=0 the logits are constant."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(36, 2, bias=False))
    network[1].weight.data = sign * torch.tensor([[-0.1], [0.1]]).expand(2, 36).clone()
    return network


@pytest.fixture
def evaluate(tmp_path):
    def run_evaluation(network, data=(IMAGES, LABELS), ood=GRAY_OOD_SETS, *overrides):
        inputs = {"size": 6, "mean": 0.5, "std": 0.25, "classes": ["dim", "bright"]}
        package.evaluate(network, data, ood, **inputs, out=tmp_path, overrides=["detectors=[msp,odin]", *overrides])
        html = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert not re.search(r"\bnan\b", re.sub(r'"data:[^"]*"', "", html))
        return tmp_path

    return run_evaluation


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_non_finite_model_is_rejected(evaluate, tmp_path, weight):
    with pytest.raises(OodlabError, match="not finite"):
        evaluate(build_brightness_network(weight))
    assert not (tmp_path / "results.csv").exists() and not (tmp_path / "guard").exists()


@pytest.mark.parametrize("sign", [0, 1e20])
def test_constant_scores_give_chance_metrics_and_warning(evaluate, capsys, sign):
    run = evaluate(build_brightness_network(sign))
    assert read_results(run).loc[("msp", "gray"), ["auroc", "fpr95", "detection_error"]].tolist() == [50, 100, 50]
    for text in (capsys.readouterr().out, (run / "report.html").read_text(encoding="utf-8")):
        assert "every image the same score" in text


def test_error_detection_is_undefined_without_errors(evaluate):
    run = evaluate(build_brightness_network())
    row = read_results(run, "misclassification").iloc[0]
    assert row[TWO_CLASS_METRICS].isna().all() and row[["test_error", "aurc", "n_out"]].tolist() == [0, 0, 0]
    assert read_results(run).loc[("msp", "gray"), "auroc"] == 100


def test_metrics_are_undefined_without_correct_predictions(evaluate, run_command, capsys):
    run = evaluate(
        build_brightness_network(-1),
        (IMAGES, LABELS),
        GRAY_OOD_SETS,
        "ood.id_images=correct",
        "+ood.corruptions=[contrast]",
    )
    row = read_results(run, "misclassification").iloc[0]
    assert row[TWO_CLASS_METRICS].isna().all() and row[["test_error", "aurc", "n_in"]].tolist() == [100, 100, 0]
    assert read_results(run)[TWO_CLASS_METRICS].isna().all(axis=None) and (read_results(run)["n_in"] == 0).all()
    run_command("report", run, "--out", run / "summary")
    stdout = capsys.readouterr().out
    assert "near chance" in stdout and "nan" not in stdout.split() and "n/a" in stdout


def test_evaluation_accepts_subset_of_classes(evaluate):
    run = evaluate(
        build_brightness_network(), (IMAGES[LABELS == 1], LABELS[LABELS == 1]), GRAY_OOD_SETS, "guard.accept=0.9"
    )
    assert set(read_scores(run).query("set == 'id'")["label"]) == {1}
    assert read_results(run, "misclassification")["test_error"].max() == 0


def test_misclassification_results_without_ood_sets(evaluate):
    run = evaluate(build_brightness_network(), (IMAGES, LABELS), [])
    assert read_results(run).empty and len(read_results(run, "misclassification")) == 2


def test_single_image_set_has_no_interval(evaluate):
    run = evaluate(build_brightness_network(), (IMAGES, LABELS), {"one": GRAY_OOD_SETS["gray"][:1]})
    assert read_results(run).loc[("msp", "one"), ["n_out", "auroc"]].tolist() == [1, 100]
    assert "[100.0, 100.0]" not in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("labels", "overrides", "message"),
    [
        (LABELS * 0, (), "model=dinov2"),
        (LABELS, ("data.unknown_classes=[0]",), "at least two classes"),
        (LABELS, ("data.unknown_classes=[0,1]",), "every class"),
        (LABELS[:2], (), "too few images"),
        (LABELS[:0], (), "no images"),
    ],
)
def test_training_rejects_too_few_classes_or_images(run_failing_command, tmp_path, labels, overrides, message):
    np.savez(tmp_path / "a.npz", images=IMAGES[: len(labels)], labels=labels)
    assert message in run_failing_command(
        *TRAIN_ARGUMENTS, f"data.path={tmp_path}/a.npz", *overrides, out=tmp_path / "run"
    )


@pytest.mark.parametrize("name", ["directory", "corrupt", "empty.npz", "empty.txt"])
def test_empty_ood_set_is_rejected(run_failing_command, demo_run, tmp_path, name):
    for directory in ("directory", "corrupt"):
        (tmp_path / directory).mkdir()
    for file in ("corrupt/a.png", "empty.txt"):
        (tmp_path / file).touch()
    np.savez(tmp_path / "empty.npz", images=IMAGES[:0])
    message = run_failing_command(
        "evaluate", f"run={demo_run}", f"ood.test=['{tmp_path / name}']", out=tmp_path / "run"
    )
    assert re.search("no (readable )?images", message)


def test_single_image_class_is_trained_and_reported_untested(run_command, tmp_path, capsys):
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=["rare", *map(str, LABELS[1:])])
    run = run_command(*TRAIN_ARGUMENTS, f"data.path={tmp_path}/a.npz", "guard.accept=0.9", out=tmp_path / "run")
    assert set(read_scores(run).query("set == 'id'")["label"]) == {0, 1}
    assert "no test image, so no metric covers them: rare" in capsys.readouterr().err
