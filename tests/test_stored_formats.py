"""Runs, checkpoints and guards that a released version stored keep opening. See stored/README.md."""

import json
import shutil

import hydra
import numpy as np
import pandas as pd
import pytest
import timm
import torch
import yaml
from conftest import ROOT
from sklearn.datasets import load_digits

from oodlab import Guard
from oodlab.cli.config_inheritance import restore_format_1_defaults
from oodlab.runs.sweep_records import find_format_1_config

STORED_DIRECTORY = ROOT / "tests" / "stored"
FINISHED_EPOCH_COUNTS = {"format_1": 40, "format_1_fitted": 40, "format_1_convolutional": 12, "format_1_encoder": 4}


def assert_stored_verdicts(run_directory, stored_directory, tolerance=1e-4):
    """`tolerance` is a fraction of the range of the stored scores."""
    expected = json.loads((stored_directory / "verdicts.json").read_text())
    digits = load_digits().images / 16
    verdicts = Guard.load(run_directory).predict([*digits[:5], 0 * digits[0], 1 - digits[4]][: len(expected)])
    assert [[verdict.label, verdict.verdict] for verdict in verdicts] == [row[:2] for row in expected]
    scores = [row[2] for row in expected]
    np.testing.assert_allclose([verdict.score for verdict in verdicts], scores, 1e-6, tolerance * np.ptp(scores))


def assert_stored_aurocs(run_directory, results_path, tolerance=0.01):
    actual, expected = (
        pd.read_csv(path, index_col=["task", "detector", "set"])["auroc"]
        for path in (run_directory / "results.csv", results_path)
    )
    pd.testing.assert_series_equal(actual, expected, rtol=0, atol=tolerance)


def assert_resumed_as_stored(run_directory):
    """The tolerances allow for another processor's rounding in the remaining epochs."""
    assert_stored_verdicts(run_directory, run_directory, tolerance=1e-2)
    assert_stored_aurocs(run_directory, run_directory / "expected_results.csv", tolerance=0.2)


@pytest.fixture
def stored_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))
    return tmp_path / "stored"


@pytest.mark.parametrize(("name", "epoch_count"), FINISHED_EPOCH_COUNTS.items())
def test_finished_run_predicts_evaluates_and_resumes(run_command, name, epoch_count, tmp_path, capsys, monkeypatch):
    run_directory = STORED_DIRECTORY / name
    assert_stored_verdicts(run_directory, run_directory)
    run_command("evaluate", f"run={run_directory}", out=tmp_path / "evaluated")
    assert_stored_aurocs(tmp_path / "evaluated", run_directory / "results.csv")
    assert_stored_verdicts(tmp_path / "evaluated", run_directory)

    create_model = timm.create_model  # refitting `auto` would download its encoder
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create_model(name, **options))
    run_command("train", f"resume={run_directory}", f"trainer.max_epochs={epoch_count + 1}", out=tmp_path / "extended")
    assert f"Resuming the classifier after epoch {epoch_count}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "phase"),
    [("format_1_red_phase", "red layers"), ("format_1_joint_red_phase", "red layers"), ("format_1_muon", "classifier")],
)
def test_unfinished_run_resumes_to_stored_verdicts(run_command, stored_copy, name, phase, capsys):
    run_command("train", f"resume={name}", out=stored_copy / "unused")
    assert f"Resuming the {phase} after epoch 2" in capsys.readouterr().err
    assert_resumed_as_stored(stored_copy / name)


def test_unfinished_sweep_resumes_to_stored_verdicts(run_command, stored_copy, capsys):
    sweep_directory = stored_copy / "format_1_sweep"
    command, *overrides = yaml.safe_load((sweep_directory / "unfinished.yaml").read_text())["command"]
    run_command(command, "-m", *overrides, out=sweep_directory)
    messages = capsys.readouterr().err
    assert messages.count("finished already") == messages.count("Resuming the classifier after epoch 2") == 1
    assert_stored_verdicts(sweep_directory / "0", sweep_directory / "0")
    assert_resumed_as_stored(sweep_directory / "1")
    assert list(pd.read_csv(sweep_directory / "sweep.csv")["detector"]) == ["msp", "odin"]
    assert Guard.load(sweep_directory / "2").detector_name == "msp"


def test_format_1_sweep_on_user_images_keeps_its_defaults(stored_copy):
    sweep_directory = stored_copy / "format_1_sweep"
    stored = yaml.safe_load((path := sweep_directory / "0" / "config.yaml").read_text())
    stored["data"] |= {"name": "folder", "path": "images"}
    stored["model"] |= {"architecture": "timm", "name": "resnet18.a1_in1k"}
    path.write_text(yaml.safe_dump(stored))
    with hydra.initialize_config_module("oodlab.conf"):
        config = hydra.compose("train", ["data=folder", "model.size=64"])
    restore_format_1_defaults(config, find_format_1_config(sweep_directory, ["seed=2"]), ["model.size"])
    model = config.model
    assert (model.name, model.size, model.cross_fit, model.legacy_decoding) == ("resnet18.a1_in1k", 64, False, True)
    assert not config.data.detect_near_duplicates and list(config.detectors) == ["msp", "odin"]


def test_format_1_checkpoint_of_a_lightning_module_resumes_by_the_recipe(run_command, stored_copy, capsys):
    run_directory = stored_copy / "format_1"
    config = yaml.safe_load((run_directory / "config.yaml").read_text())
    config["model"] |= {"architecture": "custom", "target": "user_parts.create_compiled_mlp"}
    config["model"]["options"] = {"widths": config["model"]["options"]["widths"]}
    (run_directory / "config.yaml").write_text(yaml.safe_dump(config))
    checkpoint = torch.load(path := run_directory / "checkpoints" / "classifier.ckpt")
    state = checkpoint["state_dict"]
    checkpoint["state_dict"] = {key.replace("network.", "network._orig_mod."): value for key, value in state.items()}
    torch.save(checkpoint, path)
    run_command("train", "resume=format_1", "trainer.max_epochs=41", "trust_code=true", out=stored_copy / "extended")
    assert "Resuming the classifier after epoch 40" in capsys.readouterr().err
