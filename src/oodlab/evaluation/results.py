"""Converts the score table (one row per image) to the results table (one row per detector and set, in percent)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from oodlab.data.image_set import ImageSet
from oodlab.data.splits import ID_SET
from oodlab.data.suite import AVERAGE, FAR, NEAR, POOLED, Suite, select_set_names
from oodlab.evaluation.metrics import compute_aurc, compute_calibration_error, compute_detection_metrics
from oodlab.scoring.scorer import Scores

IMAGE_COLUMNS = ["set", "id", "label", "prediction", "confidence"]


def build_score_table(images: ImageSet, scores: Scores) -> pd.DataFrame:
    """`label` and `prediction` index the classifier's classes. An OOD image has the label -1."""
    labels = -1 if images.labels is None else images.labels
    columns = (images.name, list(map(str, images.ids.tolist())), labels, scores.prediction, scores.confidence)
    return pd.DataFrame(dict(zip(IMAGE_COLUMNS, columns, strict=True)) | scores.by_detector)


def get_detector_names(scores: pd.DataFrame) -> list[str]:
    return [name for name in scores.columns if name not in IMAGE_COLUMNS]


def select_id_rows(scores: pd.DataFrame) -> pd.DataFrame:
    return scores[scores["set"] == ID_SET]


def is_correct(scores: pd.DataFrame) -> np.ndarray:
    return (scores["label"] == scores["prediction"]).to_numpy()


def group_by_set(scores: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {str(name): rows for name, rows in scores.groupby("set", sort=False)}


def split_id_and_ood(scores: pd.DataFrame, suite: Suite) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """Return the ID rows that `suite.id_images` selects, and the rows of each OOD set by name."""
    sets = group_by_set(scores)
    id_rows = sets.pop(ID_SET)
    return id_rows[is_correct(id_rows)] if suite.id_images == "correct" else id_rows, sets


def get_set_groups(names: Sequence[str], suite: Suite) -> dict[str, list[str]]:
    """Return the names of the sets that each mean row (Near, Far, Average) averages."""
    member_names = (select_set_names(suite.test, members) for members in (suite.near, suite.far))
    near, far = ([name for name in names if name in members] for members in member_names)
    groups = {NEAR: near, FAR: far, AVERAGE: list(names)} if len(names) > 1 else {}
    return {group: members for group, members in groups.items() if members}


def select_overall_rows(rows: pd.DataFrame, keys: Sequence[str] = ("detector",)) -> pd.DataFrame:
    """Return, for each value of `keys`, the rows of the mean over OOD sets, or of the only OOD set. Order is kept."""
    ood_rows = rows[~rows["set"].isin([ID_SET, POOLED])]
    is_average = ood_rows["set"] == AVERAGE
    has_average = ood_rows.assign(is_average=is_average).groupby(list(keys))["is_average"].transform("any")
    return ood_rows[is_average | ~has_average]


def compute_ood_results(scores: pd.DataFrame, suite: Suite) -> pd.DataFrame:
    id_rows, ood_sets = split_id_and_ood(scores, suite)
    pooled_rows = scores[scores["set"] != ID_SET]
    rows: list[dict[str, Any]] = []
    for detector in get_detector_names(scores):
        result_by_set = {
            name: _compute_result_row(detector, "ood", name, id_rows, ood_rows) for name, ood_rows in ood_sets.items()
        }
        rows += result_by_set.values()
        for group, members in get_set_groups(list(ood_sets), suite).items():
            table = pd.DataFrame([result_by_set[name] for name in members])
            means = table.select_dtypes(float).mean().to_dict()
            rows.append(
                result_by_set[members[0]] | means | {"set": group, "n_out": table["n_out"].sum(), "kind": "mean"}
            )
        if ood_sets:
            rows.append(_compute_result_row(detector, "ood", POOLED, id_rows, pooled_rows) | {"kind": "pooled"})
    return pd.DataFrame(rows)


def compute_misclassification_results(scores: pd.DataFrame) -> pd.DataFrame:
    """Correct predictions are the positives, so `aupr_in` is AUPR-Succ and `aupr_out` is AUPR-Err."""
    id_rows = select_id_rows(scores)
    correct = is_correct(id_rows)
    return pd.DataFrame(
        _compute_result_row(detector, "misclassification", ID_SET, id_rows[correct], id_rows[~correct])
        | {
            "test_error": 100 * (1 - correct.mean()),
            "aurc": 100 * compute_aurc(id_rows[detector].to_numpy(), correct),
            "calibration_error": 100 * compute_calibration_error(id_rows["confidence"].to_numpy(), correct),
        }
        for detector in get_detector_names(scores)
    )


def _compute_result_row(
    detector: str, task: str, name: str, positives: pd.DataFrame, negatives: pd.DataFrame
) -> dict[str, Any]:
    metrics = compute_detection_metrics(positives[detector].to_numpy(), negatives[detector].to_numpy())
    metrics["mean_probability"] = negatives["confidence"].mean()
    row_keys = {"detector": detector, "task": task, "set": name, "n_in": len(positives), "n_out": len(negatives)}
    return row_keys | {metric: 100 * value for metric, value in metrics.items()} | {"kind": "set"}
