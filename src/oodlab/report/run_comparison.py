"""Summarizes the rows of several runs: the mean and standard deviation of each method over its replicates."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import pandas as pd

from oodlab.data.class_names import format_name_list
from oodlab.data.suite import AVERAGE, FAR, NEAR
from oodlab.report.dot_plot import plot_estimates
from oodlab.report.plotting import ReportFigure
from oodlab.report.tables import MAX_ROW_COUNT, MISCLASSIFICATION_COLUMNS, OOD_COLUMNS, UNDEFINED, Table, sort_by_set

METHOD_KEYS = ["group", "detector"]
REPLICATE_KEYS = [*METHOD_KEYS, "replicate"]
OOD_HEADINGS = OOD_COLUMNS | {"fpr95_ood_positive": "FPR95 (OOD pos.)", "detection_error_95": "Det. error at 95%"}
METRICS = [*(OOD_HEADINGS | MISCLASSIFICATION_COLUMNS), "aupr_in_base", "aupr_out_base"]
HEADINGS = {"set": "OOD set", "group": "Run", "detector": "Detector", "seeds": "Seeds"}


class Comparison(NamedTuple):
    """The methods that were tested on the same ID images.

    Attributes:
        rows: One row per method, replicate and set, including the means over sets.
        summary: One row per method and set, with each metric's mean and sample standard deviation.
        averaged_sets: The OOD sets that every replicate of every method was tested on. Means cover only these.
        notes: What a reader must know about the means.
    """

    test: str
    rows: pd.DataFrame
    summary: pd.DataFrame
    averaged_sets: list[str]
    notes: list[str]

    def rank_methods(self) -> pd.DataFrame:
        """Return each method's row for the mean over `averaged_sets`, by descending AUROC."""
        names = [AVERAGE] if len(self.averaged_sets) > 1 else self.averaged_sets
        rows = self.summary[self.summary["set"].isin(names) & ~self.summary["is_in_sample"]]
        return rows.dropna(subset="auroc").sort_values("auroc", ascending=False, kind="stable")


def compare_methods(test: str, rows: pd.DataFrame) -> Comparison:
    """`rows` are those of one test. A replicate that was scored on a set more than once counts once."""
    set_rows = rows.query("task == 'ood' and kind == 'set'")
    counts = set_rows.drop_duplicates([*REPLICATE_KEYS, "set"]).groupby("set", sort=False).size()
    is_common = counts == len(set_rows.drop_duplicates(REPLICATE_KEYS))
    averaged_sets, omitted_sets = counts.index[is_common].tolist(), counts.index[~is_common].tolist()
    pools_common_sets = set_rows.groupby("run").filter(lambda each: each["set"].isin(averaged_sets).all())["run"]
    rows = rows[(rows["kind"] != "pooled") | rows["run"].isin(pools_common_sets)]
    difficulties = set_rows[set_rows["difficulty"] != ""].groupby("set")["difficulty"].first()
    rows = rows.drop_duplicates([*REPLICATE_KEYS, "task", "set"])
    rows = rows.assign(difficulty=[difficulties.get(name, "") for name in rows["set"]])
    rows = pd.concat([rows, *_average_over_sets(rows[rows["set"].isin(averaged_sets)])], ignore_index=True)

    notes = []
    if omitted_sets:
        scope = f"Means cover only {format_name_list(averaged_sets)}" if averaged_sets else "There are no means"
        notes.append(f"{scope}: not every run was tested on {format_name_list(omitted_sets)}.")
    if in_sample := rows["detector"][rows["is_in_sample"]].unique().tolist():
        notes.append(f"Not ranked, since it was fitted to these images: {format_name_list(in_sample)}.")
    return Comparison(test, rows, _summarize_replicates(rows).assign(test=test), averaged_sets, notes)


def format_run_title(config: Mapping[str, Any]) -> str:
    return f"{format_model_name(config['model'])} on {format_dataset_name(config['data'])}"


def format_model_name(model: Mapping[str, Any]) -> str:
    return model["name"] or (model["target"] or model["architecture"]).replace(":", ".").rpartition(".")[2]


def format_dataset_name(data: Mapping[str, Any]) -> str:
    is_path = data["name"] in ("folder", "lists") and data["path"]
    return "/".join(PurePath(data["path"]).parts[-2:]) if is_path else data["name"]


def build_summary_tables(comparison: Comparison) -> list[Table]:
    ood, errors = (comparison.summary.query(f"task == '{task}'") for task in ("ood", "misclassification"))
    tables = {
        "Ranking by mean AUROC": _build_ranking_table(comparison),
        "OOD detection": _format_table(
            sort_by_set(ood.sort_values("kind", ascending=False, kind="stable")), OOD_HEADINGS, "set"
        ),
        "Misclassification detection": _format_table(errors, MISCLASSIFICATION_COLUMNS),
    }
    note = "In percent: the mean ± the standard deviation over seeds."
    return [
        Table(f"{title} on {comparison.test}", data, list(data).index("Seeds"), note)
        for title, data in tables.items()
        if len(data)
    ]


def describe_comparison(comparison: Comparison) -> list[str]:
    sets = format_name_list(comparison.averaged_sets)
    findings = [
        f"On {comparison.test} against {sets}, the highest mean AUROC is {row.auroc:.1f}, by {row.detector} "
        f"with {row.group}."
        for row in comparison.rank_methods().head(1).itertuples()
    ]
    return [*findings, *comparison.notes]


def plot_summary(comparison: Comparison) -> list[ReportFigure]:
    if (ranked := comparison.rank_methods()).empty:
        return []
    caption = "Bars are one standard deviation over seeds."
    if len(rows := ranked.head(MAX_ROW_COUNT)) < len(ranked):
        caption += f" These are the best {len(rows)} of {len(ranked)}."
    labels = rows["detector"] if rows["group"].nunique() == 1 else rows["detector"] + ": " + rows["group"]
    points = [
        rows.assign(
            label=labels,
            set=AVERAGE,
            metric=metric,
            value=rows[metric],
            low=rows[metric] - std,
            high=rows[metric] + std,
        )
        for metric, std in (("auroc", rows["auroc_std"]), ("fpr95", rows["fpr95_std"]))
    ]
    return [plot_estimates(ReportFigure("summary", "Averaged over the OOD sets", caption), pd.concat(points))]


def _average_over_sets(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Return each replicate's Near, Far and Average rows. One set alone has none, as in results.csv."""
    if rows["set"].nunique() < 2:
        return []
    members = {name: rows[rows["difficulty"] == name] for name in (NEAR, FAR)} | {AVERAGE: rows}
    keys = [*REPLICATE_KEYS, "recipe", "network", "task", "is_in_sample"]
    return [
        each.groupby(keys, sort=False)[METRICS].mean().reset_index().assign(set=name, kind="mean", difficulty="")
        for name, each in members.items()
        if len(each)
    ]


def _summarize_replicates(rows: pd.DataFrame) -> pd.DataFrame:
    grouped = rows.groupby(["group", "task", "set", "detector"], sort=False)
    std = grouped[METRICS].std().add_suffix("_std")
    parts = [grouped.size().rename("seeds"), grouped[METRICS].mean(), std, grouped[["kind", "is_in_sample"]].first()]
    return pd.concat(parts, axis=1).reset_index()


def _build_ranking_table(comparison: Comparison) -> pd.DataFrame:
    ranked, summary = comparison.rank_methods(), comparison.summary
    table = _format_table(ranked, {"auroc": "AUROC", "fpr95": "FPR95"})
    for name in (NEAR, FAR):
        if len(set_rows := summary[summary["set"] == name]):
            rows = ranked[METHOD_KEYS].merge(set_rows, "left", METHOD_KEYS)
            headings = {"auroc": f"{name} AUROC", "fpr95": f"{name} FPR95"}
            table[list(headings.values())] = _format_table(rows, headings)[list(headings.values())].to_numpy()
    return table


def _format_table(rows: pd.DataFrame, metrics: dict[str, str], *leading_keys: str) -> pd.DataFrame:
    names = {key: HEADINGS[key] for key in (*leading_keys, *METHOD_KEYS, "seeds")}
    table = rows[list(names)].astype(str).rename(columns=names)
    for metric, heading in metrics.items():
        table[heading] = list(map(format_estimate, rows[metric], rows[f"{metric}_std"], strict=True))
    return table


def format_estimate(mean: float, std: float) -> str:
    return UNDEFINED if pd.isna(mean) else f"{mean:.2f}" + ("" if pd.isna(std) else f" ± {std:.2f}")
