"""A guard's bfloat16 pass, with torch's portable kernels, so that it also runs on a CPU without bfloat16."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from oodlab import Guard


@pytest.fixture(scope="module")
def run(run_command, image_directory, tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("rescoring")
    save_file(timm.create_model("test_vit", img_size=32).state_dict(), weights := directory / "weights.safetensors")
    model = ("model.name=test_vit", "model.size=32", "+model.options.dynamic_img_size=false", f"weights={weights}")
    return run_command("train", "data=folder", f"data.path={image_directory}", *model, out=directory / "run")


@pytest.fixture
def guards(run, monkeypatch):
    """The same guard in bfloat16 and in float32."""
    monkeypatch.setattr("oodlab.scoring.devices._has_bfloat16_instructions", lambda device: True)
    monkeypatch.setattr("oodlab.models.fusion.kernels._uses_onednn", lambda weight: weight.dtype == torch.float32)
    monkeypatch.setattr("oodlab.scoring.rescoring.MIN_PARAMETER_COUNT", 0)
    return [Guard.load(run, device="cpu", precision=precision) for precision in ("auto", "float32")]


def test_verdicts_equal_float32_at_any_threshold(guards, image_directory):
    images = sorted(image_directory.rglob("0*.png"))
    for threshold in np.quantile([verdict.score for verdict in guards[1].predict(images)], [0.1, 0.5, 0.9]):
        for guard in guards:
            guard.calibration = replace(guard.calibration, threshold=threshold)
        actual, expected = (guard.predict(images) for guard in guards)
        assert [verdict.verdict for verdict in actual] == [verdict.verdict for verdict in expected]
        errors = np.array([abs(first.score - second.score) for first, second in zip(actual, expected, strict=True)])
        is_near = np.array([abs(verdict.score - threshold) < 0.05 for verdict in expected])
        assert errors[is_near].max() < 1e-3 < errors.max() < 0.1
    assert guards[0].rescoring_pass.fast_pass is not None


def test_large_error_disables_bfloat16(guards, image_directory, monkeypatch):
    images = sorted(image_directory.rglob("0*.png"))
    expected = [verdict.score for verdict in guards[1].predict(images)]
    fast_scores = [verdict.score for verdict in guards[0].predict(images)]
    worst_index = np.argmax(np.abs(np.subtract(fast_scores, expected)))
    guards[0].calibration = replace(guards[0].calibration, threshold=fast_scores[worst_index])
    monkeypatch.setattr("oodlab.scoring.rescoring.SCORE_MARGIN", 1e-3)
    assert [verdict.score for verdict in guards[0].predict(images)] == pytest.approx(expected, abs=1e-4)
    assert guards[0].rescoring_pass.fast_pass is None
