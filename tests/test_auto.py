"""Fitted detectors in whole runs, mainly `auto`."""

import json

import numpy as np
import pytest
import timm
import torch
from builders import build_classifier, create_pixels, read_results, read_scores, wrap_network
from sklearn.datasets import load_digits
from torch import nn

import oodlab as api
from oodlab import Guard
from oodlab.detectors import Auto
from oodlab.models.fusion import optimize_for_inference
from oodlab.models.stages import summarize_activations
from oodlab.runs import detector_fitting


@pytest.fixture(scope="module")
def run(run_command, demo_run, tmp_path_factory):
    return run_command("evaluate", f"run={demo_run}", "detectors=all", out=tmp_path_factory.mktemp("all"))


@pytest.fixture
def fit_passes(monkeypatch):
    calls, collect_fit_data = [], detector_fitting.collect_fit_data
    monkeypatch.setattr(
        detector_fitting,
        "collect_fit_data",
        lambda *args, **options: (calls.append(args), collect_fit_data(*args, **options))[1],
    )
    return calls


def test_auto_outperforms_msp_and_is_default_guard(run):
    auroc = read_results(run)["auroc"]
    assert (auroc["auto"] > auroc["msp"] + 5).all()
    guard, table = Guard.load(run), read_scores(run).query("set == 'id'")
    images = np.rint(load_digits().images[table["id"].astype(int)] * 255 / 16).astype(np.uint8)
    assert guard.detector_name == "auto"
    np.testing.assert_allclose([verdict.score for verdict in guard.predict(images)], table["auto"], atol=1e-4)


def test_auto_exports_to_onnx(onnxruntime, run_command, run, tmp_path, capsys):
    run_command("export", run, "--onnx", tmp_path / "auto.onnx")
    assert "gives the guard's scores" in capsys.readouterr().out


def test_stored_fit_is_reused_until_settings_change(run_command, run, fit_passes, tmp_path):
    arguments = ("evaluate", f"run={run}", "detectors=[knn,auto]")
    again = run_command(*arguments, out=tmp_path / "same")
    np.testing.assert_allclose(read_scores(again)["auto"], read_scores(run)["auto"], atol=1e-6)
    assert not fit_passes
    for index, (change, name) in enumerate([("detectors.knn.k=3", "knn"), ("ood.validation=glyphs", "auto")]):
        changed = run_command(*arguments, change, out=tmp_path / name)
        assert len(fit_passes) == index + 1 and not np.allclose(read_scores(changed)[name], read_scores(run)[name])


def test_stored_auto_is_refitted_if_its_outliers_are_tested(run_command, run, fit_passes, tmp_path):
    arguments = ("evaluate", f"run={run}", "detectors=[auto]", "ood.validation=null")
    reused = run_command(*arguments, "ood.test=[letters]", out=tmp_path / "kept")
    assert not fit_passes and Guard.load(reused).calibration.threshold == pytest.approx(
        Guard.load(run).calibration.threshold
    )
    refitted = run_command(*arguments, "ood.test=[symbols]", out=tmp_path / "refitted")
    assert len(fit_passes) == 1 and read_results(refitted)["auroc"]["auto", "symbols"] > 95  # with synthetic outliers


def evaluate_on_digits(model, count, tmp_path, classes=10, *overrides):
    digits, inputs = load_digits(n_class=classes), {"size": 8, "mean": 0, "std": 1, "classes": list("0123456789")}
    data = (digits.images[:count] / 16, digits.target[:count])
    return set(api.evaluate(model, data, **inputs, out=tmp_path, overrides=overrides)["detector"])


def test_default_guard_accepts_classes_absent_from_data(run, tmp_path):
    assert "auto" in evaluate_on_digits(Guard.load(run).classifier.network, 400, tmp_path, 5)
    absent_class_images = load_digits().images[load_digits().target >= 5] / 16
    verdicts = Guard.load(tmp_path, Guard.load(run).classifier.network).predict(absent_class_images)
    assert np.mean([verdict.verdict == "known" for verdict in verdicts]) > 0.7


class HeadlessNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 10, generator=torch.Generator().manual_seed(0)))

    def forward(self, x):
        return x.flatten(1) @ self.weight


def test_default_auto_supports_network_without_layers_and_is_skipped_on_few_images(tmp_path):
    network = HeadlessNet()
    assert evaluate_on_digits(network, 200, tmp_path / "default") == {"msp", "odin", "auto"}
    assert evaluate_on_digits(network, 10, tmp_path / "few", 10, "guard.accept=null") == {"msp", "odin"}
    with pytest.raises(api.OodlabError, match=r"model\.head="):
        evaluate_on_digits(network, 200, tmp_path / "headless", 10, "detectors=[knn]")


def test_detectors_attach_to_trained_classifier(run_command, tmp_path):
    detectors_override = "detectors=[scale,react,nci,vim]"
    trained = run_command("train", detectors_override, "trainer.max_epochs=2", out=tmp_path / "trained")
    msp_only = run_command("train", "detectors=[msp]", "trainer.max_epochs=2", out=tmp_path / "plain")
    later = run_command("evaluate", f"run={msp_only}", detectors_override, out=tmp_path / "later")
    np.testing.assert_allclose(read_scores(trained).iloc[:, 5:], read_scores(later).iloc[:, 5:], rtol=1e-6)


def test_tuning_refits_each_candidate_from_one_pass(run_command, demo_run, fit_passes, tmp_path):
    adapter = ("detectors.pytorch_ood.name=DICE", "+detectors.pytorch_ood.p=0.5")
    tuned = run_command("tune", f"run={demo_run}", "detectors=[react,pytorch_ood]", *adapter, out=tmp_path)
    for name, grid_point_count in (("react", 4), ("pytorch_ood", 5)):
        assert (
            len(set(np.genfromtxt(tuned / f"tuning_{name}.csv", delimiter=",", names=True)["auroc"]))
            == grid_point_count
        )
    assert len(fit_passes) == 1


def test_auto_refuses_to_fit_to_test_set(run_failing_command, run, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (30, 8, 8), np.uint8)
    for name in ("validation", "test"):
        np.savez(tmp_path / f"{name}_ood.npz", images=images)
    overrides = (f"ood.validation={tmp_path}/validation_ood.npz", f"ood.test=[{tmp_path}/test_ood.npz]")
    assert "30 of its images" in run_failing_command("evaluate", f"run={run}", *overrides, out=tmp_path / "run")


@pytest.mark.parametrize("noise_count", [0, 1200])
def test_auto_fits_to_every_validation_outlier_in_any_order(run_command, demo_run, tmp_path, noise_count):
    noise = np.random.default_rng(0).integers(0, 256, (noise_count, 8, 8), np.uint8)
    images, weights = np.r_[noise, 255 - np.rint(load_digits().images[:10] * 255 / 16).astype(np.uint8)], []
    for name, ordered in (("forward", images), ("reversed", images[::-1])):
        np.savez(tmp_path / f"{name}.npz", images=ordered)
        overrides = (f"ood.validation={tmp_path}/{name}.npz", "detectors=[auto]", "ood.test=[]", "cache.max_gb=0")
        detector = Guard.load(run_command("evaluate", f"run={demo_run}", *overrides, out=tmp_path / name)).detector
        assert len(detector.outlier_hashes.unique()) == noise_count + 10
        weights.append(detector.discriminant.weights)
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_auto_uses_trained_abnormality_module(run_command, run, tmp_path):
    both = run_command("train", f"run={run}", "detectors=[abnormality,auto]", "trainer.max_epochs=1", out=tmp_path)
    guard = Guard.load(both).detector
    assert guard.abnormality_module.ready and len(guard.weights) == len(Guard.load(run).detector.weights) + 1


def test_unsavable_detector_is_refused_as_guard(run_failing_command, demo_run, tmp_path):
    gram = ("detectors=[pytorch_ood]", "detectors.pytorch_ood.name=Gram", "detectors.pytorch_ood.inner=[hidden.0]")
    assert "cannot be saved" in run_failing_command("evaluate", f"run={demo_run}", *gram, out=tmp_path)
    assert "Choose from" in run_failing_command(
        "evaluate", f"run={demo_run}", gram[0], "detectors.pytorch_ood.name=os", out=tmp_path
    )


def test_fit_uses_half_of_validation_split_without_training_images(tmp_path):
    digits, (linear := nn.Linear(64, 2)).weight.data = load_digits(n_class=2), torch.zeros(2, 64)
    linear.weight.data[0, 35:37], linear.weight.data[1, 27:29] = -1, 1
    data, inputs = (digits.images / 16, digits.target), {"size": 8, "mean": 0, "std": 1, "classes": ["0", "1"]}
    table = api.evaluate(nn.Sequential(nn.Flatten(), linear), data, **inputs, out=tmp_path)
    splits = json.loads((tmp_path / "manifest.json").read_text())["splits"]
    assert splits["train"]["images"] == splits["validation"]["images"] == 54
    assert table.query("detector == 'auto' and task == 'ood'")["auroc"].notna().all()


def test_auxiliary_encoder_is_saved_and_exported(run_command, run, tmp_path, monkeypatch, request):
    create, downloads = timm.create_model, []
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, pretrained, **options: (downloads.append(pretrained), create(name, **options))[1],
    )
    encoder = ("detectors=[auto]", "detectors.auto.encoder=test_vit", "detectors.auto.encoder_size=32", "limit=60")
    second = run_command("evaluate", f"run={run}", *encoder, out=tmp_path / "run")
    assert sum(downloads) == 1
    row = read_scores(second).iloc[0]
    (verdict,) = Guard.load(second).predict(np.rint(load_digits().images[int(row["id"])] * 255 / 16).astype(np.uint8))
    assert verdict.score == pytest.approx(row["auto"], abs=1e-3) and sum(downloads) == 1
    request.getfixturevalue("onnxruntime")
    run_command("export", second, "--onnx", tmp_path / "second.onnx")


def test_encoder_name_with_hub_prefix_is_refused():
    with pytest.raises(api.OodlabError, match="built-in timm model name"):
        Auto(encoder="hf-hub:someone/something").attach(build_classifier())


@pytest.mark.parametrize(
    "model, stages",
    [
        (lambda: build_classifier("densenet"), ["block1", "block2", "block3"]),
        (lambda: build_classifier("mlp"), ["hidden.0", "hidden.1"]),
        (lambda: wrap_network(timm.create_model("resnet18", num_classes=5)), ["layer1", "layer3", "layer4"]),
        (
            lambda: wrap_network(timm.create_model("vit_tiny_patch16_224", depth=6, img_size=32, num_classes=5)),
            ["blocks.1", "blocks.3", "blocks.5"],
        ),
    ],
)
def test_stages_are_found_and_summarized_in_optimized_network(model, stages):
    model, layers = model().eval(), [f"{stage}:summary" for stage in stages]
    assert model.find_stages() == stages
    optimized = optimize_for_inference(model, layers)
    assert isinstance(optimized, torch.fx.GraphModule)
    with torch.no_grad():
        activations = model.extract_activations(create_pixels(), stages)
        for stage, layer in zip(stages, layers, strict=True):
            torch.testing.assert_close(
                optimized(create_pixels())[layer], summarize_activations(activations[stage]), atol=1e-3, rtol=1e-3
            )


def test_summary_is_channel_mean_and_log_std_in_any_layout():
    feature_maps = torch.randn(2, 5, 3, 3)
    means, log_stds = summarize_activations(feature_maps).chunk(2, 1)
    torch.testing.assert_close(means, feature_maps.mean((2, 3)))
    torch.testing.assert_close(log_stds.exp(), feature_maps.std((2, 3), correction=0), atol=0.02, rtol=0)
    for other in (feature_maps.permute(0, 2, 3, 1), feature_maps.flatten(2).mT):
        torch.testing.assert_close(summarize_activations(other), summarize_activations(feature_maps))
