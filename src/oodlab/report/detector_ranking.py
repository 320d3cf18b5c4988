"""Presents the bootstrap intervals: the detector ranking as tables, a figure and summary sentences."""

import pandas as pd

from oodlab.data.suite import AVERAGE, MEANS, Suite
from oodlab.evaluation.bootstrap import RESAMPLE_COUNT
from oodlab.evaluation.results import get_detector_names, select_overall_rows
from oodlab.report.dot_plot import plot_estimates
from oodlab.report.html_page import Section
from oodlab.report.plot_selection import MAX_UNRANKED_DETECTOR_COUNT
from oodlab.report.plotting import ReportFigure
from oodlab.report.tables import NOISE_TITLE, OOD_COLUMNS, Table, build_ood_table, sort_by_set


def build_detection_section(intervals: pd.DataFrame, results: pd.DataFrame, suite: Suite) -> Section:
    """Compare the detectors. They are not ranked on noise alone."""
    title = "Detectors compared"
    if intervals.empty:
        return Section(title)
    set_names = results.loc[(results["task"] == "ood") & (results["kind"] == "set"), "set"].unique().tolist()
    is_noise_only = suite.is_noise_only(set_names)
    table_title = NOISE_TITLE if is_noise_only else "OOD detection"
    note = f"In percent, against {suite.id_subset}. Brackets are 95% intervals from {RESAMPLE_COUNT} paired resamples."
    legend = "A base is a random detector's AUPR. All pools the sets; Near, Far and Average are means over sets."
    tables = [
        Table(table_title, build_interval_table(intervals), 2, note),
        Table(f"{table_title}: more metrics", build_ood_table(results), 2, legend),
    ]
    if is_noise_only:
        return Section(title, ["Only noise was tested, which does not predict the results on real OOD images."], tables)
    findings = describe_best_detector(intervals, not set(set_names).isdisjoint(suite.noise_set_names))
    if intervals["detector"].nunique() <= MAX_UNRANKED_DETECTOR_COUNT and not tables[0].is_long:
        return Section(title, findings, tables)
    ranked = rank_detectors(intervals)
    ranking_table = Table("Ranking by mean AUROC", build_ranking_table(ranked), 1, note)
    return Section(title, findings, [ranking_table, *tables], [plot_ranking(ranked)])


def build_interval_table(intervals: pd.DataFrame) -> pd.DataFrame:
    rows = sort_by_set(intervals.drop_duplicates(["set", "detector"]))
    table = pd.DataFrame({"OOD set": rows["set"].tolist(), "Detector": rows["detector"].tolist()})
    for metric, metric_rows in intervals.groupby("metric"):
        title = OOD_COLUMNS[str(metric)]
        table[title] = [_format_interval(row) for row in metric_rows.itertuples()]
        gains = ["" if row.detector == "msp" else _format_gain(row) for row in metric_rows.itertuples()]
        if any(gains):
            table[f"{title} minus MSP's"] = gains
    return table


def rank_detectors(intervals: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the means over sets, or of the only set, by descending overall AUROC."""
    overall_rows = select_overall_rows(intervals)
    auroc = overall_rows[overall_rows["metric"] == "auroc"].set_index("detector")["value"]
    rows = intervals[intervals["set"].isin([*MEANS, *overall_rows["set"]])]
    return rows.sort_values("detector", key=lambda names: -names.map(auroc), kind="stable")


def build_ranking_table(ranked: pd.DataFrame) -> pd.DataFrame:
    columns = {
        f"{name} {OOD_COLUMNS[metric]}": [_format_interval(row) for row in metric_rows.itertuples()]
        for (name, metric), metric_rows in ranked.groupby(["set", "metric"], sort=False)
    }
    return pd.DataFrame({"Detector": ranked["detector"].unique()} | columns)


def plot_ranking(ranked: pd.DataFrame) -> ReportFigure:
    caption = "A higher AUROC and a lower FPR95 are better. Bars are 95% intervals."
    return plot_estimates(
        ReportFigure("ranking", "Detectors ranked", caption), ranked.rename(columns={"detector": "label"})
    )


def describe_best_detector(intervals: pd.DataFrame, includes_noise: bool) -> list[str]:
    """Describe the best detector: its overall metrics, its difference from MSP, and its worst OOD set."""
    overall_set = select_overall_rows(intervals)["set"].iloc[0]
    auroc, fpr95 = (
        intervals[intervals["metric"] == metric].set_index(["set", "detector"]) for metric in ("auroc", "fpr95")
    )
    best = auroc.loc[overall_set, "value"].idxmax()
    row, best_fpr95 = auroc.loc[(overall_set, best)], fpr95.loc[(overall_set, best), "value"]
    scope = "averaged over the OOD sets" if overall_set == AVERAGE else f"on the set “{overall_set}”"
    scope += ", noise included" * includes_noise
    subject = f"{best} has the highest AUROC," if len(auroc.loc[overall_set]) > 1 else f"{best} has an AUROC of"
    findings = [f"{subject} {row.value:.1f} {scope}. Its FPR95 is {best_fpr95:.1f}%."]
    if best != "msp":
        qualifier = "" if row.gain_low > 0 or row.gain_high < 0 else ", which is not statistically significant"
        findings.append(f"Its AUROC differs from MSP's by {_format_gain(row)} points{qualifier}.")
    if overall_set == AVERAGE:
        auroc_by_set = auroc.xs(best, level="detector")["value"]
        findings.append(f"Its AUROC is lowest on “{auroc_by_set.idxmin()}”, at {auroc_by_set.min():.1f}.")
    return findings


def describe_constant_scores(scores: pd.DataFrame) -> list[str]:
    constant_detectors = [
        name for name in get_detector_names(scores) if len(scores) > 1 and scores[name].min() == scores[name].max()
    ]
    return [f"Warning: {name} gives every image the same score, so it can reject none." for name in constant_detectors]


def _format_interval(row: pd.Series) -> str:
    return f"{row.value:.1f}" + ("" if pd.isna(row.low) else f" [{row.low:.1f}, {row.high:.1f}]")


def _format_gain(row: pd.Series) -> str:
    return f"{row.gain:+.1f}" + ("" if pd.isna(row.gain_low) else f" [{row.gain_low:+.1f}, {row.gain_high:+.1f}]")
