import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from builders import read_scores
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from oodlab import Guard, OodlabError
from oodlab.scoring.calibration import FLAG_ALL_THRESHOLD, Calibration, fit_confidence_threshold

SMALL_RUN_OVERRIDES = (
    "data=folder",
    "model=densenet",
    "model.options.depth=10",
    "model.recipe.crop_padding=0",
    "ood.test=[uniform]",
)
pytestmark = pytest.mark.xdist_group("guard")


@pytest.fixture(scope="module")
def guard_run(run_command, image_directory, tmp_path_factory):
    settings = (
        "detectors=[msp,odin,abnormality,auto]",
        "guard.detector=msp",
        "trainer.max_epochs=12",
        "abnormality.least_steps=2",
    )
    recipe_overrides = ("model.recipe.batch_size=16", "guard.error_rate=0.1")
    return run_command(
        "train",
        *SMALL_RUN_OVERRIDES,
        f"data.path={image_directory}",
        *settings,
        *recipe_overrides,
        out=tmp_path_factory.mktemp("guarded"),
    )


@pytest.fixture(scope="module")
def runs_by_detector(run_command, guard_run, tmp_path_factory):
    return {"msp": guard_run} | {
        name: run_command("evaluate", f"run={guard_run}", f"guard.detector={name}", out=tmp_path_factory.mktemp(name))
        for name in ("odin", "abnormality", "auto")
    }


@given(st.integers(19, 120), st.sampled_from([(0.95, 5), (0.9, 10), (0.5, 50)]))
def test_leave_one_out_acceptance_is_conformal(score_count, acceptance):
    (accept, percent), values = acceptance, np.random.default_rng(score_count).normal(size=score_count + 1)
    accepted = 0
    for index, value in enumerate(values):
        calibration = Calibration.fit(np.delete(values, index), accept)
        accepted += value >= calibration.threshold
        assert (value >= calibration.threshold) == (calibration.compute_p_values(value) > percent / 100)
    assert accepted == score_count + 1 - percent * (score_count + 1) // 100


def test_calibration_reports_minimum_image_count():
    assert Calibration.fit(np.arange(9.0), 0.9).threshold == 0
    with pytest.raises(OodlabError, match="at least 19 calibration images, and there are 18"):
        Calibration.fit(np.arange(18.0), 0.95)


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=40), st.floats(0.05, 0.6))
def test_confidence_threshold_is_lowest_meeting_error_rate(pairs, target):
    confidence, correct = (
        np.array([level / 10 for level, _ in pairs]),
        np.array([is_correct for _, is_correct in pairs]),
    )
    valid_thresholds = [
        t for t in confidence if ((~correct[confidence >= t]).sum() + 1) / ((confidence >= t).sum() + 1) <= target
    ]
    assert fit_confidence_threshold(confidence, correct, target) == min(valid_thresholds, default=FLAG_ALL_THRESHOLD)


@pytest.mark.parametrize("detector", ["msp", "odin", "abnormality", "auto"])
def test_predict_matches_test_scores_at_any_batch_size(runs_by_detector, detector):
    test_scores = read_scores(runs_by_detector[detector]).query("set == 'id'")
    for batch_size, rows in ((None, test_scores), (1, test_scores[::-1]), (7, test_scores[3:])):
        verdicts = Guard.load(runs_by_detector[detector], batch_size=batch_size).predict(rows["id"].tolist())
        np.testing.assert_allclose(
            [v.score for v in verdicts], rows[detector], atol=1e-3 * np.ptp(test_scores[detector])
        )


def test_verdict_is_independent_of_input_type(guard_run, image_directory, tmp_path):
    image, guard = Image.open(image_directory / "blé" / "00.png").convert("RGB"), Guard.load(guard_run)
    array, exif = np.array(image), Image.Exif()
    exif[274] = 6
    image.rotate(90, expand=True).save(tmp_path / "rotated é.PNG", exif=exif)
    image.convert("CMYK").save(tmp_path / "cmyk.tiff")
    image.convert("RGBA").save(tmp_path / "alpha.webp", lossless=True)
    tensor = torch.tensor(array).permute(2, 0, 1)
    verdicts = guard.predict([image, array, array / 255, array[None], tensor, tensor / 255, tmp_path])
    assert len(verdicts) == 9 and {verdict.label for verdict in verdicts} == {"blé"}
    assert [verdict.score for verdict in verdicts] == pytest.approx([verdicts[0].score] * 9)
    gray = np.array(ImageOps.grayscale(image))
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "uint16.png")
    assert guard.predict(tmp_path / "uint16.png")[0].score == pytest.approx(guard.predict(gray)[0].score)
    with pytest.raises(OodlabError, match=r"must lie in \[0, 1\]"):
        guard.predict(array.astype(float))


def test_predict_command_continues_after_unreadable_file(
    run_command, run_failing_command, runs_by_detector, image_directory, tmp_path, capsys
):
    guard_run = runs_by_detector["auto"]
    shutil.copytree(image_directory / "=red", images := tmp_path / "images")
    (images / "broken.jpg").write_bytes(b"")
    Image.new("RGB", (40, 40), "gray").save(images / "gray.bmp")
    run_command("predict", guard_run, images, "--out", tmp_path / "a.csv")
    assert "1 unreadable" in capsys.readouterr().err
    *red_rows, broken, gray = csv.DictReader((tmp_path / "a.csv").read_text(encoding="utf-8").splitlines())
    assert list(broken) == ["path", "label", "confidence", "score", "p_value", "verdict", "reason", "likely_wrong"]
    assert (broken["verdict"], broken["reason"], broken["score"]) == ("unreadable", "empty file", "")
    is_likely_wrong = float(gray["confidence"]) < Guard.load(guard_run).calibration.confidence_threshold
    assert (gray["verdict"], gray["likely_wrong"]) == ("unknown", str(is_likely_wrong))
    assert {row["label"] for row in red_rows} == {"'=red"} and sum(row["verdict"] == "known" for row in red_rows) >= 40

    run_command("predict", guard_run / "guard", images, "--format", "jsonl")
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (first["label"], first["score"]) == ("=red", float(red_rows[0]["score"]))
    assert "exists already" in run_failing_command("predict", guard_run, images, "--out", tmp_path / "a.csv")
    assert "no file or directory" in run_failing_command("predict", guard_run, tmp_path / "missing")
    assert "holds no guard" in run_failing_command("predict", images, images)
    assert "cannot be used" in run_failing_command("predict", guard_run, images, "--device", "abacus")


def test_predict_imports_neither_lightning_nor_hydra(guard_run, image_directory):
    code = "from oodlab.cli.main import main; import sys; main()\n"
    code += "print({'hydra', 'pytorch_lightning', 'pandas', 'scipy.stats', 'scipy.optimize'} & set(sys.modules))"
    stdout = subprocess.check_output(
        [sys.executable, "-c", code, "predict", guard_run, image_directory / "blé" / "00.png"], text=True
    )
    header, row, imported = stdout.splitlines()
    assert (header.split()[1], row.split()[1], imported) == ("label", "blé", "set()")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "format 99"),
        ({"weights_sha256": "0"}, "damaged"),
        ({"architecture": {"name": "custom", "options": {"target": "this.d", "arguments": {}}}}, "trust"),
        ({"detectors": {"msp": {"kind": "this.d", "settings": {}}}}, "trust"),
        ({"architecture": {"name": "timm", "options": {"name": "local-dir:."}}}, "no such model"),
    ],
)
def test_load_refuses_newer_corrupt_or_untrusted_guard(guard_run, tmp_path, change, message):
    description = shutil.copytree(guard_run / "guard", tmp_path / "guard") / "model.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | change))
    with pytest.raises(OodlabError, match=message):
        Guard.load(tmp_path)
    assert "this" not in sys.modules


@pytest.mark.parametrize("detector", ["msp", "abnormality"])
def test_onnx_graph_matches_guard_verdicts(
    onnxruntime, run_command, runs_by_detector, image_directory, tmp_path, detector
):
    run_command("export", runs_by_detector[detector], "--onnx", tmp_path / "guard.onnx")
    guard, session = Guard.load(runs_by_detector[detector]), onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    images = [Image.open(path) for path in read_scores(runs_by_detector[detector]).query("set == 'id'")["id"]]
    images.append(Image.new("RGB", (9, 9), "gray"))
    pixels = np.stack([guard.classifier.preprocessing.resize_image(image) for image in images]).transpose(0, 3, 1, 2)
    label, _, score, p_value, known, likely_wrong = session.run(None, {"pixels": pixels / np.float32(255)})
    verdicts, classes = guard.predict(images), json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert [(classes[i], k) for i, k in zip(label, known, strict=True)] == [
        (v.label, v.verdict == "known") for v in verdicts
    ]
    assert likely_wrong.tolist() == [verdict.likely_wrong for verdict in verdicts]
    np.testing.assert_allclose(np.c_[score, p_value], [(v.score, v.p_value) for v in verdicts], atol=1e-4)


def test_export_refuses_gradient_detector(onnxruntime, run_failing_command, runs_by_detector, tmp_path):
    assert "such as auto or msp" in run_failing_command(
        "export", runs_by_detector["odin"], "--onnx", tmp_path / "guard.onnx"
    )


def test_export_reports_missing_onnx_runtime(run_failing_command, demo_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in run_failing_command("export", demo_run, "--onnx", tmp_path / "guard.onnx")


@pytest.mark.parametrize("argument", ["split=val", "limit=10", "guard.accept=null"])
def test_guard_is_not_written_without_calibration(run_command, demo_run, tmp_path, argument):
    run_command("evaluate", f"run={demo_run}", argument, out=tmp_path)
    assert (demo_run / "guard").exists() and not (tmp_path / "guard").exists()
