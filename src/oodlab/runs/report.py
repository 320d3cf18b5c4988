"""`oodlab report`: one report over several runs."""

import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from oodlab.data.suite import FAR, NEAR
from oodlab.errors import OodlabError, require_choice
from oodlab.evaluation.tuning import OBJECTIVES
from oodlab.files import write_text
from oodlab.report.html_page import Page, Section
from oodlab.report.markup import LATEX_PREAMBLE_NOTE, format_latex, format_markdown
from oodlab.report.paper_formats import build_paper_csv, format_paper_latex, format_paper_markdown
from oodlab.report.paper_table import PaperTable, build_paper_table
from oodlab.report.run_comparison import (
    Comparison,
    build_summary_tables,
    compare_methods,
    describe_comparison,
    plot_summary,
)
from oodlab.report.tables import MAX_ROW_COUNT
from oodlab.report.terminal import print_percent_table, print_summary
from oodlab.runs.comparison_rows import collect_comparison_rows
from oodlab.runs.identity import read_identity
from oodlab.runs.run_directory import CONFIG, REPORT, is_finished, write_csv

log = logging.getLogger(__name__)

TABLE_SUFFIXES = ("csv", "md", "tex")


def run_report(
    directories: Sequence[Path],
    output_directory: Path,
    paper_metrics: Sequence[str] = (),
    near: Sequence[str] = (),
    far: Sequence[str] = (),
) -> None:
    """With `paper_metrics`, also write the paper's table. `near` and `far` name sets, and override the runs' suites."""
    stems = ["summary", *["paper"] * bool(paper_metrics)]
    file_names = [REPORT, *(f"{stem}.{suffix}" for stem in stems for suffix in TABLE_SUFFIXES)]
    if existing := [name for name in file_names if (output_directory / name).exists()]:
        raise OodlabError(f"{output_directory / existing[0]} exists already. Choose another --out.")
    for metric in paper_metrics:
        require_choice("metric", metric, OBJECTIVES)
    rows = collect_comparison_rows(list(map(read_identity, _find_finished_runs(directories))))
    rows = _assign_difficulties(rows, near, far)
    comparisons = [compare_methods(str(test), each) for test, each in rows.groupby("test", sort=False)]
    _write_summary(output_directory, comparisons, rows)
    print(f"\nThe report is {output_directory / REPORT}, beside the tables as CSV, Markdown and LaTeX.")
    if paper_metrics:
        _write_paper_tables(output_directory, [build_paper_table(each, paper_metrics) for each in comparisons])
        print(f"The paper's table is {output_directory / 'paper.tex'}, beside paper.md and paper.csv.")


def _assign_difficulties(rows: pd.DataFrame, near: Sequence[str], far: Sequence[str]) -> pd.DataFrame:
    for name in (*near, *far):
        require_choice("OOD set", name, set(rows.query("task == 'ood' and kind == 'set'")["set"]))
    if both := set(near) & set(far):
        raise OodlabError(f"The set '{min(both)}' is in both --near and --far.")
    assigned = rows["set"].map(dict.fromkeys(near, NEAR) | dict.fromkeys(far, FAR)).astype(object)
    return rows.assign(difficulty=assigned.fillna(rows["difficulty"]))


def _write_summary(directory: Path, comparisons: Sequence[Comparison], rows: pd.DataFrame) -> None:
    sections = [Section(each.test, each.notes, build_summary_tables(each), plot_summary(each)) for each in comparisons]
    tables = [table for section in sections for table in section.tables]
    for table in tables:
        print_percent_table(table._replace(data=table.data.head(MAX_ROW_COUNT)))
        if table.is_long:
            print(f"… and {len(table.data) - MAX_ROW_COUNT:,} more rows in the report")
    findings = [finding for each in comparisons for finding in describe_comparison(each)]
    if len(comparisons) > 1:
        findings.insert(0, f"The runs were tested on {len(comparisons)} different sets of ID images, compared apart.")
    print_summary(findings, [])
    findings.append("A seed is a distinct training of one recipe. Evaluations of one network count once.")
    facts = {str(group): ", ".join(runs.unique()) for group, runs in rows.groupby("group", sort=False)["run"]}
    write_csv(directory / "summary.csv", pd.concat(each.summary for each in comparisons))
    write_text(directory / "summary.md", "\n".join(format_markdown(table.title, table.data) for table in tables))
    latex = "\n".join(format_latex(table.title, table.data) for table in tables)
    write_text(directory / "summary.tex", LATEX_PREAMBLE_NOTE + latex)
    write_text(directory / REPORT, Page("Runs compared", findings, facts=facts, sections=sections).render_html())


def _write_paper_tables(directory: Path, tables: Sequence[PaperTable]) -> None:
    write_csv(directory / "paper.csv", pd.concat(map(build_paper_csv, tables)))
    write_text(directory / "paper.md", "\n".join(map(format_paper_markdown, tables)))
    write_text(directory / "paper.tex", LATEX_PREAMBLE_NOTE + "\n".join(map(format_paper_latex, tables)))


def _find_finished_runs(directories: Sequence[Path]) -> list[Path]:
    runs: dict[Path, Path] = {}
    for directory in directories:
        # W&B keeps a config.yaml of its own.
        run_directories = [p.parent for p in directory.rglob(CONFIG) if "wandb" not in p.relative_to(directory).parts]
        if not any(map(is_finished, run_directories)):
            raise OodlabError(f"{directory} holds no finished run.")
        for run in sorted(run_directories, key=lambda run: (len(str(run)), run)):
            if is_finished(run):
                runs.setdefault(run.resolve(), run)
            else:
                log.info(f"Omitted an unfinished run: {run}")
    return list(runs.values())
