from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from oodlab.data.suite import Suite
from oodlab.evaluation.metrics import compute_aurc, compute_calibration_error, compute_detection_metrics
from oodlab.evaluation.results import compute_misclassification_results, compute_ood_results, select_overall_rows

score_values = st.one_of(
    st.integers(-3, 3).map(float), st.floats(-1e300, 1e300), st.floats(18, 21), st.floats(0.1, 0.1001)
)
score_arrays = st.lists(score_values, min_size=1, max_size=60).map(np.array)


def compute_reference_rates(id_scores, ood_scores):
    thresholds = sorted({*id_scores, *ood_scores}, reverse=True)
    return [
        (Fraction(int((id_scores >= threshold).sum()), len(id_scores)), (ood_scores >= threshold).mean())
        for threshold in thresholds
    ]


def find_rates_at_95_tpr(id_scores, ood_scores):
    return next((tpr, fpr) for tpr, fpr in compute_reference_rates(id_scores, ood_scores) if tpr >= Fraction(95, 100))


@given(score_arrays, score_arrays)
def test_auroc_and_aupr_match_scikit_learn(id_scores, ood_scores):
    is_id, values = np.r_[np.ones(len(id_scores)), np.zeros(len(ood_scores))], np.r_[id_scores, ood_scores]
    metrics = compute_detection_metrics(id_scores, ood_scores)
    assert metrics["auroc"] == pytest.approx(roc_auc_score(is_id, values))
    assert metrics["aupr_in"] == pytest.approx(average_precision_score(is_id, values))
    assert metrics["aupr_out"] == pytest.approx(average_precision_score(1 - is_id, -values))
    assert (metrics["aupr_in_base"], metrics["aupr_out_base"]) == pytest.approx((is_id.mean(), 1 - is_id.mean()))


@given(score_arrays, score_arrays)
def test_rates_match_exhaustive_threshold_search(id_scores, ood_scores):
    metrics, (tpr, fpr) = compute_detection_metrics(id_scores, ood_scores), find_rates_at_95_tpr(id_scores, ood_scores)
    assert metrics["fpr95"] == pytest.approx(fpr)
    assert metrics["fpr95_ood_positive"] == pytest.approx(find_rates_at_95_tpr(-ood_scores, -id_scores)[1])
    assert metrics["detection_error_95"] == pytest.approx((1 - tpr + fpr) / 2)
    assert metrics["detection_error"] == pytest.approx(
        min((1 - tpr + fpr) / 2 for tpr, fpr in compute_reference_rates(id_scores, ood_scores))
    )


@given(st.lists(st.tuples(score_values, st.booleans()), min_size=1, max_size=50))
def test_aurc_equals_mean_risk(pairs):
    values, correct = map(np.array, zip(*pairs, strict=True))
    assert compute_aurc(values, correct) == pytest.approx(np.mean([(~correct[values >= v]).mean() for v in values]))


@given(st.lists(st.tuples(st.integers(1, 97).map(lambda n: n / 97), st.booleans()), min_size=1, max_size=50))
def test_calibration_error_matches_binned_reference(pairs):
    confidence, correct = map(np.array, zip(*pairs, strict=True))
    bins = np.minimum(confidence * 15, 14).astype(int)
    expected = sum(abs((confidence - correct)[bins == b].sum()) for b in range(15)) / len(pairs)
    assert compute_calibration_error(confidence, correct) == pytest.approx(expected, abs=1e-6)


def test_fpr95_threshold_is_exact_at_19_of_20():
    assert compute_detection_metrics(np.arange(20.0), np.array([0.5]))["fpr95"] == 0


@pytest.fixture
def score_table():
    rows = [("id", 0, 0, 0.9), ("id", 1, 1, 0.8), ("id", 1, 0, 0.3), ("a", -1, 0, 0.5), *[("b", -1, 0, 0.85)] * 3]
    score_table = pd.DataFrame(rows, columns=["set", "label", "prediction", "confidence"])
    return score_table.assign(msp=score_table["confidence"])


def test_pooled_row_weights_images_and_mean_rows_weight_sets(score_table):
    rows = compute_ood_results(score_table, Suite("x", [], near=["a"], far=["b"])).set_index("set")
    expected = {"a": 2 / 3, "b": 1 / 3, "Near": 2 / 3, "Far": 1 / 3, "Average": 1 / 2, "All": 5 / 12}
    assert (rows["auroc"] / 100).to_dict() == pytest.approx(expected)
    assert rows.loc["All", ["n_in", "n_out", "mean_probability"]].tolist() == pytest.approx([3, 4, 76.25])


def test_correct_only_protocol_excludes_misclassified_images(score_table):
    row = compute_ood_results(score_table, Suite("x", [], id_images="correct")).iloc[0]
    assert (row["n_in"], row["auroc"]) == (2, 100)


def test_misclassification_metrics_are_nan_without_errors(score_table):
    row = compute_misclassification_results(score_table.drop(2)).iloc[0]
    assert row[["auroc", "aupr_out", "fpr95", "mean_probability"]].isna().all()
    assert (row["test_error"], row["aurc"]) == (0, 0)


def test_overall_row_is_the_mean_or_the_only_set(score_table):
    tables = {"two_sets": score_table, "one_set": score_table.query("set != 'b'")}
    results = pd.concat(
        pd.concat([compute_ood_results(table, Suite("x", [])), compute_misclassification_results(table)]).assign(
            run=name
        )
        for name, table in tables.items()
    )
    overall_rows = select_overall_rows(results, ["run", "detector"])
    assert overall_rows[["run", "set"]].values.tolist() == [["two_sets", "Average"], ["one_set", "a"]]
