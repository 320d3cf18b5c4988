import re

import numpy as np
import pandas as pd
import pytest
from builders import read_results

from oodlab.data.suite import Suite
from oodlab.evaluation.bootstrap import RESAMPLE_COUNT, compute_bootstrap_intervals
from oodlab.evaluation.metrics import compute_detection_metrics
from oodlab.report.markup import format_latex, format_markdown

SHORT_TRAINING = ("train", "trainer.max_epochs=2", "ood.test=[uniform]", "detectors=[msp]")


def test_interval_width_matches_theory_and_gains_are_paired():
    rng, count = np.random.default_rng(0), 2000
    confidence = rng.normal(size=2 * count)
    table = pd.DataFrame({"set": ["id"] * count + ["a"] * count, "confidence": confidence, "same": 3 * confidence})
    row = compute_bootstrap_intervals(table, Suite("x", [])).iloc[0]
    mann_whitney_std = 100 * np.sqrt((2 * count + 1) / (12 * count**2))
    assert row["high"] - row["low"] == pytest.approx(2 * 1.96 * mann_whitney_std, rel=0.15)
    assert row["low"] < row["value"] < row["high"] and row["gain_low"] == row["gain_high"] == 0


def test_report_is_self_contained_and_summary_precedes_tables(demo_run):
    page = (demo_run / "report.html").read_text(encoding="utf-8")
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(links) > page.count("<figure") > 10
    assert all(link.startswith("data:") for link in links) and "<script" not in page
    best_auroc = read_results(demo_run).xs("Average", level="set")["auroc"].max()
    assert "The guard accepts" in page[: page.index("<table")]
    detector_section = page[page.index("Detectors compared") :]
    assert f"highest AUROC, {best_auroc:.1f}" in detector_section[: detector_section.index("<table")]


def test_set_names_are_escaped(run_command, demo_run, tmp_path):
    name = "_<b>$x^$ 猫"
    np.savez(tmp_path / f"{name}.npz", images=np.zeros((1, 8, 8), np.uint8))
    run = run_command(
        "evaluate", f"run={demo_run}", "detectors=[msp]", f"ood.test=['{tmp_path}/{name}.npz']", out=tmp_path / "run"
    )
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "_&lt;b&gt;$x^$ 猫" in page and "<b>" not in page
    table = pd.DataFrame({"Set": ["a|b_<i>%"], "AUROC": ["1 ± 2"]})
    assert r"| a\|b\_\<i\>% | 1 ± 2 |" in format_markdown("t", table) and r"\_$<$i$>$\% & 1 $\pm$ 2" in format_latex(
        "t", table
    )


def test_report_averages_seeds_per_config(run_command, run_failing_command, tmp_path):
    runs = run_command(
        SHORT_TRAINING[0], "-m", *SHORT_TRAINING[1:], "model.recipe.lr=0.001,0.01", "seed=0,1", out=tmp_path / "runs"
    )
    run_command("report", runs, runs / "0", "--out", out := tmp_path / "report")
    summary = pd.read_csv(out / "summary.csv").query("set == 'uniform'").set_index("group")
    aurocs = [read_results(runs / job).loc[("msp", "uniform"), "auroc"] for job in "01"]
    assert summary["seeds"].to_dict() == {"mlp on digits, lr=0.001": 2, "mlp on digits, lr=0.01": 2}
    assert summary.iloc[0][["auroc", "auroc_std"]].tolist() == pytest.approx([np.mean(aurocs), np.std(aurocs, ddof=1)])
    for name in ("summary.md", "summary.tex", "report.html"):
        assert f"{np.mean(aurocs):.2f} " in (out / name).read_text(encoding="utf-8")
    assert "exists already" in run_failing_command("report", runs, "--out", out)
    assert "no finished run" in run_failing_command("report", out)


def test_intervals_match_naive_bootstrap():
    rng = np.random.default_rng(0)
    id_scores, ood_scores = rng.integers(9, size=45) + 2.0, rng.integers(9, size=30) + 0.0  # with many ties
    table = pd.DataFrame({"set": ["id"] * 45 + ["a"] * 30, "confidence": 0.5, "tied": np.r_[id_scores, ood_scores]})
    id_rng, ood_rng = np.random.default_rng(0), np.random.default_rng([1, 0])
    pairs = [
        (id_scores[id_rng.integers(45, size=45)], ood_scores[ood_rng.integers(30, size=30)])
        for _ in range(RESAMPLE_COUNT)
    ]
    replicates = 100 * pd.DataFrame([compute_detection_metrics(*pair) for pair in [(id_scores, ood_scores), *pairs]])
    for row in compute_bootstrap_intervals(table, Suite("x", [])).itertuples():
        expected = [replicates[row.metric][0], *np.percentile(replicates[row.metric][1:], [2.5, 97.5])]
        assert [row.value, row.low, row.high] == pytest.approx(expected)


def test_many_detectors_are_ranked_and_tables_are_condensed(run_command, demo_run, tmp_path, capsys):
    extra_detectors = [
        f"+detectors.t{t}={{_target_:oodlab.detectors.Odin,epsilon:0,temperature:{t}}}" for t in range(2, 20)
    ]
    run = run_command("evaluate", f"run={demo_run}", "detectors=[msp,odin]", *extra_detectors, out=tmp_path / "run")
    ranked = (
        read_results(run).xs("Average", level="set")["auroc"].sort_values(ascending=False, kind="stable").index.tolist()
    )
    stdout, page = capsys.readouterr().out, (run / "report.html").read_text(encoding="utf-8")
    first_words = [line.split()[0] for line in stdout.splitlines() if line.strip()]
    assert [word for word in first_words if word in ranked][:20] == ranked and len(first_words) < 80
    detector_section = page[page.index("Detectors compared") :]
    assert (
        set(re.findall(r'<td class="label">(\w+)', detector_section)[:20]) == set(ranked)
        and "6 of the 20 detectors" in page
    )
    run_command("report", run, "--out", tmp_path / "summary")
    assert re.findall(r"digits \| (\w+)", (tmp_path / "summary" / "summary.md").read_text())[:20] == ranked
