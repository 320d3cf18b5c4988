"""The statistics, labels and markup of `oodlab report`, on rows with known values."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from oodlab.evaluation.significance import compare_with_best, compute_p_value
from oodlab.report.labels import describe_differences
from oodlab.report.markup import escape_latex
from oodlab.report.paper_formats import build_paper_csv, format_paper_latex, format_paper_markdown
from oodlab.report.paper_table import build_paper_table
from oodlab.report.run_comparison import METRICS, compare_methods


def create_rows(recipe, detector, values_by_set, difficulties=None):
    """Every metric of replicate i on a set is `values_by_set[set][i]`."""
    replicate_count = max(map(len, values_by_set.values()))
    return pd.DataFrame(
        dict.fromkeys(METRICS, value)
        | dict.fromkeys(["network", "replicate", "run"], f"{recipe} {index}")
        | {"recipe": recipe, "group": recipe, "detector": detector, "set": name, "kind": "set", "is_in_sample": False}
        | {"task": "misclassification" if name == "id" else "ood", "difficulty": (difficulties or {}).get(name, "")}
        for name, values in (values_by_set | {"id": range(1, replicate_count + 1)}).items()
        for index, value in enumerate(values)
    )


def build_table(*rows, metrics=("fpr95", "auroc")):
    return build_paper_table(compare_methods("data", pd.concat(rows, ignore_index=True)), metrics)


def test_p_values_match_formulas():
    first, second = np.array([1.0, 4, 9]), np.array([2.0, 5.5, 9.5])
    differences = first - second
    t_paired = differences.mean() / (differences.std(ddof=1) / np.sqrt(3))
    shuffled = pd.Series(second, list("abc")).iloc[::-1]
    assert compute_p_value(pd.Series(first, list("abc")), shuffled) == pytest.approx(2 * stats.t.sf(abs(t_paired), 2))
    variances = np.array([first.var(ddof=1), second.var(ddof=1)]) / 3
    t_welch, freedom = differences.mean() / np.sqrt(variances.sum()), 2 * variances.sum() ** 2 / (variances**2).sum()
    expected = 2 * stats.t.sf(abs(t_welch), freedom)
    assert compute_p_value(pd.Series(first, list("xyz")), shuffled) == pytest.approx(expected)
    assert compute_p_value(pd.Series([0.0, 0]), pd.Series([0.0, 0])) == 1
    assert np.isnan(compute_p_value(pd.Series([1.0]), shuffled))


def test_equal_method_is_rarely_called_worse_than_the_best():
    rejections = []
    for values in np.random.default_rng(0).normal(size=(150, 4, 3)):
        samples = [pd.Series(row, [f"{index} {seed}" for seed in range(3)]) for index, row in enumerate(values)]
        rejections.append(compare_with_best(samples, values.mean(1).argmax())[0] < 0.05)
    assert np.mean(rejections) <= 0.05


def test_table_has_means_marks_and_corrected_p_values():
    difficulties = {"a": "Near", "b": "Far"}
    values = {"best": [10, 20, 30], "paired": [11, 21.01, 31], "other": [12, 22, 35]}
    table = build_table(
        *(
            create_rows(recipe, name, {"b": np.add(values[name], 10), "a": values[name]}, difficulties)
            for recipe, name in (("x", "best"), ("x", "paired"), ("y", "other"))
        )
    )
    assert [name for name, metric in table.columns if metric != "auroc"] == ["a", "Near", "b", "Far", "Average", "ID"]
    csv = build_paper_csv(table).set_index("detector")
    assert csv["Average/fpr95/mean"].tolist() == pytest.approx([np.mean(each) + 5 for each in values.values()])
    assert csv["a/fpr95/std"].tolist() == pytest.approx([np.std(each, ddof=1) for each in values.values()])
    assert csv["a/fpr95/verdict"].tolist() == ["best", "significant", "not significant"]
    assert csv["a/auroc/verdict"].tolist() == ["not significant", "not significant", "best"]
    expected = 2 * stats.ttest_rel(values["paired"], values["best"]).pvalue
    assert csv.loc["paired", "a/fpr95/p_value"] == pytest.approx(expected)
    markdown, latex = format_paper_markdown(table), format_paper_latex(table)
    assert (
        "| a FPR95 ↓ | a AUROC ↑ |" in markdown and "| x | best | 3 | **20.00 ± 10.00** | 20.00 ± 10.00† |" in markdown
    )
    assert r"best & \textbf{20.00}{\scriptsize$\,\pm\,$10.00} & 20.00{\scriptsize$\,\pm\,$10.00}\rlap" in latex


def test_one_seed_is_not_tested():
    single = create_rows("x", "msp", {"a": [1]})
    text = format_paper_markdown(build_table(single, create_rows("y", "msp", {"a": [2]})))
    assert "no difference is tested" in text and "**1.00**" in text and not set("†‡±") & set(text)
    text = format_paper_markdown(build_table(single, create_rows("y", "msp", {"a": [2, 4]})))
    assert "3.00 ± 1.41‡" in text and "†" not in text


def test_means_cover_only_common_sets():
    rows = [
        create_rows("x", "msp", {"hard": [50], "a": [92], "b": [96]}),
        create_rows("y", "msp", {"a": [90], "b": [94]}),
    ]
    comparison = compare_methods("data", pd.concat(rows, ignore_index=True))
    assert comparison.rank_methods()[["group", "auroc"]].to_numpy().tolist() == [["x", 94], ["y", 92]]
    assert "not every run was tested on hard" in build_table(*rows).caption
    disjoint = pd.concat([rows[0], create_rows("z", "msp", {"c": [99]})], ignore_index=True)
    assert compare_methods("data", disjoint).rank_methods().empty


def test_latex_of_many_sets_and_methods_is_split_without_losing_cells():
    values = {f"set{index}": [index, index + 1] for index in range(9)}
    latex = format_paper_latex(build_table(*(create_rows("x", f"d{i}", values) for i in range(40)), metrics=["auroc"]))
    assert latex.count(r"\pm\,$") == 40 * 11 and max(line.count("&") for line in latex.splitlines()) <= 7
    assert max(len(re.findall(r"\\\\$", page, re.MULTILINE)) for page in latex.split(r"\end{table}")) <= 40


def test_latex_names_stay_text():
    expected = r"{[}\textbackslash{}input\{a\_b\}{]} 5\% \& \$\#$<$\textasciitilde{} é-{}-U+732B"
    assert escape_latex("[\\input{a_b}]\n5% & $#<~ e\u0301--猫") == expected


def test_labels_name_what_differs():
    base = {"model.architecture": "mlp", "model.recipe.lr": 0.1}
    focal = base | {"model.recipe.loss._target_": "losses.Focal", "model.recipe.loss.gamma": 2.0}
    other_model = {"model.architecture": "densenet", "model.recipe.lr": 0.5}
    assert describe_differences([base]) == [[]]
    assert describe_differences([base, focal, other_model]) == [[], ["loss=Focal"], []]
    assert describe_differences([focal, focal | {"model.recipe.loss.gamma": 1, "model.recipe.lr": 1e-5}]) == [
        ["lr=0.1", "gamma=2"],
        ["lr=1e-05", "gamma=1"],
    ]
    assert describe_differences([dict.fromkeys("abcd", value) for value in (1, 2)]) == [["a=1", "…"], ["a=2", "…"]]
