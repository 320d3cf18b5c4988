"""Formats results as tables of strings, for the terminal, HTML, Markdown and LaTeX."""

from typing import NamedTuple

import pandas as pd

UNDEFINED = "n/a"
NOISE_TITLE = "Noise detection (a sanity check)"
MAX_ROW_COUNT = 40
OOD_COLUMNS = {
    "auroc": "AUROC",
    "aupr_in": "AUPR-In",
    "aupr_out": "AUPR-Out",
    "fpr95": "FPR95",
    "detection_error": "Det. error",
    "mean_probability": "Mean prob.",
}
MISCLASSIFICATION_COLUMNS = {
    "auroc": "AUROC",
    "aupr_in": "AUPR-Succ",
    "aupr_out": "AUPR-Err",
    "mean_probability": "Prob. if wrong",
    "test_error": "Error",
    "aurc": "AURC",
    "calibration_error": "ECE",
}


class Table(NamedTuple):
    """A titled table of formatted values. The first `label_column_count` columns of `data` identify a row."""

    title: str
    data: pd.DataFrame
    label_column_count: int
    note: str = ""

    @property
    def is_long(self) -> bool:
        return len(self.data) > MAX_ROW_COUNT


def format_number(value: float, digits: int = 1) -> str:
    return UNDEFINED if pd.isna(value) else f"{value:.{digits}f}"


def sort_by_set(rows: pd.DataFrame) -> pd.DataFrame:
    """Group the rows by set, keeping the order of first appearance."""
    return rows.iloc[pd.factorize(rows["set"])[0].argsort(kind="stable")]


def build_ood_table(results: pd.DataFrame) -> pd.DataFrame:
    rows = sort_by_set(results[results["task"] == "ood"])
    return pd.DataFrame({"OOD set": rows["set"], "Detector": rows["detector"]} | _format_columns(rows, OOD_COLUMNS))


def build_misclassification_table(results: pd.DataFrame) -> pd.DataFrame:
    rows = results[results["task"] == "misclassification"]
    return pd.DataFrame({"Detector": rows["detector"]} | _format_columns(rows, MISCLASSIFICATION_COLUMNS))


def describe_accuracy(results: pd.DataFrame, class_count: int, split: str) -> list[str]:
    row = results[results["task"] == "misclassification"].iloc[0]
    accuracy, chance = 100 - row["test_error"], 100 / class_count
    sample = f"{row['n_in'] + row['n_out']:,} {'validation' if split == 'val' else split} images"
    lines = [f"ID accuracy {accuracy:.2f}% (error {row['test_error']:.2f}%) on {sample}"]
    if class_count > 1 and accuracy < chance + min(chance, 10):
        lines.append(
            f"Warning: that is near chance ({chance:.1f}%), so the metrics below are not meaningful. "
            "Check the weights, the mean and std, and the order of the classes."
        )
    return lines


def _format_columns(rows: pd.DataFrame, columns: dict[str, str]) -> dict[str, pd.Series]:
    formatted_columns = {}
    for metric, title in columns.items():
        digits = 2 if metric in ("auroc", "test_error", "aurc") else 1
        text = [format_number(value, digits) for value in rows[metric]]
        if f"{metric}_base" in rows:
            title += " /base"
            pairs = zip(text, rows[f"{metric}_base"], strict=True)
            text = [value if value == UNDEFINED else f"{value} /{base:3.0f}" for value, base in pairs]
        formatted_columns[title] = pd.Series(text, rows.index, dtype=str)
    return formatted_columns
