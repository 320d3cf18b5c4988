"""`oodlab calibrate` and `Guard.recalibrate_threshold`. A small untrained vision transformer stands in for DINOv2."""

import json
import logging
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from builders import CLASS_COLORS
from conftest import ROOT
from PIL import Image
from safetensors.torch import save_file
from scipy.stats import norm
from sklearn.datasets import load_digits

from oodlab import Guard
from oodlab.data.io.file_sets import format_path
from oodlab.data.io.review_table import read_review_table
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.rare_classes import RareClassOffsets
from oodlab.scoring.recalibration.contamination import find_evident_ood, find_possible_ood
from oodlab.scoring.recalibration.recalibrate import recalibrate_guard
from oodlab.scoring.recalibration.summary import describe_recalibration

STORED_DIRECTORY = ROOT / "tests" / "stored"
ID_COLORS, YELLOW, MAGENTA = list(CLASS_COLORS.values()), (200, 200, 40), (200, 40, 200)
DIGITS = load_digits().images / 16


def sample_images(count, seed, colors=ID_COLORS, gain=1.0):
    """Return N × 32 × 32 × 3 tinted blocks. A `gain` below 1 is a dimmer camera."""
    rng = np.random.default_rng(seed)
    tints = np.resize(colors, (count, 3)) + rng.normal(0, 15, (count, 3))
    blocks = rng.normal(tints[:, None, None], 25, (count, 8, 8, 3)).repeat(4, 1).repeat(4, 2)
    return (gain * blocks).clip(0, 255).astype(np.uint8)


def write_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index:03}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    return paths


def compute_scores(guard, images):
    return np.array([verdict.score for verdict in guard.predict(images)])


def compute_acceptance(guard, images):
    return np.mean([verdict.verdict == "known" for verdict in guard.predict(images)])


@pytest.fixture(scope="module")
def root(run_command, tmp_path_factory):
    """Holds known/ and guard/, without the run."""
    root = tmp_path_factory.mktemp("recalibration")
    for index, color in enumerate(ID_COLORS):
        write_images(root / "known" / str(index), sample_images(40, index, [color]))
    write_images(root / "unknown", sample_images(40, 3, [YELLOW]))
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit", img_size=32).state_dict(), root / "backbone.safetensors")
    model = ("model.name=test_vit", "model.size=32", f"weights={root}/backbone.safetensors", "guard.error_rate=0.05")
    run_command(
        "train", "data=folder", f"data.path={root}/known", f"ood.test=[{root}/unknown]", *model, out=root / "run"
    )
    (root / "run" / "guard").rename(root / "guard")
    shutil.rmtree(root / "run")
    return root


@pytest.fixture(scope="module")
def guard(root):
    return Guard.load(root / "guard")


def test_new_camera_is_accepted_again_and_alignment_keeps_detection(guard):
    new_images, held_out = sample_images(80, 10, gain=0.6), sample_images(300, 11, gain=0.6)
    ood_images, original_scores = sample_images(100, 12, [YELLOW], 0.6), compute_scores(guard, held_out)
    aligned, threshold_only = (recalibrate_guard(guard, new_images, adapt=adapt) for adapt in (True, False))
    assert compute_acceptance(guard, held_out) < 0.5
    for result in (aligned, threshold_only):
        assert compute_acceptance(result.guard, held_out) == pytest.approx(0.95, abs=0.05)
        assert result.id_rates.before == compute_acceptance(guard, new_images) and not result.suspect_names
        assert result.estimated_rates.keys() == {"OOD test images", "held-out classes"}
        assert result.guard.calibration.confidence_threshold == guard.calibration.confidence_threshold
    assert compute_acceptance(aligned.guard, ood_images) < compute_acceptance(threshold_only.guard, ood_images) - 0.2
    rates = [result.estimated_rates["OOD test images"] for result in (aligned, threshold_only)]
    assert rates[0].before <= rates[0].after < rates[1].after
    expected = Calibration.fit(compute_scores(guard, new_images), 0.95, 0.75)
    assert threshold_only.guard.calibration.threshold == pytest.approx(expected.threshold, abs=1e-3)
    for unchanged in (guard, threshold_only.guard):
        np.testing.assert_array_equal(compute_scores(unchanged, held_out), original_scores)


def test_calibration_score_equals_score_under_alignment_without_that_image(guard):
    images = sample_images(21, 13, gain=0.8)
    scores = np.array(guard.recalibrate_threshold(images).calibration.scores)
    for index in range(2):
        (expected,) = compute_scores(guard.recalibrate_threshold(np.delete(images, index, 0)), images[index])
        assert np.abs(scores - expected).min() < 2e-3


def test_training_images_copies_blanks_and_examples_do_not_move_threshold(guard, root, tmp_path, caplog):
    paths = write_images(tmp_path / "new", sample_images(40, 14, gain=0.8))
    examples = write_images(tmp_path / "ood", sample_images(3, 15, [YELLOW], 0.8))
    expected = guard.recalibrate_threshold(paths, ood=examples).calibration
    trained = sorted((root / "known").glob("*/*.png"))
    Image.open(paths[0]).resize((64, 64), Image.Resampling.NEAREST).save(tmp_path / "resized.png")
    nearly_trained = (np.asarray(Image.open(trained[0])) ^ 1).copy()
    extras = [*trained, Image.open(trained[1]), nearly_trained, *paths[:9], *examples, np.zeros((32, 32, 3), np.uint8)]
    with caplog.at_level(logging.INFO, "oodlab"):
        actual = guard.recalibrate_threshold([*extras, b"not an image", *paths[::-1]], ood=examples * 2).calibration
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.02)
    assert len(actual.scores) == 40 and "122 that the guard was trained on" in caplog.text
    assert len(guard.recalibrate_threshold([*paths, tmp_path / "resized.png"]).calibration.scores) == 40


def test_examples_are_learned_and_kept_by_later_calibrations(guard, tmp_path):
    images, held_out = sample_images(60, 16), sample_images(200, 17)
    colors = [(200, 100, 40), (40, 110, 200)]  # near two of the classes
    first, second = (sample_images(110, 18, [color]) for color in colors)
    guard.recalibrate_threshold(images, ood=first[:10]).save(tmp_path)
    learned = Guard.load(tmp_path).recalibrate_threshold(images, ood=[second[:10], first[:10]])
    plain = guard.recalibrate_threshold(images)
    assert learned.detector.ood_example_count == 20 and guard.detector.ood_example_count == 0
    assert compute_acceptance(learned, held_out) > 0.88
    for ood_images in (first[10:], second[10:]):
        assert compute_acceptance(learned, ood_images) < compute_acceptance(plain, ood_images) - 0.1


def test_contamination_is_named_and_excluded_unless_confirmed(guard, tmp_path, caplog):
    clean = write_images(tmp_path / "id", sample_images(70, 19, gain=0.8))
    contaminants = [*map(str, write_images(tmp_path / "ood", sample_images(10, 20, [YELLOW, MAGENTA], 0.8)))]
    result = recalibrate_guard(guard, [clean, contaminants])
    assert len(set(contaminants) & set(result.suspect_names)) >= 9 >= len(result.suspect_names) - 2
    assert "contaminated" in caplog.text
    assert compute_acceptance(result.guard, sample_images(50, 21, [YELLOW, MAGENTA], 0.8)) < 0.1
    confirmed = recalibrate_guard(guard, [clean, contaminants], confirmed_paths=contaminants)
    assert not confirmed.suspect_names and confirmed.guard.calibration.threshold < result.guard.calibration.threshold


def test_low_group_is_found_where_the_tail_test_finds_only_half():
    rng = np.random.default_rng(0)
    references = norm.ppf(np.arange(1, 201) / 201)
    values = np.r_[norm.ppf(np.arange(1, 33) / 33, -3.7, 0.8), norm.ppf(np.arange(1, 49) / 49, -1, 0.6)]
    assert find_evident_ood(references, values, is_aligned=True).sum() < 20
    is_low = find_possible_ood(references, values, is_aligned=True)
    assert is_low[:32].sum() >= 26 and is_low[32:].sum() <= 3
    for count in (20, 80):
        assert sum(find_possible_ood(rng.normal(size=200), rng.normal(size=count), True).any() for _ in range(100)) <= 3


def test_low_group_is_reported_and_still_accepted(guard, caplog):
    """This dimming lowers the scores of one class most."""
    result = recalibrate_guard(guard, sample_images(80, 10, gain=0.6))
    assert "may be contaminated" in caplog.text and len(result.guard.calibration.scores) >= 78


def test_summary_mentions_learning_only_after_examples_were_learned(guard):
    images, examples = sample_images(20, 25, gain=0.8), sample_images(3, 26, [YELLOW], 0.8)
    measured, learned = (recalibrate_guard(guard, images, examples, adapt=adapt) for adapt in (False, True))
    results = measured, learned, recalibrate_guard(learned.guard, images)
    assert ["learned from" in " ".join(describe_recalibration(result)) for result in results] == [False, True, True]


def test_review_table_names_any_file_that_the_page_lists(tmp_path):
    names = ['a "b" ,c.png', "back\\slash.png", os.fsdecode(b"Pr\xfcfung.png"), "new\nline.png", " a.png", "a.png"]
    for path in (paths := [tmp_path / name for name in names]):
        path.touch()
    cells = [format_path(path).replace('"', '""') for path in paths]
    (table := tmp_path / "marks.csv").write_text("path,mark\n" + "".join(f'"{cell}" ,id\n' for cell in cells), "utf-8")
    assert read_review_table(table) == [(path, "id") for path in paths]


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_command_reads_review_table_and_its_output_calibrates_again(run_command, root, tmp_path, capsys, delimiter):
    images = write_images(tmp_path / "=née, 1", sample_images(30, 22, gain=0.8))
    examples = write_images(tmp_path / "ood", sample_images(4, 23, [YELLOW], 0.8))
    rows = [("path", "mark"), *((path, "") for path in images[2:]), *((path, "OOD") for path in examples)]
    rows += [(images[0], "id"), (f"'{images[1].relative_to(tmp_path)}", "Id")]
    text = "".join(f'"{path}"{delimiter}{mark}\r\n' for path, mark in rows)
    (table := tmp_path / "review.csv").write_text(text, "utf-8-sig", newline="")
    run_command("calibrate", root / "guard", table, "--out", tmp_path / "first", "--accept", 0.9)
    first, printed = Guard.load(tmp_path / "first"), capsys.readouterr().out
    assert (len(first.calibration.scores), first.calibration.accept, first.detector.ood_example_count) == (30, 0.9, 4)
    assert (
        "Estimated loss of detection" in printed and f"expected {first.calibration.expected_acceptance:.1%}" in printed
    )
    run_command("calibrate", tmp_path / "first", table, "--out", tmp_path / "second")
    np.testing.assert_allclose(Guard.load(tmp_path / "second").calibration.scores, first.calibration.scores, atol=0.01)
    assert len(next(first.explain(images[0])).neighbors) == 3


def test_bad_input_writes_nothing(run_failing_command, root, tmp_path):
    few, output = write_images(tmp_path / "few", sample_images(18, 24))[0].parent, tmp_path / "out"
    (tmp_path / "marks.csv").write_text(f"path,mark\n{few}/000.png,maybe\n")
    for arguments, expected in [
        ([few], "at least 19 distinct new ones, and there are 18"),
        ([root / "known"], "there are 0 without the 120 that the guard was trained on"),
        ([few, "--accept", 95], "below 1"),
        ([few, "--ood", tmp_path / "absent"], "There is no file or directory"),
        ([tmp_path / "marks.csv"], "line 2: 'maybe' is not a mark"),
    ]:
        assert expected in run_failing_command("calibrate", root / "guard", *arguments, "--out", output)
        assert not output.exists()
    description = (root / "guard" / "model.json").read_bytes()
    assert "exists already" in run_failing_command("calibrate", root / "guard", few, "--out", root / "guard")
    assert (root / "guard" / "model.json").read_bytes() == description


def test_stored_odin_guard_gets_conformal_threshold(caplog):
    stored, images = Guard.load(STORED_DIRECTORY / "format_1"), 0.8 * DIGITS[:39]
    with caplog.at_level(logging.INFO, "oodlab"):
        new_guard = stored.recalibrate_threshold(images, ood=1 - DIGITS[:5])
    assert new_guard.calibration.threshold == pytest.approx(np.sort(compute_scores(stored, images))[1], rel=1e-4)
    assert "cannot learn from OOD examples" in caplog.text and "cannot be estimated" in caplog.text


def test_images_that_are_nearly_all_rejected_get_a_warning(caplog):
    stored = Guard.load(STORED_DIRECTORY / "format_1_fitted")
    images = np.random.default_rng(0).uniform(0.2, 0.5, (20, 8, 8))
    stored.recalibrate_threshold(images)
    assert compute_acceptance(stored, images) == 0 and "rejects nearly all" in caplog.text


def test_stored_run_excludes_its_training_images(run_command, tmp_path):
    write_images(tmp_path / "digits", (255 * DIGITS[:100]).round().astype(np.uint8))
    run_command("calibrate", STORED_DIRECTORY / "format_1", tmp_path / "digits", "--out", tmp_path / "guard")
    assert 19 <= len(json.loads((tmp_path / "guard" / "model.json").read_text())["calibration"]["scores"]) < 70


def test_stored_auto_learns_examples_keeps_them_and_exports(run_command, tmp_path, onnxruntime):
    stored, flipped = Guard.load(STORED_DIRECTORY / "format_1_convolutional"), DIGITS[400:600, ::-1]
    plain = stored.recalibrate_threshold(DIGITS[:100])
    stored.recalibrate_threshold(DIGITS[:100], ood=flipped[:20]).save(tmp_path / "guard")
    learned = Guard.load(tmp_path / "guard").recalibrate_threshold(DIGITS[:100])
    assert learned.calibration.scores == pytest.approx(Guard.load(tmp_path / "guard").calibration.scores, abs=0.3)
    assert compute_acceptance(learned, flipped[20:]) < compute_acceptance(plain, flipped[20:]) - 0.03
    assert compute_acceptance(learned, DIGITS[100:400]) > compute_acceptance(plain, DIGITS[100:400]) - 0.05
    run_command("export", tmp_path / "guard", "--onnx", tmp_path / "guard.onnx")


def test_rare_class_offsets_count_toward_threshold():
    stored, offsets = Guard.load(STORED_DIRECTORY / "format_1_fitted"), RareClassOffsets()
    features = stored.scorer.shared_pass(torch.tensor(DIGITS[500:501, None]).float()).directions.double()
    offsets.mean, offsets.references, offsets.shrinkage = 0 * features[0], features, torch.zeros(1).double()
    offsets.components = features.T
    offsets.min_similarities, offsets.offsets = torch.tensor([-1.0]), torch.tensor([3.0]).double()
    calibration = replace(stored.calibration, scores=[score + 3 for score in stored.calibration.scores])
    with_offsets = Guard(stored.classifier, stored.detector_name, stored.detector, calibration, offsets=offsets)
    plain, raised = (each.recalibrate_threshold(DIGITS[100:140], ood=1 - DIGITS[:5]) for each in (stored, with_offsets))
    assert raised.calibration.threshold == pytest.approx(plain.calibration.threshold + 3)
    np.testing.assert_allclose(compute_scores(raised, DIGITS[40:50]), compute_scores(plain, DIGITS[40:50]) + 3)
