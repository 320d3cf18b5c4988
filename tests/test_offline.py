"""With data and weights on disk, no command opens a network connection."""

import json
import socket
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from builders import read_results
from huggingface_hub import constants
from timm.models import _builder, save_for_hf

from oodlab import Guard
from oodlab.models.library_models import load_timm_model

MODEL_NAME = "test_resnet.r160_in1k"


@pytest.fixture(autouse=True)
def blocked_network(monkeypatch):
    attempts = []

    def refuse_connection(*arguments, **_):
        attempts.append(arguments)
        raise OSError("Network is unreachable")

    for owner, name in ((socket.socket, "connect"), (socket.socket, "connect_ex"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, refuse_connection)
    yield
    assert attempts == []


@pytest.fixture
def cached_network(tmp_path, monkeypatch):
    """A model stored in the layout of the Hugging Face cache."""
    repository, commit = tmp_path / "hub" / f"models--timm--{MODEL_NAME}", "0" * 40
    save_for_hf(network := timm.create_model(MODEL_NAME), repository / "snapshots" / commit, safe_serialization=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return network


def test_commands_run_offline_with_prepared_data(run_command, image_directory, tmp_path):
    rng = np.random.default_rng(0)
    for name, count in (("mnist/train", 50), ("mnist/test", 1050), ("notmnist/test", 20)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        images = rng.integers(256, size=(count, 28, 28, 1), dtype=np.uint8)
        np.savez(tmp_path / f"{name}.npz", images=images, labels=np.arange(count) % 10)
    data_overrides = ("data=mnist", f"data_dir={tmp_path}", "ood.test=[notmnist]", "ood.validation=uniform", "limit=50")
    run = run_command("train", *data_overrides, "trainer.max_epochs=1", out=tmp_path / "run")
    tuned_run = run_command("tune", f"run={run}", "+tune.grid.odin.epsilon=[0]", out=tmp_path / "tuned")
    run_command("report", run, tuned_run, "--out", tmp_path / "report")
    run_command("predict", tuned_run, image_directory, "--out", tmp_path / "verdicts.jsonl")
    assert read_results(tuned_run).loc[("odin", "notmnist"), "n_out"] == 20
    assert json.loads((tmp_path / "verdicts.jsonl").read_text().splitlines()[0])["verdict"] in ("known", "unknown")


@pytest.mark.parametrize("name", [MODEL_NAME, f"hf-hub:timm/{MODEL_NAME}"])
def test_cached_timm_model_loads_offline(run_command, image_directory, cached_network, tmp_path, name):
    data_overrides = ("data=folder", f"data.path={image_directory}", "limit=30", "ood.test=[]", "detectors=[msp]")
    run = run_command("train", *data_overrides, f"model.name='{name}'", "model.size=32", out=tmp_path / "run")
    assert Guard.load(run).classifier.network.conv1[0].weight.equal(cached_network.conv1[0].weight)


def test_uncached_model_is_downloaded_with_same_new_head(cached_network, monkeypatch, tmp_path):
    download_weights = Mock(return_value=cached_network.state_dict())

    def load_new_head():
        torch.manual_seed(0)
        return load_timm_model(MODEL_NAME, download=True, classes=3, size=None, options={}).network.fc.weight

    cached_head = load_new_head()
    monkeypatch.setattr(_builder, "load_state_dict_from_hf", download_weights)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    assert load_new_head().equal(cached_head)
    assert download_weights.call_args.args == (f"timm/{MODEL_NAME}",)
