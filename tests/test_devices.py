"""Jobs on an accelerator give the CPU's results. `pytest -m gpu` needs one; without it they run on a mock device."""

import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from builders import CLASS_COLORS, build_classifier, create_pixels, read_scores
from safetensors.torch import save_file

from oodlab import Guard
from oodlab.detectors import MaxSoftmax, Odin
from oodlab.scoring.devices import get_default_device
from oodlab.scoring.scorer import Scorer
from oodlab.scoring.shared_pass import SharedPass
from oodlab.training.classifier import ClassifierModule

MOCK_VARIABLE = "OODLAB_TEST_MOCK_DEVICE"
SMALL_DENSENET = ("model=densenet", "model.options.depth=10", "model.options.growth=4")
SHORT_RUN = ("trainer.max_epochs=1", "limit=64", "ood.test=[letters]", "cache.max_gb=0")

if IS_MOCK := MOCK_VARIABLE in os.environ:
    import mock_device


def test_gpu_tests_pass_on_mock_device():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", __file__]
    process = subprocess.run(command, env=os.environ | {MOCK_VARIABLE: "1"}, capture_output=True, text=True)
    assert process.returncode == 0 and " passed" in process.stdout, process.stdout[-5000:]


@pytest.fixture
def device(monkeypatch):
    if (device := get_default_device()).type == "cpu":
        pytest.skip("needs an accelerator")
    if IS_MOCK:
        monkeypatch.setattr("oodlab.runs.run_inputs.resolve_hardware", mock_device.resolve_hardware)
    return device


@pytest.fixture(params=[True, False], ids=["float64", "no float64"])
def any_device(device, request, monkeypatch):
    """The mock device once like CUDA, and once like MPS."""
    if IS_MOCK:
        monkeypatch.setattr(mock_device.Settings, "has_float64", request.param)
    return device


def assert_scores_match_cpu(run_command, run, detectors):
    cpu_run = run_command("evaluate", f"run={run}", "trainer=cpu", out=run.with_name("cpu"))
    actual, expected = read_scores(run), read_scores(cpu_run)
    for name in detectors:
        assert actual[name].corr(expected[name], method="spearman") > 0.99, name


@pytest.mark.gpu
def test_all_detectors_match_cpu(device, run_command, tmp_path):
    run = run_command("train", *SMALL_DENSENET, *SHORT_RUN, "detectors=all", "precision=float32", out=tmp_path / "run")
    names = read_scores(run).columns[list(read_scores(run)).index("msp") :]
    assert len(names) > 15
    assert_scores_match_cpu(run_command, run, names)


@pytest.mark.gpu
def test_abnormality_module_matches_cpu(any_device, run_command, tmp_path):
    settings = ("detectors=[abnormality]", "abnormality.least_steps=2", "precision=float32")
    run = run_command("train", *SMALL_DENSENET, *SHORT_RUN, *settings, out=tmp_path / "run")
    assert_scores_match_cpu(run_command, run, ["abnormality"])


@pytest.mark.gpu
def test_default_guard_matches_cpu(any_device, run_command, image_directory, tmp_path):
    save_file(timm.create_model("test_vit", img_size=32).state_dict(), weights := tmp_path / "weights.safetensors")
    model = ("model.name=test_vit", "model.size=32", f"weights={weights}")
    run = run_command("train", "data=folder", f"data.path={image_directory}", *model, out=tmp_path / "run")
    images = [image_directory / next(iter(CLASS_COLORS)), create_pixels()]
    actual, expected = (Guard.load(run, device=device).predict(images) for device in (any_device, "cpu"))
    assert [(each.verdict, each.reason) for each in actual] == [(each.verdict, each.reason) for each in expected]
    assert {each.verdict for each in actual} == {"known", "unknown"}


@pytest.mark.gpu
def test_tuning_and_analysis_run(device, run_command, tmp_path):
    settings = ("model.recipe.outliers=uniform", "model.recipe.flip=true", "detectors=[odin]", "analysis=odin")
    run = run_command(
        "train", "model=quick_net", "model.options.widths=[8,8]", *SHORT_RUN, *settings, out=tmp_path / "a"
    )
    tuned_run = run_command("tune", f"run={run}", out=tmp_path / "tuned")
    assert read_scores(tuned_run)["odin"].nunique() > 50


@pytest.mark.skipif(not IS_MOCK, reason="only the mock device counts synchronizations")
@pytest.mark.gpu
def test_batches_do_not_synchronize(device, run_command, tmp_path, monkeypatch):
    def count_synchronizations(batch_size):
        scorer = Scorer(build_classifier(), {"msp": MaxSoftmax(), "odin": Odin()}, batch_size=batch_size)
        scorer(create_pixels(2))
        monkeypatch.setattr(mock_device.Settings, "synchronization_count", 0)
        scorer(create_pixels(6))
        return mock_device.Settings.synchronization_count

    assert count_synchronizations(2) == count_synchronizations(6)

    counts, compute_loss = [], ClassifierModule.compute_loss

    def record_count(self, pixels, labels):
        counts.append(mock_device.Settings.synchronization_count)
        return compute_loss(self, pixels, labels)

    monkeypatch.setattr(ClassifierModule, "compute_loss", record_count)
    run_command("train", *SMALL_DENSENET, *SHORT_RUN, "model.recipe.batch_size=16", "detectors=[msp]", out=tmp_path)
    assert len(counts) == 4 and len(set(counts[1:])) == 1


def test_batch_size_is_halved_when_memory_runs_out(monkeypatch):
    model, run_batch = build_classifier(), SharedPass._run_batch
    expected = SharedPass(model)(create_pixels(9)).logits

    def run_small_batch(self, temperatures, pixels):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError
        return run_batch(self, temperatures, pixels)

    monkeypatch.setattr(SharedPass, "_run_batch", run_small_batch)
    torch.testing.assert_close((shared_pass := SharedPass(model))(create_pixels(9)).logits, expected)
    assert shared_pass.batch_size == 2


def test_float16_overflow_falls_back_to_float32(monkeypatch):
    model, detectors = build_classifier("mlp"), {"msp": MaxSoftmax(), "odin": Odin()}
    pixels = torch.cat([create_pixels(), 1e6 * create_pixels()])
    expected = Scorer(model, detectors)(pixels).by_detector
    monkeypatch.setattr("oodlab.scoring.shared_pass.select_dtype", lambda *_: torch.float16)
    monkeypatch.setattr("oodlab.models.fusion.kernels._uses_onednn", lambda weight: False)
    scorer = Scorer(model, detectors)
    assert 0 < np.abs(scorer(pixels[:6]).by_detector["msp"] - expected["msp"][:6]).max() < 0.01
    np.testing.assert_allclose(scorer(pixels).by_detector["odin"], expected["odin"], 1e-5)
