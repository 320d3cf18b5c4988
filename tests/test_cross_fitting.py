"""The default run on a user's images. A small untrained vision transformer stands in for DINOv2."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import yaml
from builders import (
    CLASS_COLORS,
    read_results,
    read_scores,
    write_color_dataset,
    write_smooth_dataset,
    write_tinted_images,
)
from PIL import Image
from safetensors.torch import save_file

from oodlab import Guard
from oodlab.cli.api import _compose_config
from oodlab.cli.config_resolution import resolve_job
from oodlab.scoring.shared_pass import SharedPass

RED, GREEN, BLUE = CLASS_COLORS


def compute_acceptance(run, images):
    return np.mean([verdict.verdict == "known" for verdict in Guard.load(run).predict(images)])


def read_id_scores(run):
    return read_scores(run).query("set == 'id'").set_index("id")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """150 images, three blank frames, a wrong label, an OOD image and a copy."""
    write_color_dataset(root := tmp_path_factory.mktemp("issues"))
    for index in range(3):
        Image.new("RGB", (30 + index, 30)).save(root / RED / f"black{index}.png")
    (root / GREEN / "00.png").rename(root / BLUE / "wrong.png")
    write_tinted_images(root / GREEN, (230, 230, 230), 1)
    shutil.copy(root / BLUE / "01.png", root / BLUE / "copy.png")
    return root


@pytest.fixture(scope="module")
def train(run_command, tmp_path_factory):
    torch.manual_seed(0)
    weights_path = tmp_path_factory.mktemp("weights") / "backbone.safetensors"
    save_file(timm.create_model("test_vit", img_size=32).state_dict(), weights_path)
    return partial(
        run_command, "train", "data=folder", "model.name=test_vit", "model.size=32", f"weights={weights_path}"
    )


@pytest.fixture(scope="module")
def run(train, dataset, tmp_path_factory):
    return train(f"data.path={dataset}", out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def forwarded_counts(monkeypatch):
    """The number of images in each run through a network."""
    counts, run_network = [], SharedPass._run_network
    monkeypatch.setattr(
        SharedPass, "_run_network", lambda self, x, *rest: (counts.append(len(x)), run_network(self, x, *rest))[1]
    )
    return counts


@pytest.mark.parametrize(
    ("overrides", "cross_fit", "detectors", "auto_class", "size"),
    [
        ("train", True, "msp auto", "KernelEnsemble", 224),
        ("train model=dinov2_base", True, "msp auto", "KernelEnsemble", 224),
        ("train model.name=resnet50", True, "msp auto", "KernelEnsemble", None),
        ("train detectors=[energy,auto]", True, "energy auto", "KernelEnsemble", 224),
        ("train detectors=[msp,odin,auto]", False, "msp odin auto", "KernelEnsemble", 224),
        ("train guard.detector=odin", False, "msp odin auto", "KernelEnsemble", 224),
        ("train ood=shift", False, "msp auto", "KernelEnsemble", 224),
        ("train split=val", False, "msp auto", "KernelEnsemble", 224),
        ("train detectors.auto.bank_size=100", False, "msp auto", "Auto", 224),
        ("train model.trainable=all", False, "msp auto", "Auto", 224),
        ("train model=timm", False, "msp odin auto", "Auto", None),
        ("train detectors=[abnormality,auto]", False, "abnormality auto", "Auto", None),
        ("evaluate", False, "msp odin auto", "Auto", None),
    ],
)
def test_config_selects_protocol(overrides, cross_fit, detectors, auto_class, size, tmp_path):
    command, *overrides = overrides.split()
    config = resolve_job(command, *_compose_config(command, ["data=folder", *overrides], tmp_path)).config
    assert (config.model.cross_fit, " ".join(config.detectors), config.model.size) == (cross_fit, detectors, size)
    assert config.detectors["auto"]["_target_"] == f"oodlab.detectors.{auto_class}"


def test_guard_accepts_new_id_images_and_rejects_others(run, tmp_path):
    files = write_color_dataset(tmp_path / "new", seed=1)
    guard = Guard.load(run)
    verdicts = guard.predict(list(files))
    assert guard.detector_name == "auto" and [verdict.label for verdict in verdicts] == list(files.values())
    assert np.mean([verdict.verdict == "known" for verdict in verdicts]) > 0.9
    assert all((verdict.p_value <= 0.05) == (verdict.verdict == "unknown") for verdict in verdicts)
    wide_image = np.random.default_rng(0).integers(256, size=(32, 288, 3), dtype=np.uint8)
    wide_image[:, 128:160] = np.asarray(Image.open(next(iter(files))).resize((32, 32)))
    assert compute_acceptance(run, [np.zeros((32, 32, 3), np.uint8), wide_image]) == 0


def test_data_issues_lists_planted_files_first(run):
    issues = pd.read_csv(run / "data_issues.csv")
    assert list(issues.columns) == ["path", "issue_type", "score"] and issues["score"].is_monotonic_decreasing
    names = issues["path"].str.rpartition("/")[2]
    expected = {f"black{index}.png": "blank" for index in range(3)} | {"wrong.png": "wrong_label", "0_0.png": "ood"}
    assert dict(zip(names[:5], issues["issue_type"], strict=False)) == expected
    assert names[issues["issue_type"] == "duplicate"].tolist() == ["copy.png"]
    assert "Blank frames: 3" in (run / "report.html").read_text()


def test_scores_are_out_of_fold_despite_copies(train, forwarded_counts, tmp_path):
    """The labels are random, so only a leak gives an accuracy above chance."""
    data = write_smooth_dataset(tmp_path / "data", range(100), with_copies=True)
    run = train(f"data.path={data}", "ood.test=[]", "cache.max_gb=0", out=tmp_path / "run")
    assert sum(forwarded_counts) == 300
    scores = read_id_scores(run)
    assert len(scores) == 300 and (scores["label"] == scores["prediction"]).mean() < 0.65
    assert scores["confidence"].mean() < 0.65
    assert len(Guard.load(run).calibration.scores) == 100
    assert compute_acceptance(run, write_smooth_dataset(tmp_path / "new", range(100, 200))) > 0.88


def test_evaluate_keeps_out_of_fold_scores(run_command, run, forwarded_counts, tmp_path):
    more = write_tinted_images(tmp_path / "more", (200, 200, 40), 10)
    overrides = (f"run={run}", "guard.accept=0.99", "guard.error_rate=0.05", f"ood.test=[{more}]")
    evaluated = run_command("evaluate", *overrides, out=tmp_path / "run")
    assert sum(forwarded_counts) == 10
    pd.testing.assert_frame_equal(read_id_scores(evaluated), read_id_scores(run), atol=1e-4)
    calibration = Guard.load(evaluated).calibration
    assert calibration.threshold == calibration.scores[0] and calibration.confidence_threshold < 1
    assert read_results(evaluated).loc[("auto", "more"), "auroc"] > 97  # 4 of the 155 ID images are planted outliers


def test_ood_examples_reject_similar_images(run_command, run, tmp_path, onnxruntime):
    color = (170, 40, 70)
    examples, others = (write_tinted_images(tmp_path / str(seed), color, 10 + 50 * seed, seed) for seed in (0, 1))
    refitted = run_command("evaluate", f"run={run}", f"ood.validation={examples}", out=tmp_path / "run")
    assert Guard.load(refitted).detector.ood_example_count == 10
    assert compute_acceptance(refitted, others) < compute_acceptance(run, others) - 0.1

    run_command("export", refitted, "--onnx", tmp_path / "guard.onnx")
    paths = sorted(others.iterdir())
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths]).transpose(0, 3, 1, 2) / np.float32(255)
    (p_values,) = onnxruntime.InferenceSession(tmp_path / "guard.onnx").run(["p_value"], {"pixels": pixels})
    assert p_values == pytest.approx([verdict.p_value for verdict in Guard.load(refitted).predict(paths)], abs=0.01)


@pytest.mark.parametrize("arguments", ["evaluate detectors=[knn]", "evaluate ood=shift", "tune detectors=[odin]"])
def test_in_sample_scoring_is_refused(run_failing_command, run, arguments, tmp_path):
    assert "model.cross_fit=false" in run_failing_command(*arguments.split(), f"run={run}", out=tmp_path)


def test_other_data_is_held_out(run_command, run, dataset, tmp_path):
    write_color_dataset(data := tmp_path / "data", seed=2)
    shutil.copytree(dataset / RED, data / RED / "old", ignore=shutil.ignore_patterns("[1-4b]*"))
    evaluated = run_command("evaluate", f"run={run}", f"data.path={data}", "detectors=[auto,knn]", out=tmp_path / "run")
    repeated = run_command("evaluate", f"run={evaluated}", out=tmp_path / "repeated")
    pd.testing.assert_frame_equal(read_scores(repeated), read_scores(evaluated), atol=1e-4)
    assert not read_id_scores(evaluated).index.str.contains("/old/").any()
    assert Guard.load(evaluated).detector.weights.equal(Guard.load(run).detector.weights)


def test_given_test_split_stays_held_out(train, tmp_path):
    for seed, (split, count) in enumerate({"train": 10, "val": 5, "test": 4}.items()):
        write_color_dataset(tmp_path / "data" / split, count, seed)
    overrides = (f"data.path={tmp_path / 'data'}", "data.unknown_classes=[blé]", "ood.test=[]")
    run = train(*overrides, out=tmp_path / "run")
    guard, scores = Guard.load(run), read_id_scores(run)
    assert len(guard.calibration.scores) == 30 and len(scores) == 8 and scores.index.str.contains("/test/").all()
    assert [verdict.score for verdict in guard.predict(scores.index)] == pytest.approx(list(scores["auto"]), abs=1e-2)


def test_held_out_splits_serve_other_detectors(run_command, image_directory, tmp_path):
    overrides = (f"data.path={image_directory}", "detectors=[knn,auto]", "model.name=test_resnet")
    run = run_command("train", "data=folder", "model.pretrained=false", "model.size=32", *overrides, out=tmp_path)
    assert not yaml.safe_load((run / "config.yaml").read_text())["model"]["cross_fit"]
    assert len(read_id_scores(run)) == 30 and read_results(run).loc[("auto", "All"), "auroc"] > 99


def test_patch_statistics_match_timm(run):
    guard = Guard.load(run)
    classifier, pixels = guard.classifier, guard.classifier.create_example_pixels()
    blocks = classifier.network.forward_intermediates(
        (pixels - classifier.mean) / classifier.std, norm=True, output_fmt="NLC", intermediates_only=True
    )
    evidence = guard.scorer.shared_pass(pixels)
    for name, patches in zip(guard.detector.layers, [blocks[index] for index in (1, 2, 4, 5)], strict=True):
        expected = torch.cat([patches.mean(1), patches.std(1, correction=0).log()], 1)
        torch.testing.assert_close(evidence[name], expected, atol=1e-3, rtol=0)


def test_default_guard_on_real_steel_defects(run_command, real_data, tmp_path):
    steel = real_data / "domains" / "steel"
    overrides = (f"data.path={steel / 'known'}", f"ood.test=[{steel / 'test_unknown'}]", "limit=32")
    run = run_command("train", "data=folder", *overrides, out=tmp_path)
    assert read_results(run).loc[("auto", "test_unknown"), "auroc"] > 90
    assert read_results(run, "misclassification")["test_error"].max() < 10


def test_one_class_is_enough(train, run_command, request, tmp_path):
    data = write_tinted_images(tmp_path / "good", CLASS_COLORS[RED], 60)
    run = train(f"data.path={data}", out=tmp_path / "run")
    assert json.loads((run / "manifest.json").read_text())["held_out_class_acceptance"] is None
    assert compute_acceptance(run, write_tinted_images(tmp_path / "new", CLASS_COLORS[RED], 50, 1)) > 0.85
    assert compute_acceptance(run, write_tinted_images(tmp_path / "other", CLASS_COLORS[BLUE], 20)) == 0

    onnxruntime, paths = request.getfixturevalue("onnxruntime"), sorted(tmp_path.glob("[no]*/?_1?.png"))
    run_command("export", run, "--onnx", tmp_path / "guard.onnx", "--input", "image")
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    known = [session.run(["known"], {"image": np.asarray(Image.open(path))})[0][0] for path in paths]
    assert known == [verdict.verdict == "known" for verdict in Guard.load(run).predict(paths)] and len(set(known)) == 2


def test_rare_class_is_named_and_embeddings_are_reused(train, run, dataset, forwarded_counts, capsys, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    write_tinted_images(data / "yellow", (200, 200, 40), 1, seed=5)
    train(f"data.path={data}", "ood.test=[]", out=tmp_path / "run")
    assert sum(forwarded_counts) == 1
    assert "“yellow” (1)" in capsys.readouterr().out
