"""The guard's acceptance rates, and how the report and the terminal present them."""

import html
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.metrics import confusion_matrix

import oodlab
from oodlab.data.image_set import ImageSet
from oodlab.data.io.arrays import ImageArrays
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.suite import Suite
from oodlab.data.user_images import open_user_dataset
from oodlab.evaluation.guard_metrics import Rate, compute_guard_summary, get_unknown_class_names
from oodlab.report.confusion_matrix import build_confusion_table
from oodlab.report.guard_advice import recommend_actions
from oodlab.report.guard_section import build_guard_section, describe_guard
from oodlab.report.html_page import Page

SHORT_TRAINING = ("data=folder", "model=mlp", "model.size=8", "trainer.max_epochs=5", "cache.max_gb=0")


def build_summary(id_counts, ood_counts, class_names=("cat", "dog")):
    """`id_counts` has rows of (label, prediction, accepted, total); `ood_counts` maps a name to (accepted, total)."""
    groups = [("id", *row) for row in id_counts] + [(name, -1, 0, *counts) for name, counts in ood_counts.items()]
    rows = [(*keys, index < accepted) for *keys, accepted, total in groups for index in range(total)]
    scores = pd.DataFrame(rows, columns=["set", "label", "prediction", "accepted"])
    return compute_guard_summary(
        scores,
        scores.pop("accepted").to_numpy(),
        detector="auto",
        target_acceptance=0.95,
        calibration_image_count=100,
        class_names=class_names,
        ood_sets=[ImageSet.from_array(name, np.zeros((total, 1, 1, 1))) for name, (_, total) in ood_counts.items()],
        noise_set_names=["uniform"],
    )


def read_headline(run_directory):
    page = (run_directory / "report.html").read_text(encoding="utf-8")
    return html.unescape(re.search(r"<p>(.*?)</p>", page)[1])


GOOD_ID, GOOD_OOD = [(0, 0, 190, 200), (1, 1, 190, 200)], {"birds": (5, 200)}


def test_interval_matches_published_wilson_values():
    # The examples of Newcombe (1998), Statistics in Medicine 17:857.
    assert Rate(81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert Rate(0, 20).interval == pytest.approx((0, 0.1611), abs=1e-4)


def test_headline_pools_real_sets_and_excludes_noise():
    summary = build_summary(GOOD_ID, {"birds": (10, 100), "foxes": (50, 100), "uniform": (0, 1000)})
    headline, hardest_set, _ = describe_guard(summary)
    assert re.findall(r"([\d.]+)% \[.*?\] of (\d+)", headline) == [("95.0", "400"), ("30.0", "200")]
    assert "“foxes”, with 50.0%" in hardest_set


def test_estimate_is_labeled_and_yields_to_a_measurement():
    untested, tested = (
        replace(build_summary(GOOD_ID, sets), held_out_class_acceptance=0.43, id_source="out-of-fold")
        for sets in ({"uniform": (0, 50)}, GOOD_OOD)
    )
    headline, estimate, _ = describe_guard(untested)
    assert "out-of-fold images, and was not tested on real OOD" in headline and "estimate, it accepts 43%" in estimate
    assert "estimated to accept many" in recommend_actions(untested)[1]
    assert "43%" not in " ".join(describe_guard(tested)) and not recommend_actions(tested)


def test_user_set_named_like_noise_is_real(tmp_path):
    (directory := tmp_path / "gaussian").mkdir()
    arrays = {"uniform": np.zeros((1, 8, 8))}
    suite = Suite("x", [str(directory), "uniform", "static"], recipes={"static": "gaussian_unclipped"}, arrays=arrays)
    assert suite.noise_set_names == ["static"]


@pytest.mark.parametrize(
    ("id_counts", "ood_counts", "expected"),
    [
        (GOOD_ID, {"uniform": (0, 50)}, "ood.test="),
        (GOOD_ID, GOOD_OOD | {"uniform": (30, 50)}, "accepts noise: “uniform” (30 of 50)"),
        (GOOD_ID, {"birds": (90, 200)}, "ood.validation="),
        (GOOD_ID, {"birds": (0, 2000), "foxes": (40, 50)}, "especially “foxes” (40 of 50)"),
        ([(0, 0, 160, 200), (1, 1, 160, 200)], GOOD_OOD, "rejects more ID images"),
        ([(0, 0, 385, 400), (1, 1, 3, 10)], GOOD_OOD, "too few images of “dog” (3 of 10)"),
        ([*GOOD_ID, (1, 0, 95, 100)], GOOD_OOD, "“dog” predicted as “cat”"),
        (GOOD_ID, {"birds": (1, 8)}, "only 8 OOD images"),
    ],
)
def test_each_poor_result_gets_only_its_recommendation(id_counts, ood_counts, expected):
    (recommendation,) = recommend_actions(build_summary(id_counts, ood_counts))
    assert expected in recommendation


def test_sampling_noise_in_many_small_classes_gets_no_recommendation():
    accepted_counts = np.random.default_rng(0).binomial(5, 0.95, 1000)
    id_counts = [(label, label, count, 5) for label, count in enumerate(accepted_counts)]
    assert accepted_counts.min() <= 3
    assert not recommend_actions(build_summary(id_counts, GOOD_OOD, [*map(str, range(1000))]))


@pytest.mark.parametrize("class_count", [3, 1000])
def test_confusion_table_matches_scikit_learn(class_count):
    rng, class_names = np.random.default_rng(0), [*map(str, range(class_count))]
    labels = np.r_[rng.integers(class_count, size=3000), [class_count - 1] * 9]
    predictions = np.where(rng.random(len(labels)) < 0.8, labels, rng.integers(class_count, size=len(labels)))
    predictions[-9:] = class_count - 2
    summary = build_summary([(*pair, 1, 1) for pair in zip(labels, predictions, strict=True)], {}, class_names)
    table = build_confusion_table(summary.confusion, class_names)
    indices, expected = table.index.astype(int), confusion_matrix(labels, predictions, labels=range(class_count))
    assert len(table) == min(class_count, 20) and {class_count - 1, class_count - 2} <= set(indices)
    np.testing.assert_array_equal(table.iloc[:, : len(table)], expected[np.ix_(indices, indices)])
    np.testing.assert_array_equal(table.sum(axis=1), expected[indices].sum(1))


def test_one_class_has_no_confusion_matrix_or_class_table():
    section = build_guard_section(build_summary([(0, 0, 95, 100)], GOOD_OOD, ["good"]))
    assert not section.figures and [table.title for table in section.tables] == ["OOD images by set"]


def test_class_table_lists_lowest_acceptance_first_and_escapes_names():
    summary = build_summary([(0, 0, 385, 400), (1, 1, 2, 8), (1, 0, 1, 2)], GOOD_OOD, ["cat", "`<b>", "untested"])
    section = build_guard_section(summary)
    rows = [[value.split()[0] for value in row] for row in section.tables[0].data.values]
    assert rows == [["`<b>", "10", "30.0", "80.0"], ["cat", "400", "96.2", "100.0"], ["untested", "0", "n/a", "n/a"]]
    assert "<b>" not in Page("title", [], recommend_actions(summary), sections=[section]).render_html()


def test_top_level_subdirectories_are_unknown_classes():
    images = ImageSet.from_array("ood", np.zeros((3, 1, 1, 1)))
    nested, flat = ["ood/fox/a/1.png", "ood/fog/2.png", "ood/3.png"], ["ood/1.png", "ood/2.png", "ood/3.png"]
    assert get_unknown_class_names(replace(images, ids=np.array(nested, object))).tolist() == ["fox", "fog", "."]
    assert get_unknown_class_names(replace(images, ids=np.array(flat, object))) is None
    assert get_unknown_class_names(images) is None


@pytest.fixture(scope="module")
def digit_directory(tmp_path_factory):
    root, digits = tmp_path_factory.mktemp("digits"), load_digits()
    for index, (image, label) in enumerate(zip(digits.images[:700], digits.target, strict=False)):
        if label < 5:
            (root / f"digit_{label}").mkdir(exist_ok=True)
            Image.fromarray((image * 15).astype(np.uint8)).save(root / f"digit_{label}" / f"{index}.png")
    return root


def test_reported_rates_match_saved_guard(run_command, digit_directory, tmp_path, capsys):
    overrides = ("detectors=[msp]", "guard.accept=0.8", "data.unknown_classes=[digit_3,digit_4]")
    run_command("train", *SHORT_TRAINING, f"data.path={digit_directory}", *overrides, out=tmp_path)
    scores = pd.read_parquet(tmp_path / "scores.parquet").query("set in ['id', 'unknown_classes']")
    scores["accepted"] = [
        verdict.verdict == "known" for verdict in oodlab.Guard.load(tmp_path).predict([*scores["id"]])
    ]
    expected = [(f"{100 * rows.mean():.1f}", str(len(rows))) for _, rows in scores.groupby("set")["accepted"]]
    headline, stdout = read_headline(tmp_path), capsys.readouterr().out
    assert re.findall(r"([\d.]+)% \[.*?\] of (\d+)", headline) == expected
    assert headline in stdout and stdout.split()[:2] == ["ID", "accuracy"]
    page_text = " ".join(re.sub(r"<.*?>", " ", (tmp_path / "report.html").read_text(encoding="utf-8")).split())
    for name, rows in scores.groupby(scores["id"].str.extract(r"(digit_\d)")[0])["accepted"]:
        assert re.search(rf"{name} (unknown_classes )?{len(rows)} {100 * rows.mean():.1f} \[", page_text)
    assert f"unknown_classes: the guard accepts {scores.query('label < 0')['accepted'].sum()} of" in page_text


def test_unknown_classes_of_arrays_keep_their_names():
    images, labels = np.random.default_rng(0).integers(256, size=(90, 8, 8, 1), dtype=np.uint8), np.arange(90) % 3
    dataset = open_user_dataset(ImageArrays(images, labels, ["a", "b", "c"]), 0, ["a", "c"], trained_elsewhere=False)
    (unknown,) = dataset.split(Preprocessing.from_values(8, 0, 1, 1)).unknown
    subset = unknown.take_first(20)
    assert get_unknown_class_names(subset).tolist() == ["abc"[index % 3] for index in subset.ids]


def test_noise_is_not_reported_as_ood(run_command, digit_directory, tmp_path, capsys):
    run_command(
        "train", *SHORT_TRAINING, f"data.path={digit_directory}", "detectors=[msp,energy,entropy]", out=tmp_path
    )
    headline, stdout = read_headline(tmp_path), capsys.readouterr().out
    assert headline.count("%") == 1 and headline.endswith("was not tested on real OOD images.") and headline in stdout
    for text in (stdout, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "ood.test=" in text and "Ranking" not in text and "highest AUROC" not in text
