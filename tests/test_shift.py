"""Graded corruptions of the ID images."""

import json

import numpy as np
import pandas as pd
import pytest
from builders import read_results, read_scores
from sklearn.datasets import load_sample_images

from oodlab.data.io.arrays import ImageArrays
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.suite import Suite
from oodlab.data.transforms.corruptions import CORRUPTIONS, GRADES, Corruption
from oodlab.evaluation.bootstrap import compute_bootstrap_intervals
from oodlab.scoring.scorer import Scorer

SMALL_SHIFT_SUITE = ("ood=shift", "detectors=[msp]", "ood.corruptions=[noise,blur]", "ood.grades=[2,5]")


@pytest.fixture(scope="module")
def photos():
    return ImageArrays(np.stack([p[:, x : x + 400] for p in load_sample_images().images for x in (0, 120, 240)]))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("image_size", [8, 32, 224])
def test_corruption_error_increases_with_grade(photos, image_size, channels):
    clean = photos.build_image_set("id", Preprocessing.from_values(image_size, 0, 1, channels), prefer_resident=True)
    for corruption in CORRUPTIONS:
        mean_errors = [
            (Corruption(corruption, grade).apply_to(clean).read_pixels() - clean.read_pixels()).abs().mean()
            for grade in GRADES
        ]
        assert mean_errors[0] > 0.002 and (np.diff(mean_errors) > 0).all() and mean_errors[-1] < 0.3


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_is_independent_of_batch_and_subset(photos, corruption):
    clean, shift = photos.build_image_set("id", Preprocessing.from_values([20, 30], 0, 1)), Corruption(corruption, 3)
    corrupted, indices = shift.apply_to(clean), np.array([4, 1])
    assert corrupted.read_pixels(indices).equal(corrupted.read_pixels()[indices]) and corrupted.read_pixels(
        indices
    ).equal(shift.apply_to(clean.select_subset(indices)).read_pixels())
    assert (
        len({*clean.image_hashes, *corrupted.image_hashes, *Corruption(corruption, 4).apply_to(clean).image_hashes})
        == 18
    )


def test_noise_has_expected_sigma_and_is_independent():
    constant_images = ImageArrays(np.full((2, 64, 64, 1), [[[[127]]], [[[128]]]], np.uint8)).build_image_set(
        "id", Preprocessing.from_values(64, 0, 1, 1)
    )
    noise = (Corruption("noise", 3).apply_to(constant_images).read_pixels() - constant_images.read_pixels()).flatten(1)
    assert noise.std() == pytest.approx(0.1, rel=0.03) and abs(np.corrcoef(noise)[0, 1]) < 0.05


def test_shift_results_match_scores_at_guard_threshold(run_command, demo_run, tmp_path, capsys):
    run = run_command(
        "evaluate", f"run={demo_run}", "ood=shift", "detectors=[msp,odin]", "guard.detector=odin", out=tmp_path
    )
    table, sets = pd.read_csv(run / "shift.csv"), dict(list(read_scores(run).groupby("set")))
    threshold = json.loads((run / "guard" / "model.json").read_text())["calibration"]["threshold"]
    assert len(table) == 2 * 4 * 6 and len(sets) == 21
    for row in table.query("detector == 'odin'").itertuples():
        images = sets[f"{row.corruption}_{row.grade}" if row.grade else "id"]
        is_misclassified, accepted = images["prediction"] != sets["id"]["label"].to_numpy(), images["odin"] >= threshold
        expected = [
            100 - 100 * is_misclassified.mean(),
            100 - 100 * accepted.mean(),
            100 * is_misclassified[accepted].mean(),
        ]
        assert [row.accuracy, row.rejection_rate, row.error_among_accepted] == pytest.approx(expected, nan_ok=True)
    for text in (capsys.readouterr().out, (run / "report.html").read_text(encoding="utf-8")):
        assert "Shift by grade" in text and "clean calibration images" in text


def test_validation_split_scores_only_validation_images(run_command, demo_run, tmp_path, monkeypatch):
    scored_ids, score_set = [], Scorer.score_set
    monkeypatch.setattr(
        Scorer, "score_set", lambda self, images: scored_ids.extend(images.ids) or score_set(self, images)
    )
    run = run_command("evaluate", f"run={demo_run}", *SMALL_SHIFT_SUITE, "split=val", out=tmp_path)
    validation_ids = set(read_scores(run)["id"])
    assert validation_ids == set(map(str, scored_ids)) and validation_ids.isdisjoint(
        read_scores(demo_run).query("set == 'id'")["id"]
    )
    assert read_results(run).loc[("msp", "Average"), "n_out"] == 4 * len(validation_ids)
    assert pd.read_csv(run / "shift.csv").query("grade == 0")["rejection_rate"].between(4, 5).all()


def test_rates_are_nan_with_too_few_calibration_images(run_command, run_failing_command, demo_run, tmp_path, capsys):
    assert "any of noise, blur" in run_failing_command(
        "evaluate", f"run={demo_run}", "ood=shift", "ood.corruptions=[fog]", out=tmp_path
    )
    table = pd.read_csv(
        run_command("evaluate", f"run={demo_run}", *SMALL_SHIFT_SUITE, "limit=10", out=tmp_path) / "shift.csv"
    )
    assert table["rejection_rate"].isna().all() and table["accuracy"].notna().all()
    assert "too few for a threshold" in capsys.readouterr().out


def test_shifted_set_shares_id_resamples():
    table = pd.DataFrame(
        {"set": np.repeat(["id", "blur_1"], 50), "confidence": 0.5, "same": np.tile(np.arange(50.0), 2)}
    )
    row = compute_bootstrap_intervals(table, Suite("x", [], corruptions=["blur"], grades=[1])).iloc[0]
    assert row["low"] == row["high"] == 50
