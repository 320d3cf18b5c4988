"""Guards that are calibrated on a held-out split: rare classes, the choice of detector, and elongated images."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import read_scores
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import oodlab as api
from oodlab import Guard
from oodlab.data.image_set import ImageSet, concatenate_image_sets
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.splits import Splits
from oodlab.data.training_record import Role
from oodlab.detectors import Evidence, Needs
from oodlab.runs.fitting_images import read_fitting_images
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.rare_classes import RareClassOffsets, ScoredImages, find_rare_classes

pytestmark = pytest.mark.xdist_group("calibration")

LABELS = load_digits().target
DIGITS = np.rint(load_digits().images * 255 / 16).astype(np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (200, 8, 8), np.uint8)


def select_rows(class_sizes):
    order = np.random.default_rng(0).permutation(len(LABELS))
    return np.concatenate([order[LABELS[order] == label][:size] for label, size in enumerate(class_sizes)])


def compute_acceptance(guard, images):
    return np.mean([verdict.verdict == "known" for verdict in guard.predict(images, layout="NHW")])


@pytest.fixture(scope="module")
def rare_run(run_command, tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("rare"), select_rows([120, 120, 120, 120, 8])
    np.savez(directory / "data.npz", images=DIGITS[rows], labels=LABELS[rows])
    np.savez(directory / "others.npz", images=DIGITS[LABELS > 4])
    data = ("data=folder", f"data.path={directory}/data.npz", f"ood.test=[{directory}/others.npz]", "cache.max_gb=0")
    return run_command("train", *data, "model=mlp", "model.size=16", "detectors=[auto]", out=directory / "run")


def test_rare_class_is_accepted_and_noise_is_rejected(rare_run):
    guard, is_new = Guard.load(rare_run), ~np.isin(np.arange(len(LABELS)), select_rows([120, 120, 120, 120, 8]))
    assert compute_acceptance(guard, DIGITS[is_new & (LABELS == 4)]) >= 0.8
    assert compute_acceptance(guard, DIGITS[is_new & (LABELS < 4)]) >= 0.9
    assert compute_acceptance(guard, NOISE) <= 0.05
    assert "“4” (" in (rare_run / "report.html").read_text(encoding="utf-8")


def test_offsets_agree_in_predict_score_table_and_report(rare_run):
    guard, table = Guard.load(rare_run), read_scores(rare_run).query("set == 'others'")
    verdicts, is_accepted = guard.predict(DIGITS[LABELS > 4]), guard.find_accepted_rows(table)
    assert 0 < (table["rare_class_offset"] > 0).mean() < 1
    np.testing.assert_allclose([v.score for v in verdicts], table["auto"] + table["rare_class_offset"], atol=1e-4)
    assert [v.verdict == "known" for v in verdicts] == [v.p_value > 0.05 for v in verdicts] == is_accepted.tolist()
    assert f"{is_accepted.mean():.1%} [" in (rare_run / "report.html").read_text(encoding="utf-8")
    assert json.loads((rare_run / "guard" / "model.json").read_text())["format"] > 1  # which 0.2.0 refuses


def test_onnx_graph_applies_offsets(onnxruntime, run_command, rare_run, tmp_path):
    run_command("export", rare_run, "--onnx", tmp_path / "guard.onnx")
    guard, images = Guard.load(rare_run), DIGITS[:100]
    pixels = guard.classifier.preprocessing.resize_images(images[..., None]).transpose(0, 3, 1, 2) / np.float32(255)
    *_, score, _, known = onnxruntime.InferenceSession(tmp_path / "guard.onnx").run(None, {"pixels": pixels})
    verdicts = guard.predict(images)
    np.testing.assert_allclose(score, [verdict.score for verdict in verdicts], atol=1e-3)
    assert known.tolist() == [verdict.verdict == "known" for verdict in verdicts]


@pytest.mark.parametrize(
    ("training_count", "held_out_count", "has_outlier"),
    [(4, 0, False), (4, 1, False), (4, 2, False), (4, 2, True), (10, 8, False), (20, 30, False)],
)
def test_offsets_reach_target_rates_on_gaussian_classes(training_count, held_out_count, has_outlier):
    rng, rates = np.random.default_rng(0), []

    def sample_images(label, count):
        """Class 0 is common, class 1 is rare and 2 is OOD. The last two have equally low scores."""
        vectors = rng.normal(size=(count, 16)) + 5 * np.eye(16)[label]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        scores, group_ids = rng.normal(-4 * (label > 0), 1, count), rng.integers(2**62, size=count)
        return ScoredImages(vectors, scores, np.full(count, label), group_ids, np.arange(count) >= training_count)

    for _ in range(40):
        references, offsets = sample_images(1, training_count + held_out_count), RareClassOffsets()
        references.vectors[0] *= -1 if has_outlier else 1
        parts = zip(sample_images(0, 199), references, strict=True)
        calibration = ScoredImages._make(np.r_[common, rare[training_count:][::2]] for common, rare in parts)
        calibration_offsets = offsets.fit(sample_images(0, 200).vectors, references, calibration, 0.95)
        threshold = Calibration.fit(calibration.scores + calibration_offsets, 0.95).threshold
        for label in range(3):
            vectors, scores, *_ = sample_images(label, 200)
            rates.append(np.mean(scores + offsets(Evidence(None, None, torch.tensor(vectors))).numpy() >= threshold))
    common_rate, rare_rate, ood_rate = np.reshape(rates, (-1, 3)).mean(0)
    assert common_rate == pytest.approx(0.95, abs=0.015) and rare_rate >= 0.8
    assert ood_rate <= (0.5 if has_outlier else 0.3)  # a pooled threshold would accept as many as of the rare class


@pytest.mark.parametrize(
    ("class_sizes", "expected"),
    [([50, 50, 20], []), ([200, 10], [1]), ([200, 8, 8, 8, 0], [1, 2, 3]), ([3, 4, 5], [])],
)
def test_rare_classes_are_relative_to_median_image(class_sizes, expected):
    assert find_rare_classes(np.array(class_sizes)).tolist() == expected


def test_balanced_guard_keeps_pooled_threshold(demo_run):
    guard = Guard.load(demo_run)
    assert guard.offsets is None and "rare_class_offset" not in read_scores(demo_run)
    assert guard.calibration.threshold == guard.calibration.scores[(len(guard.calibration.scores) + 1) // 20 - 1]


def evaluate_centroid_model(class_sizes, output_directory, *overrides):
    """Evaluate a nearest-centroid classifier of four digits, and return its guard and its report."""
    centroids = torch.tensor(np.stack([DIGITS[label == LABELS].mean(0).ravel() / 255 for label in range(4)])).float()
    network, rows = nn.Sequential(nn.Flatten(), nn.Linear(64, 4)), select_rows(class_sizes)
    network[1].weight.data, network[1].bias.data = 2 * centroids, -centroids.square().sum(1)
    inputs = {"size": 8, "mean": 0, "std": 1, "classes": list("0123"), "out": output_directory}
    overrides = ["detectors=[msp,auto]", "cache.max_gb=0", *overrides]
    api.evaluate(network, (DIGITS[rows], LABELS[rows]), [], **inputs, overrides=overrides)
    return Guard.load(output_directory, network), (output_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("image_count", [1, 4])
def test_class_with_few_images_keeps_auto_and_is_named(tmp_path, capsys, image_count):
    guard, report = evaluate_centroid_model([60, 60, 60, image_count], tmp_path)
    assert guard.detector_name == "auto" and guard.detector.fitted_class_count == 4
    assert compute_acceptance(guard, NOISE) <= 0.05
    fitted_images = guard.classifier.training_record.select_roles(Role.TRAINED)
    assert len(fitted_images.rows) and not len(fitted_images.select_roles(Role.OWN_CALIBRATION | Role.OWN_TEST).rows)
    for text in (report, capsys.readouterr().out):
        assert "may reject most of their new images: “3”" in text


def test_fallback_reason_is_in_terminal_and_report(tmp_path, capsys):
    guard, report = evaluate_centroid_model([60, 60, 60], tmp_path)
    assert guard.detector_name == "msp"
    for text in (report, capsys.readouterr().out):
        assert "The guard uses msp, because auto was fitted to images of only 3 of the model" in text


def test_fitting_sample_has_every_class():
    images = ImageSet.from_array("id", DIGITS[..., None], np.r_[1, np.zeros(len(DIGITS) - 1, int)])
    ordered = read_fitting_images(Splits(images.take_first, images, images, images), [Needs(sample_size=10)])
    assert set(ordered.labels[:10]) == {0, 1} and sorted(ordered.rows) == list(range(len(images)))


def test_concatenated_sets_are_read_in_any_order():
    first = ImageSet.from_array("a", DIGITS[:3, ..., None], LABELS[:3])
    both = concatenate_image_sets(first, ImageSet.from_array("b", DIGITS[3:7, ..., None] / 255, LABELS[3:7]))
    rows = np.array([5, 0, 6, 2, 3])
    np.testing.assert_allclose(both.read_pixels(rows)[:, 0], DIGITS[rows] / 255, atol=1e-6)
    assert both.labels.tolist() == LABELS[:7].tolist()


def test_noise_in_margins_is_rejected_unless_guard_was_stored_with_crop(demo_run, tmp_path):
    digits = DIGITS[read_scores(demo_run).query("set == 'id'")["id"].astype(int)[:20]]
    wide = np.stack([np.hstack([*NOISE[:4], digit, *NOISE[4:8]]) for digit in digits])
    tall = np.stack([np.vstack([NOISE[0], digit, NOISE[1]]) for digit in digits])
    guard = Guard.load(demo_run)
    assert compute_acceptance(guard, wide) == compute_acceptance(guard, tall) == 0

    path = shutil.copytree(demo_run / "guard", tmp_path / "guard") / "model.json"
    description = json.loads(path.read_text())
    del description["preprocessing"]["max_aspect_ratio"]
    path.write_text(json.dumps(description))
    assert compute_acceptance(Guard.load(tmp_path), wide) == compute_acceptance(guard, digits) > 0.8


@pytest.mark.parametrize(
    ("image_size", "input_size", "is_cropped"),
    [
        ((48, 64), 16, True),
        ((90, 160), 16, True),
        ((64, 32), 16, False),
        ((20, 100), (8, 32), True),
        ((40, 40), (8, 32), False),
    ],
)
def test_only_elongated_images_are_resized_whole(image_size, input_size, is_cropped):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*image_size, 3), np.uint8))
    cropping = Preprocessing.from_values(input_size, 0, 1)
    expected = cropping.resize_image(image) if is_cropped else image.resize(cropping.size[::-1], Image.BILINEAR)
    np.testing.assert_array_equal(replace(cropping, max_aspect_ratio=1.8).resize_image(image), expected)
